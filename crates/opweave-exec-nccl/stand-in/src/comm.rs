//! A communicator, and how its calls in progress come to an end.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, CString};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use crate::device::{Mark, device};
use crate::kernel::{self, Call, Lane};
use crate::wire::{Failure, PEER_GONE, Wire};
use crate::{Fault, broken, require};

pub(crate) const SUCCESS: u32 = 0;
const IN_PROGRESS: u32 = 7;
/// How often a call is reported as in progress, however quick it is.
const SLOW_POLLS: u32 = 2;

pub(crate) static COMMS: Mutex<BTreeMap<usize, Arc<Mutex<Comm>>>> = Mutex::new(BTreeMap::new());
pub(crate) static WARNING: Mutex<&CStr> = Mutex::new(c"");

pub(crate) struct Comm {
    pub(crate) me: usize,
    pub(crate) members: usize,
    pub(crate) gpu: usize,
    pub(crate) wire: Arc<Wire>,
    pub(crate) connected: BTreeSet<Lane>,
    pub(crate) pending: Option<Pending>,
    /// The end of its last kernel.
    pub(crate) kernel: Option<Mark>,
    /// Whether the caller has been told of an error.
    pub(crate) failed: bool,
    pub(crate) finalized: bool,
    /// Whether it has the buffers for large collectives.
    pub(crate) is_grown: bool,
}

/// A call that is in progress.
pub(crate) struct Pending {
    pub(crate) polls: u32,
    pub(crate) thread: JoinHandle<()>,
    /// What to queue afterwards, and on which stream.
    pub(crate) launch: Option<(usize, Vec<Call>)>,
}

pub(crate) fn is_tidy() -> bool {
    COMMS.lock().unwrap().is_empty()
}

pub(crate) fn with<T>(handle: usize, body: impl FnOnce(&mut Comm) -> T) -> T {
    let comm = COMMS.lock().unwrap().get(&handle).cloned();
    let comm = comm
        .unwrap_or_else(|| broken("a communicator is not used after it is destroyed or aborted"));
    let mut comm = comm
        .try_lock()
        .unwrap_or_else(|_| broken("one thread at a time uses a communicator"));
    body(&mut comm)
}

pub(crate) fn remove(handle: usize) -> Comm {
    with(handle, |_| ());
    let comm = COMMS
        .lock()
        .unwrap()
        .remove(&handle)
        .and_then(Arc::into_inner);
    comm.unwrap_or_else(|| broken("one thread at a time uses a communicator"))
        .into_inner()
        .unwrap()
}

impl Comm {
    pub(crate) fn require_ready(&self) {
        require(
            self.pending.is_none(),
            "a communicator is not used while a call is in progress",
        );
        require(
            !self.failed,
            "after an error, a communicator is only aborted",
        );
    }

    pub(crate) fn start(
        &mut self,
        launch: Option<(usize, Vec<Call>)>,
        work: impl FnOnce(&Wire) -> Result<(), Failure> + Send + 'static,
    ) -> u32 {
        let wire = Arc::clone(&self.wire);
        let thread =
            thread::spawn(move || work(&wire).unwrap_or_else(|failure| fail(&wire, failure)));
        self.pending = Some(Pending {
            polls: 0,
            thread,
            launch,
        });
        IN_PROGRESS
    }

    pub(crate) fn poll(&mut self) -> u32 {
        let is_done = self.pending.as_mut().is_none_or(|pending| {
            pending.polls += 1;
            pending.polls > SLOW_POLLS && pending.thread.is_finished()
        });
        if let Some(&(code, warning)) = self.wire.failure.get() {
            *WARNING.lock().unwrap() = Box::leak(CString::new(warning).unwrap().into());
            self.failed = true;
            return code;
        }
        if !is_done {
            return IN_PROGRESS;
        }
        if let Some((stream, calls)) = self.pending.take().and_then(|pending| pending.launch) {
            let (wire, me, members) = (Arc::clone(&self.wire), self.me, self.members);
            let uses: Vec<_> = calls
                .iter()
                .flat_map(|call| call.uses(me, members))
                .collect();
            let mut device = device();
            device.reserve(stream, false);
            device.queue(stream, &uses, move |regions| {
                if kernel::run(&wire, &calls, regions, me, members).is_err() {
                    fail(&wire, PEER_GONE);
                    wire.wait_for_abort();
                }
            });
            self.kernel = Some(device.mark(stream));
        }
        SUCCESS
    }
}

fn fail(wire: &Wire, failure: Failure) {
    if Fault::Silence.is_on() {
        wire.wait_for_abort();
    }
    wire.failure.get_or_init(|| failure);
}
