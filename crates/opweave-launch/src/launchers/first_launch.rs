//! A job's first launch from this process: its record, its supervisor, and undoing both.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use opweave_backend::{Detached, Secrets};
use opweave_job::{JobId, JobSpec};
use tokio::sync::oneshot;

use super::{Launchers, Mode};
use crate::choice::{self, Placed};
use crate::code::Source;
use crate::job::{Job, Supervisor};
use crate::supervision::has_alternatives;
use crate::{Error, JobHandle, Launcher, Result};

impl Launchers {
    pub(super) async fn start_here(
        &self,
        launcher: Arc<dyn Launcher>,
        spec: &JobSpec,
        mode: Mode,
        cancel: impl Future<Output = ()>,
    ) -> Result<JobHandle> {
        let mut cancel = pin!(cancel);
        // One that is missing is refused before the backend is asked anything.
        Secrets::of(launcher.fetches_secrets(), spec, &self.context.secrets)?;
        let like = self.model()?;
        let placing = async {
            let code = Source::of(&self.context, spec, like.as_ref()).await?;
            let candidates = choice::candidates(launcher.as_ref(), spec, &self.context).await?;
            let placed = choice::place(launcher.as_ref(), spec, candidates, &self.context).await?;
            Ok::<_, Error>((placed, code))
        };
        let (placed, code) = tokio::select! {
            biased;
            () = &mut cancel => return Err(Error::cancelled()),
            placed = placing => placed?,
        };
        let spec = &placed.settle(launcher.backend(), spec.clone())?;
        let store = self.context.store()?;
        let (record, lease) = loop {
            let mut record = placed.new_record(launcher.as_ref(), spec, &store)?;
            record.origin = like.as_ref().and_then(|like| like.origin.clone());
            match store.create(&record) {
                Err(opweave_store::Error::Exists(_)) => {}
                lease => break (record, lease?),
            }
        };
        let job = Job::new(&self.context, record.clone())?;
        let handle = JobHandle::new(Arc::clone(&job));
        let supervisor = Supervisor::new(Arc::clone(&job), lease, record);

        // The launch runs in a task, so that it can clear up after a caller who stops waiting.
        let (reply, mut replied) = oneshot::channel();
        let unwanted = Arc::new(AtomicBool::new(false));
        let mut claim = Claim(Some((Arc::clone(&job), Arc::clone(&unwanted))));
        job.drive_with(first_launch(
            supervisor,
            (placed, code),
            mode,
            unwanted,
            reply,
        ));
        let outcome = tokio::select! {
            biased;
            outcome = &mut replied => outcome,
            () = &mut cancel => {
                claim.give_up();
                replied.await
            }
        };
        claim.0 = None;
        outcome.map_err(|_| {
            Error::other(format_args!(
                "the `{}` launcher panicked",
                launcher.backend()
            ))
        })??;
        if mode == Mode::Detached {
            self.leave(launcher.as_ref(), spec, handle.id()).await;
        }
        Ok(handle)
    }

    /// Says what a detached job's backend does not do alone, and who does.
    async fn leave(&self, launcher: &dyn Launcher, job: &JobSpec, id: &JobId) {
        let alone = launcher.detached(job);
        let (backend, duties) = (launcher.backend(), duties(alone, job).join(", "));
        if duties.is_empty() {
            return;
        }
        if !self.without_keeper && self.attach_keeper(id).await.is_ok() {
            self.context.warn(format_args!(
                "on {backend}, these depend on a keeper process on this machine: {duties}"
            ));
        } else {
            self.context.warn(format_args!(
                "on {backend}, these work only while a client is attached: {duties}\n\
                 hint: `opweave wait {id}` attaches one"
            ));
        }
    }
}

async fn first_launch(
    mut supervisor: Supervisor,
    (placed, code): (Placed, Option<Source>),
    mode: Mode,
    unwanted: Arc<AtomicBool>,
    reply: oneshot::Sender<Result<()>>,
) -> Result<()> {
    // Nobody hears a reply if the caller has gone.
    if let Err(error) = supervisor
        .launch(placed, code, mode == Mode::Detached)
        .await
    {
        let _ = supervisor.remove().await;
        let _ = reply.send(Err(error));
        return Ok(());
    }
    let mut reply = Some(reply);
    if !unwanted.load(Ordering::Acquire) {
        reply.take().map(|reply| reply.send(Ok(())));
        if mode == Mode::Detached {
            return Ok(());
        }
    }
    supervisor.supervise().await?;
    if unwanted.load(Ordering::Acquire) {
        let removed = supervisor.remove().await;
        reply.map(|reply| reply.send(removed.and(Err(Error::cancelled()))));
    }
    Ok(())
}

/// Cancels a launch unless the caller gets to take its handle.
struct Claim(Option<(Arc<Job>, Arc<AtomicBool>)>);

impl Claim {
    fn give_up(&mut self) {
        if let Some((job, unwanted)) = self.0.take() {
            unwanted.store(true, Ordering::Release);
            job.request_stop_here(Duration::ZERO);
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.give_up();
    }
}

/// What `job` needs, and its backend does not do `alone`.
fn duties(alone: Detached, job: &JobSpec) -> Vec<&'static str> {
    let fails_over = job.pending_timeout.is_some() && has_alternatives(job);
    let duties = [
        (
            "stopping the other replicas when one fails",
            job.replica_count() > 1 && !alone.gang_stop,
        ),
        ("`timeout`", job.timeout.is_some() && !alone.timeout),
        (
            "`pending_timeout`",
            job.pending_timeout.is_some() && !alone.pending_timeout,
        ),
        ("failover to another queue", fails_over),
        ("`retries`", job.retries > Some(0) && !alone.retries),
        ("`requeue`", job.requeue > Some(0) && !alone.retries),
        (
            "`stall_timeout`",
            job.stall_timeout.is_some() && !alone.stall_timeout,
        ),
    ];
    let duties = duties.into_iter();
    let left = duties.filter_map(|(duty, needs_client)| needs_client.then_some(duty));
    left.chain(alone.urgent).collect()
}
