//! An attempt's folder on the shared disk: the script, the output, and the notes that `job.sh`
//! leaves. Each restart has a folder in it, with notes and output of its own. Later releases have to
//! read what the scripts of this one write.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use opweave_backend::{Activity, Attempt, Error, Exit, Failure, Restarts, Result, Stream};
use opweave_job::{JobId, MAX_REPLICAS, Reason};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use crate::options::Options;

pub(crate) const SCRIPT: &str = "job.sh";
/// What Slurm and the script itself print.
pub(crate) const SLURM_LOG: &str = "slurm.log";
const LABEL: &str = "job.json";
/// Holds Slurm's number for the job, and `URG` if the script is asked to stop with that signal.
const STARTED: &str = "started";
/// `timeout`, `limit`, `stop`, `term`, or `stall` and a worker's note; from a task, `exit`, `stop` or
/// `term`, then its rank, its exit status and the code that counts. `done` is the gang's success,
/// for which its services are stopped, and reads as no cause.
const CAUSE: &str = "cause";
/// Holds the exit status of `srun`.
const END: &str = "end";
/// `yes` or `no`, as Slurm said when the job began to stop, and again at its end.
const PREEMPTED: &str = "preempted";
/// One half of the launch's environment.
const ENVIRONMENT: &str = "environment";
/// Holds the address and the first port of rank 0.
const MASTER: &str = "master";
/// A line for each signal that the batch script has passed on.
const SIGNALS: &str = "signals";
/// The script's word for an end that may lead to a restart.
const REASON: &str = "reason";
/// Exists once the attempt is followed by another.
const RESTARTED: &str = "restarted";
/// Exists once opweave has cancelled the job, which must then not be restarted.
const CANCELLED: &str = "cancelled";
const PROGRESS: &str = "progress";
const RESTART_PREFIX: &str = "restart-";
const OWN_FILES: [&str; 16] = [
    REASON,
    RESTARTED,
    CANCELLED,
    PROGRESS,
    "progress.stall",
    "earlier.log",
    SCRIPT,
    SLURM_LOG,
    LABEL,
    STARTED,
    CAUSE,
    END,
    PREEMPTED,
    ENVIRONMENT,
    MASTER,
    SIGNALS,
];
const RANK_PREFIX: &str = "rank-";
/// Starts the names of the notes in `services.sh`.
const TASK_PREFIX: &str = "task-";

/// How much is read of a note, a result file or Slurm's log.
const MAX_BYTES: u64 = 64 << 10;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Folder(PathBuf);

/// Says whose folder it is, to a machine that has no record of the job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Label {
    pub(crate) id: JobId,
    pub(crate) name: String,
    pub(crate) attempt: u32,
    #[serde(rename = "replicas")]
    pub(crate) ranks: u32,
    pub(crate) grace: Duration,
    /// Each role's replicas, and the workers of each. Empty if every replica has one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) roles: Vec<(u32, u32)>,
    /// The first rank that is a service's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) first_service: Option<u32>,
    /// Those that the script may make.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) restarts: Option<Restarts>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) stall_timeout: Option<Duration>,
    /// The workers' copy of the code.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) copy: Option<PathBuf>,
}

impl Label {
    /// The rank of the first worker of `task`.
    pub(crate) fn first_rank(&self, task: u32) -> u32 {
        let (mut left, mut rank) = (task, 0u32);
        for &(replicas, workers) in &self.roles {
            let before = left.min(replicas);
            rank = rank.saturating_add(before.saturating_mul(workers));
            left -= before;
        }
        rank.saturating_add(left)
    }
}

/// What the script has written so far.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Notes {
    pub(crate) started: Option<u64>,
    /// The script is that of release 0.1.0, which stops on SIGUSR2 and never asks about preemption.
    pub(crate) is_first_release: bool,
    pub(crate) cause: Option<Cause>,
    pub(crate) preempted: Option<bool>,
    pub(crate) end: Option<i32>,
    pub(crate) reason: Option<String>,
    pub(crate) is_restarted: bool,
}

/// The first reason for the job to stop.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    Task(Task),
    Timeout,
    /// The allocation's time is nearly up.
    Limit,
    /// With what a worker noted of it.
    Stall(String),
    /// opweave cancelled it.
    Stop,
    /// SIGTERM came, most likely from Slurm. A task may have been the first to notice.
    Term(Option<Task>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Task {
    pub(crate) rank: u32,
    /// As a shell gives it.
    pub(crate) status: i32,
    /// What its result file holds.
    pub(crate) result: Vec<u8>,
}

impl Task {
    pub(crate) fn failure(&self) -> Failure {
        let (rank, exit) = (self.rank, Exit::from_status(self.status));
        // The script has stopped the others for it, whatever the result file says by now.
        Failure::of_replica(rank, exit, &self.result)
            .or_else(|| Failure::of_replica(rank, exit, b""))
            .unwrap_or_else(|| Failure::of_rank(rank, Reason::Exited, "reported a failure"))
    }
}

impl Folder {
    pub(crate) fn at(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    pub(crate) fn of(attempt: &Attempt, options: &Options) -> Self {
        Self::named(attempt.name(), attempt.dir(), options)
    }

    /// `own` is the attempt's folder beside its record.
    pub(crate) fn named(name: &str, own: &Path, options: &Options) -> Self {
        let in_job_dir = options.job_dir.as_ref().map(|dir| dir.join(name));
        Self(in_job_dir.unwrap_or_else(|| own.to_owned()))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    /// The folder of the attempt that follows so many restarts.
    pub(crate) fn after(&self, restarts: usize) -> Self {
        match restarts {
            0 => self.clone(),
            _ => Self(self.0.join(format!("{RESTART_PREFIX}{restarts}"))),
        }
    }

    pub(crate) fn activity(&self, ranks: u32) -> Activity {
        self.refresh();
        let streams = |rank| [Stream::Stdout, Stream::Stderr].map(|it| self.output(rank, it));
        let files = (0..ranks.min(MAX_REPLICAS)).flat_map(streams);
        Activity::of_files(files.chain([self.0.join(STARTED)]), &self.0.join(PROGRESS))
    }

    /// When the script began, and when it ended the attempt that follows so many restarts.
    pub(crate) fn times(&self, restarts: usize) -> (Option<SystemTime>, Option<SystemTime>) {
        let written = |path: PathBuf| path.metadata().and_then(|it| it.modified()).ok();
        (
            written(self.0.join(STARTED)),
            written(self.after(restarts).0.join(END)),
        )
    }

    pub(crate) fn note_cancel(&self) -> io::Result<()> {
        File::create(self.0.join(CANCELLED)).map(drop)
    }

    /// For an attempt whose script is gone.
    pub(crate) fn note_reason(&self, reason: &str) -> io::Result<()> {
        fs::write(self.0.join(REASON), format!("{reason}\n"))
    }

    pub(crate) fn output(&self, rank: u32, stream: Stream) -> PathBuf {
        let ending = if stream == Stream::Stderr {
            "err"
        } else {
            "out"
        };
        self.0.join(format!("{RANK_PREFIX}{rank}.{ending}"))
    }

    /// Does `work` on a thread of its own, since a shared disk can stall.
    pub(crate) async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let folder = self.clone();
        let outcome = spawn_blocking(move || work(&folder)).await;
        outcome
            .unwrap_or_else(|panic| Err(io::Error::other(panic)))
            .map_err(|cause| {
                Error::cannot(
                    format_args!("use the job's folder {}", self.0.display()),
                    cause,
                )
            })
    }

    pub(crate) fn create(
        &self,
        label: &Label,
        script: &str,
        half: Option<&[u8]>,
    ) -> io::Result<()> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.0)?;
        fs::write(self.0.join(LABEL), serde_json::to_vec(label)?)?;
        let write = |name, mode, bytes| {
            let mut options = File::options();
            let options = options.write(true).create(true).truncate(true).mode(mode);
            options.open(self.0.join(name))?.write_all(bytes)
        };
        half.map_or(Ok(()), |half| write(ENVIRONMENT, 0o600, half))?;
        write(SCRIPT, 0o755, script.as_bytes())
    }

    /// Its half of the launch's environment, if it has one.
    pub(crate) fn environment(&self) -> io::Result<Option<Vec<u8>>> {
        unless_missing(fs::read(self.0.join(ENVIRONMENT)))
    }

    pub(crate) fn forget_environment(&self) -> io::Result<()> {
        unless_missing(fs::remove_file(self.0.join(ENVIRONMENT))).map(drop)
    }

    /// `None` for any folder but an attempt's.
    pub(crate) fn label(&self) -> Option<Label> {
        serde_json::from_slice(&self.read(LABEL).ok()?).ok()
    }

    /// Makes an NFS client forget that a file was not there a moment ago.
    pub(crate) fn refresh(&self) {
        let _ = File::open(&self.0);
    }

    pub(crate) fn notes(&self) -> io::Result<Notes> {
        self.refresh();
        // In the reverse of the order in which they are written, so that none is missed.
        let is_restarted = self.line(RESTARTED)?.is_some();
        let end = self.line(END)?.and_then(|line| line.parse().ok());
        let reason = self.line(REASON)?;
        let preempted = self.line(PREEMPTED)?.map(|line| line == "yes");
        let cause = self.cause()?;
        let started = self.line(STARTED)?.unwrap_or_default();
        Ok(Notes {
            started: started.split(' ').next().and_then(|it| it.parse().ok()),
            is_first_release: started.parse::<u64>().is_ok(),
            cause,
            preempted,
            end,
            reason,
            is_restarted,
        })
    }

    fn cause(&self) -> io::Result<Option<Cause>> {
        let line = self.line(CAUSE)?.unwrap_or_default();
        let mut words = line.split(' ');
        let kind = words.next();
        let rank = words.next().and_then(|word| word.parse().ok());
        let status = words.next().and_then(|word| word.parse().ok());
        let task = rank.zip(status).map(|(rank, status)| {
            let result = self.read(&format!("{RANK_PREFIX}{rank}.result"));
            Task {
                rank,
                status,
                result: result.unwrap_or_default(),
            }
        });
        Ok(match kind {
            Some("exit") => task.map(Cause::Task),
            Some("timeout") => Some(Cause::Timeout),
            Some("limit") => Some(Cause::Limit),
            Some("stall") => Some(Cause::Stall(line["stall".len()..].to_owned())),
            Some("stop") => Some(Cause::Stop),
            Some("term") => Some(Cause::Term(task)),
            _ => None,
        })
    }

    /// The end of Slurm's log.
    pub(crate) fn slurm_log(&self) -> io::Result<String> {
        let Some(mut file) = unless_missing(File::open(self.0.join(SLURM_LOG)))? else {
            return Ok(String::new());
        };
        let length = file.metadata()?.len();
        file.seek(SeekFrom::Start(length.saturating_sub(MAX_BYTES)))?;
        Ok(String::from_utf8_lossy(&some_of(file)?).into_owned())
    }

    /// Deletes only what opweave put here, since the path may have come from Slurm.
    pub(crate) fn remove(&self) -> io::Result<()> {
        for entry in unless_missing(fs::read_dir(&self.0))?.into_iter().flatten() {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.starts_with(RESTART_PREFIX) && entry.file_type()?.is_dir() {
                Self(entry.path()).remove()?;
            } else if name.starts_with(RANK_PREFIX)
                || name.starts_with(TASK_PREFIX)
                || OWN_FILES.contains(&name.as_str())
            {
                unless_missing(fs::remove_file(entry.path()))?;
            }
        }
        match fs::remove_dir(&self.0) {
            Err(cause) if cause.kind() == io::ErrorKind::DirectoryNotEmpty => Ok(()),
            outcome => unless_missing(outcome).map(drop),
        }
    }

    /// A note, once it has been written whole.
    fn line(&self, name: &str) -> io::Result<Option<String>> {
        let bytes = unless_missing(self.read(name))?.unwrap_or_default();
        Ok(String::from_utf8_lossy(&bytes)
            .strip_suffix('\n')
            .map(str::to_owned))
    }

    fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        some_of(File::open(self.0.join(name))?)
    }
}

fn some_of(file: File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(MAX_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub(crate) fn unless_missing<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_releases_folder_is_read_whole() {
        let dir = tempfile::tempdir().unwrap();
        let label = r#"{"id":"slurm://train-7f3k2","name":"train","attempt":2,"replicas":4,"grace":{"secs":30,"nanos":0}}"#;
        for (name, text) in [
            ("job.json", label),
            ("started", "17\n"),
            ("cause", "exit 2 1 7\n"),
            ("rank-2.result", "7 no data\n"),
            ("end", "0\n"),
        ] {
            fs::write(dir.path().join(name), text).unwrap();
        }
        let folder = Folder::at(dir.path());
        assert_eq!(serde_json::to_string(&folder.label()).unwrap(), label);
        let task = Task {
            rank: 2,
            status: 1,
            result: b"7 no data\n".to_vec(),
        };
        let notes = Notes {
            started: Some(17),
            is_first_release: true,
            cause: Some(Cause::Task(task)),
            preempted: None,
            end: Some(0),
            ..Notes::default()
        };
        assert_eq!(folder.notes().unwrap(), notes);
    }
}
