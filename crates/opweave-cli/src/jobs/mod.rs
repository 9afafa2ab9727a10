//! Commands that launch and follow jobs.

mod flags;
mod interrupt;
mod join;
mod manage;
mod many;
mod report;
mod run;
mod table;

use std::time::Duration;

use opweave::job::{Config, State, parse_duration};
use opweave::launch::{self, ErrorKind, Launchers, LogQuery, UserSignal};
use opweave::select::is_pattern;

pub(crate) use self::flags::JobFlags;
use self::interrupt::Interrupts;
pub(crate) use self::table::brief;
use crate::failure::{Failure, Result};
use crate::output::{self, progress};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Launch a job and show its output
    Run(Box<run::Run>),
    /// Launch jobs again, with the same code and settings
    Rerun {
        /// Ids, names, or patterns such as 'sweep-*'
        #[arg(required = true, value_name = "JOB")]
        jobs: Vec<String>,
        /// Only those that failed
        #[arg(long)]
        failed: bool,
        #[command(flatten)]
        how: run::How,
    },
    /// Show a job's status
    Status {
        /// The job's id, or its name
        job: String,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// List jobs, oldest first
    List {
        /// Only jobs whose names match this pattern
        #[arg(default_value = "*")]
        pattern: String,
        /// Only jobs in these states, with commas between them
        #[arg(long = "state", value_name = "STATE", value_delimiter = ',')]
        states: Vec<State>,
        /// Only this backend's jobs, including those from other machines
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
        /// Continue until the job ends
        #[arg(short, long)]
        follow: bool,
        /// Only this worker's output, byte for byte
        #[arg(long, value_name = "N")]
        rank: Option<u32>,
        /// Only this attempt's output, counted from 1
        #[arg(long, value_name = "N")]
        attempt: Option<u32>,
        /// Begin with each worker's last N lines
        #[arg(long, value_name = "N")]
        tail: Option<usize>,
    },
    /// Wait for jobs, and exit with the code of the first that did not succeed
    Wait {
        /// Ids, names, or patterns such as 'sweep-*'
        #[arg(required = true, value_name = "JOB")]
        jobs: Vec<String>,
    },
    /// Stop jobs, and wait until they have stopped
    Cancel {
        /// Ids, names, or patterns such as 'sweep-*'
        #[arg(required = true, value_name = "JOB")]
        jobs: Vec<String>,
        /// The time from SIGTERM to SIGKILL [default: the job's own]
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        grace: Option<Duration>,
    },
    /// Send a signal to every worker
    Signal {
        /// The job's id, or its name
        job: String,
        /// USR1 or USR2
        signal: UserSignal,
    },
    /// Delete jobs that have ended, with their logs
    Remove {
        /// Ids, names, or patterns such as 'sweep-*'
        #[arg(required = true, value_name = "JOB")]
        jobs: Vec<String>,
        /// Also delete the workers' copy of the code, and what they wrote there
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
            Self::Rerun { jobs, failed, how } => {
                many::rerun(launchers(), &jobs, failed, &how, verbose).await
            }
            Self::Status { job, json } => manage::status(&find(&job).await?, json).await,
            Self::List {
                pattern,
                states,
                on,
                json,
            } => manage::list(&launchers(), on.as_deref(), &pattern, &states, json).await,
            Self::Logs {
                job,
                follow,
                rank,
                attempt,
                tail,
            } => {
                let mut query = LogQuery::default();
                (query.follow, query.rank, query.attempt) = (follow, rank, attempt);
                query.tail = tail;
                manage::logs(&find(&job).await?, query).await
            }
            Self::Wait { jobs } => match only(&jobs) {
                Some(job) => manage::wait(&find(job).await?).await,
                None => many::wait(&launchers(), &jobs).await,
            },
            Self::Cancel { jobs, grace } => match only(&jobs) {
                Some(job) => manage::cancel(&find(job).await?, grace).await,
                None => many::cancel(&launchers(), &jobs, grace).await,
            },
            Self::Signal { job, signal } => Ok(find(&job).await?.signal(signal).await?),
            Self::Remove { jobs, folder } => match only(&jobs) {
                Some(job) => manage::remove(find(job).await?, folder).await,
                None => many::remove(&launchers(), &jobs, folder).await,
            },
            Self::Keeper => Ok(launch::launchers().keep(Interrupts::new()?.next()).await?),
        }
    }
}

/// The word, if there is one and it means one job.
fn only(words: &[String]) -> Option<&str> {
    match words {
        [word] if !is_pattern(word) => Some(word),
        _ => None,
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
