//! The laws of the verdict, for any facts.

use opweave_backend::{Exit, Facts, Failure, Fault, Outcome, Progress, ReplicaState};
use opweave_job::Reason;
use proptest::collection::vec;
use proptest::prelude::*;

const REASONS: [Reason; 5] = [
    Reason::Exited,
    Reason::Signalled,
    Reason::Preempted,
    Reason::Lost,
    Reason::NeverStarted,
];

fn failed(rank: u32, reason: Reason, at: Option<i64>) -> ReplicaState {
    ReplicaState::ended(Some(Failure::of_rank(rank, reason, "failed")), at)
}

fn any_facts() -> impl Strategy<Value = Facts> {
    let replica = (
        0..12u8,
        0..REASONS.len(),
        prop::option::weighted(0.9, 0..4i64),
    );
    (vec(replica, 0..5), any::<bool>()).prop_map(|(replicas, lingers)| {
        let states = (0..)
            .zip(replicas)
            .map(|(rank, (kind, reason, at))| match kind {
                0 => ReplicaState::Queued("busy".into()),
                1 => ReplicaState::Starting("pulling".into()),
                2 => ReplicaState::Stuck(Failure::of_rank(rank, Reason::NeverStarted, "is stuck")),
                3 => ReplicaState::Running,
                4 => ReplicaState::Stopped,
                5..=8 => ReplicaState::Succeeded,
                _ => failed(rank, REASONS[reason], at),
            });
        let mut facts = Facts::new(states);
        facts.lingers = lingers;
        facts
    })
}

fn cause(facts: &Facts) -> Option<Failure> {
    match facts.verdict() {
        Progress::Failing(cause) | Progress::Ended(Outcome::Failed(cause)) => Some(cause),
        _ => None,
    }
}

fn faults(facts: &Facts) -> impl Iterator<Item = &Fault> {
    facts.replicas.iter().filter_map(|replica| match replica {
        ReplicaState::Failed(fault) => Some(fault),
        _ => None,
    })
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn it_has_ended_exactly_when_nothing_is_left(mut facts in any_facts(), cancelled: bool) {
        use ReplicaState::{Queued, Running, Starting};
        facts.stopped = cancelled.then_some(Outcome::Cancelled);
        let is_live = |it: &_| matches!(it, Queued(_) | Starting(_) | Running);
        let is_left = facts.lingers || facts.replicas.iter().any(is_live);
        prop_assert_eq!(matches!(facts.verdict(), Progress::Ended(_)), !is_left);
    }

    #[test]
    fn success_needs_every_replica(facts in any_facts()) {
        let count = facts.replicas.iter().filter(|it| **it == ReplicaState::Succeeded).count();
        let is_whole = count > 0 && count == facts.replicas.len() && !facts.lingers;
        prop_assert_eq!(facts.verdict() == Progress::Ended(Outcome::Succeeded), is_whole);
    }

    #[test]
    fn no_failure_came_before_the_cause(facts in any_facts()) {
        if let Some(first) = faults(&facts).map(|fault| fault.at).min() {
            let blamed = faults(&facts).find(|fault| Some(&fault.failure) == cause(&facts).as_ref());
            prop_assert_eq!(blamed.map(|fault| fault.at), Some(first));
        }
    }

    #[test]
    fn the_cause_stays_whatever_the_others_do_later(mut facts in any_facts(), reason in 0..REASONS.len()) {
        facts.replicas.push(failed(9, Reason::Exited, Some(2)));
        let before = cause(&facts);
        for (rank, replica) in (0..).zip(&mut facts.replicas) {
            if !matches!(replica, ReplicaState::Failed(_)) {
                *replica = failed(rank, REASONS[reason], Some(4));
            }
        }
        facts.replicas.reverse();
        prop_assert_eq!(cause(&facts), before);
    }

    #[test]
    fn what_stopped_the_whole_attempt_beats_its_fallout(mut facts in any_facts()) {
        facts.stopped = Some(Outcome::Cancelled);
        prop_assert_eq!(cause(&facts), None);
        prop_assert_ne!(facts.verdict(), Progress::Ended(Outcome::Succeeded));
        let preempted = Failure::new(Reason::Preempted, "preempted");
        facts.stopped = Some(Outcome::Failed(preempted.clone()));
        prop_assert_eq!(cause(&facts), Some(preempted));
    }
}

#[test]
fn at_one_time_a_workers_own_exit_is_the_fallout() {
    let reasons = [Reason::Exited, Reason::Signalled, Reason::NeverStarted];
    for count in 1..=3 {
        let states = (0..count)
            .zip(reasons)
            .map(|(rank, reason)| failed(rank, reason, Some(5)));
        assert_eq!(cause(&Facts::new(states)).unwrap().rank, Some(count - 1));
    }
}

#[test]
fn a_deadline_is_the_cause_only_of_what_fails_after_it() {
    let reason = |other| {
        let mut facts = Facts::new([ReplicaState::Running, other]);
        let failure = Failure::new(Reason::TimedOut, "timed out");
        facts.deadline = Some(Fault {
            failure,
            at: Some(60),
        });
        cause(&facts).map(|cause| cause.reason)
    };
    assert_eq!(reason(ReplicaState::Running), None);
    assert_eq!(
        reason(failed(1, Reason::Exited, Some(59))),
        Some(Reason::Exited)
    );
    assert_eq!(
        reason(failed(1, Reason::Exited, Some(60))),
        Some(Reason::TimedOut)
    );
}

#[test]
fn a_result_file_reads_alike_however_it_was_saved() {
    let message = |bytes: &[u8]| {
        Failure::of_replica(0, Exit::Code(0), bytes)
            .unwrap()
            .message
    };
    let utf16: Vec<u8> = "\u{feff}7 né\r\n"
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for bytes in ["7 né".as_bytes(), "\u{feff}7 né\r\n".as_bytes(), &utf16] {
        assert_eq!(message(bytes), "rank 0 reported 7: né");
    }
    assert_eq!(message(b"7 n\xe9"), "rank 0 reported 7: n\u{fffd}");
}

#[test]
fn a_service_counts_only_until_the_gang_has_succeeded() {
    use ReplicaState::{Queued, Running, Succeeded};
    let verdict = |gang: ReplicaState, service: ReplicaState| {
        let mut facts = Facts::new([Succeeded, gang]);
        (facts.services, facts.gang_ended) = (vec![service], Some(10));
        facts.verdict()
    };
    let died = |at| failed(2, Reason::Signalled, at);
    let cause = Failure::of_rank(2, Reason::Signalled, "failed");
    assert_eq!(verdict(Running, Succeeded), Progress::Running);
    assert_eq!(
        verdict(Running, died(Some(11))),
        Progress::Failing(cause.clone())
    );
    assert_eq!(verdict(Succeeded, Running), Progress::Finishing);
    assert_eq!(
        verdict(Succeeded, Queued("busy".into())),
        Progress::Finishing
    );
    assert_eq!(
        verdict(Succeeded, died(Some(11))),
        Progress::Ended(Outcome::Succeeded)
    );
    for at in [Some(9), None] {
        assert_eq!(
            verdict(Succeeded, died(at)),
            Progress::Ended(Outcome::Failed(cause.clone()))
        );
    }
}
