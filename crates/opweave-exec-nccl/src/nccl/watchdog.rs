//! The thread that ends a session: when told to, and by itself when the job is over.
//!
//! An actor that runs ahead may be stuck in any call of CUDA's, behind a transfer whose peer is
//! gone. Only an abort frees it. And destroying a communicator waits for its other members, while
//! aborting one can hang: neither may hold up the caller, or the error that it is about to get.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use opweave_tensor::{Error, ErrorKind, Result};
use opweave_transport::{Meeting, SLICE};

use super::queue::Queue;
use crate::gpu::{Current, Gpu};
use crate::poll;

/// How long an abort waits for the other ranks to hear that the job is over.
const NEWS: Duration = Duration::from_secs(2);

/// Dropping it aborts the session, unless that has been closed, and waits for the end: a session
/// that is cut short by the end of the process may not have sent its last bytes.
pub(super) struct Watchdog {
    /// A message means to close, and hanging up without one to abort.
    orders: Option<Sender<()>>,
    thread: Option<JoinHandle<()>>,
    timeout: Duration,
}

struct Watch {
    queue: Arc<Queue>,
    orders: Receiver<()>,
    timeout: Duration,
}

impl Watchdog {
    /// `timeout` is for closing or aborting.
    pub(super) fn start(
        queue: &Arc<Queue>,
        gpu: Gpu,
        meeting: Option<Arc<Meeting>>,
        timeout: Duration,
    ) -> Result<Self> {
        let (sender, orders) = mpsc::channel();
        let watch = Watch {
            queue: Arc::clone(queue),
            orders,
            timeout,
        };
        let run = move || {
            if let Ok(current) = gpu.enter() {
                watch.run(meeting, &current);
                let _ = gpu.trim(&current);
            }
        };
        let thread = thread::Builder::new().name("opweave-nccl".to_owned());
        let thread = thread.spawn(run).map_err(|cause| {
            Error::caused_by(ErrorKind::Lost, cause).context("cannot start a thread")
        })?;
        Ok(Self {
            orders: Some(sender),
            thread: Some(thread),
            timeout,
        })
    }

    pub(super) fn close(&mut self) {
        self.orders.take().map(|orders| orders.send(()));
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.orders = None;
        let has_ended = || Ok(self.thread.iter().all(JoinHandle::is_finished));
        if poll::until(&poll::within(self.timeout), has_ended).is_ok() {
            self.thread.take().map(JoinHandle::join);
        }
    }
}

impl Watch {
    fn run(self, meeting: Option<Arc<Meeting>>, current: &Current) {
        let Self { queue, .. } = &self;
        let outcome = self.until_the_end(meeting.as_deref(), current);
        if let Err(why) = &outcome {
            queue.comms.stop(why.clone());
            // The kernels that are still queued will pass on garbage. No rank may take it for a result.
            if let Some(meeting) = meeting.as_ref().filter(|_| !queue.is_empty()) {
                let mut ranks = Vec::from_iter(0..meeting.size());
                // The one that is blamed may be silent, and must not use up the others' time.
                ranks.sort_by_key(|&rank| Some(rank) == why.rank());
                // One that responds knows that the job is over.
                meeting.ask(&ranks, &[], NEWS);
            }
        }
        // The other ranks may be waiting for this one's goodbye.
        drop(meeting);
        let cancel = poll::within(self.timeout);
        let close = || {
            queue.shorten(0, current, &cancel)?;
            queue.comms.close(&cancel)
        };
        if outcome.is_err() || close().is_err() {
            queue.comms.abort();
            // Until it hangs up, the actor may be using the stream.
            while self.orders.recv().is_ok() {}
            queue.clear(current, &poll::within(self.timeout));
        }
    }

    /// Fails unless the session is to be closed in good order.
    fn until_the_end(&self, meeting: Option<&Meeting>, current: &Current) -> Result<()> {
        loop {
            match self.orders.recv_timeout(SLICE) {
                Ok(()) => return Ok(()),
                Err(RecvTimeoutError::Disconnected) => {
                    meeting.map_or(Ok(()), Meeting::check)?;
                    return Err(Error::lost("NCCL was given up"));
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
            if let Some(meeting) = meeting {
                meeting.check()?;
                self.queue.check(current).map_err(|cause| {
                    let me = meeting.rank();
                    // NCCL often notices a dead peer before the meeting does, but cannot say which.
                    meeting
                        .abort_after_grace(me, cause.context(format!("NCCL failed on rank {me}")))
                })?;
            }
        }
    }
}
