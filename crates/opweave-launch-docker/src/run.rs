//! One attempt on an engine: watching, stopping and deleting its containers.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bollard::errors::Error as Fault;
use bollard::query_parameters::{KillContainerOptions, RemoveContainerOptions};
use parking_lot::Mutex;

use opweave_backend::calls::call_all;
use opweave_backend::{
    Activity, Attempt, Locator, LogQuery, LogStream, Progress, Result, Run, UserSignal,
    async_trait, follow,
};
use opweave_job::JobId;
use serde::{Deserialize, Serialize};

use crate::container::{Container, Phase};
use crate::ends::Ends;
use crate::engine::{self, AT_ONCE, Engine, News};
use crate::note::{self, Note};
use crate::{gpus, network};

/// The stored locator.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Place {
    pub(crate) host: String,
    pub(crate) name: String,
    #[serde(rename = "replicas")]
    pub(crate) world_size: u32,
    /// The earlier attempts of a job that was found by its id, of which the record knows nothing.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) older: Vec<String>,
}

#[derive(Clone, Debug)]
pub(crate) struct DockerRun {
    pub(crate) engine: Arc<Engine>,
    pub(crate) place: Place,
    pub(crate) dir: PathBuf,
    /// One of its containers, if it was found by its id.
    pub(crate) found: Option<Container>,
    job: JobId,
    state_dir: PathBuf,
    pub(crate) news: Arc<Mutex<News>>,
    ends: Arc<Ends>,
}

impl DockerRun {
    pub(crate) fn new(
        engine: Arc<Engine>,
        place: Place,
        job: &JobId,
        dir: &Path,
        state_dir: &Path,
    ) -> Self {
        Self {
            found: None,
            job: job.clone(),
            news: Arc::new(Mutex::new(engine.news())),
            ends: Arc::default(),
            dir: dir.to_owned(),
            state_dir: state_dir.to_owned(),
            engine,
            place,
        }
    }

    pub(crate) fn of(engine: Arc<Engine>, attempt: &Attempt) -> Self {
        let place = Place {
            host: engine.host.clone(),
            name: attempt.name().to_owned(),
            world_size: attempt.job().rank_count(),
            older: Vec::new(),
        };
        Self::new(
            engine,
            place,
            attempt.id(),
            attempt.dir(),
            attempt.state_dir(),
        )
    }

    pub(crate) async fn containers(&self) -> Result<Vec<Container>> {
        self.engine.containers(&self.place.name).await
    }

    pub(crate) async fn delete_one(&self, name: &str) -> Result<()> {
        let options = RemoveContainerOptions {
            force: true,
            // The nameless volumes that an image declares. Named ones are never touched.
            v: true,
            link: false,
        };
        let removed = engine::call(
            &format!("remove {name}"),
            self.engine.api.remove_container(name, Some(options)),
        )
        .await;
        unless_done(removed, "remove", name)
    }

    async fn stop_one(&self, container: &Container, signal: &str) -> Result<()> {
        match container.phase {
            Phase::Exited => Ok(()),
            // It has no output to keep, and this way nobody can start it.
            Phase::Created => self.delete_one(&container.name()).await,
            Phase::Running => self.signal_one(container, signal).await,
        }
    }

    /// The engine's init gets it, and passes it on to its one child.
    async fn signal_one(&self, container: &Container, signal: &str) -> Result<()> {
        let signal = signal.to_owned();
        let (name, options) = (container.name(), KillContainerOptions { signal });
        let killed = engine::call(
            &format!("signal {name}"),
            self.engine.api.kill_container(&name, Some(options)),
        )
        .await;
        // Podman has no status of its own for a container that has just ended.
        let runs = |one: &Container| one.rank == container.rank && one.phase == Phase::Running;
        match unless_done(killed, "signal", &name) {
            Err(error) if self.containers().await?.iter().any(runs) => Err(error),
            _ => Ok(()),
        }
    }
}

#[async_trait]
impl Run for DockerRun {
    fn locator(&self) -> Locator {
        Locator::new(&self.place)
    }

    async fn poll(&self) -> Result<Progress> {
        self.news.lock().clear();
        // The note comes first: once it says that starting is over, the listing is complete.
        let may_start = match note::read(&self.dir) {
            Some(Note::Waiting(reason)) => return Ok(Progress::Queued(reason)),
            Some(Note::Starting) => {
                return Ok(Progress::Starting("starting containers".to_owned()));
            }
            Some(Note::Ended(outcome)) => return Ok(Progress::Ended(outcome)),
            Some(Note::Done) => false,
            None => true,
        };
        let containers = self.containers().await?;
        let facts = (self.ends).facts(&self.engine, &containers, self.place.world_size, may_start);
        Ok(facts.await?.verdict())
    }

    async fn changed(&self) {
        let mut news = self.news.lock().clone();
        news.wait().await;
    }

    async fn signal(&self, signal: UserSignal) -> Result<()> {
        let (containers, signal) = (self.containers().await?, signal.to_string());
        let gang = containers.iter().filter(|one| !one.is_service());
        let running = gang.filter(|one| one.phase == Phase::Running);
        let calls = running.map(|one| self.signal_one(one, &signal));
        call_all(AT_ONCE, calls.collect()).await
    }

    async fn terminate(&self, grace: Duration) -> Result<()> {
        note::ask_to_stop(&self.dir)?;
        let signal = if grace.is_zero() { "KILL" } else { "TERM" };
        let containers = self.containers().await?;
        call_all(
            AT_ONCE,
            containers
                .iter()
                .map(|one| self.stop_one(one, signal))
                .collect(),
        )
        .await
    }

    async fn logs(&self, query: LogQuery) -> Result<LogStream> {
        let news = Arc::new(Mutex::new(self.engine.news()));
        Ok(follow(
            Self {
                news,
                ..self.clone()
            },
            query,
        ))
    }

    async fn activity(&self) -> Result<Activity> {
        self.last_output().await
    }

    async fn finish(&self) -> Result<()> {
        let freed = gpus::free(&self.state_dir, &self.job);
        freed.and(network::remove(&self.engine, &self.place.name).await)
    }

    /// Also deletes containers that still run, for a launch that has failed half-way.
    async fn remove(&self) -> Result<()> {
        for name in self.place.older.iter().chain([&self.place.name]) {
            let containers = self.engine.containers(name).await?;
            let names: Vec<_> = containers.iter().map(Container::name).collect();
            let calls = names.iter().map(|name| self.delete_one(name));
            call_all(AT_ONCE, calls.collect()).await?;
        }
        self.finish().await
    }

    fn job_name(&self) -> Option<String> {
        Some(self.found.as_ref()?.job_name.clone())
    }

    fn job_grace(&self) -> Option<Duration> {
        self.found.as_ref()?.grace
    }

    fn attempt(&self) -> Option<u32> {
        Some(self.found.as_ref()?.number)
    }
}

/// 404 is a container that is gone, and 409 one that has stopped or is being removed.
fn unless_done(result: Result<(), Fault>, verb: &str, container: &str) -> Result<()> {
    match result {
        Err(fault) if !matches!(engine::status(&fault), Some(404 | 409)) => {
            Err(engine::failed(format_args!("{verb} {container}"), &fault))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_releases_locator_reads_back_whole() {
        let mut stored = serde_json::json!({"host": "unix:///run/docker.sock", "name": "train-7f3k2-2", "replicas": 2});
        for _ in 0..2 {
            let place: Place = Locator::new(&stored).parse().unwrap();
            assert_eq!(Locator::new(&place), Locator::new(&stored));
            stored["older"] = serde_json::json!(["train-7f3k2"]);
        }
    }
}
