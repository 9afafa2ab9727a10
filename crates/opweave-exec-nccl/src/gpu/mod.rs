//! A GPU, and the ways of tensors onto it and off it.

mod api;
mod buffer;
mod driver;
mod memory;

use std::collections::BTreeMap;
use std::{env, fmt};

use opweave_tensor::{DeviceBuffer, Error, Layout, Result, Tensor};
use parking_lot::Mutex;

pub(crate) use buffer::Buffer;
use driver::Context;
pub(crate) use driver::{Current, Event, OwnStream, Stream, is_in_use};
use memory::Memory;

static OPEN: Mutex<BTreeMap<usize, Gpu>> = Mutex::new(BTreeMap::new());

/// Waits for all kernels on this thread's current GPU, and on those that opweave has used.
pub(crate) fn synchronize() -> Result<()> {
    driver::synchronize()?;
    let open = Vec::from_iter(OPEN.lock().values().copied());
    open.into_iter().try_for_each(|gpu| {
        let _current = gpu.enter()?;
        driver::synchronize()
    })
}

/// One of the GPUs that this process sees.
///
/// It works in the GPU's primary context, as PyTorch and cudarc do, and never changes which GPU is
/// current. A stream is given as its raw handle; 0 is the default stream.
#[derive(Clone, Copy)]
pub struct Gpu(&'static Device);

/// Made once for each GPU and never dropped, since a tensor may be kept for any time.
struct Device {
    index: usize,
    context: Context,
    memory: Memory,
    /// For copies to and from the host.
    copies: OwnStream,
    /// Waits for a tensor's readers, then frees it.
    frees: OwnStream,
}

impl Gpu {
    /// The GPU with this number, counted among those in `CUDA_VISIBLE_DEVICES`.
    pub fn new(index: usize) -> Result<Self> {
        let mut open = OPEN.lock();
        if let Some(&gpu) = open.get(&index) {
            return Ok(gpu);
        }
        let count = driver::count()?;
        if index >= count {
            return Err(Error::usage(format_args!(
                "there is no GPU {index}: this process sees {count}, numbered from 0"
            )));
        }
        let context = Context::retain(index)?;
        let current = context.enter()?;
        let (copies, frees) = (OwnStream::new(&current)?, OwnStream::new(&current)?);
        let memory = Memory::new(context, &current)?;
        let gpu = Self(Box::leak(Box::new(Device {
            index,
            context,
            memory,
            copies,
            frees,
        })));
        open.insert(index, gpu);
        Ok(gpu)
    }

    /// This rank's GPU: the only one that it sees, or else number `LOCAL_RANK`, or else the first.
    pub fn local() -> Result<Self> {
        let several = driver::count()? > 1;
        let Some(rank) = env::var_os("LOCAL_RANK").filter(|rank| several && !rank.is_empty())
        else {
            return Self::new(0);
        };
        let index = rank.to_str().and_then(|rank| rank.trim().parse().ok());
        Self::new(index.ok_or_else(|| {
            Error::usage(format_args!(
                "LOCAL_RANK is {rank:?}, which is not a number"
            ))
        })?)
    }

    /// The GPU's number.
    pub fn index(self) -> usize {
        self.0.index
    }

    /// `tensor` on this GPU: itself if it is there, and otherwise a copy.
    pub fn upload(self, tensor: &Tensor) -> Result<Tensor> {
        if self.buffer_of(tensor).is_ok() {
            return Ok(tensor.clone());
        }
        let host = tensor.to_host()?;
        let bytes = host.bytes()?;
        Buffer::copy_of(self, host.layout(), bytes, &self.enter()?)?.into_tensor(host.layout())
    }

    /// Makes a tensor of another library's memory, without copying or waiting.
    ///
    /// Work that is already queued on `stream` may still be writing it: whatever reads the tensor
    /// waits for that. `owner` is dropped with the tensor's last clone, on any thread. It may then
    /// free or reuse the memory in the order of `stream`, as PyTorch does.
    ///
    /// # Safety
    ///
    /// - `address` is `layout.byte_len()` bytes of this GPU's memory, valid while `owner` lives.
    /// - Nothing else writes to them while the tensor lives.
    /// - `stream` is 0, or a stream of this GPU's primary context that outlives the tensor.
    #[allow(unsafe_code)]
    pub unsafe fn adopt(
        self,
        layout: &Layout,
        address: u64,
        stream: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Tensor> {
        let len = layout.byte_len();
        let alignment = layout.dtype().size().min(8) as u64;
        if len != 0 && (address == 0 || !address.is_multiple_of(alignment)) {
            return Err(Error::usage(format_args!(
                "a tensor of {layout} cannot lie at address {address:#x}"
            )));
        }
        // SAFETY: the caller promises that the stream outlives the tensor, which alone keeps it.
        let stream = unsafe { Stream::foreign(stream) }?;
        let address = if len == 0 { 0 } else { address };
        Buffer::foreign(self, address, len, stream, Box::new(owner), &self.enter()?)?
            .into_tensor(layout)
    }

    /// Where `tensor` lies, for work that is queued on `stream` from now on. 0 if it is empty.
    ///
    /// The stream waits for the contents. The memory stays until the tensor's last clone has been
    /// dropped and the stream has passed all that was queued by then. It is for reading only.
    ///
    /// # Safety
    ///
    /// `stream` is 0, or a stream of this GPU's primary context that outlives the tensor.
    #[allow(unsafe_code)]
    pub unsafe fn address(self, tensor: &Tensor, stream: usize) -> Result<u64> {
        // SAFETY: the caller promises that the stream outlives the tensor, which alone keeps it.
        let stream = unsafe { Stream::foreign(stream) }?;
        let address = self.read_on(tensor, stream, &self.enter()?)?;
        if let Some(buffer) = Buffer::of(tensor) {
            buffer.add_reader(stream);
        }
        Ok(address)
    }

    pub(crate) fn enter(self) -> Result<Current> {
        self.0.context.enter()
    }

    /// Where `tensor` lies, for work on `stream` that ends before the tensor is dropped.
    pub(crate) fn read_on(self, tensor: &Tensor, stream: Stream, current: &Current) -> Result<u64> {
        let buffer = self.buffer_of(tensor)?;
        if let Some(buffer) = Buffer::of(tensor) {
            buffer.hold_back(stream, current)?;
        }
        Ok(buffer.address())
    }

    /// Gives back the memory that was kept for tensors to come.
    pub(crate) fn trim(self, current: &Current) -> Result<()> {
        // The pool keeps memory until the host has seen it freed.
        self.0.frees.get().is_idle(current)?;
        self.0.memory.trim(current)
    }

    fn buffer_of(self, tensor: &Tensor) -> Result<&dyn DeviceBuffer> {
        let place = match tensor.device_buffer() {
            Some(buffer) if buffer.device() == self.index() => return Ok(&**buffer),
            Some(buffer) => format!("GPU {}", buffer.device()),
            None => "the host".to_owned(),
        };
        Err(Error::usage(format_args!(
            "a tensor of {} is on {place}, but is needed on GPU {}",
            tensor.layout(),
            self.index()
        )))
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gpu({})", self.index())
    }
}
