//! torch tensors on a GPU. Each copy is queued on torch's current stream, and the host never waits.

#![cfg(feature = "nccl")]
#![allow(unsafe_code)]

use std::path::PathBuf;
use std::ptr;

use dlpark::ffi::{DLDataType, DLDevice, DLManagedTensor};
use dlpark::metadata::Fixed;
use opweave::exec::nccl::{Allocator, Gpu, Nccl};
use opweave::exec::{BoxError, DType, Layout, Tensor};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::arrays::{empty, export};
use crate::errors::{self, failed};
use crate::waiting;

/// Looks for NCCL in NVIDIA's wheel, wherever Python would look for that.
pub(crate) fn nccl(py: Python<'_>) -> PyResult<Nccl> {
    let entries = py.import("sys")?.getattr("path")?.try_iter()?;
    let folders = entries.filter_map(|entry| entry.ok()?.extract::<PathBuf>().ok());
    Ok(Nccl::new().search(folders).allocator(TorchCache))
}

/// torch gives its cache back only when an allocation of its own fails.
struct TorchCache;

impl Allocator for TorchCache {
    fn take(&self, gpu: Gpu, layout: &Layout) -> Result<Option<Tensor>, BoxError> {
        with_torch_cuda(|cuda| {
            let device = PyString::new(cuda.py(), &format!("cuda:{}", gpu.index()));
            let memory = empty(DType::U8, &[layout.byte_len()], device.as_any())?;
            let (_, start) = export(&memory, DType::U8)?;
            // SAFETY: `memory` is new, and has the layout's bytes at `start`, aligned for any type.
            unsafe { adopt(memory, layout, start, gpu.index()) }
        })
    }

    fn trim(&self, _: Gpu) -> Result<(), BoxError> {
        with_torch_cuda(|cuda| cuda.call_method0("empty_cache").map(drop)).map(drop)
    }
}

/// `None` while torch uses no GPU, and so has no cache.
fn with_torch_cuda<T>(
    call: impl FnOnce(Bound<'_, PyAny>) -> PyResult<T>,
) -> Result<Option<T>, BoxError> {
    let attempt = |py: Python<'_>| {
        let modules = py.import("sys")?.getattr("modules")?;
        let cuda = modules.call_method1("get", ("torch.cuda",))?;
        let has_cache = !cuda.is_none() && cuda.call_method0("is_initialized")?.is_truthy()?;
        has_cache.then(|| call(cuda)).transpose()
    };
    if waiting::is_left_behind() {
        return Ok(None);
    }
    Python::try_attach(|py| attempt(py).map_err(|raised| errors::of_task(py, raised).to_string()))
        .unwrap_or(Ok(None))
        .map_err(Into::into)
}

pub(crate) fn from_torch(tensor: &Bound<'_, PyAny>, dtype: DType) -> PyResult<Tensor> {
    let device = tensor.getattr("device")?;
    if !tensor.getattr("is_cuda")?.is_truthy()? {
        let message = format!("a tensor on `{device}` cannot be sent");
        return Err(PyTypeError::new_err(message));
    }
    let shape: Vec<usize> = tensor.getattr("shape")?.extract()?;
    let copy = empty(dtype, &shape, &device)?;
    copy.call_method1("copy_", (tensor.call_method0("detach")?,))?;
    let (layout, start) = export(&copy, dtype)?;
    // SAFETY: `copy` is new, and is a contiguous tensor of this layout at `start`.
    unsafe { adopt(copy, &layout, start, device.getattr("index")?.extract()?) }
}

/// # Safety
///
/// `owner` is a torch tensor on GPU `index` that nobody else has, with `layout`'s bytes at `start`.
/// It was made, and is written, on torch's current stream.
unsafe fn adopt(
    owner: Bound<'_, PyAny>,
    layout: &Layout,
    start: *mut u8,
    index: usize,
) -> PyResult<Tensor> {
    let (gpu, stream) = gpu_and_stream(owner.py(), index)?;
    // The owner is not the DLPack tensor, whose deleter may wait for the interpreter lock.
    // SAFETY: torch never destroys a stream, and the caller promises the rest.
    unsafe { gpu.adopt(layout, start.addr() as u64, stream, owner.unbind()) }.map_err(failed)
}

/// Fills `copy`, a new tensor on GPU `index`, with the bytes of `tensor`.
pub(crate) fn fill(copy: &Bound<'_, PyAny>, tensor: &Tensor, index: usize) -> PyResult<()> {
    let (torch, len) = (copy.py().import("torch")?, tensor.layout().byte_len());
    if len == 0 {
        return Ok(());
    }
    let (gpu, stream) = gpu_and_stream(copy.py(), index)?;
    // SAFETY: `stream` is torch's current one on this GPU, which torch never destroys.
    let address = unsafe { gpu.address(tensor, stream) }.map_err(failed)?;
    let mut lent = Fixed::new([len], [1])
        .initialize_as::<DLManagedTensor>(Box::new(tensor.clone()))
        .map_err(|error| failed(error.to_string()))?;
    lent.set_data(ptr::without_provenance_mut(address.try_into()?))
        .set_dtype(DLDataType::U8)
        .set_device(DLDevice::cuda(index.try_into()?));
    // SAFETY: `len` bytes lie at `address` while the clone in `lent` lives. They are only read,
    // by the copy that is queued on `stream` below.
    let lent = torch.call_method1("from_dlpack", (unsafe { lent.finish() },))?;
    copy.call_method1("view", (-1,))?
        .call_method1("view", (torch.getattr("uint8")?,))?
        .call_method1("copy_", (lent,))?;
    Ok(())
}

fn gpu_and_stream(py: Python<'_>, index: usize) -> PyResult<(Gpu, usize)> {
    let cuda = py.import("torch.cuda")?;
    let stream = cuda.call_method1("current_stream", (index,))?;
    let handle = stream.getattr("cuda_stream")?.extract()?;
    Ok((Gpu::new(index).map_err(failed)?, handle))
}
