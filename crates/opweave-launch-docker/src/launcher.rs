//! The Docker backend.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use bollard::models::SystemInfo;
use opweave_backend::support::nvlink_advice;
use opweave_backend::{
    Attach, Attempt, Detached, Error, ErrorKind, Launch, Launcher, Listing, Placement, QueueQuery,
    Result, Run, async_trait,
};
use opweave_job::{JobSpec, Settings, Status};
use opweave_select::{Environment, InstanceType, JobQueue};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use crate::container::{self, Container};
use crate::ends::Ends;
use crate::engine::{self, Engine};
use crate::options::{self, Options};
use crate::request::{self, Details};
use crate::run::{DockerRun, Place};
use crate::{BACKEND, host, note, start, startup};

/// Launches jobs whose roles all have an `image` on a Docker engine.
///
/// It uses the engine that the `docker` command would, unless the job's `[docker]` table names a
/// `host`.
#[derive(Debug, Default)]
pub struct DockerLauncher {
    /// The engines in use, by address.
    engines: Mutex<HashMap<String, Weak<Engine>>>,
}

impl DockerLauncher {
    /// A launcher that connects when it first needs to.
    pub fn new() -> Self {
        Self::default()
    }

    async fn engine(&self, settings: &Settings) -> Result<Arc<Engine>> {
        let host = host::resolve(&Options::of(settings)?)?;
        self.engine_at(&host).await
    }

    async fn engine_at(&self, host: &str) -> Result<Arc<Engine>> {
        let mut engines = self.engines.lock().await;
        if let Some(engine) = engines.get(host).and_then(Weak::upgrade) {
            return Ok(engine);
        }
        let engine = Engine::connect(host).await?;
        engines.insert(host.to_owned(), Arc::downgrade(&engine));
        Ok(engine)
    }
}

#[async_trait]
impl Launcher for DockerLauncher {
    fn backend(&self) -> &str {
        BACKEND
    }

    fn accepts(&self, job: &JobSpec) -> Result<()> {
        options::check(job)
    }

    fn is_default(&self) -> bool {
        true
    }

    fn runs_workers(&self) -> bool {
        true
    }

    fn runs_services(&self) -> bool {
        true
    }

    fn ships_code(&self) -> bool {
        true
    }

    fn sees_activity(&self) -> bool {
        true
    }

    fn advice(&self, job: &JobSpec) -> Vec<String> {
        // All replicas are on one host, and NCCL takes each container for a host of its own.
        let nvlink = nvlink_advice(job, |_| true);
        let roles = job.roles.iter().filter_map(startup::advice);
        nvlink.into_iter().chain(roles).collect()
    }

    fn detached(&self, _job: &JobSpec) -> Detached {
        Detached::default().keeper(true)
    }

    async fn queues(&self, query: &QueueQuery) -> Result<Listing> {
        // To Docker, `cpus` and `memory` are ceilings, which together may well pass the host's size.
        if query.need.is_some() {
            return Ok(Listing::default());
        }
        let engine = self.engine(&query.settings).await?;
        let info = info(&engine).await?;
        let mut gpus = 0;
        if host::is_local(&engine.host) {
            let found = spawn_blocking(opweave_gpus::detect).await;
            gpus = found.map_err(Error::other)?.len() as u64;
        }
        let name = info.name.unwrap_or_else(|| BACKEND.to_owned());
        let cpus = amount(info.ncpu);
        let host = InstanceType::new(&name, cpus, amount(info.mem_total) >> 20);
        let hosts = Environment::new(name, cpus)
            .with_shared(true)
            .with_instance_type(host.with_gpus(gpus).with_hosts(1));
        Ok(Listing::new(vec![
            JobQueue::new(BACKEND).with_environment(hosts),
        ]))
    }

    async fn place(&self, job: &JobSpec, _queue: Option<&JobQueue>) -> Result<Placement> {
        let engine = self.engine(&job.settings).await?;
        let info = info(&engine).await?;
        let details = Details {
            memory_bytes: Some(amount(info.mem_total)).filter(|&bytes| bytes > 0),
            is_podman: engine.podman.is_some(),
        };
        let placement = Placement::default().queue(BACKEND).details(&details);
        Ok(placement.setting("host", &engine.host))
    }

    fn render(&self, attempt: &Attempt) -> Result<String> {
        request::render(attempt)
    }

    async fn launch(&self, launch: &Launch) -> Result<Box<dyn Run>> {
        let engine = self.engine(&launch.attempt().job().settings).await?;
        Ok(Box::new(start::start(engine, launch).await?))
    }

    async fn attach(&self, target: &Attach) -> Result<Box<dyn Run>> {
        let Some(locator) = target.locator() else {
            let engine = self.engine(target.settings()).await?;
            return Ok(Box::new(search(engine, target).await?));
        };
        let place: Place = locator.parse()?;
        let engine = self.engine_at(&place.host).await?;
        Ok(Box::new(run_at(engine, place, target)))
    }

    async fn list(&self, settings: &Settings) -> Result<Vec<Status>> {
        let engine = self.engine(settings).await?;
        let label = format!("{}={}", container::USER, container::user());
        let mut attempts: Vec<_> = engine.labelled(label).await?.into_values().collect();
        attempts.sort_by_key(|containers| containers.first().map(age));
        let newest = attempts.into_iter().filter_map(|containers| {
            let job = containers.first()?.job.clone();
            Some((job, containers))
        });
        let mut statuses = Vec::new();
        for containers in newest.collect::<HashMap<_, _>>().into_values() {
            let Some(one) = containers.first() else {
                continue;
            };
            let mut status = Ends::default()
                .facts(&engine, &containers, one.world_size, true)
                .await?
                .verdict()
                .status(one.job.clone(), &one.job_name);
            (status.queue, status.attempt) = (Some(BACKEND.to_owned()), one.number);
            statuses.push(status);
        }
        statuses.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(statuses)
    }
}

/// Finds an attempt of which no locator was stored.
async fn search(engine: Arc<Engine>, target: &Attach) -> Result<DockerRun> {
    let mut place = Place {
        host: engine.host.clone(),
        name: target.name().to_owned(),
        world_size: target.job().map_or(0, JobSpec::rank_count),
        older: Vec::new(),
    };
    // The note is made before anything on the engine is.
    if target.job().is_some() && note::read(target.dir()).is_some() {
        return Ok(run_at(engine, place, target));
    }
    let id = target.id();
    let attempts = engine.labelled(format!("{}={id}", container::JOB)).await?;
    let attempts = attempts.into_values().filter_map(|mut all| all.pop());
    let mut attempts: Vec<_> = attempts
        .filter(|one| target.job().is_none() || one.attempt == target.name())
        .collect();
    attempts.sort_by_key(age);
    let Some(newest) = attempts.pop() else {
        let message = format!("the Docker engine at {} has no job {id}", engine.host);
        return Err(Error::new(ErrorKind::NotFound, message));
    };
    (place.name, place.world_size) = (newest.attempt.clone(), newest.world_size);
    place.older = attempts.into_iter().map(|one| one.attempt).collect();
    let mut run = run_at(engine, place, target);
    run.found = Some(newest);
    Ok(run)
}

fn run_at(engine: Arc<Engine>, place: Place, target: &Attach) -> DockerRun {
    DockerRun::new(engine, place, target.id(), target.dir(), target.state_dir())
}

/// Orders a job's attempts, oldest first.
fn age(container: &Container) -> (u32, i64) {
    (container.number, container.created)
}

async fn info(engine: &Engine) -> Result<SystemInfo> {
    let info = engine::call("describe the host", engine.api.info()).await;
    info.map_err(|fault| engine::failed("describe its host", &fault))
}

fn amount(number: Option<i64>) -> u64 {
    number.and_then(|n| u64::try_from(n).ok()).unwrap_or(0)
}
