//! A caller's own steps around each launch.

use opweave_backend::async_trait;
use opweave_job::{JobId, JobSpec};

use crate::{Error, Result};

/// Runs in the caller's process, once per job or sweep: not for a dry run, a retry or a move to another
/// queue. Of a sweep, it learns the first id. Implement it under [`async_trait`](opweave_backend::async_trait).
#[async_trait]
pub trait Hook: Send + Sync + 'static {
    /// May change the job, whose settings are filled in and whose backend is not chosen yet. An
    /// error stops the launch before anything is created.
    async fn before_launch(&self, _job: &mut JobSpec) -> Result<()> {
        Ok(())
    }

    /// Learns how the launch went. It is called, last hook first, on each hook whose
    /// [`Hook::before_launch`] succeeded.
    async fn after_launch(&self, _job: &JobSpec, _outcome: Result<&JobId, &Error>) {}
}
