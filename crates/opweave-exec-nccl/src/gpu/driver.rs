//! The CUDA driver: a GPU's context, and its streams and events.
//!
//! cudarc's safe types tie memory to one stream, cannot wrap another library's memory, and leave
//! their context current. So this calls the driver itself.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr;

use cudarc::driver::sys::{self, CUresult};
use opweave_tensor::{Error, Result};

use super::api::{Api, no_gpu};

/// Loads the driver, and counts the GPUs that this process sees. There is at least one.
pub(super) fn count() -> Result<usize> {
    let (api, mut count) = (Api::load()?, 0);
    // SAFETY: this may be called any number of times, and 0 is its only valid argument.
    let mut code = unsafe { (api.cuInit)(0) };
    if code.is(CUresult::CUDA_SUCCESS) {
        // SAFETY: the driver writes one integer.
        code = unsafe { (api.cuDeviceGetCount)(&raw mut count) };
    }
    match (code.is(CUresult::CUDA_SUCCESS), count) {
        (true, 1..) => Ok(count as usize),
        (true, _) => Err(no_gpu("CUDA lists none")),
        (false, _) => Err(no_gpu(&code.describe())),
    }
}

/// Whether anything in this process has loaded the driver.
pub(crate) fn is_in_use() -> bool {
    Api::loaded().is_some()
}

/// Waits for all kernels in this thread's current context, if it has one.
pub(super) fn synchronize() -> Result<()> {
    let (api, mut current) = (Api::load()?, ptr::null_mut());
    // SAFETY: the driver writes one handle, or fails if nobody has initialized it.
    let _ = unsafe { (api.cuCtxGetCurrent)(&raw mut current) };
    if current.is_null() {
        return Ok(());
    }
    // SAFETY: a context is current.
    unsafe { (api.cuCtxSynchronize)() }.or_fail("work on the GPU failed")
}

/// A GPU's primary context, which PyTorch and NCCL use too. It is never released.
#[derive(Clone, Copy)]
pub(crate) struct Context {
    api: &'static Api,
    raw: sys::CUcontext,
    pub(super) device: sys::CUdevice,
}

// SAFETY: a context may be current on any number of threads.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

/// Shows that a context is current on this thread. Dropping it puts back the one that was, so the
/// user's own choice of GPU is left alone.
pub(crate) struct Current {
    context: Context,
    before: sys::CUcontext,
    _this_thread: PhantomData<*const ()>,
}

impl Context {
    /// `index` must be below `count()`.
    pub(super) fn retain(index: usize) -> Result<Self> {
        let (api, mut device, mut raw) = (Api::load()?, 0, ptr::null_mut());
        // SAFETY: the driver writes one integer.
        unsafe { (api.cuDeviceGet)(&raw mut device, index as i32) }
            .or_fail("cuDeviceGet failed")?;
        // SAFETY: the driver has just named this device, and writes one handle.
        unsafe { (api.cuDevicePrimaryCtxRetain)(&raw mut raw, device) }
            .or_fail("cuDevicePrimaryCtxRetain failed")?;
        Ok(Self { api, raw, device })
    }

    pub(crate) fn enter(self) -> Result<Current> {
        let mut before = ptr::null_mut();
        // SAFETY: the driver writes one handle.
        unsafe { (self.api.cuCtxGetCurrent)(&raw mut before) }.or_fail("cuCtxGetCurrent failed")?;
        // SAFETY: the context is retained for good.
        unsafe { (self.api.cuCtxSetCurrent)(self.raw) }.or_fail("cuCtxSetCurrent failed")?;
        Ok(Current {
            context: self,
            before,
            _this_thread: PhantomData,
        })
    }
}

impl Current {
    pub(super) fn api(&self) -> &'static Api {
        self.context.api
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: it was current on this thread a moment ago. Null means that none was.
        let _ = unsafe { (self.api().cuCtxSetCurrent)(self.before) };
    }
}

/// A stream that lives at least as long as this value is used.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stream(usize);

impl Stream {
    /// `CU_STREAM_PER_THREAD`.
    const PER_THREAD: usize = 2;

    /// # Safety
    ///
    /// `handle` is 0 or a stream of the GPU that it is used with, and outlives every use.
    pub(super) unsafe fn foreign(handle: usize) -> Result<Self> {
        if handle == Self::PER_THREAD {
            let message =
                "the per-thread default stream cannot be used, since tensors move between threads";
            return Err(Error::usage(message).with_hint("create a stream"));
        }
        Ok(Self(handle))
    }

    pub(crate) fn raw(self) -> sys::CUstream {
        ptr::with_exposed_provenance_mut(self.0)
    }

    /// Marks the end of what is queued so far.
    pub(crate) fn record(self, current: &Current) -> Result<Event> {
        let (flags, mut raw) = (sys::CUevent_flags::CU_EVENT_DISABLE_TIMING, ptr::null_mut());
        // SAFETY: the driver writes one handle.
        unsafe { (current.api().cuEventCreate)(&raw mut raw, flags as u32) }
            .or_fail("cuEventCreate failed")?;
        let event = Event {
            raw,
            context: current.context,
        };
        // SAFETY: the event is new, and the stream is alive by this type's rule.
        unsafe { (current.api().cuEventRecord)(raw, self.raw()) }
            .or_fail("cuEventRecord failed")?;
        Ok(event)
    }

    /// Holds back what is queued from now on until `event` has happened. The host does not wait.
    pub(super) fn wait_for(self, event: &Event, current: &Current) -> Result<()> {
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: both are alive during the call, and CUDA lets the event be destroyed after it.
        unsafe { (current.api().cuStreamWaitEvent)(self.raw(), event.raw, flags as u32) }
            .or_fail("cuStreamWaitEvent failed")
    }

    /// Whether all that was queued is done.
    pub(crate) fn is_idle(self, current: &Current) -> Result<bool> {
        // SAFETY: the stream is alive by this type's rule.
        unsafe { (current.api().cuStreamQuery)(self.raw()) }.is_done()
    }

    /// Nothing can interrupt this, so it is not for a stream on which NCCL runs.
    pub(super) fn synchronize(self, current: &Current) -> Result<()> {
        // SAFETY: the stream is alive by this type's rule.
        unsafe { (current.api().cuStreamSynchronize)(self.raw()) }.or_fail("work on the GPU failed")
    }
}

/// A stream of ours. It does not take turns with the default stream, so it overlaps with compute.
pub(crate) struct OwnStream {
    stream: Stream,
    context: Context,
}

impl OwnStream {
    pub(crate) fn new(current: &Current) -> Result<Self> {
        let (flags, mut raw) = (sys::CUstream_flags::CU_STREAM_NON_BLOCKING, ptr::null_mut());
        // SAFETY: the driver writes one handle.
        unsafe { (current.api().cuStreamCreate)(&raw mut raw, flags as u32) }
            .or_fail("cuStreamCreate failed")?;
        Ok(Self {
            stream: Stream(raw.expose_provenance()),
            context: current.context,
        })
    }

    /// For use while `self` lives.
    pub(crate) fn get(&self) -> Stream {
        self.stream
    }
}

impl Drop for OwnStream {
    fn drop(&mut self) {
        if let Ok(_current) = self.context.enter() {
            // SAFETY: `new` made the stream, and CUDA lets what is still queued on it finish.
            let _ = unsafe { (self.context.api.cuStreamDestroy_v2)(self.stream.raw()) };
        }
    }
}

/// A point in a stream.
pub(crate) struct Event {
    raw: sys::CUevent,
    context: Context,
}

// SAFETY: an event belongs to its context, not to a thread.
unsafe impl Send for Event {}
// SAFETY: it is recorded once, before it is shared, and after that only waited for.
unsafe impl Sync for Event {}

impl Event {
    pub(crate) fn has_happened(&self, _: &Current) -> Result<bool> {
        // SAFETY: the event lives until `self` is dropped.
        unsafe { (self.context.api.cuEventQuery)(self.raw) }.is_done()
    }

    pub(super) fn synchronize(&self, _: &Current) -> Result<()> {
        // SAFETY: the event lives until `self` is dropped.
        unsafe { (self.context.api.cuEventSynchronize)(self.raw) }.or_fail("work on the GPU failed")
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Ok(_current) = self.context.enter() {
            // SAFETY: `record` made the event, and CUDA lets one be destroyed before it has happened.
            let _ = unsafe { (self.context.api.cuEventDestroy_v2)(self.raw) };
        }
    }
}
