//! What Slurm's record and the script's notes say of a job. They single out one replica at most.
//!
//! Slurm says whether the job has ended. The notes say why, unless Slurm itself ended it.

use std::path::Path;

use opweave_backend::{Exit, Facts, Failure, Outcome, ReplicaState};
use opweave_job::Reason;

use crate::folder::{Cause, Notes};
use crate::history::History;
use crate::record::{BY_SLURM, Ending, Record, Stage};

const KILLED: i32 = 137;

/// What Slurm logs of a kill for memory. The job's state shows that only in some versions.
const OUT_OF_MEMORY: [&str; 4] = ["oom-kill", "oom_kill", "Out Of Memory", "memory limit"];

/// What Slurm logs when it ends a job, for a cluster that keeps no other record.
const LOGGED_ENDINGS: [(&str, Ending); 4] = [
    ("DUE TO TIME LIMIT", Ending::TimedOut),
    ("DUE TO PREEMPTION", Ending::Preempted),
    ("DUE TO NODE FAILURE", Ending::NodeFailed),
    ("*** JOB ", Ending::Cancelled),
];

/// For a job that has not ended.
pub(crate) fn of_live(record: &Record, history: &History) -> Facts {
    let notes = &history.notes;
    if let Some(failure) = lost_dependency(record) {
        let mut facts = Facts::new([ReplicaState::Stuck(failure)]);
        facts.lingers = true;
        return facts;
    }
    // A worker may have died of the warning that comes before a preemption.
    let is_own_fault = notes.preempted == Some(false) || notes.is_first_release;
    let mut facts = Facts::new([match (record.stage(), notes.started) {
        (Stage::Waiting, _) | (Stage::Unclear, None) => ReplicaState::Queued(why_waiting(record)),
        (Stage::Starting, _) => ReplicaState::Starting("Slurm is setting up the nodes".to_owned()),
        _ => ReplicaState::Running,
    }]);
    match &notes.cause {
        // The script stops the gang by itself, and may then start it again.
        _ if history.restarts_left().total() > 0 || record.state != "RUNNING" => {}
        Some(Cause::Timeout) => facts.stopped = Some(Outcome::Failed(history.failure("timeout"))),
        // Whether SIGKILL was for memory shows only at the end, which the script brings about.
        Some(Cause::Task(task)) if task.status != KILLED && is_own_fault => {
            facts
                .replicas
                .push(ReplicaState::ended(Some(task.failure()), None));
        }
        _ => {}
    }
    facts
}

/// The script's word for an attempt that Slurm has requeued with no time for the script to say why.
pub(crate) fn why_requeued<'a>(notes: &'a Notes, log: &str) -> &'a str {
    match notes.reason.as_deref() {
        Some(reason @ ("preempted" | "lost" | "limit" | "cut")) => reason,
        _ if notes.preempted == Some(true) || log.contains("DUE TO PREEMPTION") => "preempted",
        _ if log.contains("DUE TO NODE FAILURE") => "lost",
        _ if notes.end.is_some() || log.contains("DUE TO JOB REQUEUE") => "requeued",
        reason => reason.unwrap_or("lost"),
    }
}

fn lost_dependency(record: &Record) -> Option<Failure> {
    let what = match record.reason.as_str() {
        "DependencyNeverSatisfied" => "has",
        BY_SLURM => "was cancelled by Slurm itself, as happens for",
        _ => return None,
    };
    let id = record.id;
    let message = format!("Slurm job {id} {what} a dependency that can never be met");
    Some(Failure::new(Reason::NeverStarted, message))
}

fn why_waiting(record: &Record) -> String {
    let Record {
        id,
        partition,
        state,
        reason,
        ..
    } = record;
    let why = match (state.as_str(), reason.as_str()) {
        ("PENDING", "") => return format!("Slurm job {id} waits in {partition}"),
        ("PENDING", "Resources") => "Resources (the nodes are busy)",
        ("PENDING", "Priority") => "Priority (other jobs are ahead)",
        ("PENDING", "PartitionConfig") => {
            "PartitionConfig (it asks for more than is allowed there)"
        }
        ("PENDING", "PartitionTimeLimit") => "PartitionTimeLimit (`timeout` is past its limit)",
        ("PENDING", reason) => reason,
        (state, reason) => &format!("{state} {reason}"),
    };
    format!("Slurm job {id} waits in {partition}: {}", why.trim_end())
}

/// Whether the notes alone tell how the job ended.
pub(crate) fn is_settled(notes: &Notes) -> bool {
    match notes.cause {
        _ if notes.preempted == Some(true) => true,
        Some(Cause::Term(_)) => false,
        Some(_) => true,
        None => notes.end == Some(0),
    }
}

/// For a job that has ended. There is no `record` if Slurm has forgotten it.
pub(crate) fn of_ended(record: Option<&Record>, history: &History, log: &str, dir: &Path) -> Facts {
    let (notes, label) = (&history.notes, history.label.as_ref());
    let first_rank = |task| label.map_or(task, |label| label.first_rank(task));
    // Slurm's state may be that of the script's own `scancel`, which kept the job from coming back.
    if let Some(reason) = notes
        .reason
        .as_deref()
        .filter(|it| !["exit", "memory"].contains(it))
    {
        return Facts::new([ReplicaState::ended(Some(history.failure(reason)), None)]);
    }
    // Until an attempt starts, the log is that of the one before.
    let is_stale = notes.started.is_none() && !history.restarted.is_empty();
    let log = if is_stale { "" } else { log };
    let unstarted = record.filter(|_| notes.started.is_none());
    if let Some(failure) = unstarted.and_then(lost_dependency) {
        return Facts::new([ReplicaState::Stuck(failure)]);
    }
    let logged = || {
        LOGGED_ENDINGS
            .iter()
            .find(|(sign, _)| log.contains(sign))
            .map(|&(_, end)| end)
    };
    let ending = match record.map(Record::stage) {
        Some(Stage::Ended(ending)) => Some(ending),
        _ => logged(),
    };
    // Slurm's state also goes by what an earlier attempt did.
    let is_earlier = |ending: &Ending| match ending {
        Ending::Preempted => notes.preempted == Some(false) && notes.end.is_some(),
        ending => *ending == Ending::OutOfMemory,
    };
    let ending = ending.filter(|it| history.restarted.is_empty() || !is_earlier(it));
    // Before 24.05, a job that ends within its GraceTime is recorded as if nothing had happened.
    let ending = match ending {
        Some(Ending::Cancelled) => ending,
        _ if notes.preempted == Some(true) => Some(Ending::Preempted),
        _ => ending,
    };
    let killed = killed_task(log)
        .and_then(|task| Failure::of_replica(first_rank(task), Exit::from_status(KILLED), b""));
    let lacked_memory =
        ending == Some(Ending::OutOfMemory) || OUT_OF_MEMORY.iter().any(|sign| log.contains(sign));
    let completed = ending.map_or(notes.end == Some(0), |it| it == Ending::Completed);
    let blamed = match &notes.cause {
        None if completed => return Facts::new([ReplicaState::Succeeded]),
        Some(Cause::Task(_)) if lacked_memory && ending != Some(Ending::Preempted) => {
            return Facts::new([ReplicaState::ended(Some(history.failure("memory")), None)]);
        }
        Some(Cause::Task(task)) => Some(task.failure()),
        // srun sends the other tasks SIGTERM when one is killed.
        Some(Cause::Term(Some(task))) => killed.or(Some(task.failure())),
        _ => killed,
    };
    let mut facts = Facts::new(blamed.map(|it| ReplicaState::ended(Some(it), None)));
    let failed = |reason| Some(Outcome::Failed(history.failure(reason)));
    facts.stopped = match (&notes.cause, ending) {
        (Some(Cause::Timeout), _) => failed("timeout"),
        (Some(Cause::Stall(_)), _) => failed("stall"),
        (Some(Cause::Stop), _) => Some(Outcome::Cancelled),
        (_, Some(Ending::Preempted)) => failed("preempted"),
        (_, Some(Ending::NodeFailed)) => failed("lost"),
        (Some(Cause::Limit), _) | (_, Some(Ending::TimedOut)) => failed("limit"),
        _ if lacked_memory => failed("memory"),
        (_, Some(Ending::Cancelled)) => Some(Outcome::Cancelled),
        _ => None,
    };
    facts.unexplained = Some(unexplained(record, notes, log, dir));
    facts
}

/// A task that was killed together with its workers, so that only `srun` could tell of it, with a
/// line such as `srun: error: node7: tasks 2-3: Killed`.
fn killed_task(log: &str) -> Option<u32> {
    let (_, report) = log.lines().find_map(|line| line.split_once(": task"))?;
    let tasks = report
        .trim_start_matches('s')
        .trim()
        .strip_suffix(": Killed")?;
    tasks.split([',', '-']).next()?.parse().ok()
}

/// A failure that no task has owned up to.
fn unexplained(record: Option<&Record>, notes: &Notes, log: &str, dir: &Path) -> Failure {
    let first_error = log.lines().find(|line| line.contains("error"));
    let quoted = first_error
        .or(log.lines().next_back())
        .map(|line| format!(": {}", line.trim()));
    let quoted = quoted.unwrap_or_default();
    let record = record.filter(|record| record.has_ended());
    if let Some(record) = record
        && notes.started.is_none()
        // Such a code is the script's own, so it ran, and its folder has been deleted since.
        && !matches!(record.exit, (1.., 0))
    {
        let state = format!("{} {}", record.state, record.reason);
        let mut message = format!(
            "Slurm job {} did not start: {}{quoted}",
            record.id,
            state.trim_end()
        );
        if record.stage() == Stage::Ended(Ending::Failed) {
            message += &format!(
                "\nhint: the nodes must be able to write in {}; in [slurm], set `job_dir` to a folder on a shared disk",
                dir.display()
            );
        }
        return Failure::new(Reason::NeverStarted, message);
    }
    let (reason, code, what) = match (notes.end, record.map(|record| record.exit)) {
        (Some(code @ 1..), _) | (None, Some((code @ 1.., 0))) => match Exit::from_status(code) {
            Exit::Signal(signal) => (
                Reason::Signalled,
                code,
                format!("a task was killed by signal {signal}"),
            ),
            _ => (Reason::Exited, code, format!("the job exited with {code}")),
        },
        (None, Some((_, signal @ 1..))) => {
            let what = format!("the batch script was killed by signal {signal}");
            (Reason::Signalled, signal.saturating_add(128), what)
        }
        _ => {
            let message = format!("the job is gone, and nothing says how it ended{quoted}");
            return Failure::new(Reason::Lost, message);
        }
    };
    Failure::new(reason, format_args!("{what}{quoted}")).exit_code(code)
}

#[cfg(test)]
mod tests {
    use opweave_backend::Progress;

    use super::*;
    use crate::folder::Task;

    fn history(notes: &Notes) -> History {
        History {
            notes: notes.clone(),
            ..History::default()
        }
    }

    fn progress(record: &Record, notes: &Notes) -> Progress {
        of_live(record, &history(notes)).verdict()
    }

    fn record(state: &str) -> Record {
        Record {
            state: state.to_owned(),
            ..Record::default()
        }
    }

    fn notes(cause: Option<Cause>, end: Option<i32>) -> Notes {
        Notes {
            started: Some(1),
            cause,
            end,
            ..Notes::default()
        }
    }

    fn task(status: i32) -> Task {
        Task {
            rank: 2,
            status,
            result: Vec::new(),
        }
    }

    fn ended(state: Option<&str>, notes: &Notes, log: &str) -> String {
        let record = state.map(record);
        match of_ended(record.as_ref(), &history(notes), log, Path::new("/job")).verdict() {
            Progress::Ended(Outcome::Failed(failure)) => failure.reason.to_string(),
            Progress::Ended(other) => format!("{other:?}"),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn slurms_own_endings_beat_the_sigterm_that_they_send() {
        let notes = notes(Some(Cause::Term(Some(task(143)))), Some(0));
        for (state, expected) in [
            ("CANCELLED", "Cancelled"),
            ("TIMEOUT", "timed-out"),
            ("PREEMPTED", "preempted"),
            ("NODE_FAIL", "lost"),
            ("OUT_OF_MEMORY", "out-of-memory"),
            ("FAILED", "signalled"),
        ] {
            assert_eq!(ended(Some(state), &notes, ""), expected, "{state}");
        }
    }

    #[test]
    fn a_noted_preemption_beats_whatever_the_workers_did() {
        let died = Some(Cause::Task(task(138)));
        for cause in [None, died.clone(), Some(Cause::Term(Some(task(143))))] {
            let mut notes = notes(cause, Some(0));
            notes.preempted = Some(true);
            for state in [None, Some("COMPLETED"), Some("FAILED"), Some("TIMEOUT")] {
                assert_eq!(ended(state, &notes, ""), "preempted", "{state:?} {notes:?}");
            }
            assert_eq!(ended(Some("CANCELLED"), &notes, ""), "Cancelled");
        }
        let is_failing = [None, Some(true), Some(false)].map(|preempted| {
            let mut notes = notes(died.clone(), None);
            notes.preempted = preempted;
            matches!(progress(&record("RUNNING"), &notes), Progress::Failing(_))
        });
        assert_eq!(is_failing, [false, false, true]);
    }

    #[test]
    fn an_earlier_attempts_preemption_is_not_this_ones() {
        let mut history = history(&notes(None, Some(0)));
        history.restarted.push(history.failure("preempted"));
        history.notes.preempted = Some(false);
        let facts = of_ended(Some(&record("PREEMPTED")), &history, "", Path::new("/job"));
        assert_eq!(facts.verdict(), Progress::Ended(Outcome::Succeeded));
    }

    #[test]
    fn a_task_that_misses_its_peers_does_not_hide_a_cancel() {
        let notes = notes(Some(Cause::Task(task(1))), Some(0));
        assert_eq!(ended(Some("CANCELLED"), &notes, ""), "Cancelled");
    }

    #[test]
    fn a_forgotten_job_succeeded_only_if_it_wrote_so() {
        let term = Some(Cause::Term(None));
        let limit =
            "slurmstepd: error: *** JOB 1 ON a CANCELLED AT 2026-01-01 DUE TO TIME LIMIT ***";
        assert_eq!(ended(None, &notes(None, Some(0)), ""), "Succeeded");
        assert_eq!(ended(None, &notes(None, None), ""), "lost");
        assert_eq!(ended(None, &Notes::default(), ""), "lost");
        assert_eq!(ended(None, &notes(term.clone(), Some(0)), ""), "lost");
        assert_eq!(ended(None, &notes(term, Some(0)), limit), "timed-out");
        assert_eq!(ended(None, &notes(None, Some(1)), ""), "exited");
    }

    #[test]
    fn a_script_that_never_ran_never_started() {
        for state in ["FAILED", "BOOT_FAIL", "DEADLINE"] {
            assert_eq!(
                ended(Some(state), &Notes::default(), ""),
                "never-started",
                "{state}"
            );
        }
    }

    #[test]
    fn sigkill_is_not_explained_before_the_end() {
        let mut killed = notes(Some(Cause::Task(task(KILLED))), None);
        killed.preempted = Some(false);
        assert_eq!(progress(&record("RUNNING"), &killed), Progress::Running);
        assert_eq!(ended(Some("FAILED"), &killed, ""), "signalled");
        assert_eq!(
            ended(Some("FAILED"), &killed, "Detected 1 oom_kill event"),
            "out-of-memory"
        );
    }

    #[test]
    fn a_word_that_hides_the_state_goes_by_the_notes() {
        for state in [
            "COMPLETING",
            "LAUNCH_FAILED",
            "REVOKED",
            "STAGE_OUT",
            "NEW_WORD",
            "",
        ] {
            let record = record(state);
            assert!(!record.has_ended());
            assert!(matches!(
                progress(&record, &Notes::default()),
                Progress::Queued(_)
            ));
            assert_eq!(progress(&record, &notes(None, None)), Progress::Running);
        }
    }
}
