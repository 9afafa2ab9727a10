//! torch tensors on a GPU. `opweave._cuda` makes the calls into torch.

#![allow(unsafe_code)]

use opweave::exec::{DType, JobBuilder, Tensor};
use pyo3::prelude::*;

use crate::errors;

#[cfg(feature = "nccl")]
pub(crate) use with_nccl::{from_torch, to_torch, wire};
#[cfg(not(feature = "nccl"))]
pub(crate) use without_nccl::{from_torch, to_torch, wire};

#[cfg(feature = "nccl")]
mod with_nccl {
    use std::path::PathBuf;

    use opweave::exec::Layout;
    use opweave::exec::nccl::{Gpu, Nccl};

    use super::*;

    /// Lets NCCL be found in NVIDIA's wheel, wherever Python would look for that.
    pub(crate) fn wire(py: Python<'_>, builder: JobBuilder) -> PyResult<JobBuilder> {
        let entries = py.import("sys")?.getattr("path")?.try_iter()?;
        let folders: Vec<PathBuf> = entries
            .filter_map(|entry| entry.ok()?.extract().ok())
            .collect();
        Ok(builder.device(Nccl::new().search(folders)))
    }

    pub(crate) fn from_torch(
        tensor: &Bound<'_, PyAny>,
        dtype: DType,
        shape: &[usize],
    ) -> PyResult<Tensor> {
        let lent = tensor
            .py()
            .import("opweave._cuda")?
            .call_method1("lend", (tensor,))?;
        let (copy, device, address, stream): (Py<PyAny>, usize, u64, usize) = lent.extract()?;
        let layout = Layout::new(dtype, shape).map_err(errors::usage)?;
        let gpu = Gpu::new(device).map_err(failed)?;
        // SAFETY: `copy` is a contiguous tensor of this layout at `address` on this GPU, written on
        // `stream`, which torch never destroys; and nobody else has it.
        unsafe { gpu.adopt(&layout, address, stream, copy) }.map_err(failed)
    }

    pub(crate) fn to_torch<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
        let helper = py.import("opweave._cuda")?;
        let device = tensor.gpu().unwrap_or(0);
        let stream: usize = helper.call_method1("stream", (device,))?.extract()?;
        let gpu = Gpu::new(device).map_err(failed)?;
        // SAFETY: `stream` is torch's current one on this GPU, which torch never destroys, and the
        // only use of the address is queued on it below, while `tensor` is still borrowed.
        let address = unsafe { gpu.address(tensor, stream) }.map_err(failed)?;
        helper.call_method1(
            "copy",
            (device, address, tensor.dtype().name(), tensor.shape()),
        )
    }

    fn failed(error: impl std::fmt::Display) -> PyErr {
        errors::raise("RunError", error)
    }
}

#[cfg(not(feature = "nccl"))]
mod without_nccl {
    use super::*;

    const ABSENT: &str =
        "only CPU tensors can be sent: this build of opweave lacks the `nccl` feature";

    pub(crate) fn wire(_: Python<'_>, builder: JobBuilder) -> PyResult<JobBuilder> {
        Ok(builder)
    }

    pub(crate) fn from_torch(_: &Bound<'_, PyAny>, _: DType, _: &[usize]) -> PyResult<Tensor> {
        Err(errors::usage(ABSENT))
    }

    pub(crate) fn to_torch<'py>(_: Python<'py>, _: &Tensor) -> PyResult<Bound<'py, PyAny>> {
        Err(errors::usage(ABSENT))
    }
}
