//! One attempt on the cluster, from its creation to its removal.

mod cause;
mod create;
mod detach;
mod remove;
mod stop;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::DeleteParams;
use opweave_backend::{
    Activity, Error, Failure, Locator, LogQuery, LogStream, Notifier, Outcome, Progress, Relaunch,
    Result, Run, UserSignal, async_trait, calls, follow,
};
use opweave_bucket::Claim;
use opweave_job::MAX_REPLICAS;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub(crate) use self::create::{create, undo};
use crate::cluster::{Cluster, Subscription, Target};
use crate::logs::{self, Gaps, PodLogs, Saved};
use crate::state::{Objects, Verdict, job, judge, pod, restarts};
use crate::{marks, render};

/// Where an attempt is. It is stored in the job's record.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Site {
    #[serde(flatten)]
    pub(crate) target: Target,
    /// The API server's host and port when the attempt was launched.
    server: String,
    name: String,
    world_size: u32,
    /// Each role's replicas, and the workers in each, if any has several.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    shape: Vec<(u32, u32)>,
    /// The earlier attempts of a job from another machine, of which the record knows nothing.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) older: Vec<String>,
    /// If its code is in a bucket.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) claim: Option<Claim>,
}

impl Site {
    pub(crate) fn new(
        target: Target,
        cluster: &Cluster,
        name: String,
        mut shape: Vec<(u32, u32)>,
    ) -> Self {
        let sizes = shape
            .iter()
            .map(|(replicas, workers)| replicas.saturating_mul(*workers));
        let world_size = sizes.fold(0, u32::saturating_add);
        if shape.iter().all(|(_, workers)| *workers == 1) {
            shape.clear();
        }
        Self {
            server: cluster.api.server().to_owned(),
            target,
            name,
            world_size,
            shape,
            older: Vec::new(),
            claim: None,
        }
    }
}

/// What an attempt's [`Run`] and its log streams share.
pub(crate) struct Followed {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) subscription: Arc<Subscription>,
    pub(crate) saved: Saved,
    pub(crate) gaps: Gaps,
    site: Site,
    /// Whether all of its Jobs are known to have been created.
    launched: bool,
}

/// One look at an attempt.
pub(crate) struct Reading {
    pub(crate) objects: Arc<Objects>,
    pub(crate) verdict: Verdict,
    /// The subscription's, from before the look.
    pub(crate) version: u64,
}

pub(crate) struct KubernetesRun {
    followed: Arc<Followed>,
    /// One of its Jobs, if it was found by its labels.
    found: Option<Job>,
    last: Mutex<LastPoll>,
    cause: tokio::sync::Mutex<Option<Failure>>,
    has_released_secret: AtomicBool,
}

#[derive(Clone, Default)]
struct LastPoll {
    version: u64,
    running: bool,
    number: Option<u32>,
    restarted: Vec<Failure>,
    times: (Option<SystemTime>, Option<SystemTime>),
}

impl Followed {
    /// The ranks of each replica.
    pub(crate) fn replicas(&self) -> impl Iterator<Item = Range<u32>> {
        let Site {
            shape, world_size, ..
        } = &self.site;
        let shape = (shape.iter().copied()).chain(shape.is_empty().then_some((*world_size, 1)));
        let sizes = shape.flat_map(|(replicas, workers)| (0..replicas).map(move |_| workers));
        let ranges = sizes.scan(0, |next: &mut u32, workers| {
            let first = std::mem::replace(next, next.saturating_add(workers));
            Some(first..*next)
        });
        ranges.take(MAX_REPLICAS as usize)
    }

    pub(crate) async fn read(&self) -> Result<Reading> {
        let version = self.subscription.version();
        let objects = self.cluster.observer.objects(&self.site.name).await?;
        // Every cluster that kubeadm or kind makes has a context of the same name.
        let (then, now) = (&self.site.server, self.cluster.api.server());
        if objects.jobs.is_empty() && then != now {
            let message = format!("the job was launched at {then}, but the kubeconfig names {now}");
            return Err(Error::unavailable(message)
                .with_hint("set KUBECONFIG as it was when the job was launched"));
        }
        let mut deletions = self.subscription.deletions.lock();
        for pod in &objects.pods {
            deletions.note(pod);
        }
        let verdict = judge(&objects, &deletions, self.launched, Timestamp::now());
        Ok(Reading {
            objects,
            verdict,
            version,
        })
    }
}

impl KubernetesRun {
    pub(crate) fn new(
        cluster: Arc<Cluster>,
        site: Site,
        dir: &Path,
        notifier: Notifier,
        found: Option<Job>,
    ) -> Self {
        let followed = Followed {
            subscription: cluster.subscribe(&site.name),
            saved: Saved::new(dir),
            gaps: Gaps::new(notifier),
            cluster,
            site,
            launched: found.is_none(),
        };
        Self {
            followed: Arc::new(followed),
            found,
            last: Mutex::default(),
            cause: tokio::sync::Mutex::default(),
            has_released_secret: AtomicBool::default(),
        }
    }

    /// Deletes the Secret of an attempt that runs, unless its pods may be started anew. So none is
    /// left if the client then goes. If this fails, the attempt's end has another go.
    async fn release_secret(&self, objects: &Objects) {
        let is_needed = objects
            .jobs
            .iter()
            .any(|it| job::is_queued(it) || job::restarts(it).is_some());
        if !is_needed && !self.has_released_secret.swap(true, Ordering::Relaxed) {
            let (api, name) = (&self.followed.cluster.api, &self.followed.site.name);
            let _ = api.delete::<Secret>(name, &DeleteParams::default()).await;
        }
    }
}

#[async_trait]
impl Run for KubernetesRun {
    fn locator(&self) -> Locator {
        Locator::new(&self.followed.site)
    }

    async fn poll(&self) -> Result<Progress> {
        let mut reading = self.followed.read().await?;
        let mut cause = self.cause.lock().await;
        if cause.is_none() && !reading.verdict.suspects.is_empty() {
            if cause::is_pending(&self.followed, &reading).await {
                reading.verdict.progress = Progress::Running;
            } else {
                reading = cause::settle(&self.followed, reading).await?;
                *cause = cause::choose(&self.followed, &reading).await;
            }
        } else if reading.verdict.progress == Progress::Running {
            self.release_secret(&reading.objects).await;
        }
        if cause.is_none() && !reading.verdict.excused.is_empty() {
            // A user who may only look still gets the status.
            let _ = stop::excuse(&self.followed, &reading).await;
        }
        let progress = match (reading.verdict.progress, cause.clone()) {
            (Progress::Failing(_), Some(cause)) => Progress::Failing(cause),
            (Progress::Ended(_), Some(cause)) => Progress::Ended(Outcome::Failed(cause)),
            (progress, _) => progress,
        };
        *self.last.lock() = LastPoll {
            version: reading.version,
            running: progress == Progress::Running,
            number: reading.objects.number(),
            restarted: restarts::ended(&reading.objects),
            times: reading.objects.times(),
        };
        Ok(progress)
    }

    async fn changed(&self) {
        let last = self.last.lock().clone();
        let subscription = &self.followed.subscription;
        subscription.changed(last.version, !last.running).await;
    }

    async fn signal(&self, signal: UserSignal) -> Result<()> {
        let (api, command) = (&self.followed.cluster.api, render::signal_command(signal));
        let objects = self.followed.read().await?.objects;
        let pods = objects
            .pods
            .iter()
            .filter(|it| pod::is_running(it) && !marks::is_service(*it));
        let sends = pods.map(|pod| async {
            let doing = format!("send {signal} to the pod {}", pod.name_any());
            api.exec(&pod.name_any(), &doing, &command).await
        });
        call_all(sends.collect()).await
    }

    async fn terminate(&self, grace: Duration) -> Result<()> {
        let reading = self.followed.read().await?;
        let cause = self.cause.lock().await.clone();
        stop::stop(&self.followed, &reading, cause, grace).await
    }

    async fn logs(&self, query: LogQuery) -> Result<LogStream> {
        let source = PodLogs::new(Arc::clone(&self.followed), query.follow);
        Ok(follow(source, query))
    }

    async fn activity(&self) -> Result<Activity> {
        logs::activity(&self.followed).await
    }

    async fn finish(&self) -> Result<()> {
        let followed = &*self.followed;
        followed.saved.wait().await;
        stop::stop_sidecars(followed).await?;
        remove::release(&followed.cluster.api, &followed.site.name).await
    }

    async fn remove(&self) -> Result<()> {
        let site = &self.followed.site;
        for name in site.older.iter().chain([&site.name]) {
            remove::remove(&self.followed.cluster, name).await?;
        }
        match &site.claim {
            Some(claim) => claim.open(None).await?.release().await,
            None => Ok(()),
        }
    }

    fn backend_id(&self) -> Option<String> {
        Some(self.followed.site.name.clone())
    }

    fn times(&self) -> (Option<SystemTime>, Option<SystemTime>) {
        self.last.lock().times
    }

    fn job_name(&self) -> Option<String> {
        marks::annotation(self.found.as_ref()?, marks::NAME)
    }

    fn job_grace(&self) -> Option<Duration> {
        let pod = self.found.as_ref()?.spec.as_ref()?.template.spec.as_ref()?;
        let seconds = pod.termination_grace_period_seconds?.try_into().ok()?;
        Some(Duration::from_secs(seconds))
    }

    fn relaunch(&self) -> Option<Relaunch> {
        marks::json_annotation(self.found.as_ref()?, marks::RELAUNCH)
    }

    fn restarted(&self) -> Vec<Failure> {
        self.last.lock().restarted.clone()
    }

    fn attempt(&self) -> Option<u32> {
        self.last.lock().number
    }
}

/// How many objects of one attempt are created, changed or deleted at once.
pub(crate) const CALLS_AT_ONCE: usize = 16;

async fn call_all(calls: Vec<impl Future<Output = Result<()>>>) -> Result<()> {
    calls::call_all(CALLS_AT_ONCE, calls).await
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_first_releases_locator_reads_back_whole() {
        let stored = json!({
            "kubeconfig": "/etc/clusters/east.yaml",
            "context": "east",
            "namespace": "research",
            "server": "east.example.com:6443",
            "name": "train-7f3k2-2",
            "world_size": 4,
            "older": ["train-7f3k2"],
        });
        let site: Site = Locator::new(&stored).parse().unwrap();
        assert_eq!(json!(site), stored);
    }
}
