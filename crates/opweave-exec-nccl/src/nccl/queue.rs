//! The work that NCCL has been given, and that the host has not seen to end.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use opweave_tensor::{BoxError, Error, Result, Tensor};
use opweave_transport::Cancel;
use parking_lot::Mutex;

use super::comms::Comms;
use super::library::Library;
use crate::gpu::{Current, Event, OwnStream};
use crate::poll;

/// What the actor and the watchdog share.
pub(super) struct Queue {
    pub(super) comms: Comms,
    pub(super) stream: OwnStream,
    /// Oldest first. CUDA may wait for the GPU in any call, so none is made under this lock.
    entries: Mutex<VecDeque<Entry>>,
}

pub(super) struct Entry {
    comm: usize,
    /// What the stream reads or writes.
    _tensors: Vec<Tensor>,
    /// `None` until NCCL has queued the work.
    pub(super) end: Option<Arc<Event>>,
    /// Since when the actor has not been waiting for it, and how long that may go on.
    pub(super) limit: Option<(Instant, Duration)>,
}

impl Queue {
    pub(super) fn new(library: Library, current: &Current) -> Result<Self> {
        Ok(Self {
            comms: Comms::new(library),
            stream: OwnStream::new(current)?,
            entries: Mutex::default(),
        })
    }

    /// Keeps `tensors` until the work that is about to be launched has ended.
    pub(super) fn push(&self, comm: usize, tensors: Vec<Tensor>) {
        self.entries.lock().push_back(Entry {
            comm,
            _tensors: tensors,
            end: None,
            limit: None,
        });
    }

    pub(super) fn change_newest(&self, change: impl FnOnce(&mut Entry)) {
        self.entries.lock().back_mut().map(change);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.lock().is_empty()
    }

    /// Lets go of what has ended, and waits until at most `bound` entries are left.
    pub(super) fn shorten(
        &self,
        bound: usize,
        current: &Current,
        cancel: Cancel<'_>,
    ) -> Result<(), BoxError> {
        poll::until(cancel, || {
            while self.pop_if_done(current)? {}
            Ok(self.entries.lock().len() <= bound)
        })
    }

    /// Fails if NCCL reports an error, or some work is past its limit.
    pub(super) fn check(&self, current: &Current) -> Result<()> {
        let view = |entry: &Entry| (entry.comm, entry.end.clone(), entry.limit);
        let entries = Vec::from_iter(self.entries.lock().iter().map(view));
        for (comm, end, limit) in entries {
            self.comms.is_ready(comm, "a transfer")?;
            // CUDA is asked only this late, since it may not answer while the actor is stuck in it.
            if let Some((end, (since, limit))) = end.zip(limit)
                && since.elapsed() > limit
                && !end.has_happened(current)?
            {
                let message = format_args!("a transfer did not finish within {limit:?}");
                return Err(Error::lost(message));
            }
        }
        Ok(())
    }

    /// After an abort, lets go of everything once the kernels have given up.
    pub(super) fn clear(&self, current: &Current, cancel: Cancel<'_>) {
        if poll::until(cancel, || self.stream.get().is_idle(current)).is_ok() {
            let entries = mem::take(&mut *self.entries.lock());
            drop(entries);
        }
    }

    fn pop_if_done(&self, current: &Current) -> Result<bool> {
        let view = |entry: &Entry| (entry.comm, entry.end.clone());
        let Some((comm, end)) = self.entries.lock().front().map(view) else {
            return Ok(false);
        };
        // In this order, since a kernel that gives up ends too.
        let is_done = end.map_or(Ok(false), |end| end.has_happened(current))?;
        self.comms.is_ready(comm, "a transfer")?;
        let done = self.entries.lock().pop_front_if(|_| is_done);
        Ok(done.is_some())
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // The stream was never seen to end, and a kernel may still use this memory.
        mem::forget(mem::take(self.entries.get_mut()));
    }
}
