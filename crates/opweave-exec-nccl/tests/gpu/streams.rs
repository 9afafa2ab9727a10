//! A worker that has memory and streams of its own, as PyTorch has.

#![allow(unsafe_code)]

use cudarc::driver::result::{self, ctx, stream};
use cudarc::driver::sys::CUstream;
use opweave_exec::{Actor, DType, Layout, Tensor};
use opweave_exec_nccl::{Gpu, Nccl};

use crate::Outcome;
use crate::twin::join;
use crate::workers::one_edge;

const LEN: usize = 4 << 20;

/// Memory that is taken and freed in the order of one stream, on the thread that has the context.
struct Memory {
    address: u64,
    stream: usize,
}

impl Memory {
    fn new(stream: usize) -> Outcome<Self> {
        // SAFETY: no stream is ever destroyed, and the memory is written before it is read.
        let address = unsafe { result::malloc_async(stream as CUstream, LEN) }?;
        Ok(Self { address, stream })
    }

    fn into_tensor(self, gpu: Gpu) -> Outcome<Tensor> {
        // SAFETY: this owns `LEN` bytes, whose only writer is already queued on the stream.
        Ok(unsafe {
            gpu.adopt(
                &Layout::new(DType::U8, &[LEN])?,
                self.address,
                self.stream,
                self,
            )
        }?)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: `new` took the memory, and `adopt` orders all its uses before this point.
        unsafe { result::free_async(self.address, self.stream as CUstream) }.unwrap();
    }
}

/// Nothing here synchronizes: every stream is held back only by the tensors that it uses.
pub(crate) fn other_streams() -> Outcome {
    let (job, gpu) = (join(Nccl::new())?, Gpu::local()?);
    gpu.upload(&Tensor::scalar(0u8))?;
    assert_eq!(ctx::get_current()?, None, "a context was left current");
    // SAFETY: the context is never released.
    unsafe { ctx::set_current(result::primary_ctx::retain(result::device::get(0)?)?) }?;
    let (default, other) = (0, stream::create(stream::StreamKind::NonBlocking)? as usize);

    let copy = |tensor: &Tensor, stream: usize| {
        let copy = Memory::new(stream)?;
        // SAFETY: no stream is ever destroyed, and both sides are `LEN` bytes long.
        unsafe {
            result::memcpy_dtod_async(
                copy.address,
                gpu.address(tensor, stream)?,
                LEN,
                stream as CUstream,
            )
        }?;
        copy.into_tensor(gpu)
    };
    let actor = Actor::new(Vec::new())
        .task("a", |_, task| {
            let memory = Memory::new(other)?;
            // SAFETY: the memory is `LEN` bytes long, and belongs to this stream.
            unsafe {
                result::memset_d8_async(
                    memory.address,
                    task.execution() as u8,
                    LEN,
                    other as CUstream,
                )
            }?;
            copy(&memory.into_tensor(gpu)?, default)
        })
        .task("b", |kept, task| {
            kept.push(copy(task.input(0)?.tensor()?, other)?);
            Ok(())
        });
    let mut run = job
        .run(&opweave_schedule::plan(&one_edge()?)?)
        .in_step(actor)?;
    for _ in 0..4 {
        run.step(())?;
    }
    assert_eq!(run.state().len(), 4 * job.rank());
    for (execution, tensor) in run.state().iter().enumerate() {
        assert!(tensor.to_host()?.bytes()? == vec![execution as u8; LEN]);
    }

    let layout = Layout::new(DType::F32, &[1])?;
    for (address, stream, why) in [
        (0, 0, "at address 0x0"),
        (0x1002, 0, "at address 0x1002"),
        (0x1000, 2, "per-thread"),
    ] {
        // SAFETY: each is refused before anything is touched.
        let error = unsafe { gpu.adopt(&layout, address, stream, ()) }.unwrap_err();
        assert!(error.to_string().contains(why), "{error}");
    }
    Ok(())
}
