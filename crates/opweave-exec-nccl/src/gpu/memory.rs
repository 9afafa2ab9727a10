//! Taking and freeing a GPU's memory.
//!
//! `cuMemFree` waits for the whole GPU. So memory comes from a pool, in stream order, wherever the
//! GPU has pools.

#![allow(unsafe_code)]

use std::fmt::Display;
use std::ptr;

use cudarc::driver::sys;
use opweave_tensor::Result;

use super::driver::{Context, Current, Stream};

pub(super) struct Memory {
    /// Never destroyed.
    pool: Option<sys::CUmemoryPool>,
}

// SAFETY: CUDA lets any thread allocate from a pool.
unsafe impl Send for Memory {}
// SAFETY: as for `Send`.
unsafe impl Sync for Memory {}

impl Memory {
    pub(super) fn new(context: Context, current: &Current) -> Result<Self> {
        let (api, mut has_pools, mut pool) = (current.api(), 0, ptr::null_mut());
        let attribute = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
        // SAFETY: the context holds a device that the driver named.
        unsafe { (api.cuDeviceGetAttribute)(&raw mut has_pools, attribute, context.device) }
            .or_fail("cuDeviceGetAttribute failed")?;
        if has_pools == 0 {
            return Ok(Self { pool: None });
        }
        let properties = sys::CUmemPoolProps {
            allocType: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            handleTypes: sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
            location: sys::CUmemLocation {
                type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
                id: context.device,
            },
            win32SecurityAttributes: ptr::null_mut(),
            maxSize: 0,
            usage: 0,
            reserved: [0; _],
        };
        // SAFETY: every field is set, and zero asks for the default.
        unsafe { (api.cuMemPoolCreate)(&raw mut pool, &raw const properties) }
            .or_fail("cuMemPoolCreate failed")?;
        // By default a pool gives its memory back whenever anybody synchronizes. Changing that for
        // the GPU's default pool would change it for the user's code too, hence a pool of our own.
        let (threshold, mut never) = (
            sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
            u64::MAX,
        );
        // SAFETY: this attribute is a `cuuint64_t`, read during the call.
        unsafe { (api.cuMemPoolSetAttribute)(pool, threshold, (&raw mut never).cast()) }
            .or_fail("cuMemPoolSetAttribute failed")?;
        Ok(Self { pool: Some(pool) })
    }

    /// The address of `len` bytes, not 0, which work queued on `stream` from now on may use.
    pub(super) fn take(
        &self,
        len: usize,
        stream: Stream,
        current: &Current,
        failure: impl Display,
    ) -> Result<u64> {
        let (api, mut address) = (current.api(), 0);
        let code = match self.pool {
            // SAFETY: the pool is never destroyed, and the stream is alive by its type's rule.
            Some(pool) => unsafe {
                (api.cuMemAllocFromPoolAsync)(&raw mut address, len, pool, stream.raw())
            },
            // SAFETY: the bytes are unset, which every caller knows: it writes them first.
            None => unsafe { (api.cuMemAlloc_v2)(&raw mut address, len) },
        };
        code.or_fail(failure).map(|()| address)
    }

    /// # Safety
    ///
    /// `address` came from `take`, is freed once, and is used by nothing that `stream` does not wait for.
    pub(super) unsafe fn free(
        &self,
        address: u64,
        stream: Stream,
        current: &Current,
    ) -> Result<()> {
        if self.pool.is_some() {
            // SAFETY: by the caller's promise, all uses come before this point of the stream.
            return unsafe { (current.api().cuMemFreeAsync)(address, stream.raw()) }
                .or_fail("cuMemFreeAsync failed");
        }
        stream.synchronize(current)?;
        // SAFETY: by the caller's promise, all uses have now ended.
        unsafe { (current.api().cuMemFree_v2)(address) }.or_fail("cuMemFree failed")
    }

    /// Gives back what the pool holds but nobody uses.
    pub(super) fn trim(&self, current: &Current) -> Result<()> {
        let Some(pool) = self.pool else {
            return Ok(());
        };
        // SAFETY: the pool is never destroyed, and trimming leaves live allocations alone.
        unsafe { (current.api().cuMemPoolTrimTo)(pool, 0) }.or_fail("cuMemPoolTrimTo failed")
    }
}
