//! The two traits that a backend implements.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use opweave_job::{JobSpec, Settings, Status};
use opweave_select::JobQueue;

use crate::{
    Activity, Attach, Attempt, Detached, Error, Failure, Launch, Listing, Locator, LogQuery,
    LogStream, Placement, Progress, QueueQuery, Relaunch, Result,
};

/// How often a [`Run`] is polled, unless it overrides [`Run::changed`].
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// The signals that mean what a job's own program says, such as "save now".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UserSignal {
    /// SIGUSR1.
    Usr1,
    /// SIGUSR2.
    Usr2,
}

/// `SIGUSR1` or `SIGUSR2`.
impl fmt::Display for UserSignal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Usr1 => "SIGUSR1",
            Self::Usr2 => "SIGUSR2",
        })
    }
}

/// From `USR1` or `SIGUSR1`, in either case.
impl std::str::FromStr for UserSignal {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.to_ascii_uppercase().trim_start_matches("SIG") {
            "USR1" => Ok(Self::Usr1),
            "USR2" => Ok(Self::Usr2),
            _ => Err(Error::invalid(
                "only USR1 and USR2 can be sent; to stop a job, cancel it",
            )),
        }
    }
}

/// A backend. Making one must cost nothing: no client, file or network until a method needs it.
///
/// Its settings are its table of the job: [`Settings::get`] parses that into its own type.
#[async_trait]
pub trait Launcher: Send + Sync + 'static {
    /// The name in `--on`, in job ids and of its table: `a-z`, `0-9` and `-`.
    fn backend(&self) -> &str;

    /// Whether it can honour every key of `job`, its own table included, and if not, which key it
    /// cannot and why. Pure. The job has passed [`JobSpec::validate`].
    fn accepts(&self, job: &JobSpec) -> Result<()>;

    /// Whether it may be chosen for a job that names no backend. A cluster should not be.
    fn is_default(&self) -> bool {
        false
    }

    /// Whether a job may name a queue. If not, [`Launcher::queues`] may still describe the hosts,
    /// and a job that fits none of them is refused.
    fn has_queues(&self) -> bool {
        false
    }

    /// Whether a replica may have several `workers`. If not, a job that has is refused.
    fn runs_workers(&self) -> bool {
        false
    }

    /// Whether a role may be a `service`. If not, a job that has one is refused.
    ///
    /// Services are the job's last roles. Every role gets [`Attempt::service_env`]. A service gets
    /// no [`UserSignal`], and its output is no [`Activity`]. Once the gang has succeeded, either stop
    /// them, or report them in [`Facts::services`](crate::Facts::services) to have that done.
    fn runs_services(&self) -> bool {
        false
    }

    /// Whether it brings [`Attempt::code`] to the workers. If not, a job that has any is refused.
    fn ships_code(&self) -> bool {
        false
    }

    /// Refuses a job whose archive, of so many bytes, is too large for it. Pure.
    fn check_code(&self, _job: &JobSpec, _bytes: u64) -> Result<()> {
        Ok(())
    }

    /// For workers that share a disk with this machine: where each job gets its copy of its code,
    /// which is then unpacked for the backend and outlasts the job.
    fn work_dir(&self, _job: &JobSpec, _state_dir: &Path) -> Option<PathBuf> {
        None
    }

    /// Whether it has [`Run::activity`]. If not, a job with a `stall_timeout` is refused.
    fn sees_activity(&self) -> bool {
        false
    }

    /// Whether the backend gets the values of `secret_env` from a store of its own. If so, they need
    /// not be set here, and [`Launch::secret_env`] holds only the token.
    fn fetches_secrets(&self) -> bool {
        false
    }

    /// What to warn of at a launch or a dry run of `job`, such as a setting that is ignored. Asks
    /// the backend nothing.
    fn advice(&self, _job: &JobSpec) -> Vec<String> {
        Vec::new()
    }

    /// What goes on working for `job` once no opweave process is left. Pure.
    fn detached(&self, _job: &JobSpec) -> Detached {
        Detached::default()
    }

    /// The queues whose names match the query's pattern. It may return others too. It is not called
    /// for a job that names its queue without a wildcard.
    async fn queues(&self, _query: &QueueQuery) -> Result<Listing> {
        Ok(Listing::default())
    }

    /// Looks up what [`Launcher::render`] must know beyond the job, such as the region or the
    /// queue's policy. Creates nothing.
    ///
    /// `queue` is the selectors' choice, holding only what fits the job; or just a name, where the
    /// job gave one without a wildcard; or `None`, where it gave none. An error of kind
    /// [`NoQueue`](crate::ErrorKind::NoQueue) passes on to the next-best queue.
    async fn place(&self, _job: &JobSpec, _queue: Option<&JobQueue>) -> Result<Placement> {
        Ok(Placement::default())
    }

    /// Whether it can itself keep `job` waiting until these launches of its own have succeeded, through
    /// their restarts, and never start it otherwise. If so, they come back as [`Attempt::earlier`].
    async fn can_follow(&self, _job: &JobSpec, _earlier: &[Locator]) -> bool {
        false
    }

    /// The request that [`Launcher::launch`] would make, in the backend's own notation, for a dry
    /// run to print. Pure, and so without secrets or the job token.
    fn render(&self, attempt: &Attempt) -> Result<String>;

    /// Hands the attempt to the backend, and returns as soon as the backend has it. Waiting for
    /// resources belongs to the [`Run`], as [`Progress::Queued`].
    ///
    /// An error must leave nothing behind. The future is never dropped half-way: if the launch is
    /// cancelled meanwhile, what it returns is stopped and removed. A long step, such as pulling an
    /// image, should give up early on [`Launch::cancelled`].
    async fn launch(&self, launch: &Launch) -> Result<Box<dyn Run>>;

    /// The run of an attempt that any process launched, without changing anything. Several
    /// processes may be attached at once.
    ///
    /// With a locator, succeed even if the backend has forgotten the job, and let [`Run::poll`] say
    /// so. Without one, search by [`Attach::name`]; finding nothing is an error of kind
    /// [`NotFound`](crate::ErrorKind::NotFound).
    async fn attach(&self, target: &Attach) -> Result<Box<dyn Run>>;

    /// The user's opweave jobs that the backend knows of, so that those launched from another
    /// machine can be listed too.
    async fn list(&self, _settings: &Settings) -> Result<Vec<Status>> {
        Ok(Vec::new())
    }

    /// [`Launcher::list`], for a backend that may find only some: with a warning that says so.
    async fn list_in_part(&self, settings: &Settings) -> Result<(Vec<Status>, Option<String>)> {
        Ok((self.list(settings).await?, None))
    }
}

/// One attempt on its backend. Methods may be called at the same time, and again after an error.
///
/// Dropping it must not stop a job that can outlive this process.
#[async_trait]
pub trait Run: Send + Sync + 'static {
    /// What [`Launcher::attach`] needs to find this attempt again. It is stored in the job's
    /// record, so it holds no secret and every later release must read it.
    fn locator(&self) -> Locator;

    /// Where the attempt stands now, as [`Facts::verdict`](crate::Facts::verdict) gives it. Never
    /// waits for the attempt. May be dropped at any point.
    ///
    /// Not knowing is an error, never an outcome: the call is made again later, and the job's
    /// status stays as it was. An attempt that is certainly gone without a trace has ended as
    /// [`Reason::Lost`](opweave_job::Reason::Lost).
    async fn poll(&self) -> Result<Progress>;

    /// Returns when it is worth polling again: by default, after a second. May be dropped at any
    /// point.
    async fn changed(&self) {
        tokio::time::sleep(POLL_INTERVAL).await;
    }

    /// Sends every worker `signal`, and nothing else of the attempt.
    async fn signal(&self, signal: UserSignal) -> Result<()> {
        let message = format_args!("this backend cannot send {signal} to its workers");
        Err(Error::invalid(message))
    }

    /// Sends every worker SIGTERM, or SIGKILL if `grace` is zero, or takes a waiting attempt out
    /// of its queue. Does not wait for the end, and succeeds if that has already come.
    ///
    /// Pass `grace` on if the backend takes one. Either way this is called again with zero once
    /// `grace` has passed. Logs should stay readable.
    async fn terminate(&self, grace: Duration) -> Result<()>;

    /// The output from its start, in chunks of bounded size, read only as fast as it is taken.
    ///
    /// When following, it waits for replicas that have not started, resumes after a dropped
    /// connection, and ends once the attempt has ended and all of its output is delivered.
    /// A replica that never started has no output, which is not an error.
    /// [`follow`](crate::follow) does all that for a backend that can read one log from a cursor.
    async fn logs(&self, query: LogQuery) -> Result<LogStream>;

    /// The signs of life of an attempt that runs. Not knowing is an error.
    async fn activity(&self) -> Result<Activity> {
        Ok(Activity::default())
    }

    /// Called once the attempt has ended, before the outcome is written: gives back what it held,
    /// such as GPUs or a network, but keeps its logs.
    async fn finish(&self) -> Result<()> {
        Ok(())
    }

    /// Deletes all that is left of an ended attempt. What is already gone counts as deleted.
    async fn remove(&self) -> Result<()>;

    /// That some output could not be kept and why, as of the last poll. It goes into the status.
    fn lost_output(&self) -> Option<String> {
        None
    }

    /// What the backend's own tools call it.
    fn backend_id(&self) -> Option<String> {
        None
    }

    /// When it first ran and when it ended, as far as the backend has said by the last poll.
    fn times(&self) -> (Option<SystemTime>, Option<SystemTime>) {
        (None, None)
    }

    /// The job's name, if the backend keeps it, for a job that was attached to by its id alone.
    fn job_name(&self) -> Option<String> {
        None
    }

    /// The job's own grace period, likewise.
    fn job_grace(&self) -> Option<Duration> {
        None
    }

    /// The workers' copy of its code, likewise.
    fn job_folder(&self) -> Option<PathBuf> {
        None
    }

    /// What [`Relaunch::of`] gave at its launch, likewise. With this and [`Run::backend_id`], another
    /// machine follows the job to its next launch.
    fn relaunch(&self) -> Option<Relaunch> {
        None
    }

    /// How each attempt ended that the backend has restarted itself, oldest first, as of the last
    /// poll.
    fn restarted(&self) -> Vec<Failure> {
        Vec::new()
    }

    /// The current attempt, counted from 1, as of the last poll: for such a job too, and for a
    /// backend that restarts jobs itself ([`Detached::retries`]).
    fn attempt(&self) -> Option<u32> {
        None
    }
}
