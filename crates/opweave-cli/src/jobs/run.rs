//! `opweave run`.

use std::env;
use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use opweave::job::{Config, JobSpec, Status};
use opweave::launch::{self, ErrorKind, JobHandle, Launchers, UserSignals};
use rustix::process::getpgrp;
use rustix::termios::tcgetpgrp;

use super::flags::JobFlags;
use super::interrupt::{self, Interrupts};
use super::{join, many, report};
use crate::failure::{Failure, Result};
use crate::output::{self, progress};

/// Of a command that SIGPIPE would have ended.
const OUTPUT_CLOSED: u8 = 141;

#[derive(clap::Args)]
pub(crate) struct Run {
    #[command(flatten)]
    job: JobFlags,
    #[command(flatten)]
    how: How,
    /// Take the defaults in [profile.NAME] of opweave.toml
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// As each replica of an outer job: start local workers that join that job
    #[arg(long, conflicts_with_all = ["detach", "on", "queue", "image", "gpus", "retries", "requeue", "code", "sweep", "after", "profile"])]
    join: bool,
}

#[derive(clap::Args)]
pub(crate) struct How {
    /// Print the job's id and leave it running
    #[arg(long)]
    pub(super) detach: bool,
    /// Print what would be sent to the backend, and create nothing
    #[arg(long)]
    pub(super) dry_run: bool,
}

impl Run {
    pub(super) async fn run(self, verbose: bool) -> Result {
        let mut launchers = launch::launchers().on_notice(progress::on_notice);
        let job = self.job.into_job(|backend| {
            launchers
                .get(backend)
                .is_ok_and(|launcher| launcher.has_queues())
        })?;
        if self.join {
            if let Some(input) = input() {
                launchers = launchers.input(input);
            }
            return join::run(launchers, job, self.how.dry_run).await;
        }
        let launchers = launchers.config(config(self.profile.as_deref())?);
        self.how.launch(launchers, job, verbose).await
    }
}

/// The settings files, with a profile on top.
pub(crate) fn config(profile: Option<&str>) -> Result<Config> {
    Ok(profile
        .into_iter()
        .try_fold(Config::load()?, Config::profile)?)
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

/// Shows the job's output until it ends. The first interrupt cancels it with `grace`, the second
/// kills it, and the third leaves it to the backend.
pub(super) async fn follow(
    job: &JobHandle,
    interrupts: &mut Interrupts,
    signals: &mut UserSignals,
    grace: Option<Duration>,
) -> Result<Status> {
    let mut following =
        pin!(job.follow(progress::above(io::stdout()), progress::above(io::stderr())));
    let mut tracking = pin!(progress::track(job));
    let mut passing = pin!(signals.pass_to(job));
    let mut stops = FuturesUnordered::new();
    let mut graces = [
        (grace, "cancelling; interrupt again to kill the job at once"),
        (Some(Duration::ZERO), "killing the job"),
    ]
    .into_iter();
    let outcome = loop {
        tokio::select! {
            outcome = &mut following => break outcome,
            never = &mut tracking => break never,
            never = &mut passing => break never,
            Some(stopped) = stops.next() => {
                if let Err(refusal) = stopped {
                    break Err(refusal);
                }
            }
            () = interrupts.next() => {
                let Some((grace, what)) = graces.next() else {
                    let message = format!("{} may not have stopped yet", job.id());
                    let failure = Failure::new(interrupt::EXIT_CODE, message);
                    return Err(failure.with_hint("`opweave cancel` waits until it has"));
                };
                output::note(what);
                stops.push(job.terminate(grace));
            }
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
