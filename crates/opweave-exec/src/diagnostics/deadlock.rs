//! Finds ranks that wait for each other in different plans.
//!
//! One plan cannot deadlock, but ranks that start or step their plans in different orders can. So a
//! thread looks at this rank's waits. For one that has lasted a while, it asks the peer whether the
//! thread that is to send the message is itself waiting, and for what. It follows those answers from
//! rank to rank. If they lead in a circle twice over, through the very same waits, there was a
//! moment when all were stuck.
//!
//! Only waits without a timeout take part, since any other ends by itself. Those of a driven run do
//! not: its caller may be on any thread, so nothing can be said of when it goes on.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use opweave_meet::Meeting;
use opweave_tensor::Error;

use super::{Registry, Watcher};
use crate::control::{Awaited, Blocked, Message, What};

/// How often the waits are looked at.
const TICK: Duration = Duration::from_millis(500);
/// In ticks: a wait is first followed at this age, and then ever more rarely up to this pause.
const FIRST_AGE: u32 = 4;
const LONGEST_PAUSE: u32 = 32;
/// Leaving the job waits for the thread, so a slow response is left to the next time.
const RESPONSE_TIMEOUT: Duration = Duration::from_millis(250);

pub(crate) fn detect(meeting: Arc<Meeting>, registry: Arc<Registry>) -> io::Result<Watcher> {
    let mut ages = HashMap::<Blocked, u32>::new();
    Watcher::start("opweave-waits", TICK, move || {
        if meeting.check().is_err() {
            return false;
        }
        let aged = |wait| (wait, ages.get(&wait).map_or(0, |age| age + 1));
        ages = registry.waits().into_iter().map(aged).collect();
        for (&wait, &age) in &ages {
            if age >= FIRST_AGE && (age.is_power_of_two() || age % LONGEST_PAUSE == 0) {
                abort_if_endless(&meeting, wait);
            }
        }
        true
    })
}

fn abort_if_endless(meeting: &Meeting, wait: Blocked) {
    if let Some(chain) = follow(meeting, wait)
        && follow(meeting, wait).as_ref() == Some(&chain)
    {
        let waits: String = chain.into_iter().map(describe).collect();
        let error = Error::lost(format_args!(
            "the ranks wait for each other (plans count from 1, in the order started):{waits}"
        ));
        let hint = "every rank must make the same calls, in the same order";
        meeting.abort(wait.awaited.from, error.with_hint(hint));
    }
}

/// `first` and the waits that it depends on, if they lead in a circle.
fn follow(meeting: &Meeting, first: Blocked) -> Option<Vec<Blocked>> {
    let blocker = |Blocked { awaited, .. }| {
        let request = Message::GetBlocker(awaited);
        match request
            .ask(meeting, &[awaited.from], RESPONSE_TIMEOUT)
            .pop()??
        {
            Message::Blocker(wait) => Some(wait),
            _ => None,
        }
    };
    let (mut chain, mut next) = (vec![first], blocker(first)?);
    // Every circle passes somewhere from one plan to another, or between a plan's steps and its
    // gathers. Only a wait at such a place follows it, so that one slow task does not set all ranks
    // asking each other.
    let phase = |Blocked { awaited, .. }| (awaited.run, mem::discriminant(&awaited.what));
    if phase(next) == phase(first) {
        return None;
    }
    while !chain.contains(&next) {
        // Ranks that are at work can give new answers for ever.
        if chain.len() > 2 * meeting.size() {
            return None;
        }
        chain.push(next);
        next = blocker(next)?;
    }
    Some(chain)
}

fn describe(Blocked { rank, awaited }: Blocked) -> String {
    let Awaited { from, run, what } = awaited;
    let doing = match what {
        What::Gather(0) => format!("is starting plan {run}"),
        What::Gather(_) => format!("is gathering the times of plan {run}"),
        What::Message { execution, .. } => format!("is in execution {execution} of plan {run}"),
    };
    format!("\n  rank {rank} {doing}, and waits for rank {from}")
}
