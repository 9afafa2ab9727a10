//! Messages between ranks about one run, outside its lanes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use opweave_meet::Meeting;

use crate::deadlock::{Awaited, Seat, Stall, What};
use crate::error::{Error, ErrorKind, Result};
use crate::job::Job;
use crate::watch::{Cancel, Limits, Watch};

/// Both ends go through the same exchanges in the same order, so the run's number is topic enough.
pub(crate) struct Post<'a> {
    pub(crate) job: &'a Job,
    pub(crate) run: u64,
    pub(crate) seat: &'a Arc<Seat>,
    pub(crate) timeout: Option<Duration>,
}

impl Post<'_> {
    pub(crate) fn meeting(&self) -> &Meeting {
        self.job.meeting()
    }

    pub(crate) fn watch(&self) -> Watch {
        self.job.watch()
    }

    pub(crate) fn cancel(&self) -> Cancel<'_> {
        Cancel::new(self.job, self.run, Limits::user(self.timeout))
    }

    pub(crate) fn send(&self, to: usize, letter: &[u8]) -> Result<()> {
        Ok(self.meeting().send(to, self.run, letter)?)
    }

    pub(crate) fn receive(&self, from: usize) -> Result<Vec<u8>> {
        self.wait(|slice| Ok(self.meeting().receive(from, self.run, slice)?))
    }

    pub(crate) fn wait<T>(
        &self,
        mut attempt: impl FnMut(Duration) -> Result<Option<T>>,
    ) -> Result<T> {
        let cancel = self.cancel();
        loop {
            match attempt(cancel.slice())? {
                Some(found) => return Ok(found),
                None => cancel.check()?,
            }
        }
    }

    /// Every rank's letter, by way of rank 0.
    pub(crate) fn gather(&self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        let size = self.meeting().size();
        self.seat.take();
        let nth = self.seat.letters.load(Relaxed);
        if self.meeting().rank() != 0 {
            self.seat.letters.store(nth + 1, Relaxed);
            self.send(0, mine)?;
            let letters = unbundle(&self.collect(0, nth)?).filter(|letters| letters.len() == size);
            return letters.ok_or_else(|| {
                Error::new(ErrorKind::Lost, "rank 0 sent a letter that makes no sense")
            });
        }
        let mut letters = vec![mine.to_vec()];
        for rank in 1..size {
            letters.push(self.collect(rank, nth)?);
        }
        self.seat.letters.store(nth + 1, Relaxed);
        let mut bundle = Vec::new();
        for letter in &letters {
            bundle.extend((letter.len() as u32).to_le_bytes());
            bundle.extend(letter);
        }
        (1..size).try_for_each(|rank| self.send(rank, &bundle))?;
        Ok(letters)
    }

    /// The letter of the run's `nth` gathering, which rank `from` may never come to.
    fn collect(&self, from: usize, nth: u64) -> Result<Vec<u8>> {
        let (run, what) = (self.run, What::Letter(nth));
        let stall = || Stall::new(self.job, Awaited { from, run, what });
        let mut stall = self.timeout.is_none().then(stall);
        self.wait(|slice| {
            stall.as_mut().map_or(Ok(()), Stall::check)?;
            Ok(self.meeting().receive(from, run, slice)?)
        })
    }

    /// Ends the job because of `error`: an exchange that one rank breaks off cannot be taken up again.
    pub(crate) fn give_up(&self, doing: &str, error: Error) -> Error {
        let me = self.meeting().rank();
        if error.kind() == ErrorKind::Closed {
            self.job.let_the_cause_go_first();
        }
        if let Err(earlier) = self.meeting().check() {
            return earlier.into();
        }
        let message = format_args!("rank {me} could not {doing}: {error}");
        let raised = self.meeting().raise(error.rank().unwrap_or(me), message);
        if error.is_pause() {
            error
        } else {
            raised.into()
        }
    }
}

fn unbundle(mut bundle: &[u8]) -> Option<Vec<Vec<u8>>> {
    let mut letters = Vec::new();
    while let Some((length, rest)) = bundle.split_first_chunk() {
        let (letter, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        letters.push(letter.to_vec());
        bundle = rest;
    }
    Some(letters)
}
