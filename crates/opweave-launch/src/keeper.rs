//! The keeper: a process that supervises one job on this machine, in a session of its own.
//!
//! Client and keeper talk in lines of JSON over the keeper's standard input and output. The keeper
//! inherits the client's environment and working directory, so secrets need not be sent. If its
//! input closes before the client has said [`Order::Detach`], the client was killed or has given
//! up, and the keeper cancels the job. All else goes through the job's record.

use std::ffi::OsString;
use std::io::{self, BufRead, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::pin::pin;
use std::process::Stdio;
use std::sync::mpsc;
use std::thread;

use futures::{FutureExt, StreamExt};
use opweave_job::{JobId, JobSpec};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{ChildStdin, ChildStdout, Command};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::launchers::Mode;
use crate::notice::Notices;
use crate::{Error, JobHandle, Launchers, Notice, Result};

/// From client to keeper. A later release's keeper must understand these.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Order {
    /// The folder goes as bytes, since a path need not be text.
    Launch {
        job: Box<JobSpec>,
        state_dir: Vec<u8>,
    },
    Detach,
}

/// From keeper to client, which passes over what it does not know.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Report {
    Notice(Notice),
    Launched(JobId),
    Failed(Error),
    /// The record has changed.
    Changed,
}

impl Launchers {
    /// Serves as the [keeper](Launchers::keeper) of the one job that comes on standard input, and
    /// returns when that has ended. `shutdown` cancels it.
    ///
    /// This takes over the process: its standard input and output, and its session.
    pub async fn keep(self, shutdown: impl Future<Output = ()>) -> Result<()> {
        // This fails only for a process that a shell started, which has no terminal to outlive.
        let _ = rustix::process::setsid();
        // Threads, so that a client that has been suspended does not hold up supervision.
        let (reports, to_write) = mpsc::channel();
        let spawned = thread::Builder::new().spawn(move || write_reports(&to_write));
        let writer = spawned
            .map_err(|cause| Error::other(format_args!("cannot start a thread: {cause}")))?;
        let outcome = self.keep_job(&reports, shutdown).await;
        if let Err(error) = &outcome {
            let _ = reports.send(Some(Report::Failed(error.clone())));
        }
        let _ = reports.send(None);
        let _ = writer.join();
        outcome
    }

    async fn keep_job(
        self,
        reports: &mpsc::Sender<Option<Report>>,
        shutdown: impl Future<Output = ()>,
    ) -> Result<()> {
        let mut orders = read_orders()?;
        let Some(Order::Launch { mut job, state_dir }) = orders.recv().await else {
            return Err(Error::invalid(
                "the keeper was sent no job; `opweave run` starts it",
            ));
        };
        let sender = reports.clone();
        // A client that has gone needs no reports.
        let report = move |report| drop(sender.send(Some(report)));
        let notify = report.clone();
        let launchers = self
            .state_dir(OsString::from_vec(state_dir))
            .on_notice(move |notice| notify(Report::Notice(notice)));

        let abandoned = async {
            if matches!(orders.recv().await, Some(Order::Detach)) {
                std::future::pending().await
            }
        };
        let mut cancel = pin!(
            async {
                tokio::select! {
                    () = abandoned => {}
                    () = shutdown => {}
                }
            }
            .shared()
        );
        let launcher = launchers.choose(&mut job)?;
        let handle = launchers
            .start_here(launcher, &job, Mode::Attached, cancel.clone())
            .await?;
        report(Report::Launched(handle.id().clone()));

        let changes = handle.changes().for_each(|_| {
            report(Report::Changed);
            async {}
        });
        tokio::select! {
            () = changes => {}
            () = &mut cancel => handle.job.request_stop_here(handle.job.grace()),
        }
        handle.wait().await.map(drop)
    }

    pub(crate) async fn start_keeper(
        &self,
        job: &JobSpec,
        mode: Mode,
        cancel: impl Future<Output = ()>,
    ) -> Result<JobHandle> {
        let (mut orders, mut reports) = self.spawn_keeper()?;
        let state_dir = self.store()?.dir().as_os_str().as_bytes().to_vec();
        let job = Box::new(job.clone());
        send(&mut orders, &Order::Launch { job, state_dir }).await?;

        let mut launching = Box::pin(launched(&mut reports, &self.notices));
        let id = tokio::select! {
            biased;
            id = &mut launching => id?,
            () = cancel => {
                drop(orders);
                // The keeper may have been just too quick.
                let handle = self.attach(&launching.await?).await?;
                handle.terminate(Some(std::time::Duration::ZERO)).await?;
                handle.remove().await?;
                return Err(Error::cancelled());
            }
        };
        drop(launching);
        let handle = self.attach(&id).await?;
        if mode == Mode::Detached {
            // A keeper whose job has already ended is not there to hear it.
            let _ = send(&mut orders, &Order::Detach).await;
            return Ok(handle);
        }
        Ok(handle.relaying(orders, reports))
    }

    fn spawn_keeper(&self) -> Result<(ChildStdin, Lines<BufReader<ChildStdout>>)> {
        let default = ["opweave".into(), "keeper".into()];
        let command = self.keeper.as_deref().unwrap_or(&default);
        let (program, args) = command
            .split_first()
            .ok_or_else(|| Error::invalid("the keeper's command is empty"))?;
        let mut command = Command::new(program);
        command
            .args(args)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut keeper = command.spawn().map_err(|cause| {
            Error::other(format_args!(
                "cannot start `{}` to keep the job: {cause}",
                program.display()
            ))
            .with_hint("a detached job on this machine needs the opweave binary")
        })?;
        let pipes = keeper.stdin.take().zip(keeper.stdout.take());
        let (orders, reports) = pipes.ok_or_else(keeper_gone)?;
        Ok((orders, BufReader::new(reports).lines()))
    }
}

impl JobHandle {
    /// Passes on what the keeper reports, and holds its input open for as long as this runtime lives.
    fn relaying(self, orders: ChildStdin, mut reports: Lines<BufReader<ChildStdout>>) -> Self {
        let job = std::sync::Arc::clone(&self.job);
        tokio::spawn(async move {
            while let Ok(Some(line)) = reports.next_line().await {
                match serde_json::from_str(&line) {
                    Ok(Report::Notice(notice)) => job.notices.send(notice),
                    _ => job.nudge.notify_one(),
                }
            }
            job.nudge.notify_one();
            drop(orders);
        });
        self
    }
}

async fn launched(reports: &mut Lines<BufReader<ChildStdout>>, notices: &Notices) -> Result<JobId> {
    while let Ok(Some(line)) = reports.next_line().await {
        match serde_json::from_str(&line) {
            Ok(Report::Notice(notice)) => notices.send(notice),
            Ok(Report::Launched(id)) => return Ok(id),
            Ok(Report::Failed(error)) => return Err(error),
            Ok(Report::Changed) | Err(_) => {}
        }
    }
    Err(keeper_gone())
}

async fn send(orders: &mut ChildStdin, order: &Order) -> Result<()> {
    let mut line = serde_json::to_vec(order).map_err(Error::other)?;
    line.push(b'\n');
    orders.write_all(&line).await.map_err(|_| keeper_gone())
}

fn keeper_gone() -> Error {
    Error::other("the keeper process ended before it had launched the job")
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
    spawned.map_err(|cause| Error::other(format_args!("cannot start a thread: {cause}")))?;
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
