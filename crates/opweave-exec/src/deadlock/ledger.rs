//! Which of this rank's threads each run is with, and what those threads wait for.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::{Awaited, Stuck, What};
use crate::board::Status;
use crate::engine::Tag;
use crate::lock;

/// So many runs are remembered after their end, in case another rank asks for their times.
const REMEMBERED: u64 = 64;

#[derive(Default)]
pub(crate) struct Ledger(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    seats: BTreeMap<u64, Arc<Seat>>,
    /// The latest run, and the thread that started it, which is taken to start the next as well.
    latest: (u64, u64),
    /// By thread.
    waits: HashMap<u64, Stuck>,
    waits_so_far: u64,
}

/// This rank's place in one run.
#[derive(Default)]
pub(crate) struct Seat {
    /// The thread that used the run last, which is taken to use it next as well.
    thread: AtomicU64,
    /// In how many gatherings this rank has begun to send.
    pub(crate) letters: AtomicU64,
}

impl Seat {
    /// Says that the run is now with the calling thread.
    #[inline]
    pub(crate) fn take(&self) {
        self.thread.store(this_thread(), Relaxed);
    }
}

impl Ledger {
    pub(crate) fn seat(&self, run: u64) -> Arc<Seat> {
        let seat = Arc::<Seat>::default();
        seat.take();
        let mut entries = lock(&self.0);
        let kept =
            |&number: &u64, seat: &mut _| Arc::strong_count(seat) > 1 || number + REMEMBERED > run;
        entries.seats.retain(kept);
        entries.seats.insert(run, Arc::clone(&seat));
        entries.latest = entries.latest.max((run, this_thread()));
        seat
    }

    pub(super) fn enter(&self, rank: usize, awaited: Awaited) -> Stuck {
        let mut entries = lock(&self.0);
        entries.waits_so_far += 1;
        let stuck = Stuck {
            rank,
            number: entries.waits_so_far,
            awaited,
        };
        entries.waits.insert(this_thread(), stuck);
        stuck
    }

    pub(super) fn leave(&self) {
        lock(&self.0).waits.remove(&this_thread());
    }

    /// The wait of the thread that has yet to send what `question` names, if there is such a wait.
    pub(crate) fn answer(
        &self,
        run: u64,
        question: &[u8],
        actors: &[Arc<Status>],
    ) -> Option<Vec<u8>> {
        let what = serde_json::from_slice(question).ok()?;
        // While this is held no waiting thread goes on, so what it has sent stays as it is.
        let entries = lock(&self.0);
        let thread = match entries.seats.get(&run) {
            Some(seat) => {
                let unsent = match what {
                    What::Letter(nth) => seat.letters.load(Relaxed) <= nth,
                    What::Message { execution, to, tag } => {
                        let actor = actors.iter().find(|actor| actor.program.stage.run == run)?;
                        !actor.has_sent(execution, to, Tag(tag))
                    }
                };
                unsent.then(|| seat.thread.load(Relaxed))?
            }
            None => (run > entries.latest.0).then_some(entries.latest.1)?,
        };
        serde_json::to_vec(entries.waits.get(&thread)?).ok()
    }
}

/// A number from 1. `thread::current` would show in the time of a round trip.
#[inline]
fn this_thread() -> u64 {
    static THREADS: AtomicU64 = AtomicU64::new(1);
    thread_local!(static NUMBER: u64 = THREADS.fetch_add(1, Relaxed));
    NUMBER.with(|&number| number)
}
