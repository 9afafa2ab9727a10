//! What the states of an attempt's containers say of its replicas.

use std::collections::HashMap;

use bollard::models::ContainerState;
use jiff::Timestamp;
use opweave_backend::shell::Report;
use opweave_backend::{Exit, Facts, Failure, Fault, ReplicaState};
use opweave_job::{Reason, Size};

/// How the kernel kills for memory.
const SIGKILL: Exit = Exit::Signal(9);

/// One replica's container.
#[derive(Clone, Debug)]
pub(crate) enum Seen {
    Missing,
    Created,
    Running,
    /// A worker has failed, and the container is stopping the rest.
    Failing(ReplicaState),
    /// Likewise, but only the container's end will tell whether that was for memory.
    Killed,
    Ended(ReplicaState),
}

/// `result` is what the container's result file holds so far.
pub(crate) fn of_running(result: &[u8]) -> Seen {
    let Some(report) = Report::parse(result) else {
        return Seen::Running;
    };
    match report.failure() {
        None => Seen::Running,
        Some(_) if report.exit == SIGKILL => Seen::Killed,
        failure => Seen::Failing(ReplicaState::ended(failure, time(&report))),
    }
}

/// `rank` is the container's first, `memory` its limit, and `result` what its result file holds.
pub(crate) fn of_exited(
    rank: u32,
    state: &ContainerState,
    memory: Option<Size>,
    result: &[u8],
) -> ReplicaState {
    let report = Report::parse(result);
    let rank = report.map_or(rank, |report| report.rank);
    let code = state.exit_code.and_then(|code| i32::try_from(code).ok());
    // The container ends well after a result of 0, even if the worker was then killed.
    let was_killed = report.is_some_and(|report| report.exit == SIGKILL);
    let failure = match was_killed.then_some(128 + 9).or(code) {
        None => Some(Failure::of_rank(
            rank,
            Reason::Lost,
            "ended, and Docker does not say how",
        )),
        // The flag alone may stand for a child whose loss the worker got over.
        Some(code) if code != 0 && state.oom_killed == Some(true) => {
            let limit = memory.map_or(String::new(), |size| format!(" (its limit is {size})"));
            let what = format!("ran out of memory{limit}");
            Some(Failure::of_rank(rank, Reason::OutOfMemory, what).exit_code(code))
        }
        Some(code) => match report {
            Some(report) => report.failure(),
            None => Failure::of_replica(rank, Exit::from_status(code), result),
        },
    };
    ReplicaState::ended(
        failure,
        report.as_ref().and_then(time).or(Some(finished(state))),
    )
}

pub(crate) fn finished(state: &ContainerState) -> i64 {
    let finished = state.finished_at.as_deref().and_then(|at| at.parse().ok());
    finished.unwrap_or(Timestamp::MAX).as_microsecond()
}

fn time(report: &Report<'_>) -> Option<i64> {
    report.at?.as_micros().try_into().ok()
}

/// `may_start` says whether some process may yet start the containers that have only been created.
pub(crate) fn of(replicas: Vec<(u32, Seen)>, may_start: bool) -> Facts {
    let any = |is: fn(&Seen) -> bool| replicas.iter().any(|(_, seen)| is(seen));
    if any(|seen| matches!(seen, Seen::Killed)) {
        return Facts::new([ReplicaState::Running]);
    }
    let is_starting = may_start && any(|seen| matches!(seen, Seen::Created));
    let lingers = any(|seen| matches!(seen, Seen::Failing(_)));
    let mut facts = Facts::new(replicas.into_iter().map(|(rank, seen)| {
        let failed =
            |reason, what| ReplicaState::ended(Some(Failure::of_rank(rank, reason, what)), None);
        match seen {
            Seen::Created | Seen::Missing if is_starting => {
                ReplicaState::Starting("starting containers".to_owned())
            }
            Seen::Created => failed(
                Reason::NeverStarted,
                "never started: the process that launched it is gone",
            ),
            Seen::Missing => failed(Reason::Lost, "has no container any more"),
            Seen::Running | Seen::Killed => ReplicaState::Running,
            Seen::Failing(state) | Seen::Ended(state) => state,
        }
    }));
    facts.lingers = lingers;
    facts
}

/// Moves the replicas from the rank `first` on to the services. `ranks` has each replica's first
/// rank, and `finished` the times at which their containers ended.
pub(crate) fn set_services_apart(
    facts: &mut Facts,
    ranks: &[u32],
    first: u32,
    finished: &HashMap<u32, i64>,
) {
    let (gang, services) = ranks.split_at(ranks.partition_point(|&rank| rank < first));
    facts.services = (facts.replicas).split_off(gang.len().min(facts.replicas.len()));
    if !facts.gang_has_succeeded() {
        return;
    }
    facts.gang_ended = gang
        .iter()
        .filter_map(|rank| finished.get(rank))
        .max()
        .copied();
    // Only the engine's times compare with that: a report's may be up to a second early.
    for (state, rank) in facts.services.iter_mut().zip(services) {
        if let ReplicaState::Failed(Fault { at: Some(at), .. }) = state {
            *at = finished.get(rank).copied().unwrap_or(i64::MAX);
        }
    }
}

#[cfg(test)]
mod tests {
    use opweave_backend::{Outcome, Progress};

    use super::*;

    fn progress(ranks: &[Seen], may_start: bool) -> Progress {
        of((0..).zip(ranks.to_vec()).collect(), may_start).verdict()
    }

    fn ended(rank: u32, code: i64, oom: bool, second: &str, result: &str) -> Seen {
        let state = ContainerState {
            exit_code: Some(code),
            oom_killed: Some(oom),
            finished_at: Some(format!("2026-01-01T00:00:{second}Z")),
            ..Default::default()
        };
        Seen::Ended(of_exited(rank, &state, None, result.as_bytes()))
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
    fn a_workers_own_end_counts_and_not_its_containers() {
        // 00:00:01, and the container took until 00:00:09 to stop its other workers.
        let report = |status| format!("opweave: rank 3 ended with {status} at 1767225601.0\n");
        let fallout = ended(0, 1, false, "02", "");
        let with = |other| [fallout.clone(), other];
        let exited = Some((Reason::Exited, 3));
        assert_eq!(cause(&with(ended(2, 7, false, "09", &report(7)))), exited);
        let stopping = with(of_running(report(7).as_bytes()));
        assert_eq!(cause(&stopping), exited);
        assert!(matches!(progress(&stopping, false), Progress::Failing(_)));

        assert_eq!(cause(&with(of_running(report(137).as_bytes()))), None);
        let killed = with(ended(2, 137, true, "09", &report(137)));
        assert_eq!(cause(&killed), Some((Reason::OutOfMemory, 3)));
    }

    #[test]
    fn a_service_that_ends_after_the_gang_is_no_cause_whatever_its_clock_says() {
        let report = "opweave: rank 1 ended with 143 at 1767225601.0\n";
        let verdict = |service_ended| {
            let replicas = [
                ended(0, 0, false, "01.5", ""),
                ended(1, 143, false, "01.7", report),
            ];
            let mut facts = of((0..).zip(replicas).collect(), false);
            let finished = HashMap::from([(0, 1_767_225_601_500_000), (1, service_ended)]);
            set_services_apart(&mut facts, &[0, 1], 1, &finished);
            facts.verdict()
        };
        assert_eq!(
            verdict(1_767_225_601_700_000),
            Progress::Ended(Outcome::Succeeded)
        );
        assert!(matches!(
            verdict(1_767_225_601_300_000),
            Progress::Ended(Outcome::Failed(_))
        ));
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
