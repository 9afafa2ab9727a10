//! `opweave run`.

use std::env;
use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use opweave::job::{Config, JobSpec, Role, Status};
use opweave::launch::{self, ErrorKind, JobHandle, Launchers, UserSignals};
use rustix::process::getpgrp;
use rustix::termios::tcgetpgrp;

use super::flags::JobFlags;
use super::interrupt::Interrupts;
use super::{join, many, report};
use crate::failure::{Failure, Result};
use crate::output::{self, progress};

/// Of a command that SIGPIPE would have ended.
const OUTPUT_CLOSED: u8 = 141;

#[derive(clap::Args)]
pub(crate) struct Run {
    /// A job file in TOML, JSON or YAML; flags override it
    #[arg(value_name = "JOB.toml")]
    file: Option<PathBuf>,
    #[command(flatten)]
    job: JobFlags,
    #[command(flatten)]
    how: How,
    /// Start local workers that join another launcher's job
    #[arg(long, conflicts_with_all = ["detach", "on", "queue", "image", "gpus", "retries", "requeue", "code", "sweep", "after", "profile"])]
    join: bool,
}

#[derive(clap::Args)]
pub(crate) struct How {
    /// Print the job's id and leave it running
    #[arg(long)]
    pub(super) detach: bool,
    /// Only print what the backend would be sent
    #[arg(long)]
    pub(super) dry_run: bool,
}

impl Run {
    pub(super) async fn run(self, verbose: bool) -> Result {
        let mut launchers = launch::launchers().on_notice(progress::on_notice);
        let config = match self.join {
            true => Config::default(),
            false => self.job.config()?,
        };
        let job = (self.job).into_job(self.file.as_deref(), &launchers, &config)?;
        if matches!(&job.roles[..], [Role { command, .. }] if command.is_empty()) {
            return Err(match self.file {
                Some(file) => Failure::usage(format_args!(
                    "{}: the job has no `role` with a `command`",
                    file.display()
                )),
                None => Failure::usage("there is no command to run")
                    .with_hint("give a job file, or a command after `--`"),
            });
        }
        if self.join {
            if let Some(input) = input() {
                launchers = launchers.input(input);
            }
            return join::run(launchers, job, self.how.dry_run).await;
        }
        self.how
            .launch(launchers.config(config), job, verbose)
            .await
    }
}

impl How {
    pub(super) async fn launch(&self, launchers: Launchers, job: JobSpec, verbose: bool) -> Result {
        let mut launchers = launchers.keeper(keeper_command(verbose));
        if let Some(input) = input().filter(|_| !self.detach) {
            launchers = launchers.input(input);
        }
        if self.dry_run {
            let request = launchers.dry_run(job.clone()).await?;
            many::announce(&job);
            return output::exact(format!("{}\n", request.trim_end()));
        }
        if !job.sweep.is_empty() {
            return many::run(&launchers, job.into(), self.detach).await;
        }

        let (mut interrupts, mut signals) = (Interrupts::new()?, UserSignals::new()?);
        if self.detach {
            let id = launchers.detach_until(job, interrupts.next()).await;
            progress::clear();
            return output::line(id?);
        }
        let job = launchers.launch_until(job, interrupts.next()).await;
        progress::clear();
        let job = job?;
        warn_of_outer_job(&job);
        let queue = job
            .spec()
            .filter(|spec| spec.queue.is_some() || spec.backends().len() > 1)
            .and(job.poll().await?.queue);
        let place = queue.map(|queue| format!(" in queue {}", output::one_line(&queue)));
        output::note(format!(
            "launched {}{}",
            job.id(),
            place.unwrap_or_default()
        ));
        let status = follow(&job, &mut interrupts, &mut signals, None).await?;
        report::conclude(&job, &status).await
    }
}

/// Shows the job's output until it ends. An interrupt cancels it with `grace`.
pub(super) async fn follow(
    job: &JobHandle,
    interrupts: &mut Interrupts,
    signals: &mut UserSignals,
    grace: Option<Duration>,
) -> Result<Status> {
    let outcome = tokio::select! {
        outcome = job.follow(progress::above(io::stdout()), progress::above(io::stderr())) => outcome,
        never = progress::track(job) => never,
        never = signals.pass_to(job) => never,
        failure = interrupts.stop("the job", job.id(), grace, |grace| job.terminate(grace)) => {
            return Err(failure);
        }
    };
    progress::clear();
    match outcome {
        // As in any pipeline, `opweave run … | head` ends when its reader does.
        Err(error) if error.kind() == ErrorKind::OutputClosed => {
            if job.is_on_this_machine() {
                job.terminate(None).await?;
            } else if !job.poll().await?.state.is_final() {
                let id = job.id();
                let message = format!("the output was closed, and {id} goes on");
                let hint = format!("`opweave wait {id}` follows it, and `opweave cancel` stops it");
                return Err(Failure::new(OUTPUT_CLOSED, message).with_hint(&hint));
            }
            Err(Failure::silent(OUTPUT_CLOSED))
        }
        outcome => Ok(outcome?),
    }
}

/// Standard input, unless it is the terminal and this command runs in the background. The worker is
/// in a session of its own, so nothing would keep it from taking what is typed for the shell.
fn input() -> Option<OwnedFd> {
    let is_behind = tcgetpgrp(io::stdin()).is_ok_and(|group| group != getpgrp());
    (!is_behind).then(|| io::stdin().as_fd().try_clone_to_owned().ok())?
}

/// A script may hide an inner `run` from the outer job's own warning.
fn warn_of_outer_job(job: &JobHandle) {
    let size = env::var("WORLD_SIZE").ok().and_then(|it| it.parse().ok());
    if let Some(size @ 2u32..) = size.filter(|_| job.is_on_this_machine()) {
        output::warn(format_args!(
            "this is one of {size} workers of a job, and without `--join` it has started a job of \
             its own, whose ranks do not meet the others'"
        ));
    }
}

/// Starts this command again as it was started, which may be through an interpreter.
pub(super) fn keeper_command(verbose: bool) -> Vec<OsString> {
    let before = env::args_os().take_while(|arg| arg != "run" && arg != "rerun");
    let mut command: Vec<OsString> = before.collect();
    command.pop_if(|last| last == "-v" || last == "--verbose");
    if let (..=1, Ok(binary)) = (command.len(), env::current_exe()) {
        command = vec![binary.into()];
    }
    command.push("keeper".into());
    command.extend(verbose.then(|| "-v".into()));
    command
}
