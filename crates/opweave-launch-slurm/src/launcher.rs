//! The Slurm backend.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use opweave_backend::{
    Attach, Attempt, Detached, Error, Launch, Launcher, Listing, Locator, Placement, QueueQuery,
    Result, Run, async_trait,
};
use opweave_job::{JobId, JobSpec, Settings, Status};
use opweave_select::JobQueue;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::cluster::Cluster;
use crate::environment::Environment;
use crate::options::{self, Options};
use crate::run::{Place, SlurmRun};
use crate::{BACKEND, advice, following, nesting, partitions, placement, script, search, submit};

/// Launches jobs on the Slurm cluster that `sbatch` reaches from this machine. Its partitions are
/// the queues.
#[derive(Debug, Default)]
pub struct SlurmLauncher {
    /// By the folder of their commands.
    clusters: Mutex<HashMap<Option<PathBuf>, Arc<Cluster>>>,
    /// Each job's, for as long as it has a run in this process.
    environments: Mutex<HashMap<JobId, Weak<OnceCell<Environment>>>>,
}

impl SlurmLauncher {
    /// A launcher that runs no command until it needs to.
    pub fn new() -> Self {
        Self::default()
    }

    fn cluster(&self, bin_dir: &Option<PathBuf>) -> Arc<Cluster> {
        let mut clusters = self.clusters.lock();
        let entry = clusters.entry(bin_dir.clone());
        Arc::clone(entry.or_insert_with(|| Arc::new(Cluster::new(bin_dir.clone()))))
    }

    fn environment(&self, id: &JobId) -> Arc<OnceCell<Environment>> {
        let mut all = self.environments.lock();
        all.retain(|_, kept| kept.strong_count() > 0);
        let kept = all.get(id).and_then(Weak::upgrade).unwrap_or_default();
        all.insert(id.clone(), Arc::downgrade(&kept));
        kept
    }

    fn open(&self, settings: &Settings) -> Result<(Arc<Cluster>, Options)> {
        let options = Options::of(settings)?;
        Ok((self.cluster(&options.bin_dir), options))
    }
}

#[async_trait]
impl Launcher for SlurmLauncher {
    fn backend(&self) -> &str {
        BACKEND
    }

    fn accepts(&self, job: &JobSpec) -> Result<()> {
        options::check(job)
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
        advice::of(job)
    }

    fn detached(&self, _job: &JobSpec) -> Detached {
        Detached::default()
            .gang_stop(true)
            .timeout(true)
            .retries(true)
            .stall_timeout(true)
    }

    fn ships_code(&self) -> bool {
        true
    }

    fn work_dir(&self, job: &JobSpec, state_dir: &Path) -> Option<PathBuf> {
        let job_dir = Options::of(&job.settings).ok()?.job_dir;
        Some(job_dir.as_deref().unwrap_or(state_dir).join("work"))
    }

    fn sees_activity(&self) -> bool {
        true
    }

    async fn queues(&self, query: &QueueQuery) -> Result<Listing> {
        let (cluster, _) = self.open(&query.settings)?;
        partitions::list(&cluster.commands).await
    }

    async fn place(&self, job: &JobSpec, queue: Option<&JobQueue>) -> Result<Placement> {
        let (cluster, options) = self.open(&job.settings)?;
        let partition = queue.map(|queue| queue.name.as_str());
        placement::place(&cluster.commands, job, &options, partition).await
    }

    async fn can_follow(&self, job: &JobSpec, earlier: &[Locator]) -> bool {
        let Ok((cluster, options)) = self.open(&job.settings) else {
            return false;
        };
        options::given(&options.sbatch, "dependency").is_none()
            && following::is_sound(cluster, earlier).await == Ok(true)
    }

    fn render(&self, attempt: &Attempt) -> Result<String> {
        nesting::check_scripts(attempt)?;
        script::render(attempt)
    }

    async fn launch(&self, launch: &Launch) -> Result<Box<dyn Run>> {
        let attempt = launch.attempt();
        let (cluster, options) = self.open(&attempt.job().settings)?;
        nesting::check_scripts(attempt)?;
        let kept = self.environment(attempt.id());
        if launch.is_at_home() {
            let _ = kept.set(Environment::here().without_secrets(attempt.job()));
        }
        let environment = kept.get().ok_or_else(|| {
            Error::other("the environment of its first launch is no longer known")
        })?;
        let mut run = submit::submit(cluster, launch, &options, environment).await?;
        run.environment = Some(kept);
        Ok(Box::new(run))
    }

    async fn attach(&self, target: &Attach) -> Result<Box<dyn Run>> {
        let mut run = match target.locator() {
            Some(locator) => {
                let place: Place = locator.parse()?;
                SlurmRun::new(self.cluster(&place.bin_dir), place)
            }
            None => {
                let (cluster, options) = self.open(target.settings())?;
                search::run(cluster, target, &options).await?
            }
        };
        run.environment = target.job().map(|_| self.environment(target.id()));
        Ok(Box::new(run))
    }

    async fn list(&self, settings: &Settings) -> Result<Vec<Status>> {
        Ok(self.list_in_part(settings).await?.0)
    }

    async fn list_in_part(&self, settings: &Settings) -> Result<(Vec<Status>, Option<String>)> {
        search::statuses(&self.open(settings)?.0).await
    }
}
