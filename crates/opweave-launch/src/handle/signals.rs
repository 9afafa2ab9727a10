//! SIGUSR1 and SIGUSR2, on their way to a job's workers.

use opweave_job::State;
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::JobHandle;
use crate::{Error, Result, UserSignal};

impl JobHandle {
    /// Sends `signal` to each of the job's workers, and not to their children.
    pub async fn signal(&self, signal: UserSignal) -> Result<()> {
        let (status, record) = (self.poll().await?, self.job.store.read(self.id())?);
        let is_running = status.state == State::Running;
        let Some(launched) = record.launches.last().filter(|_| is_running) else {
            let (id, state) = (status.id, status.state);
            let message = format_args!("{id} is {state}, so it has no worker to get {signal}");
            return Err(Error::other(message));
        };
        let (run, what) = (self.job.run(launched).await?, format!("send {signal}"));
        self.job.call(&what, run.signal(signal)).await
    }
}

/// This process's own SIGUSR1 and SIGUSR2, which never end it once this has been made.
#[derive(Debug)]
pub struct UserSignals([Signal; 2]);

impl UserSignals {
    /// Needs a Tokio runtime.
    pub fn new() -> Result<Self> {
        let listen = |kind| signal(kind).map_err(|cause| Error::cannot("handle signals", cause));
        let kinds = [SignalKind::user_defined1(), SignalKind::user_defined2()];
        Ok(Self([listen(kinds[0])?, listen(kinds[1])?]))
    }

    /// Passes each on to `job`'s workers, and never returns. One that cannot be passed on is a
    /// [warning](crate::Notice::Warning).
    pub async fn pass_to<Never>(&mut self, job: &JobHandle) -> Never {
        loop {
            if let Err(error) = job.signal(self.next().await).await {
                job.job.context.warn(error);
            }
        }
    }

    pub(crate) async fn next(&mut self) -> UserSignal {
        let [first, second] = &mut self.0;
        tokio::select! {
            _ = first.recv() => UserSignal::Usr1,
            _ = second.recv() => UserSignal::Usr2,
        }
    }
}
