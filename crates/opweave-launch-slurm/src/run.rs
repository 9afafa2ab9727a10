//! One attempt on a cluster: watching and stopping it.
//!
//! The controller serves every user, so it is asked less and less often while nothing changes.
//! Meanwhile the attempt's folder is watched, which shows a start, a failure or the end at once.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use opweave_backend::{
    Activity, Error, Failure, Locator, LogQuery, LogStream, Progress, Result, Run, UserSignal,
    async_trait, follow,
};
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep, timeout_at};

use crate::cluster::{Cluster, MIN_INTERVAL};
use crate::environment::Environment;
use crate::facts;
use crate::folder::{Folder, Label, Notes};
use crate::history::History;
use crate::logs::Files;
use crate::record::{Record, Stage};

/// The longest pause between two questions about a job. It is `MIN_INTERVAL` doubled.
const MAX_INTERVAL: Duration = Duration::from_secs(32);
/// The pause is at most this share of the time for which nothing has changed.
const QUIET_SHARE: u32 = 2;
/// How often the folder is read, at the start of a quiet spell and later on.
const FOLDER_INTERVALS: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(1)];

/// The stored locator.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Place {
    pub(crate) cluster: String,
    pub(crate) bin_dir: Option<PathBuf>,
    /// Slurm's number for the job.
    pub(crate) id: u64,
    pub(crate) name: String,
    pub(crate) folder: Folder,
    #[serde(rename = "replicas")]
    pub(crate) ranks: u32,
    /// The earlier attempts of a job that was found by its id, of which the record knows nothing.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) older: Vec<Folder>,
    /// The time limit to settle for, if the one with room for `grace` turns out not to be allowed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) least_minutes: Option<u64>,
}

#[derive(Debug)]
pub(crate) struct SlurmRun {
    cluster: Arc<Cluster>,
    pub(crate) place: Place,
    /// What its folder says, if it was found by its id.
    pub(crate) found: Option<Label>,
    /// The launch's, for the next one. All of a job's runs in this process share it.
    pub(crate) environment: Option<Arc<OnceCell<Environment>>>,
    memory: Mutex<Memory>,
}

#[derive(Debug)]
struct Memory {
    /// As of the last poll.
    history: History,
    /// Slurm's word for the state.
    state: String,
    changed: Instant,
    times: (Option<SystemTime>, Option<SystemTime>),
    has_killed: bool,
    has_shortened: bool,
}

impl SlurmRun {
    pub(crate) fn new(cluster: Arc<Cluster>, place: Place) -> Self {
        let memory = Mutex::new(Memory {
            history: History::default(),
            state: String::new(),
            changed: Instant::now(),
            times: (None, None),
            has_killed: false,
            has_shortened: false,
        });
        Self {
            cluster,
            place,
            found: None,
            environment: None,
            memory,
        }
    }

    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock()
    }

    pub(crate) async fn record(&self) -> Result<Option<Record>> {
        self.cluster.current(self.place.id, &self.place.name).await
    }

    pub(crate) async fn history(&self) -> Result<History> {
        let known = self.memory().history.clone();
        self.place.folder.with(|folder| known.updated(folder)).await
    }

    /// Slurm requeues a job whose node has failed, whether or not it has a restart left. This is the
    /// failure of one that has none.
    async fn requeued_in_vain(&self, history: &History) -> Result<Option<Failure>> {
        // The first answer may be from just before the start.
        let is_waiting = |record: Record| record.stage() == Stage::Waiting;
        if !self.record().await?.is_some_and(is_waiting) || self.history().await? != *history {
            return Ok(None);
        }
        let folder = &self.place.folder;
        let log = folder.with(Folder::slurm_log).await?;
        let reason = facts::why_requeued(&history.notes, &log).to_owned();
        let (failure, left) = (history.failure(&reason), history.restarts_left());
        if failure.is_free || left.after(failure.reason, None).is_some() {
            return Ok(None);
        }
        // For other clients, which will see only that it was cancelled.
        let attempt = folder.after(history.restarted.len());
        attempt.with(move |it| it.note_reason(&reason)).await?;
        Ok(Some(failure))
    }

    /// What the accounting has of a job that the controller does not know.
    async fn recall(&self, notes: &Notes) -> Result<Option<Record>> {
        let Place {
            cluster, id, name, ..
        } = &self.place;
        // Clusters often share their users' homes, and so the jobs' records.
        let here = self.cluster.name().await?;
        if here != cluster && notes.end.is_none() {
            let message = format!("the job is on the cluster `{cluster}`, and this is `{here}`");
            return Err(Error::other(message).with_hint("ask on one of its login nodes"));
        }
        if facts::is_settled(notes) {
            return Ok(None);
        }
        self.cluster.past(*id, name).await
    }

    /// Slurm forgets its half soon after the job's end, so this cannot wait for the next launch.
    async fn recover_environment(&self) -> Result<()> {
        if let Some(kept) = self.environment.as_ref().filter(|it| !it.initialized())
            && let Some(half) = self.place.folder.with(Folder::environment).await?
        {
            let args = ["write", "batch_script", &self.place.id.to_string(), "-"];
            let script = self.cluster.commands.run("scontrol", &args).await?;
            Environment::join(&script, &half).map(|environment| kept.set(environment));
        }
        Ok(())
    }

    /// Slurm accepts a job that is past the time limit of its account or QOS, and never runs it.
    pub(crate) async fn shorten_if_barred(&self, record: &Record) -> Result<Option<u64>> {
        let is_barred = record.is_too_long() && !self.memory().has_shortened;
        let Some(minutes) = self.place.least_minutes.filter(|_| is_barred) else {
            return Ok(None);
        };
        // A heterogeneous job has a record for each part.
        for part in self.cluster.all_current(Some(&self.place.name)).await? {
            let (job, limit) = (format!("JobId={}", part.id), format!("TimeLimit={minutes}"));
            let args = ["update", &job, &limit];
            self.cluster.commands.run("scontrol", &args).await?;
        }
        self.memory().has_shortened = true;
        Ok(Some(minutes))
    }

    async fn scancel(&self, options: &[&str]) -> Result<()> {
        let id = self.place.id.to_string();
        let args = [options, &["--quiet", &id]].concat();
        let Err(error) = self.cluster.commands.run("scancel", &args).await else {
            return Ok(());
        };
        match self.record().await? {
            Some(record) if !record.has_ended() => Err(error),
            _ => Ok(()),
        }
    }
}

/// Where the job in `folder` stands. There is no `record` if Slurm has forgotten it.
pub(crate) async fn progress(
    record: Option<&Record>,
    history: &History,
    folder: &Folder,
) -> Result<Progress> {
    if let Some(record) = record.filter(|record| !record.has_ended()) {
        return Ok(facts::of_live(record, history).verdict());
    }
    let log = folder.with(Folder::slurm_log).await?;
    Ok(facts::of_ended(record, history, &log, folder.path()).verdict())
}

#[async_trait]
impl Run for SlurmRun {
    fn locator(&self) -> Locator {
        Locator::new(&self.place)
    }

    async fn poll(&self) -> Result<Progress> {
        // The record comes first: once it says that the job has ended, the notes are complete.
        let mut record = self.record().await?;
        let (history, mut failure) = (self.history().await?, None);
        if let Some(record) = &record {
            let _ = self.shorten_if_barred(record).await;
            if record.stage() == Stage::Waiting && history.notes.started.is_some() {
                failure = self.requeued_in_vain(&history).await?;
            }
        } else {
            // The accounting may have missed the end, but the controller forgets no live job.
            record = self.recall(&history.notes).await?.filter(Record::has_ended);
        }
        let progress = progress(record.as_ref(), &history, &self.place.folder).await?;
        let state = record.map(|record| record.state).unwrap_or_default();
        let restarts = history.restarted.len();
        let times = self
            .place
            .folder
            .with(move |it| Ok(it.times(restarts)))
            .await?;
        let mut memory = self.memory();
        memory.times = times;
        if (&memory.history, &memory.state) != (&history, &state) {
            (memory.history, memory.state, memory.changed) = (history, state, Instant::now());
        }
        Ok(failure.map_or(progress, Progress::Failing))
    }

    async fn changed(&self) {
        // Only a process that waits for the job launches it again.
        let _ = self.recover_environment().await;
        let (known, quiet) = {
            let memory = self.memory();
            (memory.history.clone(), memory.changed.elapsed())
        };
        let [least, most] = FOLDER_INTERVALS;
        let pause = pause_after(quiet);
        let watch_folder = async {
            while !self.history().await.is_ok_and(|it| it != known) {
                sleep((pause / 8).clamp(least, most)).await;
            }
        };
        // Each pause is a multiple of all the shorter ones, so jobs come due together.
        let into_pause = self.cluster.epoch.elapsed().as_millis() % pause.as_millis();
        let left = pause.saturating_sub(Duration::from_millis(into_pause as u64));
        let _ = timeout_at(Instant::now() + left, watch_folder).await;
    }

    async fn signal(&self, signal: UserSignal) -> Result<()> {
        // `scancel` would keep on trying for a job that waits.
        match self.record().await? {
            Some(record) if record.state == "RUNNING" => {
                let signal = format!("--signal={signal}");
                match self.history().await?.notes.is_first_release {
                    true => self.scancel(&[&signal]).await,
                    false => self.scancel(&["--batch", &signal]).await,
                }
            }
            _ => Ok(()),
        }
    }

    async fn terminate(&self, grace: Duration) -> Result<()> {
        let Some(record) = self.record().await?.filter(|record| !record.has_ended()) else {
            return Ok(());
        };
        // Without the note, the script would not take the signal for a cancel.
        let is_noted = self.place.folder.with(Folder::note_cancel).await.is_ok();
        let notes = self.history().await?.notes;
        let script_listens = is_noted
            && record.state == "RUNNING"
            && notes.started.is_some()
            && !self.memory().has_killed;
        let stop = if notes.is_first_release {
            "--signal=USR2"
        } else {
            "--signal=URG"
        };
        // A plain cancel would put the site's KillWait in the place of the job's grace period.
        match (script_listens, grace.is_zero()) {
            (true, false) => self.scancel(&["--batch", stop]).await?,
            (true, true) => self.scancel(&["--batch", "--signal=HUP"]).await?,
            (false, _) => self.scancel(&[]).await?,
        }
        let mut memory = self.memory();
        memory.has_killed |= grace.is_zero();
        memory.changed = Instant::now();
        Ok(())
    }

    async fn logs(&self, query: LogQuery) -> Result<LogStream> {
        let watched = Self::new(Arc::clone(&self.cluster), self.place.clone());
        Ok(follow(Files::new(watched, query), query))
    }

    async fn activity(&self) -> Result<Activity> {
        let history = self.history().await?;
        let first_service = history.label.and_then(|label| label.first_service);
        let ranks = first_service.unwrap_or(self.place.ranks);
        let folder = self.place.folder.after(history.restarted.len());
        folder.with(move |folder| Ok(folder.activity(ranks))).await
    }

    async fn finish(&self) -> Result<()> {
        let _ = self.recover_environment().await;
        self.place.folder.with(Folder::forget_environment).await
    }

    async fn remove(&self) -> Result<()> {
        for folder in self.place.older.iter().chain([&self.place.folder]) {
            folder.with(Folder::remove).await?;
        }
        Ok(())
    }

    fn backend_id(&self) -> Option<String> {
        Some(self.place.id.to_string())
    }

    fn times(&self) -> (Option<SystemTime>, Option<SystemTime>) {
        self.memory().times
    }

    fn job_name(&self) -> Option<String> {
        Some(self.found.as_ref()?.name.clone())
    }

    fn job_grace(&self) -> Option<Duration> {
        Some(self.found.as_ref()?.grace)
    }

    fn job_folder(&self) -> Option<PathBuf> {
        self.found.as_ref()?.copy.clone()
    }

    fn restarted(&self) -> Vec<Failure> {
        self.memory().history.restarted.clone()
    }

    fn attempt(&self) -> Option<u32> {
        let first = self.found.as_ref().map(|label| label.attempt);
        self.memory().history.attempt().or(first)
    }
}

fn pause_after(quiet: Duration) -> Duration {
    let mut pause = MIN_INTERVAL;
    while pause < MAX_INTERVAL && pause * 2 <= quiet / QUIET_SHARE {
        pause *= 2;
    }
    pause
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quiet_job_is_asked_about_less_and_less() {
        let pauses = [0, 2, 9, 64, 86_400].map(|quiet| pause_after(Duration::from_secs(quiet)));
        assert_eq!(
            pauses.map(|pause| pause.as_millis()),
            [500, 1_000, 4_000, 32_000, 32_000]
        );
    }

    #[test]
    fn the_first_releases_locator_reads_back_whole() {
        let mut stored = serde_json::json!({
            "cluster": "main",
            "bin_dir": "/opt/slurm/bin",
            "id": 17,
            "name": "train-7f3k2-2",
            "folder": "/scratch/train-7f3k2-2",
            "replicas": 2,
        });
        for _ in 0..2 {
            let place: Place = Locator::new(&stored).parse().unwrap();
            assert_eq!(Locator::new(&place), Locator::new(&stored));
            stored["older"] = serde_json::json!(["/scratch/train-7f3k2"]);
        }
    }
}
