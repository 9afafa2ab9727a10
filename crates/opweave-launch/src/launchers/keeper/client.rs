//! The client's side.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{self, BoxFuture};
use opweave_job::{JobId, JobSpec};
use opweave_store::Record;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use super::{Order, Report};
use crate::context::Context;
use crate::job::Job;
use crate::launchers::{Launchers, Mode};
use crate::{Error, JobHandle, Result};

impl Launchers {
    pub(in crate::launchers) async fn start_keeper(
        &self,
        job: &JobSpec,
        mode: Mode,
        cancel: impl Future<Output = ()>,
    ) -> Result<JobHandle> {
        let (mut keeper, mut orders, state_dir) = self.spawn_keeper(true).await?;
        let (job, like) = (Box::new(job.clone()), self.like.clone());
        send(
            &mut orders,
            &Order::Launch {
                job,
                state_dir,
                like,
            },
        )
        .await?;

        let mut launching = Box::pin(keeper.launched());
        let id = tokio::select! {
            biased;
            id = &mut launching => id?,
            () = cancel => {
                drop(orders);
                // The keeper may have been just too quick.
                let handle = self.attach(&launching.await?).await?;
                handle.terminate(Some(Duration::ZERO)).await?;
                handle.remove_with_folder().await?;
                keeper.ended().await;
                return Err(Error::cancelled());
            }
        };
        drop(launching);
        let handle = match (self.attach(&id).await, keeper.record.take()) {
            (Err(_), Some(record)) => JobHandle::new(Job::new(&self.context, *record)?),
            (attached, _) => attached?,
        };
        if mode == Mode::Detached {
            // A keeper whose job has already ended is not there to hear it.
            let _ = send(&mut orders, &Order::Detach).await;
        } else if handle.job.record().status.state.is_final() {
            keeper.ended().await;
        } else {
            // The outcome is shown only once the keeper has said all and gone.
            let job = Arc::clone(&handle.job);
            handle.job.drive_with(async move {
                while let Some(report) = keeper.report().await {
                    if let Report::Ended(record) = report {
                        job.publish(&record);
                        return Ok(());
                    }
                    let record = job.store.read(&job.id).ok();
                    record
                        .filter(|record| !record.status.state.is_final())
                        .inspect(|record| job.publish(record));
                }
                drop(orders);
                job.keep_up().await
            });
        }
        Ok(handle)
    }

    /// Has a keeper supervise a cluster's job, which has been launched.
    pub(in crate::launchers) async fn attach_keeper(&self, id: &JobId) -> Result<()> {
        let (mut keeper, mut orders, state_dir) = self.spawn_keeper(false).await?;
        let id = id.clone();
        send(&mut orders, &Order::Attach { id, state_dir }).await?;
        keeper.launched().await.map(drop)
    }

    /// Returns once a keeper holds the jobs too. What it returns ends when the caller may go.
    pub(in crate::launchers) async fn keep_all(
        &self,
        name: String,
        ids: Vec<JobId>,
        mode: Mode,
    ) -> Result<BoxFuture<'static, ()>> {
        let (mut keeper, mut orders, state_dir) = self.spawn_keeper(false).await?;
        let is_detached = mode == Mode::Detached;
        send(
            &mut orders,
            &Order::Hold {
                name,
                ids,
                state_dir,
                is_detached,
            },
        )
        .await?;
        keeper.next_step().await?;
        if !is_detached {
            // Its input stays open for as long as this process cares.
            tokio::spawn(async move { (keeper.ended().await, orders) }.map(drop));
            return Ok(future::ready(()).boxed());
        }
        Ok(Box::pin(async move {
            // With the keeper gone, the records say what became of each job.
            if let Err(error) = keeper.next_step().await {
                keeper.context.warn(error);
            }
            let _ = send(&mut orders, &Order::Detach).await;
        }))
    }

    /// Also gives the state folder, for the first order.
    async fn spawn_keeper(&self, with_input: bool) -> Result<(Keeper, ChildStdin, Vec<u8>)> {
        let state_dir = self.context.store()?.dir().as_os_str().as_bytes().to_vec();
        let default = ["opweave".into(), "keeper".into()];
        let command = self.keeper.as_deref().unwrap_or(&default);
        let mut context = self.context.clone();
        context.input = context.input.filter(|_| with_input);
        let (keeper, mut orders) = Keeper::spawn(command, context)?;
        if !self.context.secrets.is_empty() {
            send(&mut orders, &Order::Secrets(self.context.secrets.clone())).await?;
        }
        Ok((keeper, orders, state_dir))
    }
}

struct Keeper {
    process: Child,
    reports: Lines<BufReader<ChildStdout>>,
    context: Context,
    /// As it was at the launch.
    record: Option<Box<Record>>,
}

impl Keeper {
    fn spawn(command: &[OsString], context: Context) -> Result<(Self, ChildStdin)> {
        let (program, args) = command
            .split_first()
            .ok_or_else(|| Error::invalid("the keeper's command is empty"))?;
        let input = match &context.input {
            Some(input) => input.try_clone(),
            None => File::open("/dev/null").map(Into::into),
        };
        let input = input.map_err(|cause| Error::cannot("pass on the job's input", cause))?;
        let mut command = Command::new(program);
        command
            .args(args)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(input);
        let mut process = command.spawn().map_err(|cause| {
            Error::cannot(
                format_args!("start `{}` to keep the job", program.display()),
                cause,
            )
            .with_hint("a detached job on this machine needs the opweave binary")
        })?;
        let pipes = process.stdin.take().zip(process.stdout.take());
        let (orders, reports) = pipes.ok_or_else(gone)?;
        let reports = BufReader::new(reports).lines();
        Ok((
            Self {
                process,
                reports,
                context,
                record: None,
            },
            orders,
        ))
    }

    /// The next report that is not for the user, or `None` once the keeper has exited.
    async fn report(&mut self) -> Option<Report> {
        while let Ok(Some(line)) = self.reports.next_line().await {
            match serde_json::from_str(&line) {
                Ok(Report::Notice(notice)) => self.context.notify(notice),
                Ok(Report::Log(line)) => tracing::debug!(target: "opweave_keeper", "{line}"),
                Ok(report) => return Some(report),
                Err(_) => {}
            }
        }
        // How it exited adds nothing to the record.
        let _ = self.process.wait().await;
        None
    }

    async fn launched(&mut self) -> Result<JobId> {
        let error = loop {
            match self.report().await {
                Some(Report::Created(record)) => self.record = Some(record),
                Some(Report::Launched(id)) => return Ok(id),
                Some(Report::Failed(error)) => break error,
                _ => return Err(gone()),
            }
        };
        self.ended().await;
        Err(error)
    }

    async fn next_step(&mut self) -> Result<()> {
        match self.report().await {
            Some(Report::Holding | Report::Settled) => Ok(()),
            Some(Report::Failed(error)) => Err(error),
            _ => Err(gone()),
        }
    }

    async fn ended(&mut self) {
        while self.report().await.is_some() {}
    }
}

async fn send(orders: &mut ChildStdin, order: &Order) -> Result<()> {
    let mut line = serde_json::to_vec(order).map_err(Error::other)?;
    line.push(b'\n');
    orders.write_all(&line).await.map_err(|_| gone())
}

fn gone() -> Error {
    Error::other("the keeper process ended before it had launched the job")
}
