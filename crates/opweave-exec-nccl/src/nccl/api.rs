//! NCCL's functions, looked up in a loaded library.
//!
//! cudarc's own loader panics when it finds no library, and never tries the name that NVIDIA's
//! wheel uses. Its types are used as they are, except for results: a newer NCCL has codes that
//! its enum lacks. The `nccl` suite compiles this file again, to hold it against `nccl.h`.

#![allow(unsafe_code, non_snake_case)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr;

pub(crate) use cudarc::nccl::sys::{
    cudaStream_t, ncclComm_t, ncclConfig_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId,
};

/// An `ncclResult_t`.
pub(crate) type Code = c_uint;
pub(crate) const SUCCESS: Code = 0;
pub(crate) const IN_PROGRESS: Code = 7;

macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        pub(crate) struct Api {
            $(pub(crate) $name: unsafe extern "C" fn($($argument: $type),*) -> $result,)*
            _library: libloading::Library,
        }

        impl Api {
            /// Each function's name, and the types of its result and arguments.
            #[cfg(test)]
            #[allow(dead_code)]
            pub(crate) const SIGNATURES: &[(&str, &str, &[&str])] =
                &[$((stringify!($name), stringify!($result), &[$(stringify!($type)),*])),*];

            /// Fails with the name of a function that `library` lacks.
            pub(crate) fn new(library: libloading::Library) -> Result<Self, &'static str> {
                Ok(Self {
                    // SAFETY: the type is the one in `nccl.h`, and the library is kept beside it.
                    $($name: *unsafe { library.get(stringify!($name)) }.map_err(|_| stringify!($name))?,)*
                    _library: library,
                })
            }
        }
    };
}

functions! {
    fn ncclGetVersion(version: *mut c_int) -> Code;
    fn ncclGetErrorString(code: Code) -> *const c_char;
    fn ncclGetLastError(comm: ncclComm_t) -> *const c_char;
    fn ncclGetUniqueId(id: *mut ncclUniqueId) -> Code;
    fn ncclCommInitRankConfig(comm: *mut ncclComm_t, ranks: c_int, id: ncclUniqueId, rank: c_int, config: *mut ncclConfig_t) -> Code;
    fn ncclCommGetAsyncError(comm: ncclComm_t, state: *mut Code) -> Code;
    fn ncclCommFinalize(comm: ncclComm_t) -> Code;
    fn ncclCommDestroy(comm: ncclComm_t) -> Code;
    fn ncclCommAbort(comm: ncclComm_t) -> Code;
    fn ncclGroupStart() -> Code;
    fn ncclGroupEnd() -> Code;
    fn ncclSend(from: *const c_void, count: usize, dtype: ncclDataType_t, peer: c_int, comm: ncclComm_t, stream: cudaStream_t) -> Code;
    fn ncclRecv(into: *mut c_void, count: usize, dtype: ncclDataType_t, peer: c_int, comm: ncclComm_t, stream: cudaStream_t) -> Code;
    fn ncclAllReduce(from: *const c_void, into: *mut c_void, count: usize, dtype: ncclDataType_t, op: ncclRedOp_t, comm: ncclComm_t, stream: cudaStream_t) -> Code;
    fn ncclReduceScatter(from: *const c_void, into: *mut c_void, count_into: usize, dtype: ncclDataType_t, op: ncclRedOp_t, comm: ncclComm_t, stream: cudaStream_t) -> Code;
    fn ncclAllGather(from: *const c_void, into: *mut c_void, count_from: usize, dtype: ncclDataType_t, comm: ncclComm_t, stream: cudaStream_t) -> Code;
    fn ncclBroadcast(from: *const c_void, into: *mut c_void, count: usize, dtype: ncclDataType_t, root: c_int, comm: ncclComm_t, stream: cudaStream_t) -> Code;
}

/// `NCCL_CONFIG_INITIALIZER` of 2.28.9, but not blocking. Other releases go by its size and version.
pub(crate) fn config() -> ncclConfig_t {
    const UNDEFINED: c_int = c_int::MIN;
    ncclConfig_t {
        size: size_of::<ncclConfig_t>(),
        magic: 0xcafe_beef,
        version: 22_809,
        // Only a communicator that does not block can be aborted safely.
        blocking: 0,
        cgaClusterSize: UNDEFINED,
        minCTAs: UNDEFINED,
        maxCTAs: UNDEFINED,
        netName: ptr::null(),
        splitShare: UNDEFINED,
        trafficClass: UNDEFINED,
        commName: ptr::null(),
        collnetEnable: UNDEFINED,
        CTAPolicy: UNDEFINED,
        shrinkShare: UNDEFINED,
        nvlsCTAs: UNDEFINED,
        nChannelsPerNetPeer: UNDEFINED,
        nvlinkCentricSched: UNDEFINED,
    }
}
