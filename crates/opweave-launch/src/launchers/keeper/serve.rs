//! The keeper's side.

use std::cell::Cell;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::pin::pin;
use std::sync::atomic::Ordering;
use std::sync::{OnceLock, mpsc};
use std::thread;

use futures::FutureExt;
use opweave_job::JobId;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::{Order, Report};
use crate::launchers::many::Turns;
use crate::launchers::{Launchers, Mode};
use crate::{Error, Result, UserSignals, choice};

/// A keeper has one client at most.
static TO_CLIENT: OnceLock<mpsc::Sender<Option<Report>>> = OnceLock::new();

impl Launchers {
    /// Sends a line of the keeper's log to its client, without waiting. A keeper has no stderr.
    #[doc(hidden)]
    pub fn log_to_client(line: &str) {
        if let Some(reports) = TO_CLIENT.get() {
            // A client that has gone needs no log.
            let _ = reports.send(Some(Report::Log(line.to_owned())));
        }
    }

    /// Serves as the [keeper](Launchers::keeper) of the jobs that come on standard input, and
    /// returns when they have ended. `shutdown` cancels them, unless they are a cluster's.
    ///
    /// This takes over the process: its standard streams, its session, SIGUSR1 and SIGUSR2.
    pub async fn keep(self, shutdown: impl Future<Output = ()>) -> Result<()> {
        // This fails only for a process that a shell started, which has no terminal to outlive.
        let _ = rustix::process::setsid();
        // Threads, so that a client that has been suspended does not hold up supervision.
        let (reports, to_write) = mpsc::channel();
        TO_CLIENT.get_or_init(|| reports.clone());
        let spawned = thread::Builder::new().spawn(move || write_reports(&to_write));
        let writer = spawned.map_err(|cause| Error::cannot("start a thread", cause))?;
        let outcome = self.keep_job(&reports, shutdown).await;
        if let Err(error) = &outcome {
            let _ = reports.send(Some(Report::Failed(error.clone())));
        }
        let _ = reports.send(None);
        let _ = writer.join();
        outcome
    }

    async fn keep_job(
        mut self,
        reports: &mpsc::Sender<Option<Report>>,
        shutdown: impl Future<Output = ()>,
    ) -> Result<()> {
        let (mut orders, mut signals) = (read_orders()?, UserSignals::new()?);
        let first = match orders.recv().await {
            Some(Order::Secrets(secrets)) => {
                self.context.secrets.extend(secrets);
                orders.recv().await
            }
            order => order,
        };
        let (mut job, state_dir) = match first {
            Some(Order::Launch {
                job,
                state_dir,
                like,
            }) => {
                self.like = like;
                (job, state_dir)
            }
            Some(Order::Attach { id, state_dir }) => {
                let launchers = self.state_dir(OsString::from_vec(state_dir));
                let handle = launchers.attach(&id).await?;
                handle.job.is_at_home.store(true, Ordering::Release);
                handle.job.drive();
                // So that it has the lease before the client returns.
                tokio::task::yield_now().await;
                let _ = reports.send(Some(Report::Launched(id)));
                return tokio::select! {
                    outcome = handle.wait() => outcome.map(drop),
                    () = shutdown => Ok(()),
                };
            }
            Some(Order::Hold {
                name,
                ids,
                state_dir,
                is_detached,
            }) => {
                let launchers = self.state_dir(OsString::from_vec(state_dir));
                let left = abandoned(&mut orders);
                return (launchers.keep_many(&name, ids, is_detached, reports, left, shutdown))
                    .await;
            }
            _ => {
                let message = "the keeper was sent no job; `opweave run` starts it";
                return Err(Error::invalid(message));
            }
        };
        let input = take_input().map_err(|cause| Error::cannot("take the job's input", cause))?;
        let sender = reports.clone();
        // A client that has gone needs no reports.
        let report = move |report| drop(sender.send(Some(report)));
        let notify = report.clone();
        let launchers = self
            .state_dir(OsString::from_vec(state_dir))
            .input(input)
            .on_notice(move |notice| notify(Report::Notice(notice)));

        let shutdown = shutdown.shared();
        let cancel = async {
            tokio::select! {
                () = abandoned(&mut orders) => {}
                () = shutdown.clone() => {}
            }
        };
        let mut cancel = pin!(cancel.shared());
        choice::launcher(&launchers.context, &mut job)?;
        let handle = launchers
            .start_here(&job, Mode::Attached, cancel.clone())
            .await?;
        report(Report::Created(Box::new(
            handle.job.record().as_ref().clone(),
        )));
        report(Report::Launched(handle.id().clone()));

        let mut views = handle.view.clone();
        let mut ended = pin!(handle.wait());
        let mut passing = pin!(signals.pass_to(&handle));
        let mut is_cancelled = false;
        loop {
            tokio::select! {
                biased;
                outcome = &mut ended => break outcome.map(drop)?,
                () = &mut cancel, if !is_cancelled => {
                    is_cancelled = true;
                    handle.job.request_stop_here(handle.job.grace());
                }
                never = &mut passing => return never,
                Ok(()) = views.changed() => report(Report::Changed),
            }
        }
        let (job, stored) = (&handle.job, handle.job.store.read(handle.id()));
        if !stored.is_ok_and(|record| record.status.state.is_final()) {
            report(Report::Ended(Box::new(job.record().as_ref().clone())));
            // The supervisor has the lease until it has written the record.
            tokio::select! {
                _ = job.lease() => {}
                () = shutdown.clone() => {}
            }
        }
        Ok(())
    }

    async fn keep_many(
        self,
        name: &str,
        ids: Vec<JobId>,
        is_detached: bool,
        reports: &mpsc::Sender<Option<Report>>,
        abandoned: impl Future<Output = ()>,
        shutdown: impl Future<Output = ()>,
    ) -> Result<()> {
        let holder = self.context.store()?.hold(name)?;
        let sender = reports.clone();
        let report = move |report| drop(sender.send(Some(report)));
        report(Report::Holding);
        let notify = report.clone();
        let launchers = self.on_notice(move |notice| notify(Report::Notice(notice)));
        let turns = Turns::new(launchers.clone(), is_detached, move || {
            report(Report::Settled)
        });
        // On this thread alone: several make each fork so costly that a local sweep is slower.
        let mut turns = pin!(turns.take(holder, ids.clone()));
        let (mut abandoned, mut shutdown) = (pin!(abandoned.fuse()), pin!(shutdown.fuse()));
        loop {
            let is_shutdown = tokio::select! {
                () = &mut turns => return Ok(()),
                () = &mut abandoned => false,
                () = &mut shutdown => true,
            };
            let has_cluster_jobs = Cell::new(false);
            launchers.request_stops(&ids, None, |record| {
                let is_here = launchers.context.native(record).keeper;
                has_cluster_jobs.set(has_cluster_jobs.get() || !is_here);
                is_here
            })?;
            if is_shutdown && has_cluster_jobs.get() {
                return Ok(());
            }
        }
    }
}

/// Returns if the client goes without a word.
async fn abandoned(orders: &mut UnboundedReceiver<Order>) {
    if matches!(orders.recv().await, Some(Order::Detach)) {
        std::future::pending().await
    }
}

/// Moves the worker's input out of the place of standard error, so that nothing is written to it.
fn take_input() -> io::Result<OwnedFd> {
    let input = io::stderr().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stderr(File::create("/dev/null")?)?;
    Ok(input)
}

fn read_orders() -> Result<UnboundedReceiver<Order>> {
    let (orders, received) = unbounded_channel();
    let read = move || {
        let lines = io::stdin().lock().lines().map_while(io::Result::ok);
        lines
            .map_while(|line| serde_json::from_str(&line).ok())
            .try_for_each(|order| orders.send(order).ok())
    };
    let spawned = thread::Builder::new().spawn(read);
    spawned.map_err(|cause| Error::cannot("start a thread", cause))?;
    Ok(received)
}

/// Until `None`, or until the client has gone.
fn write_reports(reports: &mpsc::Receiver<Option<Report>>) -> io::Result<()> {
    let mut out = io::stdout().lock();
    while let Ok(Some(report)) = reports.recv() {
        serde_json::to_writer(&mut out, &report)?;
        out.write_all(b"\n")?;
        out.flush()?;
    }
    Ok(())
}
