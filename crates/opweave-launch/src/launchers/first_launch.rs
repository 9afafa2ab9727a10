//! A job's first launch from this process: its record, its supervisor, and undoing both.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use opweave_backend::{Detached, Secrets};
use opweave_job::{JobId, JobSpec};
use opweave_store::Record;
use tokio::sync::oneshot;

use super::{Launchers, Mode};
use crate::choice::{Chooser, Placed};
use crate::code::Source;
use crate::job::{Job, Supervisor};
use crate::supervision::fails_over;
use crate::{Error, JobHandle, Result};

impl Launchers {
    pub(super) async fn start_here(
        &self,
        spec: &JobSpec,
        mode: Mode,
        cancel: impl Future<Output = ()>,
    ) -> Result<JobHandle> {
        let mut cancel = pin!(cancel);
        let (like, mut chooser) = (self.model()?, Chooser::new());
        let (placed, code) = tokio::select! {
            biased;
            () = &mut cancel => return Err(Error::cancelled()),
            placed = self.look_ahead(spec, like.as_ref(), &mut chooser) => placed?,
        };
        let (launcher, alone) = (Arc::clone(&placed.launcher), placed.launcher.detached(spec));
        let (job, supervisor) = self.create(|| placed.new_record(spec.clone(), like.as_ref()))?;
        let handle = JobHandle::new(Arc::clone(&job));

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
            self.leave(launcher.backend(), &duties(alone, spec), handle.id())
                .await;
        }
        Ok(handle)
    }

    /// Finds the job's place and its code, and so refuses what cannot run. Creates nothing.
    pub(super) async fn look_ahead(
        &self,
        job: &JobSpec,
        like: Option<&Record>,
        chooser: &mut Chooser,
    ) -> Result<(Placed, Option<Source>)> {
        // One that is missing is refused before a backend is asked anything.
        for backend in job.backends() {
            Secrets::of(
                self.get(backend)?.fetches_secrets(),
                job,
                &self.context.secrets,
            )?;
        }
        let code = Source::of(&self.context, job, like).await?;
        Ok((chooser.choose(&self.context, job, None).await?, code))
    }

    /// Stores the first of these records whose id is free.
    pub(super) fn create(
        &self,
        record: impl Fn() -> Result<Record>,
    ) -> Result<(Arc<Job>, Supervisor)> {
        let store = self.context.store()?;
        let (record, lease) = loop {
            let record = record()?;
            match store.create(&record) {
                Err(opweave_store::Error::Exists(_)) => {}
                lease => break (record, lease?),
            }
        };
        let job = Job::new(&self.context, record.clone())?;
        Ok((Arc::clone(&job), Supervisor::new(job, lease, record)))
    }

    /// Says what a detached job's backend does not do alone, and who does.
    async fn leave(&self, backend: &str, duties: &[&str], id: &JobId) {
        let duties = duties.join(", ");
        if duties.is_empty() {
            return;
        }
        if !self.without_keeper && self.attach_keeper(id).await.is_ok() {
            self.context.warn(kept_warning(backend, &duties));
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
    let launched = async {
        if let Some(code) = code {
            supervisor.ship(code, &placed).await?;
        }
        supervisor.launch(Ok(placed), mode == Mode::Detached).await
    };
    if let Err(error) = launched.await {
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

pub(super) fn kept_warning(backend: &str, duties: &str) -> String {
    format!("on {backend}, these depend on a keeper process on this machine: {duties}")
}

/// What `job` needs, and its backend does not do `alone`.
pub(super) fn duties(alone: Detached, job: &JobSpec) -> Vec<&'static str> {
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
        ("failover to another queue", fails_over(job)),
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
