//! Kueue, where it is installed: its local queues, and its reasons for holding a job back.
//!
//! The tests use a real API server that holds Kueue's kinds of object. They act as its controller,
//! and admission policies act as its webhooks.

mod cohort;
mod objects;
mod quota;
#[cfg(test)]
mod tests;

use k8s_openapi::api::batch::v1::Job;
use kube::ResourceExt;
use kube::api::ListParams;
use opweave_backend::{Error, ErrorKind, Listing, Result};
use opweave_select::Need;
use serde::de::DeserializeOwned;

use self::objects::{LocalQueue, Workload};
use self::quota::Quotas;
use crate::cluster::Api;
use crate::marks;
use crate::state::{Note, Notes, job};

/// The newest first.
const VERSIONS: [&str; 2] = ["v1beta2", "v1beta1"];

/// Kueue's label on a Workload.
const JOB_UID: &str = "kueue.x-k8s.io/job-uid";
/// A Job's `managedBy` in a queue that sends its jobs to other clusters.
const MULTI_KUEUE: &str = "kueue.x-k8s.io/multikueue";
/// Their uids go into the URL.
const MAX_JOBS_PER_READ: usize = 100;

/// The local queues of the namespace.
pub(crate) async fn queues(api: &Api, gpu_resource: &str, need: Option<&Need>) -> Result<Listing> {
    let locals = local_queues(api).await?;
    let (pools, cohorts, flavors, namespace_labels) = tokio::join!(
        list_if_able(api, "clusterqueues"),
        list_if_able(api, "cohorts"),
        list_if_able(api, "resourceflavors"),
        api.namespace_labels(),
    );
    let quotas = Quotas {
        pools: pools?,
        cohorts: cohorts?,
        flavors: flavors?.unwrap_or_default(),
        namespace_labels: namespace_labels.ok(),
        gpu_resource,
        need,
    };
    let mut listing = Listing::new(locals.iter().map(|it| quotas.queue(it)).collect());
    if quotas.pools.is_none() {
        let warning = "the queues' quotas are unknown, since you may not list clusterqueues";
        listing.warnings.push(warning.to_owned());
    }
    Ok(listing)
}

/// Refuses a Job, as the API server gave it back, that MultiKueue would copy to another cluster.
pub(crate) fn check_job(job: &Job) -> Result<()> {
    if job.spec.as_ref().and_then(|it| it.managed_by.as_deref()) != Some(MULTI_KUEUE) {
        return Ok(());
    }
    let queue = marks::label(job, marks::QUEUE).unwrap_or_default();
    let message = format!(
        "the queue `{queue}` sends its jobs to other clusters with MultiKueue, which leaves a \
         job's Secret and Service behind"
    );
    Err(Error::new(ErrorKind::NoQueue, message)
        .with_hint("set `context` in [kubernetes] to one of the clusters that run the jobs"))
}

/// A Job that names a queue which does not exist would wait for ever.
pub(crate) async fn check_queue(api: &Api, name: &str) -> Result<()> {
    let locals = local_queues(api).await?;
    let names: Vec<_> = locals.iter().map(LocalQueue::name).collect();
    if names.contains(&name) {
        return Ok(());
    }
    let namespace = api.namespace();
    let message = format!("Kueue has no local queue `{name}` in namespace {namespace}");
    let error = Error::new(ErrorKind::NoQueue, message);
    Err(match names.is_empty() {
        true => error,
        false => error.with_hint(format_args!("it has {}", names.join(", "))),
    })
}

/// Why Kueue holds back those of `jobs` that it does, as far as the user may know.
pub(crate) async fn notes(api: &Api, jobs: Vec<&Job>) -> Notes {
    let is_held = |job: &&Job| job::is_suspended(job) && marks::label(*job, marks::QUEUE).is_some();
    let uids = jobs.into_iter().filter(is_held).filter_map(Job::uid);
    let uids: Vec<_> = uids.take(MAX_JOBS_PER_READ).collect();
    if uids.is_empty() {
        return Notes::new();
    }
    let params = ListParams::default().labels(&format!("{JOB_UID} in ({})", uids.join(",")));
    let path = format!("namespaces/{}/workloads", api.namespace());
    let workloads = list::<Workload>(api, &path, params).await;
    let notes = workloads.iter().flatten().filter_map(|workload| {
        let uid = workload.metadata.labels.as_ref()?.get(JOB_UID)?;
        let note = Note {
            message: workload.obstacle().unwrap_or_default(),
            refusal: workload.refusal(),
            ..Note::default()
        };
        Some((uid.clone(), vec![note]))
    });
    notes.collect()
}

async fn local_queues(api: &Api) -> Result<Vec<LocalQueue>> {
    let path = format!("namespaces/{}/localqueues", api.namespace());
    let error = match list(api, &path, ListParams::default()).await {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Denied) => error,
        other => return other,
    };
    // Rights are checked first, so a refusal does not say whether there is anything to refuse.
    if error.kind() == ErrorKind::Denied && api.serves("kueue.x-k8s.io").await? {
        return Err(error);
    }
    let server = api.server();
    let message = format!("the cluster at {server} has no queues, since Kueue is not installed");
    Err(Error::invalid(message).with_hint("a job that names no queue runs without Kueue"))
}

/// Gives nothing if the user may not list the kind, or this release of Kueue lacks it.
async fn list_if_able<T: DeserializeOwned>(api: &Api, kind: &str) -> Result<Option<Vec<T>>> {
    match list(api, kind, ListParams::default()).await {
        Err(error) if matches!(error.kind(), ErrorKind::Denied | ErrorKind::NotFound) => Ok(None),
        other => other.map(Some),
    }
}

async fn list<T: DeserializeOwned>(api: &Api, path: &str, params: ListParams) -> Result<Vec<T>> {
    let mut answer = Ok(Vec::new());
    for version in VERSIONS {
        let path = format!("/apis/kueue.x-k8s.io/{version}/{path}");
        answer = api.list_at(&path, params.clone()).await;
        if !matches!(&answer, Err(error) if error.kind() == ErrorKind::NotFound) {
            break;
        }
    }
    answer
}
