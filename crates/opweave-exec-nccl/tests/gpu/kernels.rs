//! What PyTorch has of its own: a context, streams, slow kernels, and memory in stream order.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use cudarc::driver::result::{self, ctx, stream};
use cudarc::driver::sys::{self, CUstream};
use opweave_exec::{DType, Layout, Tensor};
use opweave_exec_nccl::{Allocator, Gpu};

use crate::Outcome;

pub(crate) const LEN: usize = 4 << 20;
pub(crate) const SLOW: Duration = Duration::from_millis(20);

/// Never destroyed.
#[derive(Clone, Copy)]
pub(crate) struct Stream(pub(crate) usize);

/// Memory that is taken and freed in the order of one stream, on a thread that has the context.
pub(crate) struct Memory {
    address: u64,
    stream: Stream,
}

/// Makes the GPU this thread's, and returns its default stream and another.
pub(crate) fn streams(gpu: Gpu) -> Outcome<[Stream; 2]> {
    let device = result::device::get(gpu.index() as i32)?;
    // SAFETY: the context is never released.
    unsafe { ctx::set_current(result::primary_ctx::retain(device)?) }?;
    let other = stream::create(stream::StreamKind::NonBlocking)?;
    Ok([Stream(0), Stream(other as usize)])
}

impl Stream {
    /// Queues `kernel`, which holds the stream up for as long as it runs.
    pub(crate) fn run(self, kernel: impl FnOnce() + Send + 'static) -> Outcome {
        unsafe extern "C" fn call(kernel: *mut c_void) {
            // SAFETY: `run` has leaked this box, and CUDA calls once.
            unsafe { Box::from_raw(kernel.cast::<Box<dyn FnOnce() + Send>>())() }
        }
        let kernel: Box<Box<dyn FnOnce() + Send>> = Box::new(Box::new(kernel));
        // SAFETY: the stream is alive, and no kernel here calls CUDA.
        unsafe { sys::cuLaunchHostFunc(self.raw(), Some(call), Box::into_raw(kernel).cast()) }
            .result()?;
        Ok(())
    }

    pub(crate) fn dawdle(self) -> Outcome {
        self.run(|| thread::sleep(SLOW))
    }

    fn raw(self) -> CUstream {
        self.0 as CUstream
    }
}

impl Memory {
    /// `LEN` bytes that will be `byte`.
    pub(crate) fn filled(byte: u8, stream: Stream) -> Outcome<Self> {
        let memory = Self::unset(LEN, stream)?;
        // SAFETY: the memory is `LEN` bytes long, and belongs to this stream.
        unsafe { result::memset_d8_async(memory.address, byte, LEN, stream.raw()) }?;
        Ok(memory)
    }

    fn unset(len: usize, stream: Stream) -> Outcome<Self> {
        // SAFETY: the stream is alive, and the memory is written before it is read.
        let address = unsafe { result::malloc_async(stream.raw(), len) }?;
        Ok(Self { address, stream })
    }

    /// Queues a copy of the first `len` bytes of `tensor`, to `offset`.
    pub(crate) fn copy(&self, gpu: Gpu, tensor: &Tensor, offset: usize, len: usize) -> Outcome {
        assert!(offset + len <= LEN && len <= tensor.layout().byte_len());
        let (into, stream) = (self.address + offset as u64, self.stream);
        // SAFETY: the stream is never destroyed.
        let from = unsafe { gpu.address(tensor, stream.0) }?;
        // SAFETY: both sides are long enough, as asserted.
        Ok(unsafe { result::memcpy_dtod_async(into, from, len, stream.raw()) }?)
    }

    pub(crate) fn into_tensor(self, gpu: Gpu) -> Outcome<Tensor> {
        self.adopt(gpu, &Layout::new(DType::U8, &[LEN])?)
    }

    fn adopt(self, gpu: Gpu, layout: &Layout) -> Outcome<Tensor> {
        // SAFETY: this owns the layout's bytes, whose only writers are already queued on the stream.
        Ok(unsafe { gpu.adopt(layout, self.address, self.stream.0, self) }?)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: `unset` took the memory, and `adopt` orders all its uses before this point.
        unsafe { result::free_async(self.address, self.stream.raw()) }.unwrap();
    }
}

/// Gives out memory in the order of the default stream, behind a kernel of the test's choice.
pub(crate) struct Behind<F>(pub(crate) F);

impl<F: Fn(&Layout) -> Outcome + Send + Sync> Allocator for Behind<F> {
    fn take(&self, gpu: Gpu, layout: &Layout) -> Outcome<Option<Tensor>> {
        self.0(layout)?;
        let memory = Memory::unset(layout.byte_len(), Stream(0))?;
        memory.adopt(gpu, layout).map(Some)
    }

    fn trim(&self, _: Gpu) -> Outcome {
        Ok(())
    }
}

/// A cache that can take all of the GPU's free memory, in blocks of `LEN` bytes and a remainder.
#[derive(Clone, Default)]
pub(crate) struct Hoard(Arc<Mutex<Vec<(u64, usize)>>>);

/// One of its blocks, which goes back to it.
struct Lent(Hoard, u64);

impl Hoard {
    pub(crate) fn take_all(&self) {
        for len in [LEN, 1 << 10] {
            // SAFETY: only the transport uses a block, and writes it first.
            while let Ok(address) = unsafe { result::malloc_sync(len) } {
                self.0.lock().unwrap().push((address, len));
            }
        }
    }
}

impl Allocator for Hoard {
    fn take(&self, gpu: Gpu, layout: &Layout) -> Outcome<Option<Tensor>> {
        let mut blocks = self.0.lock().unwrap();
        let fits = |&(_, len): &(u64, usize)| len == layout.byte_len();
        let Some((address, _)) = blocks.iter().position(fits).map(|at| blocks.remove(at)) else {
            return Ok(None);
        };
        drop(blocks);
        // SAFETY: the block is as long as the layout, and out of the cache until `Lent` is dropped.
        Ok(Some(unsafe {
            gpu.adopt(layout, address, 0, Lent(self.clone(), address))
        }?))
    }

    fn trim(&self, _: Gpu) -> Outcome {
        for (address, _) in self.0.lock().unwrap().drain(..) {
            // SAFETY: a block comes back only once its tensor has been read to the host.
            unsafe { result::free_sync(address) }?;
        }
        Ok(())
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        self.0.0.lock().unwrap().push((self.1, LEN));
    }
}
