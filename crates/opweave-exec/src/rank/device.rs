//! The communicator that a rank's runs share, and which run may use it.
//!
//! Transfers on the device match by their order alone. A plan orders its own, but nothing orders
//! those of two runs that are under way at once. So a run holds a [`Turn`] for a whole execution.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use opweave_tensor::{BoxError, Error, Result};
use opweave_transport::device::{Communicator, DeviceTransport};
use parking_lot::Mutex;

pub(crate) struct Device {
    pub(crate) communicator: Mutex<Box<dyn Communicator>>,
    /// Each run that is under way, and the thread of its task while it is in one. There are several
    /// only where a task of one steps the next, which keeps them in order.
    turns: Mutex<Vec<(u64, Option<ThreadId>)>>,
}

/// One run's right to the communicator, until this is dropped.
pub(crate) struct Turn {
    device: Arc<Device>,
    run: u64,
}

impl Device {
    pub(super) fn open(transport: &dyn DeviceTransport) -> Arc<Self> {
        Arc::new(Self {
            communicator: Mutex::new(transport.open()),
            turns: Mutex::default(),
        })
    }

    /// Waiting for the turn could hang, since another rank may have given it to the other run.
    pub(crate) fn take_turn(self: &Arc<Self>, run: u64) -> Result<Turn> {
        let (mut turns, me) = (self.turns.lock(), Some(thread::current().id()));
        if turns.last().is_some_and(|&(_, thread)| thread != me) {
            let error = Error::usage("another plan that uses NCCL is under way on this rank");
            return Err(error.with_hint(
                "NCCL needs one order of all transfers, so finish that plan's step, \
                 or close it if it is driven",
            ));
        }
        turns.push((run, None));
        let device = Arc::clone(self);
        Ok(Turn { device, run })
    }

    /// Not while another run is inside a call, which may be far up this thread's own stack.
    pub(crate) fn trim(&self) {
        if let Some(mut communicator) = self.communicator.try_lock() {
            communicator.trim();
        }
    }
}

impl Turn {
    pub(crate) fn call<T>(
        &self,
        call: impl FnOnce(&mut dyn Communicator) -> Result<T, BoxError>,
    ) -> Result<T, BoxError> {
        if self.device.turns.lock().last() != Some(&(self.run, None)) {
            return Err("a task has left a step of another plan waiting".into());
        }
        call(&mut **self.device.communicator.lock())
    }

    /// Says whether this thread is now in one of the run's tasks.
    pub(crate) fn set_in_task(&self, in_task: bool) {
        let mut turns = self.device.turns.lock();
        for (_, thread) in turns.iter_mut().filter(|(run, _)| *run == self.run) {
            *thread = in_task.then(|| thread::current().id());
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.device.turns.lock().retain(|&(run, _)| run != self.run);
    }
}
