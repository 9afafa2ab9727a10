//! Commands on several jobs at once: a sweep, and whatever patterns match.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use opweave::job::{JobId, JobSpec, State, Status};
use opweave::launch::{Launchers, Many, Summary, UserSignals};
use opweave::select::is_pattern;

use super::interrupt::{self, Interrupts};
use super::run::{How, keeper_command};
use super::{manage, table};
use crate::failure::{Failure, Result};
use crate::output::{self, progress};

/// How many jobs their backends are asked about at once.
const AT_ONCE: usize = 100;
/// How many jobs a terminal shows while they run.
const ROWS_SHOWN: usize = 15;
const REDRAW_INTERVAL: Duration = Duration::from_millis(500);
const STATES: [State; 6] = [
    State::Queued,
    State::Starting,
    State::Running,
    State::Succeeded,
    State::Failed,
    State::Cancelled,
];

/// Says what a dry run leaves out.
pub(super) fn announce(job: &JobSpec) {
    if !job.sweep.is_empty() {
        let count = job.members().len();
        output::note(format_args!(
            "this is the first of the sweep's {count} jobs"
        ));
    }
}

pub(super) async fn run(launchers: &Launchers, jobs: Many, detach: bool) -> Result {
    let (mut interrupts, mut signals) = (Interrupts::new()?, UserSignals::new()?);
    let ids = launchers.start_all(jobs, detach, interrupts.next()).await;
    progress::clear();
    let ids = ids?;
    if detach {
        return output::line(Vec::from_iter(ids.iter().map(JobId::to_string)).join("\n"));
    }
    let is_interrupted = Cell::new(false);
    let stop = |grace| {
        is_interrupted.set(true);
        launchers.terminate_all(&ids, grace)
    };
    tokio::select! {
        outcome = follow(launchers, &ids) => match outcome {
            Err(_) if is_interrupted.get() => Err(Failure::silent(interrupt::EXIT_CODE)),
            outcome => outcome,
        },
        never = launchers.pass_signals(&mut signals, &ids) => never,
        failure = interrupts.stop("the jobs", "some job", None, stop) => Err(failure),
    }
}

pub(super) async fn rerun(
    launchers: Launchers,
    words: &[String],
    only_failed: bool,
    how: &How,
    verbose: bool,
) -> Result {
    let mut ids = launchers.find_latest(words).await?;
    if only_failed {
        let jobs = polled(&launchers, &ids).await?.into_iter();
        ids = jobs
            .filter(|it| it.state == State::Failed)
            .map(|it| it.id)
            .collect();
    }
    let Some(first) = ids.first() else {
        output::note("none of those jobs has failed");
        return Ok(());
    };
    if ids.len() == 1 || how.dry_run {
        let job = launchers.attach(first).await?.recorded()?;
        if ids.len() > 1 {
            output::note(format_args!("this is the first of {} jobs", ids.len()));
        }
        return how.launch(launchers.like(first), job, verbose).await;
    }
    run(
        &launchers.keeper(keeper_command(verbose)),
        ids.into(),
        how.detach,
    )
    .await
}

pub(super) async fn wait(launchers: &Launchers, words: &[String]) -> Result {
    let _ignored = UserSignals::new()?;
    follow(launchers, &launchers.find_latest(words).await?).await
}

pub(super) async fn cancel(
    launchers: &Launchers,
    words: &[String],
    grace: Option<Duration>,
) -> Result {
    let mut live = Vec::new();
    for id in launchers.find_all(words).await? {
        let state = launchers.attach(&id).await?.summary().status.state;
        live.extend((!state.is_final()).then_some(id));
    }
    let ended = launchers.terminate_all(&live, grace).await?;
    match ended
        .iter()
        .filter(|it| it.state == State::Cancelled)
        .count()
    {
        0 => output::note("the jobs had already ended"),
        count => output::note(format_args!("cancelled {}", jobs(count))),
    }
    Ok(())
}

/// A pattern passes over a job that has not ended. If one is named, nothing is removed.
pub(super) async fn remove(launchers: &Launchers, words: &[String], with_folder: bool) -> Result {
    let mut named = words.to_vec();
    named.retain(|word| !is_pattern(word));
    let named = launchers.find_all(&named).await?;
    let all = polled(launchers, &launchers.find_all(words).await?).await?;
    let (ended, live): (Vec<_>, Vec<_>) = all.into_iter().partition(|it| it.state.is_final());
    if let Some(Status { id, state, .. }) = live.iter().find(|it| named.contains(&it.id)) {
        return Err(Failure::no(format_args!("{id} is still {state}")).with_hint("cancel it first"));
    }
    let remove =
        async |it: &Status| manage::remove(launchers.attach(&it.id).await?, with_folder).await;
    let outcomes: Vec<Result> = stream::iter(&ended)
        .map(remove)
        .buffered(AT_ONCE)
        .collect()
        .await;
    let removed = jobs(outcomes.iter().flatten().count());
    match live.len() {
        0 => output::note(format_args!("removed {removed}")),
        left => output::note(format_args!(
            "removed {removed}, and left {left} that had not ended"
        )),
    }
    outcomes.into_iter().collect()
}

async fn polled(launchers: &Launchers, ids: &[JobId]) -> Result<Vec<Status>> {
    let poll = async |id| launchers.attach(id).await?.poll().await;
    Ok(stream::iter(ids)
        .map(poll)
        .buffered(AT_ONCE)
        .try_collect()
        .await?)
}

/// Shows how the jobs stand until all have ended, and then their table.
async fn follow(launchers: &Launchers, ids: &[JobId]) -> Result {
    let mut board = Board {
        total: ids.len(),
        jobs: BTreeMap::new(),
    };
    let mut changes = launchers.changes(ids.to_vec());
    let mut redraw = tokio::time::interval(REDRAW_INTERVAL);
    loop {
        tokio::select! {
            status = changes.try_next() => match status? {
                Some(status) => {
                    // It may have been removed the moment that it ended.
                    let job = launchers.attach(&status.id).await.map(|it| it.summary());
                    board.take_in(job.unwrap_or_else(|_| status.clone().into()), status);
                }
                None => break,
            },
            _ = redraw.tick() => progress::table(&board.counts(), || board.rows()),
        }
    }
    progress::clear();
    let counts = board.counts();
    let all = Vec::from_iter(ids.iter().filter_map(|id| board.jobs.remove(id)));
    output::line(table::of(&all))?;
    let codes = all.iter().filter_map(|it| it.status.process_exit_code());
    let Some(code) = codes.into_iter().find(|&code| code != 0) else {
        output::note(counts);
        return Ok(());
    };
    let failure = Failure::new(code, counts);
    Err(match all.iter().any(|it| it.status.state == State::Failed) {
        true => failure.with_hint(&format!(
            "`opweave logs NAME` shows a job's output, and `opweave rerun --failed {}` runs the failed ones again",
            pattern_of(&all)
        )),
        false => failure,
    })
}

/// A pattern for the members of a sweep, as a shell takes it.
fn pattern_of(jobs: &[Summary]) -> String {
    let stem = |job: &Summary| Some(job.status.name.rsplit_once('-')?.0.to_owned());
    let shared = jobs.first().and_then(stem);
    match shared
        .filter(|it| !it.contains('\'') && jobs.iter().all(|job| stem(job).as_ref() == Some(it)))
    {
        Some(stem) => format!("'{stem}-*'"),
        None => "JOB...".to_owned(),
    }
}

fn jobs(count: usize) -> String {
    format!("{count} job{}", if count == 1 { "" } else { "s" })
}

struct Board {
    total: usize,
    /// All but those that wait for their launch.
    jobs: BTreeMap<JobId, Summary>,
}

impl Board {
    fn take_in(&mut self, mut job: Summary, status: Status) {
        job.status = status;
        self.jobs.insert(job.status.id.clone(), job);
    }

    fn counts(&self) -> String {
        let count = |state| {
            let seen = self.jobs.values().filter(|it| it.status.state == state);
            let held = (state == State::Queued).then(|| self.total - self.jobs.len());
            let count = seen.count() + held.unwrap_or(0);
            (count > 0).then(|| format!("{count} {state}"))
        };
        Vec::from_iter(STATES.into_iter().filter_map(count)).join(", ")
    }

    /// Those that have been launched and have not ended, and then those that have failed.
    fn rows(&self) -> String {
        let shown = self
            .jobs
            .values()
            .filter(|it| it.status.state != State::Succeeded);
        let mut shown = Vec::from_iter(shown);
        shown.sort_by_key(|it| (it.status.state.is_final(), it.submitted));
        match Vec::from_iter(shown.into_iter().take(ROWS_SHOWN).cloned()) {
            none if none.is_empty() => String::new(),
            rows => table::of(&rows),
        }
    }
}
