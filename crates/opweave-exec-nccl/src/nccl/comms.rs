//! One rank's communicators, which the actor and the watchdog use in turn.
//!
//! The lock is held only for calls that do not wait for the GPU. So the watchdog can take the
//! communicators away wherever the actor is stuck.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int};
use std::{mem, ptr};

use opweave_tensor::{BoxError, Error, Result};
use opweave_transport::Cancel;
use parking_lot::Mutex;

use super::api::{self, ncclComm_t};
use super::call::Call;
use super::library::{Id, Library};
use crate::gpu::{Current, Stream};
use crate::poll;

pub(super) struct Comms {
    library: Library,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    all: Vec<Comm>,
    /// After the first, NCCL allows nothing but an abort.
    failure: Option<Error>,
}

struct Comm(ncclComm_t);

// SAFETY: NCCL lets a communicator move between threads, as long as only one uses it at a time.
unsafe impl Send for Comm {}

impl Comms {
    pub(super) fn new(library: Library) -> Self {
        let state = Mutex::default();
        Self { library, state }
    }

    /// Begins to be member `me` of `members` on the current GPU. Returns the communicator's number.
    pub(super) fn join(&self, id: Id, me: usize, members: usize, _: &Current) -> Result<usize> {
        let id = api::ncclUniqueId {
            internal: id.map(|byte| c_char::from_ne_bytes([byte])),
        };
        self.with(|all| {
            let (mut raw, mut config) = (ptr::null_mut(), api::config());
            // SAFETY: NCCL writes the handle and copies the id and the config before it returns,
            // also when the rest goes on in its own thread.
            let code = unsafe {
                (self.library.api.ncclCommInitRankConfig)(
                    &raw mut raw,
                    members as c_int,
                    id,
                    me as c_int,
                    &raw mut config,
                )
            };
            // One that has failed has to be aborted too.
            all.extend((!raw.is_null()).then_some(Comm(raw)));
            self.library.check("ncclCommInitRankConfig", code)?;
            match raw.is_null() {
                true => Err(Error::usage("NCCL gave no communicator")),
                false => Ok(all.len() - 1),
            }
        })
    }

    /// Hands `calls` to NCCL's own thread, as one group. They are queued once `comm` is ready.
    ///
    /// # Safety
    ///
    /// `comm` is ready, and the calls' memory stays allocated until `stream` has passed them.
    pub(super) unsafe fn launch(&self, comm: usize, calls: &[Call], stream: Stream) -> Result<()> {
        self.with(|all| {
            // SAFETY: the communicator is on the list, so it is alive. The caller promises the rest.
            let make =
                |call: &Call| unsafe { call.make(self.library, all[comm].0, stream.raw().cast()) };
            self.library.group(|| calls.iter().try_for_each(make))
        })
    }

    /// Whether NCCL's own thread has finished the last call. Fails if anything has gone wrong in `comm`.
    pub(super) fn is_ready(&self, comm: usize, doing: &str) -> Result<bool> {
        self.with(|all| {
            let mut state = api::SUCCESS;
            // SAFETY: the communicator is on the list, so it is alive. NCCL writes one code.
            let code =
                unsafe { (self.library.api.ncclCommGetAsyncError)(all[comm].0, &raw mut state) };
            self.library.check(doing, code)?;
            self.library.check(doing, state)?;
            Ok(state == api::SUCCESS)
        })
    }

    /// Makes every later call fail with `why`, unless one has failed before.
    pub(super) fn stop(&self, why: Error) {
        self.state.lock().failure.get_or_insert(why);
    }

    /// Ends them in good order, once their work is done. NCCL may block for as long as it likes.
    pub(super) fn close(&self, cancel: Cancel<'_>) -> Result<(), BoxError> {
        let (library, count) = (self.library, self.with(|all| Ok(all.len()))?);
        // This also sends what NCCL still holds in buffers of its own.
        for comm in 0..count {
            self.with(|all| {
                // SAFETY: the communicator is alive, ready, and finalized only here.
                let code = unsafe { (library.api.ncclCommFinalize)(all[comm].0) };
                library.check("ncclCommFinalize", code)
            })?;
            poll::until(cancel, || self.is_ready(comm, "closing NCCL"))?;
        }
        self.stop(Error::usage("NCCL is closed"));
        // Destroying can wait for the other members, so all go in the order in which they were made.
        for comm in self.take() {
            // SAFETY: the communicator is finalized, and off the list, so it is not used again.
            unsafe { (library.api.ncclCommDestroy)(comm.0) };
        }
        Ok(())
    }

    /// Makes their kernels give up. NCCL may block for as long as it likes.
    pub(super) fn abort(&self) {
        self.stop(Error::usage("NCCL has been aborted"));
        let all = self.take();
        // As one group, since freeing one communicator waits for the kernels of all others.
        let _ = self.library.group(|| {
            for comm in all {
                // SAFETY: the communicator is off the list, so no other thread uses it, now or later.
                unsafe { (self.library.api.ncclCommAbort)(comm.0) };
            }
            Ok(())
        });
    }

    fn take(&self) -> Vec<Comm> {
        mem::take(&mut self.state.lock().all)
    }

    fn with<T>(&self, call: impl FnOnce(&mut Vec<Comm>) -> Result<T>) -> Result<T> {
        let State { all, failure } = &mut *self.state.lock();
        match failure {
            Some(failure) => Err(failure.clone()),
            None => call(all).inspect_err(|error| *failure = Some(error.clone())),
        }
    }
}
