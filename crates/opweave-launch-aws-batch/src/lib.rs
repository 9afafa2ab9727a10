//! Runs opweave jobs on AWS Batch, and describes its queues to the selectors.
//!
//! One replica runs as a plain container job, on EC2, Spot or Fargate. Several run as a multi-node
//! job, where a shell script on each node starts its workers and holds the gang together. Settings
//! come from the job's `[aws-batch]` table, and credentials from wherever the AWS CLI finds them.
//!
//! The tests use AWS's own SDK against moto, and against a stand-in written from AWS's
//! documentation. That pages, throttles, enforces the documented limits and runs each node's command
//! as a local process.

mod accept;
mod api;
mod aws;
mod clock;
mod discovery;
mod facts;
mod fault;
mod find;
mod instance_types;
mod logs;
mod node;
mod options;
mod overlay;
mod place;
mod ranks;
mod reports;
mod request;
mod restarts;
mod retries;
mod run;
mod size;
mod submit;

use std::sync::Arc;

use opweave_backend::{
    Attach, Attempt, Detached, Launch, Launcher, Listing, Placement, QueueQuery, Result, Run,
    async_trait,
};
use opweave_job::{JobSpec, Settings, Status};
use opweave_select::JobQueue;

use crate::aws::Aws;
use crate::options::{BACKEND, Options};
use crate::request::Request;

/// The `aws-batch` backend. Clones share their connections and their pace of calls.
#[derive(Clone, Debug, Default)]
pub struct AwsBatchLauncher {
    aws: Arc<Aws>,
}

impl AwsBatchLauncher {
    /// Takes credentials, region and endpoint from the environment, on first use.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes them from your own configuration, and reads nothing from the environment.
    pub fn with_config(config: aws_config::SdkConfig) -> Self {
        let aws = Arc::new(Aws::with_config(config));
        Self { aws }
    }
}

#[async_trait]
impl Launcher for AwsBatchLauncher {
    fn backend(&self) -> &str {
        BACKEND
    }

    fn accepts(&self, job: &JobSpec) -> Result<()> {
        accept::check(job, &Options::read(&job.settings)?)
    }

    fn has_queues(&self) -> bool {
        true
    }

    fn runs_workers(&self) -> bool {
        true
    }

    fn runs_services(&self) -> bool {
        true
    }

    fn advice(&self, job: &JobSpec) -> Vec<String> {
        let has_gpus = job.gang().any(|role| role.resources.gpus > 0);
        let small = job
            .roles
            .iter()
            .filter(|role| has_gpus && role.service && role.resources.gpus == 0);
        let warning = |role: &opweave_job::Role| {
            format!(
                "each replica of the service `{}` takes a whole GPU instance, since AWS Batch runs all of a job's nodes on one type",
                role.name
            )
        };
        small.map(warning).collect()
    }

    fn fetches_secrets(&self) -> bool {
        true
    }

    fn detached(&self, job: &JobSpec) -> Detached {
        let by_batch = job.timeout.is_none_or(|t| t >= request::SHORTEST_TIMEOUT);
        let timeout = by_batch || restarts::has_own_codes(job);
        restarts::detached(job, Detached::default().gang_stop(true).timeout(timeout))
    }

    fn ships_code(&self) -> bool {
        true
    }

    fn sees_activity(&self) -> bool {
        true
    }

    async fn queues(&self, query: &QueueQuery) -> Result<Listing> {
        discovery::discover(&self.aws, query).await
    }

    async fn place(&self, job: &JobSpec, queue: Option<&JobQueue>) -> Result<Placement> {
        place::place(&self.aws, job, queue).await
    }

    fn render(&self, attempt: &Attempt) -> Result<String> {
        Request::new(attempt, None, None).map(|request| request.to_json())
    }

    async fn launch(&self, launch: &Launch) -> Result<Box<dyn Run>> {
        Ok(Box::new(submit::submit(&self.aws, launch).await?))
    }

    async fn attach(&self, target: &Attach) -> Result<Box<dyn Run>> {
        Ok(Box::new(find::attach(&self.aws, target).await?))
    }

    async fn list(&self, settings: &Settings) -> Result<Vec<Status>> {
        find::list(&self.aws, settings).await
    }
}
