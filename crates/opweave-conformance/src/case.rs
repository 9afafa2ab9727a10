//! What each case works with.

use std::fmt::Debug;
use std::path::PathBuf;
use std::time::Duration;

use futures::TryStreamExt;
use opweave_job::{JobId, JobSpec, Role, State, Status};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::{Feature, Suite};
use opweave_launch::{ErrorKind, JobHandle, Launchers, LogChunk, LogQuery};

/// How often a condition is looked at.
const RECHECK: Duration = Duration::from_millis(100);

pub(crate) type Checked<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;
pub(crate) type Verdict = Checked<Passed>;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Passed {
    Fully,
    Lacking(Feature),
}

pub(crate) struct Case<'a> {
    suite: &'a Suite,
    name: &'static str,
    pub(crate) launchers: Launchers,
    pub(crate) dir: PathBuf,
    jobs: Mutex<Vec<JobHandle>>,
}

/// A role that runs `script`.
pub(crate) fn sh(script: &str) -> Role {
    Role::new(["/bin/sh", "-c", script])
}

pub(crate) fn same<T: PartialEq<U> + Debug, U: Debug>(
    what: &str,
    found: T,
    expected: U,
) -> Checked {
    require(found == expected, || {
        format!("{what}: found {found:?}, expected {expected:?}")
    })
}

pub(crate) fn require(holds: bool, fault: impl FnOnce() -> String) -> Checked {
    if holds { Ok(()) } else { Err(fault().into()) }
}

/// Each rank's output, with both streams together.
pub(crate) fn by_rank(chunks: &[LogChunk], rank: u32) -> Vec<u8> {
    chunks
        .iter()
        .filter(|chunk| chunk.rank == rank)
        .flat_map(|chunk| chunk.bytes.clone())
        .collect()
}

pub(crate) async fn output(job: &JobHandle, rank: u32) -> Checked<String> {
    let chunks: Vec<LogChunk> = job
        .logs(LogQuery::default().rank(rank).follow())
        .try_collect()
        .await?;
    require(chunks.iter().all(|chunk| chunk.rank == rank), || {
        format!("rank {rank}'s output holds another's")
    })?;
    Ok(String::from_utf8_lossy(&by_rank(&chunks, rank)).into_owned())
}

/// Returns once `rank` has written `text`, which must come while it runs.
pub(crate) async fn heard(job: &JobHandle, rank: u32, text: &str) -> Checked {
    let mut logs = job.logs(LogQuery::default().rank(rank).follow());
    let mut seen = String::new();
    while !seen.contains(text) {
        let Some(chunk) = logs.try_next().await? else {
            return Err(format!(
                "rank {rank} wrote {seen:?} but not {text:?}; {}",
                job.poll().await?
            )
            .into());
        };
        seen.push_str(&String::from_utf8_lossy(&chunk.bytes));
    }
    Ok(())
}

/// Polls until the job reads as `state`, which must come before any other outcome.
pub(crate) async fn reaches(job: &JobHandle, state: State) -> Checked<Status> {
    loop {
        let status = job.poll().await?;
        if status.state == state {
            return Ok(status);
        }
        require(!status.state.is_final(), || {
            format!("it never read as {state}: {status}")
        })?;
        sleep(RECHECK).await;
    }
}

impl<'a> Case<'a> {
    pub(crate) fn new(suite: &'a Suite, name: &'static str) -> Self {
        let dir = suite.scratch.join(name);
        let launchers = suite.launchers.clone().state_dir(&dir);
        Self {
            suite,
            name,
            launchers,
            dir,
            jobs: Mutex::default(),
        }
    }

    pub(crate) fn has(&self, feature: Feature) -> bool {
        !self.suite.lacks.contains(&feature)
    }

    pub(crate) fn backend(&self) -> &str {
        &self.suite.backend
    }

    pub(crate) fn adapted(&self, mut job: JobSpec) -> JobSpec {
        job.on = Some(self.suite.backend.clone());
        job.name.get_or_insert_with(|| self.name.to_owned());
        (self.suite.adapt)(&mut job);
        job
    }

    pub(crate) async fn launch(&self, job: JobSpec) -> Checked<JobHandle> {
        Ok(self.keep(self.launchers.launch(self.adapted(job)).await?))
    }

    /// Leaves `job` to its backend, or else to a keeper. The handle is of a client that makes no
    /// restarts. `None` if nobody would make them.
    pub(crate) async fn leave(&self, job: JobSpec) -> Checked<Option<JobHandle>> {
        let job = self.adapted(job);
        let is_native = self.launchers.get(self.backend())?.detached(&job).retries;
        let launchers = match &self.suite.keeper {
            _ if is_native => self.launchers.clone().without_keeper(),
            Some(command) => self.launchers.clone().keeper(command),
            None => return Ok(None),
        };
        let id = launchers.detach(job).await?;
        let own = self.keep(self.launchers.attach(&id).await?);
        Ok(Some(match is_native && self.has(Feature::AttachById) {
            true => self.stranger(&id).await?,
            false => own,
        }))
    }

    /// The job as a machine without its record sees it.
    pub(crate) async fn stranger(&self, id: &JobId) -> opweave_launch::Result<JobHandle> {
        let elsewhere = self.dir.with_extension("elsewhere");
        self.launchers.clone().state_dir(elsewhere).attach(id).await
    }

    /// Has the job removed when the case is over.
    pub(crate) fn keep(&self, job: JobHandle) -> JobHandle {
        self.jobs.lock().push(job.clone());
        job
    }

    pub(crate) async fn run(&self, job: JobSpec) -> Checked<(JobHandle, Status)> {
        let job = self.launch(job).await?;
        let status = job.wait().await?;
        Ok((job, status))
    }

    pub(crate) async fn succeed(&self, job: JobSpec) -> Checked<JobHandle> {
        let (job, status) = self.run(job).await?;
        if (status.state, status.exit_code) != (State::Succeeded, Some(0)) {
            let lines = job.last_lines(status.failed_rank.unwrap_or(0), 5).await;
            return Err(format!("{status}; its last lines: {lines:?}").into());
        }
        Ok(job)
    }

    pub(crate) async fn refused(&self, job: JobSpec, naming: &str) -> Checked {
        match self.launchers.launch(self.adapted(job)).await {
            Ok(job) => {
                Err(format!("{} was not refused for its `{naming}`", self.keep(job).id()).into())
            }
            Err(error) => {
                let is_clear =
                    error.kind() == ErrorKind::Invalid && error.to_string().contains(naming);
                require(is_clear, || {
                    format!("the refusal does not name `{naming}` as invalid: {error:?}")
                })
            }
        }
    }

    pub(crate) fn records(&self) -> Checked<Vec<opweave_store::Record>> {
        Ok(opweave_store::Store::new(&self.dir)
            .list()?
            .into_iter()
            .collect::<Result<_, _>>()?)
    }

    pub(crate) fn jobs_now(&self) -> String {
        let records = self.records().unwrap_or_default().into_iter();
        let statuses: Vec<String> = records.map(|record| record.status.to_string()).collect();
        format!("its jobs: {statuses:?}")
    }

    pub(crate) async fn nothing_is_left(&self, id: &JobId) -> Checked {
        let Some(find) = &self.suite.leftovers else {
            return Ok(());
        };
        let mut left = Vec::new();
        let gone = async {
            loop {
                left = find(id.clone()).await;
                if left.is_empty() {
                    break;
                }
                sleep(RECHECK).await;
            }
        };
        let is_gone = timeout(self.suite.patience / 4, gone).await.is_ok();
        require(is_gone, || format!("{id} has left {left:?}"))
    }

    /// For a job that the case has removed itself.
    pub(crate) async fn forget(&self, id: &JobId) -> Checked {
        self.jobs.lock().retain(|job| job.id() != id);
        self.nothing_is_left(id).await
    }

    pub(crate) async fn clear_up(&self) -> Checked {
        let jobs = std::mem::take(&mut *self.jobs.lock());
        for job in jobs {
            let id = job.id().clone();
            let removed = async {
                job.terminate(Some(Duration::ZERO)).await?;
                job.remove_with_folder().await
            };
            timeout(self.suite.patience, removed)
                .await
                .map_err(|_| format!("{id} cannot be stopped and removed"))??;
            self.nothing_is_left(&id).await?;
        }
        same("records after removing", self.records()?.len(), 0)
    }
}
