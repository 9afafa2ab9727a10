//! A job's first launch from this process: its record, its supervisor, and undoing both.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use opweave_job::{JobId, JobSpec, State, Status};
use opweave_store::{Lease, Record, Store};
use tokio::sync::oneshot;

use crate::choice::{self, Placed};
use crate::job::Job;
use crate::launchers::Mode;
use crate::secrets::Secrets;
use crate::supervise::Supervisor;
use crate::{Error, JobHandle, Launcher, Launchers, Result};

impl Launchers {
    pub(crate) async fn start_here(
        &self,
        launcher: Arc<dyn Launcher>,
        spec: &JobSpec,
        mode: Mode,
        cancel: impl Future<Output = ()>,
    ) -> Result<JobHandle> {
        let mut cancel = pin!(cancel);
        let secrets = Secrets::of(spec, &self.secrets)?;
        let placing = async {
            let candidates = choice::candidates(launcher.as_ref(), spec, &self.notices).await?;
            choice::place(launcher.as_ref(), spec, candidates, &self.notices).await
        };
        let placed = tokio::select! {
            biased;
            () = &mut cancel => return Err(Error::cancelled()),
            placed = placing => placed?,
        };
        let spec = &placed.settle(launcher.backend(), spec.clone())?;
        let store = self.store()?;
        let (record, lease) = create_record(&store, launcher.as_ref(), spec, &placed)?;
        let job = Job::new(record.clone(), Arc::clone(&launcher), store, self);
        let handle = JobHandle::new(Arc::clone(&job));
        let supervisor = Supervisor::new(Arc::clone(&job), lease, record);

        // The launch runs in a task, so that it can clear up after a caller who stops waiting.
        let (reply, mut replied) = oneshot::channel();
        let unwanted = Arc::new(AtomicBool::new(false));
        let mut claim = Claim(Some((Arc::clone(&job), Arc::clone(&unwanted))));
        job.drive_with(first_launch(
            supervisor, placed, secrets, mode, unwanted, reply,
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
            unattended(launcher.as_ref(), spec, handle.id())
                .inspect(|warning| self.notices.warn(warning));
        }
        Ok(handle)
    }
}

async fn first_launch(
    mut supervisor: Supervisor,
    placed: Placed,
    secrets: Secrets,
    mode: Mode,
    unwanted: Arc<AtomicBool>,
    reply: oneshot::Sender<Result<()>>,
) -> Result<()> {
    // Nobody hears a reply if the caller has gone.
    if let Err(error) = supervisor.launch(placed, 1, secrets).await {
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

pub(crate) fn new_id(launcher: &dyn Launcher, job: &JobSpec, placed: &Placed) -> Result<JobId> {
    let scope = placed.placement.scope.as_deref();
    Ok(JobId::generate(
        launcher.backend(),
        scope,
        job.name_or_default(),
    )?)
}

fn create_record(
    store: &Store,
    launcher: &dyn Launcher,
    job: &JobSpec,
    placed: &Placed,
) -> Result<(Record, Lease)> {
    loop {
        let status = Status::new(
            new_id(launcher, job, placed)?,
            job.name_or_default(),
            State::Queued,
        );
        let record = Record::new(status, Some(job.clone()));
        match store.create(&record) {
            Err(opweave_store::Error::Exists(_)) => {}
            lease => return Ok((record, lease?)),
        }
    }
}

/// The warning about what `job` asks for and its backend does not do alone.
fn unattended(launcher: &dyn Launcher, job: &JobSpec, id: &JobId) -> Option<String> {
    let alone = launcher.detached(job);
    let fails_over = job.pending_timeout.is_some() && choice::has_alternatives(job);
    let duties = [
        (
            "stopping the other replicas when one fails",
            job.world_size() > 1 && !alone.gang_stop,
        ),
        ("`timeout`", job.timeout.is_some() && !alone.timeout),
        (
            "`pending_timeout`",
            job.pending_timeout.is_some() && !alone.pending_timeout,
        ),
        ("failover to another queue", fails_over),
        (
            "`retries`",
            job.retries.is_some_and(|retries| retries > 0) && !alone.retries,
        ),
    ];
    let duties: Vec<&str> = duties
        .into_iter()
        .filter_map(|(duty, needs_client)| needs_client.then_some(duty))
        .collect();
    (!duties.is_empty()).then(|| {
        format!(
            "on {}, these work only while a client is attached: {}\nhint: `opweave wait {id}` attaches one",
            launcher.backend(),
            duties.join(", ")
        )
    })
}
