//! A backend whose attempts do what a test says, and which notes every call.

#![allow(clippy::unwrap_used, reason = "a test's helpers")]

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use opweave_backend::{
    Attach, Attempt, Exit, Failure, Launch, Locator, Outcome, Placement, Progress, Relaunch, Run,
    async_trait,
};
use opweave_job::{JobSpec, Reason, Role};
use opweave_launch::{
    Error, ErrorKind, Launcher, Launchers, Listing, LogChunk, LogQuery, LogStream, Notice,
    QueueQuery, Result, Stream,
};
use opweave_select::{Environment, InstanceType, JobQueue};
use tempfile::TempDir;
use tokio::time::{Instant, sleep};

/// The answers to successive polls. The last one repeats.
pub(crate) type Script = Vec<Result<Progress>>;

#[derive(Default)]
pub(crate) struct World {
    /// One for each launch to come. With none left, a launch fails.
    pub(crate) scripts: VecDeque<Script>,
    pub(crate) queues: Vec<JobQueue>,
    pub(crate) launch_takes: Duration,
    /// From the first successful `terminate` to the end, and what that end is.
    pub(crate) stop_takes: Duration,
    pub(crate) stops_as: Option<Outcome>,
    pub(crate) terminate_errors: VecDeque<Error>,
    pub(crate) attach_errors: VecDeque<Error>,
    /// The user's current site, which a job that names none goes to.
    pub(crate) site: Option<&'static str>,
    /// Whether a launch is refused with a quote of its secrets.
    pub(crate) echoes: bool,
    /// That of the newest launch.
    pub(crate) relaunch: Option<Relaunch>,
    pub(crate) calls: Vec<String>,
    pub(crate) warnings: Vec<String>,
    pub(crate) attempts: BTreeMap<String, (VecDeque<Result<Progress>>, Option<Instant>)>,
}

#[derive(Clone)]
pub(crate) struct Scripted {
    world: Arc<Mutex<World>>,
    pub(crate) name: &'static str,
    pub(crate) dir: Arc<TempDir>,
}

pub(crate) const RUNNING: Result<Progress> = Ok(Progress::Running);

pub(crate) fn rank_1_failing() -> Result<Progress> {
    Ok(Progress::Failing(
        Failure::of_replica(1, Exit::Code(3), b"").expect("3 is a failure"),
    ))
}

pub(crate) fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub(crate) fn job() -> JobSpec {
    JobSpec::new(Role::new(["train"]).replicas(2)).on("cluster")
}

pub(crate) fn queued(why: &str) -> Result<Progress> {
    Ok(Progress::Queued(why.to_owned()))
}

pub(crate) fn succeeded() -> Result<Progress> {
    Ok(Progress::Ended(Outcome::Succeeded))
}

pub(crate) fn failed(reason: Reason) -> Result<Progress> {
    Ok(Progress::Ended(Outcome::Failed(Failure::new(
        reason, reason,
    ))))
}

pub(crate) fn throttled() -> Result<Progress> {
    Err(Error::unavailable("throttled"))
}

/// A queue of four hosts, of which `busy` are in use, and behind which `waiting` jobs wait.
pub(crate) fn queue(name: &str, busy: u64, waiting: u64) -> JobQueue {
    let hosts = Environment::new(name, 32)
        .with_used_vcpus(8 * busy)
        .with_instance_type(InstanceType::new("host", 8, 1024));
    JobQueue::new(name)
        .with_waiting(waiting, 16 * waiting)
        .with_environment(hosts)
}

impl Scripted {
    pub(crate) fn new(scripts: impl IntoIterator<Item = Script>) -> Self {
        let world = World {
            scripts: scripts.into_iter().collect(),
            ..World::default()
        };
        Self {
            world: Arc::new(Mutex::new(world)),
            name: "cluster",
            dir: Arc::new(TempDir::new().unwrap()),
        }
    }

    pub(crate) fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap()
    }

    /// As a new process would make them.
    pub(crate) fn launchers(&self) -> Launchers {
        let backend = self.clone();
        Launchers::new()
            .register(self.clone())
            .state_dir(self.dir.path())
            .on_notice(move |notice| {
                if let Notice::Warning(warning) | Notice::Advice(warning) = notice {
                    backend.world().warnings.push(warning);
                }
            })
    }

    pub(crate) fn calls(&self) -> Vec<String> {
        self.world().calls.clone()
    }

    pub(crate) fn warnings(&self) -> String {
        self.world().warnings.join("\n")
    }

    fn run(&self, name: &str) -> Box<dyn Run> {
        Box::new(ScriptedRun {
            backend: self.clone(),
            name: name.to_owned(),
        })
    }
}

#[async_trait]
impl Launcher for Scripted {
    fn backend(&self) -> &str {
        self.name
    }

    /// Takes only jobs whose program and image are not its own name.
    fn accepts(&self, job: &JobSpec) -> Result<()> {
        let role = &job.roles[0];
        match role
            .command
            .iter()
            .chain(&role.image)
            .any(|word| word == self.name)
        {
            true => Err(Error::invalid(format_args!("{} says no", self.name))),
            false => Ok(()),
        }
    }

    fn is_default(&self) -> bool {
        self.name != "cluster"
    }

    fn has_queues(&self) -> bool {
        self.name.ends_with("cluster")
    }

    async fn queues(&self, query: &QueueQuery) -> Result<Listing> {
        self.world().calls.push(format!("queues {}", query.pattern));
        Ok(Listing::new(self.world().queues.clone()))
    }

    async fn place(&self, job: &JobSpec, queue: Option<&JobQueue>) -> Result<Placement> {
        let current = self.world().site;
        if let Some(current) = current {
            let table: BTreeMap<String, String> = job.settings.get(self.name)?;
            let site = table.get("site").map_or(current, String::as_str);
            self.world().calls.push(format!("place at {site}"));
            return Ok(Placement::default().setting("site", site));
        }
        match queue {
            Some(queue) if queue.name.ends_with("closed") => Err(Error::new(
                ErrorKind::NoQueue,
                format_args!("{} is closed", queue.name),
            )),
            Some(JobQueue {
                region: Some(region),
                ..
            }) => Ok(Placement::default().scope(region)),
            _ => Ok(Placement::default()),
        }
    }

    fn render(&self, attempt: &Attempt) -> Result<String> {
        let queue = attempt.queue().map(|queue| {
            format!(
                " in {}{}",
                queue.name,
                queue
                    .region
                    .as_ref()
                    .map(|region| format!("@{region}"))
                    .unwrap_or_default()
            )
        });
        Ok(format!(
            "attempt {}{}",
            attempt.number(),
            queue.unwrap_or_default()
        ))
    }

    async fn launch(&self, launch: &Launch) -> Result<Box<dyn Run>> {
        let takes = self.world().launch_takes;
        sleep(takes).await;
        if self.world().echoes {
            let request = format!("{:?}", launch.secret_env(0));
            launch.warn(&request);
            return Err(Error::invalid(format_args!("{request} {launch:?}")));
        }
        let mut world = self.world();
        let script = world
            .scripts
            .pop_front()
            .ok_or_else(|| Error::new(ErrorKind::NeverStarted, "the quota is used up"))?;
        world
            .calls
            .push(format!("launch {}", self.render(launch.attempt())?));
        let used_before = world
            .attempts
            .insert(launch.attempt().name().to_owned(), (script.into(), None));
        assert!(used_before.is_none());
        world.relaunch = Relaunch::of(launch.attempt());
        Ok(self.run(launch.attempt().name()))
    }

    async fn attach(&self, target: &Attach) -> Result<Box<dyn Run>> {
        if let Some(error) = self.world().attach_errors.pop_front() {
            return Err(error);
        }
        match target.locator() {
            Some(locator) => Ok(self.run(&locator.parse::<String>()?)),
            None if self.world().attempts.contains_key(target.name()) => {
                Ok(self.run(target.name()))
            }
            None => Err(Error::new(ErrorKind::NotFound, "no such job")),
        }
    }
}

struct ScriptedRun {
    backend: Scripted,
    name: String,
}

#[async_trait]
impl Run for ScriptedRun {
    fn locator(&self) -> Locator {
        Locator::new(&self.name)
    }

    async fn poll(&self) -> Result<Progress> {
        let mut world = self.backend.world();
        let stopped = world.stops_as.clone().unwrap_or(Outcome::Cancelled);
        match world.attempts.get_mut(&self.name).unwrap() {
            (_, Some(end)) if *end <= Instant::now() => Ok(Progress::Ended(stopped)),
            (script, _) if script.len() > 1 => script.pop_front().unwrap(),
            (script, _) => script[0].clone(),
        }
    }

    async fn terminate(&self, grace: Duration) -> Result<()> {
        let mut world = self.backend.world();
        if let Some(error) = world.terminate_errors.pop_front() {
            return Err(error);
        }
        world
            .calls
            .push(format!("terminate {}", grace.as_secs_f32().round()));
        let end = Instant::now() + world.stop_takes;
        world
            .attempts
            .get_mut(&self.name)
            .unwrap()
            .1
            .get_or_insert(end);
        Ok(())
    }

    async fn logs(&self, _: LogQuery) -> Result<LogStream> {
        Ok(LogStream::from_iter([LogChunk::new(
            0,
            Stream::Stdout,
            self.name.as_str(),
        )]))
    }

    fn backend_id(&self) -> Option<String> {
        Some(self.name.clone())
    }

    fn relaunch(&self) -> Option<Relaunch> {
        self.backend.world().relaunch
    }

    async fn finish(&self) -> Result<()> {
        self.backend.world().calls.push("finish".to_owned());
        Ok(())
    }

    async fn remove(&self) -> Result<()> {
        let mut world = self.backend.world();
        world.calls.push("remove".to_owned());
        world.attempts.remove(&self.name);
        Ok(())
    }
}
