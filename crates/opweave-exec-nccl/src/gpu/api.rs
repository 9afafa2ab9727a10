//! The CUDA driver's functions, looked up in `libcuda.so.1`.
//!
//! cudarc's own loader tries `libcuda.so` first. With the toolkit's `stubs` folder on the library
//! path, that is not the driver which PyTorch and NCCL use.

#![allow(unsafe_code, non_snake_case)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, *};
use libloading::os::unix::{Library, RTLD_LAZY};
use opweave_tensor::{Error, ErrorKind, Result};

const NAME: &str = "libcuda.so.1";
/// CUDA 12.0. Every function used here is older.
const OLDEST: c_int = 12_000;
/// What a faulty kernel leaves behind. Any later call in its context may report it.
const KERNEL_FAULTS: [CUresult; 9] = [
    CUresult::CUDA_ERROR_ILLEGAL_ADDRESS,
    CUresult::CUDA_ERROR_LAUNCH_TIMEOUT,
    CUresult::CUDA_ERROR_ASSERT,
    CUresult::CUDA_ERROR_HARDWARE_STACK_ERROR,
    CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION,
    CUresult::CUDA_ERROR_MISALIGNED_ADDRESS,
    CUresult::CUDA_ERROR_INVALID_ADDRESS_SPACE,
    CUresult::CUDA_ERROR_INVALID_PC,
    CUresult::CUDA_ERROR_LAUNCH_FAILED,
];

/// A `CUresult`. A newer driver has codes that cudarc's enum lacks.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
#[must_use]
pub(super) struct Code(c_uint);

macro_rules! functions {
    ($(fn $name:ident($($type:ty),*);)*) => {
        pub(super) struct Api {
            $(pub(super) $name: unsafe extern "C" fn($($type),*) -> Code,)*
            _library: Library,
        }

        // Does not compile unless the arguments are those of cudarc's bindings to `cuda.h`.
        $(const _: unsafe fn($($type),*) -> CUresult = sys::$name;)*

        impl Api {
            fn new(library: Library) -> Option<Self> {
                Some(Self {
                    // SAFETY: the type is the one in `cuda.h`, and the library is kept beside it.
                    $($name: *unsafe { library.get(stringify!($name)) }.ok()?,)*
                    _library: library,
                })
            }
        }
    };
}

functions! {
    fn cuDriverGetVersion(*mut c_int);
    fn cuInit(c_uint);
    fn cuGetErrorName(CUresult, *mut *const c_char);
    fn cuGetErrorString(CUresult, *mut *const c_char);
    fn cuDeviceGetCount(*mut c_int);
    fn cuDeviceGet(*mut CUdevice, c_int);
    fn cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
    fn cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    fn cuCtxGetCurrent(*mut CUcontext);
    fn cuCtxSetCurrent(CUcontext);
    fn cuCtxSynchronize();
    fn cuStreamCreate(*mut CUstream, c_uint);
    fn cuStreamDestroy_v2(CUstream);
    fn cuStreamQuery(CUstream);
    fn cuStreamSynchronize(CUstream);
    fn cuStreamWaitEvent(CUstream, CUevent, c_uint);
    fn cuEventCreate(*mut CUevent, c_uint);
    fn cuEventDestroy_v2(CUevent);
    fn cuEventRecord(CUevent, CUstream);
    fn cuEventQuery(CUevent);
    fn cuEventSynchronize(CUevent);
    fn cuMemPoolCreate(*mut CUmemoryPool, *const CUmemPoolProps);
    fn cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, *mut c_void);
    fn cuMemPoolTrimTo(CUmemoryPool, usize);
    fn cuMemAllocFromPoolAsync(*mut CUdeviceptr, usize, CUmemoryPool, CUstream);
    fn cuMemFreeAsync(CUdeviceptr, CUstream);
    fn cuMemAlloc_v2(*mut CUdeviceptr, usize);
    fn cuMemFree_v2(CUdeviceptr);
    fn cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    fn cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
}

/// Looking for the library searches the disk, and a task may ask for its GPU each time it runs.
static API: OnceLock<Api> = OnceLock::new();

impl Api {
    pub(super) fn load() -> Result<&'static Self> {
        Self::open(0)
    }

    /// The driver, if anything in this process has loaded it.
    pub(super) fn loaded() -> Option<&'static Self> {
        Self::open(libc::RTLD_NOLOAD).ok()
    }

    fn open(flags: c_int) -> Result<&'static Self> {
        if let Some(api) = API.get() {
            return Ok(api);
        }
        // SAFETY: this loads NVIDIA's driver library by name, which is made to be loaded at any time.
        let library = unsafe { Library::open(Some(NAME), RTLD_LAZY | flags) };
        let missing = |_| no_gpu(&format!("NVIDIA's driver library, {NAME}, was not found"));
        let is_recent = |api: &Self| {
            let mut version = 0;
            // SAFETY: the driver writes one integer. It needs no `cuInit` for this.
            let _ = unsafe { (api.cuDriverGetVersion)(&raw mut version) };
            version >= OLDEST
        };
        let Some(api) = Self::new(library.map_err(missing)?).filter(is_recent) else {
            return Err(Error::usage(format_args!(
                "NVIDIA's driver is too old: opweave needs one for CUDA {} or later",
                OLDEST / 1000
            )));
        };
        Ok(API.get_or_init(|| api))
    }
}

impl Code {
    pub(super) fn is(self, result: CUresult) -> bool {
        self.0 == result as c_uint
    }

    /// Says that `what` failed, in CUDA's words.
    pub(super) fn or_fail(self, what: impl std::fmt::Display) -> Result<()> {
        if self.is(CUresult::CUDA_SUCCESS) {
            return Ok(());
        }
        if KERNEL_FAULTS.into_iter().any(|fault| self.is(fault)) {
            return Err(Error::new(ErrorKind::Task, self.describe())
                .with_hint("with CUDA_LAUNCH_BLOCKING=1, the call that launches it fails"));
        }
        Err(Error::usage(format_args!("{what}: {}", self.describe())))
    }

    /// The answer to a query.
    pub(super) fn is_done(self) -> Result<bool> {
        if self.is(CUresult::CUDA_ERROR_NOT_READY) {
            return Ok(false);
        }
        self.or_fail("work on the GPU failed").map(|()| true)
    }

    pub(super) fn describe(self) -> String {
        type Typed = unsafe extern "C" fn(CUresult, *mut *const c_char) -> Code;
        type ByNumber = unsafe extern "C" fn(Code, *mut *const c_char) -> Code;
        let ask = |function: Typed| {
            let mut text = ptr::null();
            // SAFETY: in C the enum is an integer. The driver writes null or a static C string.
            unsafe {
                let _ = std::mem::transmute::<Typed, ByNumber>(function)(self, &raw mut text);
                (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
            }
        };
        let words = |api: &Api| ask(api.cuGetErrorString).zip(ask(api.cuGetErrorName));
        match API.get().and_then(words) {
            Some((text, name)) => format!("{text} ({name})"),
            None => format!("CUDA error {}", self.0),
        }
    }
}

pub(super) fn no_gpu(why: &str) -> Error {
    Error::usage(format_args!("there is no GPU to use: {why}"))
        .with_hint("without a GPU, OPWEAVE_NCCL=emulate runs `nccl` edges on the CPU")
}
