//! Lanes between threads of one process, which hand tensors over without copying them.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use super::spin::Spin;
use super::{Opened, Received, Receiver, Sender, Transport, Wiring};
use crate::error::Result;
use crate::lock;
use crate::tensor::{Tensor, Value};

/// The name of every lane within a process.
pub(crate) const THREAD: &str = "thread";

/// The transport of ranks that are threads. They all share one.
#[derive(Default)]
pub(crate) struct Threads {
    /// Lanes that only one end has opened yet, by run and lane.
    half_open: Mutex<HashMap<(u64, u64), Arc<Queue>>>,
}

impl Transport for Threads {
    fn name(&self) -> &'static str {
        THREAD
    }

    fn open(&self, wiring: &Wiring<'_>) -> Result<Opened> {
        let mut opened = Opened::default();
        let mut half_open = lock(&self.half_open);
        for lane in wiring.lanes() {
            let key = (wiring.run(), lane.id());
            let queue = half_open
                .remove(&key)
                .unwrap_or_else(|| Arc::clone(half_open.entry(key).or_default()));
            if lane.is_outgoing() {
                opened.sender(lane, Writer(queue));
            } else {
                opened.receiver(lane, Reader(queue, Spin::default()));
            }
        }
        Ok(opened)
    }
}

/// Both ends of a lane within one rank.
pub(crate) fn queue() -> (Box<dyn Sender>, Box<dyn Receiver>) {
    let queue = Arc::<Queue>::default();
    (
        Box::new(Writer(Arc::clone(&queue))),
        Box::new(Reader(queue, Spin::default())),
    )
}

#[derive(Default)]
struct Queue {
    state: Mutex<State>,
    changed: Condvar,
    /// A hint that the reader can spin on without the lock.
    stirred: AtomicBool,
}

#[derive(Default)]
struct State {
    messages: VecDeque<(u64, Value)>,
    closed: bool,
    reader_sleeps: bool,
    reader_gone: bool,
}

struct Writer(Arc<Queue>);

struct Reader(Arc<Queue>, Spin);

impl Writer {
    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.0.state);
        if !state.reader_gone {
            change(&mut state);
        }
        let wake = std::mem::take(&mut state.reader_sleeps);
        drop(state);
        self.0.stirred.store(true, Relaxed);
        if wake {
            self.0.changed.notify_one();
        }
    }
}

impl Sender for Writer {
    fn send(&mut self, stamp: u64, tensors: &[Tensor]) -> Result<()> {
        let value = tensors.iter().cloned().collect();
        self.change(|state| state.messages.push_back((stamp, value)));
        Ok(())
    }

    fn close(&mut self) {
        self.change(|state| state.closed = true);
    }
}

impl Receiver for Reader {
    fn receive(&mut self, patience: Duration, value: &mut Value) -> Result<Received> {
        let Self(queue, spin) = self;
        if !patience.is_zero() {
            spin.until(|| queue.stirred.load(Relaxed));
        }
        let empty = |state: &mut State| {
            state.reader_sleeps = state.messages.is_empty() && !state.closed;
            state.reader_sleeps
        };
        let waited = queue
            .changed
            .wait_timeout_while(lock(&queue.state), patience, empty);
        let (mut state, _) = waited.unwrap_or_else(std::sync::PoisonError::into_inner);
        let message = state.messages.pop_front();
        queue
            .stirred
            .store(state.closed || !state.messages.is_empty(), Relaxed);
        Ok(match message {
            Some((stamp, tensors)) => {
                *value = tensors;
                Received::Message(stamp)
            }
            None if state.closed => Received::Closed,
            None => {
                spin.slept_in_vain();
                Received::Nothing
            }
        })
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        lock(&self.0.state).reader_gone = true;
    }
}
