//! A loaded NCCL, and those of its calls that need no communicator.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::{fmt, ptr};

use super::api::{self, Api, Code};
use opweave_tensor::{Error, Result};

/// Earlier releases keep a non-blocking call's state in its thread's own storage. They crash when
/// that thread makes a second communicator, or another thread polls or closes the first.
const OLDEST: Version = Version(22_700);
/// How NCCL says that two ranks share a GPU: up to 2.29, and since.
const SHARED_GPU: [&str; 2] = ["Duplicate GPU", "Multiple Ranks are using the same GPU"];

/// What the members of a new communicator need to find each other.
pub(crate) type Id = [u8; size_of::<api::ncclUniqueId>()];

/// As `NCCL_VERSION_CODE`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version(pub(crate) i32);

/// Never unloaded, since NCCL has threads of its own.
#[derive(Clone, Copy)]
pub(crate) struct Library {
    pub(super) api: &'static Api,
    pub(crate) version: Version,
}

impl Library {
    /// Fails with the reason why `library` will not do.
    pub(super) fn new(library: libloading::Library) -> Result<Self, String> {
        let api = Api::new(library)
            .map_err(|name| format!("it lacks {name}, so it is not NCCL {OLDEST} or later"))?;
        let mut version = Version(0);
        // SAFETY: NCCL writes one integer.
        unsafe { (api.ncclGetVersion)(&raw mut version.0) };
        if version < OLDEST {
            return Err(format!(
                "it is NCCL {version}, but {OLDEST} or later is needed"
            ));
        }
        Ok(Self {
            api: Box::leak(Box::new(api)),
            version,
        })
    }

    pub(crate) fn new_id(self) -> Result<Id> {
        let mut id = api::ncclUniqueId { internal: [0; _] };
        // SAFETY: NCCL fills the struct.
        self.check("ncclGetUniqueId", unsafe {
            (self.api.ncclGetUniqueId)(&raw mut id)
        })?;
        Ok(id.internal.map(|byte| byte.to_ne_bytes()[0]))
    }

    /// Makes the calls of `body` one group, which is ended whatever becomes of them.
    pub(super) fn group(self, body: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: this only counts, for this thread, how deep in groups it is.
        self.check("ncclGroupStart", unsafe { (self.api.ncclGroupStart)() })?;
        let outcome = body();
        // SAFETY: the group was started above, on this thread.
        let ended = unsafe { (self.api.ncclGroupEnd)() };
        outcome.and_then(|()| self.check("ncclGroupEnd", ended))
    }

    /// Passes "in progress" too: the caller has to poll for the end of that.
    pub(super) fn check(self, what: &str, code: Code) -> Result<()> {
        if matches!(code, api::SUCCESS | api::IN_PROGRESS) {
            return Ok(());
        }
        // SAFETY: NCCL has a static C string for every code, known or not.
        let meaning = unsafe { text((self.api.ncclGetErrorString)(code)) };
        // SAFETY: NCCL ignores the communicator, and returns a static buffer that ends in a zero.
        let warning = unsafe { text((self.api.ncclGetLastError)(ptr::null_mut())) };
        let mut message = format!("{what} failed: {meaning}");
        if !warning.is_empty() {
            message += &format!("; NCCL's last warning was: {warning}");
        }
        if SHARED_GPU.iter().any(|words| warning.contains(words)) {
            let hint = "NCCL needs a GPU for each rank, as with `opweave run --gpus 1`";
            return Err(Error::usage(message).with_hint(hint));
        }
        Err(Error::usage(message))
    }
}

/// # Safety
///
/// `pointer` is null or a C string.
unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: it is not null, so by the caller's promise it is a C string.
    unsafe { CStr::from_ptr(pointer) }
        .to_string_lossy()
        .trim()
        .to_owned()
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Up to 2.8, the minor number had one digit.
        let major = if self.0 < 10_000 { 1_000 } else { 10_000 };
        write!(
            f,
            "{}.{}.{}",
            self.0 / major,
            self.0 % major / 100,
            self.0 % 100
        )
    }
}
