//! NumPy arrays and torch tensors, reached through Python so that neither is needed to build.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr;

use opweave::exec::{DType, Tensor, TensorMut};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{ffi, intern};

use crate::value::Room;
use crate::{cuda, errors};

/// The classes of a library's arrays, and our name for each of its types that has been met.
struct Library {
    module: Py<PyModule>,
    classes: Py<PyTuple>,
    dtypes: Py<PyDict>,
}

static NUMPY: PyOnceLock<Library> = PyOnceLock::new();
static TORCH: PyOnceLock<Library> = PyOnceLock::new();

pub(crate) fn take_room(room: Room<'_>, dtype: DType, shape: &[usize]) -> PyResult<TensorMut> {
    room(dtype, shape).map_err(|error| errors::raise("RunError", error))
}

pub(crate) fn from_numpy(object: &Bound<'_, PyAny>, room: Room<'_>) -> PyResult<Option<Tensor>> {
    let py = object.py();
    let Some(numpy) = Library::of(object, &NUMPY, "numpy", &["ndarray", "generic"])? else {
        return Ok(None);
    };
    if object.is_instance_of::<pyo3::types::PyString>() {
        return Ok(None);
    }
    let dtype = numpy.dtype(&object.getattr(intern!(py, "dtype"))?)?;
    let shape: Vec<usize> = object.getattr(intern!(py, "shape"))?.extract()?;
    let flat = object.call_method0(intern!(py, "ravel"))?;
    let buffer = PyUntypedBuffer::get(&flat)?;
    let mut tensor = take_room(room, dtype, &shape)?;
    let bytes = tensor.bytes_mut();
    if !buffer.is_c_contiguous() || buffer.len_bytes() != bytes.len() {
        return Err(PyTypeError::new_err(
            "the array's bytes do not match its shape",
        ));
    }
    // SAFETY: the buffer is held, and has just been shown to be this many contiguous bytes.
    unsafe { ptr::copy_nonoverlapping(buffer.buf_ptr().cast(), bytes.as_mut_ptr(), bytes.len()) };
    Ok(Some(tensor.freeze()))
}

/// A read-only array, right where the tensor arrived.
pub(crate) fn to_numpy<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
    let numpy = Library::import(py, &NUMPY, "numpy", &["ndarray", "generic"])?;
    let memory = Memory(
        tensor
            .to_host()
            .map_err(|error| errors::of_run(py, &error))?,
    );
    let shape = PyTuple::new(py, tensor.shape())?;
    let array = numpy.classes.bind(py).get_item(0)?;
    array.call1((shape, tensor.dtype().name(), memory))
}

pub(crate) fn from_torch(object: &Bound<'_, PyAny>, room: Room<'_>) -> PyResult<Option<Tensor>> {
    let py = object.py();
    let Some(torch) = Library::of(object, &TORCH, "torch", &["Tensor"])? else {
        return Ok(None);
    };
    let dtype = torch.dtype(&object.getattr(intern!(py, "dtype"))?)?;
    let module = torch.module.bind(py);
    let is = |name| object.getattr(name)?.is_truthy();
    let layout = object.getattr(intern!(py, "layout"))?;
    if !layout.is(module.getattr(intern!(py, "strided"))?) || is(intern!(py, "is_nested"))? {
        return Err(PyTypeError::new_err("only dense tensors can be sent"));
    }
    let shape: Vec<usize> = object.getattr(intern!(py, "shape"))?.extract()?;
    if !is(intern!(py, "is_cpu"))? {
        return cuda::from_torch(object, dtype, &shape).map(Some);
    }
    // A conjugate or negated view holds other bytes than it shows.
    let plain = object
        .call_method0(intern!(py, "resolve_conj"))?
        .call_method0(intern!(py, "resolve_neg"))?
        .call_method0(intern!(py, "contiguous"))?;
    let mut tensor = take_room(room, dtype, &shape)?;
    let bytes = tensor.bytes_mut();
    if let Some(start) = address(&plain, bytes.len())? {
        // SAFETY: `address` has found this many bytes there, and `plain` keeps them alive.
        unsafe { ptr::copy_nonoverlapping(start, bytes.as_mut_ptr(), bytes.len()) };
    }
    Ok(Some(tensor.freeze()))
}

/// A copy, since torch has no read-only tensors.
pub(crate) fn to_torch<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
    let Ok(bytes) = tensor.bytes() else {
        return cuda::to_torch(py, tensor);
    };
    let torch = Library::import(py, &TORCH, "torch", &["Tensor"])?;
    let module = torch.module.bind(py);
    let options = PyDict::new(py);
    options.set_item(intern!(py, "dtype"), module.getattr(tensor.dtype().name())?)?;
    options.set_item(intern!(py, "device"), intern!(py, "cpu"))?;
    let shape = PyTuple::new(py, tensor.shape())?;
    let copy = module.call_method(intern!(py, "empty"), (shape,), Some(&options))?;
    if let Some(start) = address(&copy, bytes.len())? {
        // SAFETY: `address` has found this many bytes there, and nobody else has `copy` yet.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), start, bytes.len()) };
    }
    Ok(copy)
}

/// Where the `len` bytes of a contiguous CPU tensor are, unless there are none.
fn address(tensor: &Bound<'_, PyAny>, len: usize) -> PyResult<Option<*mut u8>> {
    let py = tensor.py();
    let start: usize = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
    let held: usize = tensor.getattr(intern!(py, "nbytes"))?.extract()?;
    if held != len || (start == 0 && len > 0) {
        let class = tensor.get_type().name()?;
        return Err(PyTypeError::new_err(format!(
            "this {class} has no memory of its own"
        )));
    }
    Ok((len > 0).then(|| ptr::with_exposed_provenance_mut(start)))
}

impl Library {
    /// The library, if `object` is one of its arrays. One that nobody has imported has none.
    fn of<'a>(
        object: &Bound<'_, PyAny>,
        cell: &'a PyOnceLock<Self>,
        name: &str,
        classes: &[&str],
    ) -> PyResult<Option<&'a Self>> {
        static MODULES: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let py = object.py();
        if cell.get(py).is_none() && !MODULES.import(py, "sys", "modules")?.contains(name)? {
            return Ok(None);
        }
        let library = Self::import(py, cell, name, classes)?;
        Ok(object
            .is_instance(library.classes.bind(py))?
            .then_some(library))
    }

    fn import<'a>(
        py: Python<'_>,
        cell: &'a PyOnceLock<Self>,
        name: &str,
        classes: &[&str],
    ) -> PyResult<&'a Self> {
        cell.get_or_try_init(py, || {
            let module = py.import(name)?;
            let classes: PyResult<Vec<_>> =
                classes.iter().map(|name| module.getattr(name)).collect();
            Ok(Self {
                classes: PyTuple::new(py, classes?)?.unbind(),
                module: module.unbind(),
                dtypes: PyDict::new(py).unbind(),
            })
        })
    }

    /// Both libraries print a type as we name it, but slowly.
    fn dtype(&self, theirs: &Bound<'_, PyAny>) -> PyResult<DType> {
        let known = self.dtypes.bind(theirs.py());
        let name = match known.get_item(theirs)? {
            Some(name) => name.cast_into()?,
            None => {
                let name = theirs.str()?;
                known.set_item(theirs, &name)?;
                name
            }
        };
        let name = name.to_str()?;
        DType::from_name(name.trim_start_matches("torch."))
            .ok_or_else(|| PyTypeError::new_err(format!("an array of {name} cannot be sent")))
    }
}

/// A received tensor's bytes, as a read-only buffer.
#[pyclass(frozen, module = "opweave._native")]
struct Memory(Tensor);

#[pymethods]
impl Memory {
    unsafe fn __getbuffer__(
        slf: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let bytes = slf.get().0.bytes().map_err(errors::usage)?;
        let (start, len) = (bytes.as_ptr().cast_mut().cast(), bytes.len().cast_signed());
        // SAFETY: Python passes a valid `view`. It takes a reference to this frozen object, in
        // which the tensor never moves, and refuses to give the bytes out for writing.
        match unsafe { ffi::PyBuffer_FillInfo(view, slf.as_ptr(), start, len, 1, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(slf.py())),
        }
    }
}
