//! What the states of an attempt's containers add up to.

use bollard::models::ContainerState;
use jiff::Timestamp;
use opweave_job::{Reason, Size};
use opweave_launch::backend::{Exit, Failure, Outcome, Progress};

/// One rank's container.
#[derive(Clone, Debug)]
pub(crate) enum Seen {
    Missing,
    Created,
    Running,
    Ended(End),
}

#[derive(Clone, Debug)]
pub(crate) struct End {
    at: Timestamp,
    failure: Option<Failure>,
}

impl End {
    /// `memory` is the container's limit, and `result` what its result file holds.
    pub(crate) fn of(
        rank: u32,
        state: &ContainerState,
        memory: Option<Size>,
        result: &[u8],
    ) -> Self {
        let code = state.exit_code.and_then(|code| i32::try_from(code).ok());
        let failure = match code {
            None => Some(lost(rank, "ended, and Docker does not say how")),
            // The flag alone may stand for a child whose loss the worker got over.
            Some(code) if code != 0 && state.oom_killed == Some(true) => {
                let limit = memory.map_or(String::new(), |size| format!(" (its limit is {size})"));
                let message = format!("rank {rank} ran out of memory{limit}");
                Some(
                    Failure::new(Reason::OutOfMemory, message)
                        .rank(rank)
                        .exit_code(code),
                )
            }
            Some(code) => Failure::of_replica(rank, Exit::from_status(code), result),
        };
        let at = state.finished_at.as_deref().and_then(|at| at.parse().ok());
        Self {
            at: at.unwrap_or(Timestamp::MAX),
            failure,
        }
    }
}

/// `may_start` says whether some process may yet start the containers that have only been created.
pub(crate) fn progress(ranks: &[Seen], may_start: bool) -> Progress {
    let first = |is: fn(&Seen) -> bool| (0..).zip(ranks).find_map(|(n, s)| is(s).then_some(n));
    let unstarted = first(|seen| matches!(seen, Seen::Created));
    if unstarted.is_some() && may_start {
        return Progress::Starting("starting containers".to_owned());
    }
    let failures = ranks.iter().filter_map(|seen| match seen {
        Seen::Ended(End { at, failure }) => Some((at, failure.as_ref()?)),
        _ => None,
    });
    let earliest = failures.min_by_key(|&(at, _)| at);
    let abandoned = |rank| {
        let message = format!("rank {rank} never started: the process that launched it is gone");
        Failure::new(Reason::NeverStarted, message).rank(rank)
    };
    let removed = first(|seen| matches!(seen, Seen::Missing));
    // What happened to the others may follow from a container that never ran, or was taken away.
    let failure = (unstarted.map(abandoned))
        .or_else(|| removed.map(|rank| lost(rank, "has no container any more")))
        .or_else(|| earliest.map(|(_, failure)| failure.clone()));
    match (failure, first(|seen| matches!(seen, Seen::Running))) {
        (Some(failure), Some(_)) => Progress::Failing(failure),
        (Some(failure), None) => Progress::Ended(Outcome::Failed(failure)),
        (None, Some(_)) => Progress::Running,
        (None, None) => Progress::Ended(Outcome::Succeeded),
    }
}

fn lost(rank: u32, what: &str) -> Failure {
    Failure::new(Reason::Lost, format_args!("rank {rank} {what}")).rank(rank)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ended(rank: u32, code: i64, oom: bool, second: &str, result: &str) -> Seen {
        let state = ContainerState {
            exit_code: Some(code),
            oom_killed: Some(oom),
            finished_at: Some(format!("2026-01-01T00:00:{second}Z")),
            ..Default::default()
        };
        Seen::Ended(End::of(rank, &state, None, result.as_bytes()))
    }

    fn cause(ranks: &[Seen]) -> Option<(Reason, u32)> {
        match progress(ranks, false) {
            Progress::Failing(failure) | Progress::Ended(Outcome::Failed(failure)) => {
                Some((failure.reason, failure.rank?))
            }
            _ => None,
        }
    }

    #[test]
    fn the_earliest_failure_is_the_cause() {
        // The engine drops trailing zeros, so the times do not sort as text.
        let ranks = [
            ended(0, 1, false, "01.15", ""),
            ended(1, 3, false, "01.1", ""),
        ];
        assert_eq!(cause(&ranks), Some((Reason::Exited, 1)));
    }

    #[test]
    fn memory_is_blamed_only_with_a_failure_and_beats_the_result_file() {
        assert_eq!(cause(&[ended(0, 0, true, "01", "")]), None);
        assert_eq!(
            cause(&[ended(0, 137, true, "01", "0")]),
            Some((Reason::OutOfMemory, 0))
        );
        assert_eq!(
            cause(&[ended(0, 137, false, "01", "")]),
            Some((Reason::Signalled, 0))
        );
    }

    #[test]
    fn an_attempt_ends_only_with_its_last_container() {
        let failed = ended(0, 1, false, "01", "");
        assert!(matches!(
            progress(&[failed, Seen::Running], false),
            Progress::Failing(_)
        ));
        let done = ended(0, 0, false, "01", "");
        assert_eq!(progress(&[done, Seen::Running], false), Progress::Running);
    }

    #[test]
    fn a_container_that_nobody_will_start_fails_the_attempt() {
        let ranks = [Seen::Running, Seen::Created];
        assert!(matches!(progress(&ranks, true), Progress::Starting(_)));
        assert_eq!(cause(&ranks), Some((Reason::NeverStarted, 1)));
    }
}
