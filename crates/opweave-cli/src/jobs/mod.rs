//! Commands that launch and follow jobs.

mod flags;
mod interrupt;
mod join;
mod manage;
mod report;
mod run;

use std::time::Duration;

use opweave::job::{Config, parse_duration};
use opweave::launch::{self, ErrorKind, Launchers, LogQuery, UserSignal};

use self::interrupt::Interrupts;
use crate::failure::{Failure, Result};
use crate::output::{self, progress};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Launch a job and follow it
    Run(Box<run::Run>),
    /// Launch a job again, with the same code, and follow it
    Rerun {
        /// The job's id, or its name
        job: String,
        #[command(flatten)]
        how: run::How,
    },
    /// Show where a job stands
    Status {
        /// The job's id, or its name
        job: String,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// List jobs, oldest first
    List {
        /// Only this backend's jobs, with those launched from other machines
        #[arg(long, value_name = "BACKEND")]
        on: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show a job's output
    Logs {
        /// The job's id, or its name
        job: String,
        /// Go on until the job has ended
        #[arg(short, long)]
        follow: bool,
        /// Only this worker's output, byte for byte
        #[arg(long, value_name = "N")]
        rank: Option<u32>,
        /// Only this attempt's output, counted from 1
        #[arg(long, value_name = "N")]
        attempt: Option<u32>,
    },
    /// Wait for a job to end, and exit as it did
    Wait {
        /// The job's id, or its name
        job: String,
    },
    /// Stop a job, and wait until it has stopped
    Cancel {
        /// The job's id, or its name
        job: String,
        /// The time from SIGTERM to SIGKILL [default: the job's own]
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        grace: Option<Duration>,
    },
    /// Send each of a job's workers SIGUSR1 or SIGUSR2
    Signal {
        /// The job's id, or its name
        job: String,
        /// USR1 or USR2
        signal: UserSignal,
    },
    /// Delete a job that has ended, with its logs
    Remove {
        /// The job's id, or its name
        job: String,
        /// Also delete the workers' copy of its code, with all that they wrote there
        #[arg(long)]
        folder: bool,
    },
    /// Supervise the job that `run` sends
    #[command(hide = true)]
    Keeper,
}

impl Command {
    pub(crate) async fn run(self, verbose: bool) -> Result {
        let find = async |job: &str| Ok::<_, Failure>(launchers().find(job).await?);
        match self {
            Self::Run(run) => run.run(verbose).await,
            Self::Rerun { job, how } => {
                let job = find(&job).await?;
                (how.launch(launchers().like(job.id()), job.recorded()?, verbose)).await
            }
            Self::Status { job, json } => manage::status(&find(&job).await?, json).await,
            Self::List { on, json } => manage::list(&launchers(), on.as_deref(), json).await,
            Self::Logs {
                job,
                follow,
                rank,
                attempt,
            } => {
                let mut query = LogQuery::default();
                (query.follow, query.rank, query.attempt) = (follow, rank, attempt);
                manage::logs(&find(&job).await?, query).await
            }
            Self::Wait { job } => manage::wait(&find(&job).await?).await,
            Self::Cancel { job, grace } => manage::cancel(&find(&job).await?, grace).await,
            Self::Signal { job, signal } => Ok(find(&job).await?.signal(signal).await?),
            Self::Remove { job, folder } => manage::remove(find(&job).await?, folder).await,
            Self::Keeper => Ok(launch::launchers().keep(Interrupts::new()?.next()).await?),
        }
    }
}

/// For commands on jobs that exist. A slip in a settings file must not keep one from being cancelled.
fn launchers() -> Launchers {
    let config = Config::load().inspect_err(|error| output::warn(error));
    launch::launchers()
        .config(config.unwrap_or_default())
        .on_notice(progress::on_notice)
}

impl From<launch::Error> for Failure {
    fn from(error: launch::Error) -> Self {
        match error.kind() {
            ErrorKind::Invalid | ErrorKind::NotFound => Self::usage(error),
            ErrorKind::Cancelled => Self::new(interrupt::EXIT_CODE, error),
            _ => Self::no(error),
        }
    }
}

impl From<opweave::job::Error> for Failure {
    fn from(error: opweave::job::Error) -> Self {
        Self::usage(error)
    }
}
