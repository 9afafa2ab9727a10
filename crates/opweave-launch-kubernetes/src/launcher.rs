//! The [`Launcher`].

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use opweave_backend::support::nvlink_advice;
use opweave_backend::{
    Attach, Attempt, Detached, Error, ErrorKind, Launch, Launcher, Listing, Placement, QueueQuery,
    Restarts, Result, Run, async_trait, size,
};
use opweave_job::{JobId, JobSpec, Settings, Status};
use opweave_select::JobQueue;

use crate::cluster::{Cluster, Clusters, Target};
use crate::render::{self, Manifests};
use crate::run::{self, KubernetesRun, Site};
use crate::settings::Table;
use crate::state::{Deletions, Objects, job, judge};
use crate::{BACKEND, code, kueue, marks, place};

/// A node that has NVLink has at least so many GPUs, as a rule.
const LINKED_GPUS: u32 = 4;

/// Runs jobs on the cluster that their `[kubernetes]` table names, or else that kubectl would use.
///
/// The jobs that one launcher follows share its calls to the API server. It connects when it first
/// has to. Use it from one Tokio runtime at a time.
pub struct KubernetesLauncher {
    clusters: Clusters,
    /// Labels this user's jobs, so that they can be listed.
    user: String,
}

impl KubernetesLauncher {
    /// A launcher that has not connected to anything yet.
    pub fn new() -> Self {
        let user = std::env::var("USER").or_else(|_| std::env::var("LOGNAME"));
        Self {
            clusters: Clusters::default(),
            user: marks::label_value(&user.unwrap_or_default()),
        }
    }

    async fn connect(&self, table: &Table) -> Result<(Target, Arc<Cluster>)> {
        let target = Target::of(table).await?;
        let cluster = self.clusters.get(&target, table.request_timeout).await?;
        Ok((target, cluster))
    }

    async fn start(&self, launch: &Launch, manifests: &Manifests<'_>) -> Result<KubernetesRun> {
        let (attempt, job) = (launch.attempt(), launch.attempt().job());
        let (target, cluster) = self.connect(&Table::read(&job.settings)?).await?;
        run::create(&cluster, manifests, launch).await?;
        let shape = job.roles.iter().map(|it| (it.replicas, it.worker_count()));
        let mut site = Site::new(target, &cluster, attempt.name().to_owned(), shape.collect());
        site.claim = manifests.claim();
        let run = KubernetesRun::new(
            Arc::clone(&cluster),
            site,
            attempt.dir(),
            launch.notifier(),
            None,
        );
        let has_doubts = manifests.presumes_shell() || manifests.secret(launch).is_some();
        if launch.is_detached()
            && has_doubts
            && let Err(error) = run.see_started(launch).await
        {
            return Err(run::undo(&cluster, attempt.name(), error).await);
        }
        Ok(run)
    }

    /// Finds an attempt by its labels.
    async fn search(&self, wanted: &Attach, mut table: Table) -> Result<KubernetesRun> {
        let id = wanted.id();
        table.namespace = id.scope_on(BACKEND).map(str::to_owned).or(table.namespace);
        let (target, cluster) = self.connect(&table).await?;
        let selector = match wanted.job() {
            Some(_) => marks::of_launch(wanted.name()),
            None => format!("{}={}", marks::JOB, id.slug()),
        };
        let jobs = cluster.api.list::<Job>(&selector).await?;
        let mut attempts = oldest_first(Objects::by_attempt(jobs, Vec::new()));
        let Some((name, objects)) = attempts.pop() else {
            let (namespace, server) = (&target.namespace, cluster.api.server());
            let message = format!("there is no job {id} in namespace {namespace} at {server}");
            return Err(Error::new(ErrorKind::NotFound, message));
        };
        let mut jobs: Vec<_> = objects.jobs.iter().collect();
        jobs.sort_by_key(|it| job::ranks(it).next());
        let shape = jobs
            .iter()
            .map(|it| (job::ranks(it).len() as u32, marks::workers(*it)));
        let mut site = Site::new(target, &cluster, name, shape.collect());
        site.older = attempts.into_iter().map(|(name, _)| name).collect();
        let job = objects.jobs.into_iter().next();
        site.claim = (job.as_ref()).and_then(|job| marks::json_annotation(job, marks::CODE));
        Ok(KubernetesRun::new(
            cluster,
            site,
            wanted.dir(),
            wanted.notifier(),
            job,
        ))
    }
}

#[async_trait]
impl Launcher for KubernetesLauncher {
    fn backend(&self) -> &str {
        BACKEND
    }

    fn accepts(&self, job: &JobSpec) -> Result<()> {
        render::check(job)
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
        Vec::from_iter(nvlink_advice(job, |gpus| gpus < LINKED_GPUS))
    }

    fn detached(&self, job: &JobSpec) -> Detached {
        // A Job knows nothing of the other roles' Jobs.
        let one_job = job.roles.len() == 1;
        // Nor can it delete a Secret. Only a lone replica does without one, by making its own token.
        let has_secret =
            job.replica_count() > 1 || job.roles.iter().any(|it| !it.secret_env.is_empty());
        let table = Table::read(&job.settings).unwrap_or_default();
        let has_link = job.code.is_some() && table.bucket.is_some();
        let restarts = Restarts::of(job).total() > 0 && render::can_restart(job, &table);
        let secret = match restarts {
            true => "deleting its Secret at its end",
            false => "deleting its Secret if its pods have to wait",
        };
        let needs_tools = restarts && job.replica_count() > 1;
        (Detached::default()
            .timeout(true)
            .gang_stop(one_job || restarts)
            .retries(restarts))
        .urgent(
            job.has_services()
                .then_some("stopping its services at its end"),
        )
        .urgent(
            render::goes_without_shell(job, &table).then_some("telling an eviction from a success"),
        )
        .urgent((has_secret || has_link).then_some(secret))
        .urgent(needs_tools.then_some("restarts if the image has neither python3 nor busybox"))
        .urgent((restarts && has_link).then_some("restarts once a link to the bucket has expired"))
    }

    fn ships_code(&self) -> bool {
        true
    }

    fn check_code(&self, job: &JobSpec, bytes: u64) -> Result<()> {
        if bytes <= code::MAX_BYTES || Table::read(&job.settings)?.bucket.is_some() {
            return Ok(());
        }
        let (has, limit) = (size(bytes), size(code::MAX_BYTES));
        let message = format!("the code packs to {has}, and the cluster itself takes {limit}");
        let hint = "name files in `.opweaveignore`, or put `bucket = \"s3://NAME/FOLDER\"` in [kubernetes]";
        Err(Error::invalid(message).with_hint(hint))
    }

    fn sees_activity(&self) -> bool {
        true
    }

    async fn queues(&self, query: &QueueQuery) -> Result<Listing> {
        if !query.regions.is_empty() {
            return Err(Error::invalid("Kubernetes has no regions to look in")
                .with_hint("set `context` or `namespace` in [kubernetes]"));
        }
        let table = Table::read(&query.settings)?;
        let (_, cluster) = self.connect(&table).await?;
        kueue::queues(&cluster.api, &table.gpu_resource, query.need.as_ref()).await
    }

    async fn place(&self, job: &JobSpec, queue: Option<&JobQueue>) -> Result<Placement> {
        let table = Table::read(&job.settings)?;
        let target = Target::of(&table).await?;
        let placement = target.placement();
        if queue.is_none() && !place::is_worth_asking(job) {
            return Ok(placement);
        }
        let cluster = self.clusters.get(&target, table.request_timeout).await?;
        if let Some(queue) = queue {
            kueue::check_queue(&cluster.api, &queue.name).await?;
        }
        place::rehearse(&cluster.api, job, queue, &self.user, placement).await
    }

    fn render(&self, attempt: &Attempt) -> Result<String> {
        let list = Manifests::new(attempt, &self.user)?.list()?;
        Ok(format!("{list:#}\n"))
    }

    async fn launch(&self, launch: &Launch) -> Result<Box<dyn Run>> {
        let manifests =
            Manifests::new(launch.attempt(), &self.user)?.detached(launch.is_detached());
        if let Some(claim) = manifests.claim() {
            let bucket = claim.open(None).await?;
            let manifests = manifests.fetching(Some(bucket.link().await?));
            bucket.hold(&[], launch).await?;
            let started = self.start(launch, &manifests).await;
            if started.is_err() {
                // The first error is the one to report.
                let _ = bucket.release().await;
            }
            return Ok(Box::new(started?));
        }
        Ok(Box::new(self.start(launch, &manifests).await?))
    }

    async fn attach(&self, wanted: &Attach) -> Result<Box<dyn Run>> {
        let table = Table::read(wanted.settings())?;
        let Some(locator) = wanted.locator() else {
            return Ok(Box::new(self.search(wanted, table).await?));
        };
        let site: Site = locator.parse()?;
        let cluster = self.clusters.get(&site.target, table.request_timeout);
        let run = KubernetesRun::new(cluster.await?, site, wanted.dir(), wanted.notifier(), None);
        Ok(Box::new(run))
    }

    async fn list(&self, settings: &Settings) -> Result<Vec<Status>> {
        let (_, cluster) = self.connect(&Table::read(settings)?).await?;
        let selector = format!("{},{}={}", marks::MANAGED, marks::USER, self.user);
        let pods = cluster.api.list::<Pod>(&selector).await?;
        let jobs = cluster.api.list::<Job>(&selector).await?;
        let attempts = oldest_first(Objects::by_attempt(jobs, pods));
        let statuses = attempts.iter().filter_map(|(_, objects)| status(objects));
        let newest: BTreeMap<_, _> = statuses.map(|it| (it.id.clone(), it)).collect();
        Ok(newest.into_values().collect())
    }
}

impl Default for KubernetesLauncher {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for KubernetesLauncher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KubernetesLauncher").finish_non_exhaustive()
    }
}

/// A job's later attempts have its first one's name, with `-2`, `-3` and so on after it.
fn oldest_first(attempts: impl IntoIterator<Item = (String, Objects)>) -> Vec<(String, Objects)> {
    let mut attempts: Vec<_> = attempts.into_iter().collect();
    attempts.sort_by(|(a, _), (b, _)| (a.len(), a).cmp(&(b.len(), b)));
    attempts
}

fn status(objects: &Objects) -> Option<Status> {
    let job = objects.jobs.first()?;
    let id: JobId = marks::annotation(job, marks::ID)?;
    let name: String = marks::annotation(job, marks::NAME)?;
    let verdict = judge(objects, &Deletions::default(), false, Timestamp::now());
    let mut status = verdict.progress.status(id, name);
    status.queue = marks::label(job, marks::QUEUE).map(str::to_owned);
    status.attempt = objects.number()?;
    Some(status)
}
