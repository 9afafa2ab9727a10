//! The checker. It shares no logic with the planner, so that a fault in one shows in the other.

mod hang;
mod holding;
mod memory;
mod play;
mod rules;

use std::sync::Arc;

pub use self::holding::Holding;
use crate::{Error, Plan, Schedule, Timing};

/// Checks any schedule, and works out its makespan and memory.
///
/// The check is exact. Whether an operation can end depends only on how far the other actors have
/// come, never on the clock, so one playback decides for every possible timing.
///
/// # Errors
///
/// The first fault, told by task and actor. [`ErrorKind`](crate::ErrorKind) lists the kinds.
pub fn check(schedule: Schedule) -> Result<Plan, Error> {
    let readers = rules::Readers::of(schedule.graph());
    rules::check_ops(&schedule, &readers)?;
    let makespan = play::play(&schedule, &readers, |_, _| ())
        .map_err(|stuck| hang::explain(&schedule, &stuck))?;
    let peak_memory = memory::check(&schedule)?;
    Ok(Plan(Arc::new(Checked {
        schedule,
        makespan,
        peak_memory,
        _made_here: (),
    })))
}

/// What a [`Plan`] holds.
pub(crate) struct Checked {
    pub(crate) schedule: Schedule,
    pub(crate) makespan: f64,
    pub(crate) peak_memory: Vec<f64>,
    /// Keeps every other module from making one.
    _made_here: (),
}

/// Plays a schedule that has passed the check.
pub(crate) fn timing(schedule: &Schedule) -> Timing {
    let readers = rules::Readers::of(schedule.graph());
    let mut timing = Timing::new(schedule.graph());
    let played = play::play(schedule, &readers, |actor, span| timing.push(actor, span));
    debug_assert!(played.is_ok());
    timing
}
