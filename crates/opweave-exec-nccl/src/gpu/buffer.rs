//! The GPU memory of one tensor, and the order in which streams may touch it.

#![allow(unsafe_code)]

use std::any::Any;
use std::sync::Arc;

use opweave_tensor::{BoxError, DeviceBuffer, Layout, Result, Tensor};
use parking_lot::Mutex;

use super::Gpu;
use super::driver::{Current, Event, Stream};

pub(crate) struct Buffer {
    gpu: Gpu,
    address: u64,
    len: usize,
    /// When the contents are complete, if they were not by the time the tensor was made.
    ready: Mutex<Option<Arc<Event>>>,
    /// The user's streams that were given the address. They may still be reading.
    readers: Mutex<Vec<Stream>>,
    /// The stream in whose order the memory is freed.
    home: Stream,
    /// What keeps the memory alive, unless it is ours.
    owner: Option<Box<dyn Any + Send + Sync>>,
}

impl Buffer {
    /// Unset memory for work on `stream`. That work must have ended before the buffer is dropped,
    /// and before it reaches a user unless [`complete_at`](Self::complete_at) says when it will.
    pub(crate) fn unset(
        gpu: Gpu,
        layout: &Layout,
        stream: Stream,
        current: &Current,
    ) -> Result<Self> {
        let len = layout.byte_len();
        let address = match len {
            0 => 0,
            _ => {
                let index = gpu.index();
                let failure =
                    format_args!("cannot take {len} bytes of GPU {index} for a tensor of {layout}");
                gpu.0.memory.take(len, stream, current, failure)?
            }
        };
        Ok(Self {
            gpu,
            address,
            len,
            ready: Mutex::default(),
            readers: Mutex::default(),
            home: gpu.0.frees.get(),
            owner: None,
        })
    }

    pub(super) fn copy_of(
        gpu: Gpu,
        layout: &Layout,
        bytes: &[u8],
        current: &Current,
    ) -> Result<Self> {
        let stream = gpu.0.copies.get();
        let buffer = Self::unset(gpu, layout, stream, current)?;
        if buffer.len != 0 {
            let (copy, from) = (current.api().cuMemcpyHtoDAsync_v2, bytes.as_ptr().cast());
            // SAFETY: a tensor's bytes are as long as its layout says, and they are borrowed until
            // the stream has ended.
            let queued = unsafe { copy(buffer.address, from, bytes.len(), stream.raw()) };
            queued
                .or_fail("the copy to the GPU failed")
                .and(stream.synchronize(current))?;
        }
        Ok(buffer)
    }

    /// Memory that `owner` keeps alive, and that work queued on `stream` fills.
    pub(super) fn foreign(
        gpu: Gpu,
        address: u64,
        len: usize,
        stream: Stream,
        owner: Box<dyn Any + Send + Sync>,
        current: &Current,
    ) -> Result<Self> {
        let ready = Mutex::new(Some(Arc::new(stream.record(current)?)));
        Ok(Self {
            gpu,
            address,
            len,
            ready,
            readers: Mutex::default(),
            home: stream,
            owner: Some(owner),
        })
    }

    pub(crate) fn into_tensor(self, layout: &Layout) -> Result<Tensor> {
        Tensor::on_device(layout.dtype(), layout.shape(), Arc::new(self))
    }

    /// `None` for memory of another crate's making, whose contents are complete from the start.
    pub(crate) fn of(tensor: &Tensor) -> Option<&Self> {
        (&**tensor.device_buffer()? as &dyn Any).downcast_ref()
    }

    pub(crate) fn complete_at(&self, event: &Arc<Event>) {
        *self.ready.lock() = Some(Arc::clone(event));
    }

    fn ready(&self) -> Option<Arc<Event>> {
        self.ready.lock().clone()
    }

    /// Holds `stream` back until the contents are complete.
    pub(super) fn hold_back(&self, stream: Stream, current: &Current) -> Result<()> {
        self.ready()
            .map_or(Ok(()), |ready| stream.wait_for(&ready, current))
    }

    pub(super) fn add_reader(&self, stream: Stream) {
        let mut readers = self.readers.lock();
        if stream != self.home && !readers.contains(&stream) {
            readers.push(stream);
        }
    }

    fn release(&self) -> Result<()> {
        let current = self.gpu.enter()?;
        for reader in self.readers.lock().iter() {
            self.home.wait_for(&reader.record(&current)?, &current)?;
        }
        if self.owner.is_none() {
            // SAFETY: `unset` took the memory. Our own streams have ended their work on it, and
            // `home` now waits for the user's.
            unsafe { self.gpu.0.memory.free(self.address, self.home, &current) }?;
        }
        Ok(())
    }
}

impl DeviceBuffer for Buffer {
    fn device(&self) -> usize {
        self.gpu.index()
    }

    fn address(&self) -> u64 {
        self.address
    }

    fn byte_len(&self) -> usize {
        self.len
    }

    fn copy_to_host(&self, host: &mut [u8]) -> Result<(), BoxError> {
        if host.len() != self.len {
            return Err(format!(
                "{} bytes cannot be copied to room for {}",
                self.len,
                host.len()
            )
            .into());
        }
        if self.len == 0 {
            return Ok(());
        }
        let (current, stream) = (self.gpu.enter()?, self.gpu.0.copies.get());
        // On the host, since other threads' copies share the stream.
        self.ready()
            .iter()
            .try_for_each(|ready| ready.synchronize(&current))?;
        let (copy, into) = (current.api().cuMemcpyDtoHAsync_v2, host.as_mut_ptr().cast());
        // SAFETY: both are `len` bytes long, and `host` is borrowed until the stream has ended.
        let queued = unsafe { copy(into, self.address, self.len, stream.raw()) };
        Ok(queued
            .or_fail("the copy from the GPU failed")
            .and(stream.synchronize(&current))?)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.len != 0 {
            // This fails only once the context is broken or the process is ending, and then the
            // memory goes with it.
            let _ = self.release();
        }
    }
}
