//! Telling the replica that failed first from those that failed because of it.
//!
//! The start-up program records when a worker failed, by its node's clock. Without it, a pod's end
//! is known only in whole seconds. Of replicas that exit in the same second, the cause is the one
//! whose last line of output is oldest, since its peers complain afterwards. Of pods deleted in the
//! same second, it is the first that was seen to go.

use std::time::Duration;

use futures::{AsyncReadExt, StreamExt};
use k8s_openapi::api::core::v1::Event;
use k8s_openapi::jiff::Timestamp;
use kube::api::LogParams;
use opweave_backend::{Failure, Progress, Result};
use opweave_job::Reason;

use super::{CALLS_AT_ONCE, Followed, Reading, stop};
use crate::cluster::Api;
use crate::marks;
use crate::state::{end, job, pod};

/// A kubelet looks at its containers once a second, so the first failure to be reported need not be
/// the first to have happened.
const REPORT_DELAY: Duration = Duration::from_millis(1200);

/// The events that the scheduler and the node controller leave when they delete a pod.
const EVICTION_EVENTS: [&str; 2] = ["Preempted", "TaintManagerEviction"];

/// Enough of a log for the timestamp of its line.
const STAMP_BYTES: u64 = 64;

/// Whether a pod that still runs may hold the cause, in which case it is stopped. A pod of several
/// workers reports a failure only once its other workers have ended, which may take them the whole
/// grace period.
pub(super) async fn is_pending(followed: &Followed, reading: &Reading) -> bool {
    let is_own = |it: &Failure| matches!(it.reason, Reason::Exited | Reason::Signalled);
    if !reading.verdict.suspects.iter().all(|(it, _)| is_own(it)) {
        return false;
    }
    let overdue = Timestamp::now().checked_sub(REPORT_DELAY * 3).ok();
    let pods = reading.objects.pods.iter().filter(|it| {
        let is_overdue = pod::kill_at(it).is_some_and(|time| Some(time) < overdue);
        marks::workers(*it) > 1 && pod::is_running(it) && !is_overdue
    });
    let pods: Vec<_> = pods.collect();
    !pods.is_empty()
        && stop::wind_down(followed, &reading.objects, pods)
            .await
            .is_ok()
}

/// Reads again once every replica that had failed by the time of `first` has been reported.
pub(super) async fn settle(followed: &Followed, first: Reading) -> Result<Reading> {
    if let Progress::Failing(_) = first.verdict.progress {
        // All that is lost if this fails is the other replicas' output.
        let _ = stop::hold(followed, &first.objects).await;
        if followed.replicas().nth(1).is_some() {
            tokio::time::sleep(REPORT_DELAY).await;
        }
    } else if first
        .verdict
        .suspects
        .iter()
        .all(|(it, pod)| pod.is_some() || it.rank.is_none())
    {
        return Ok(first);
    }
    followed.read().await
}

/// The cause, where replicas have failed and nobody has named it yet.
pub(super) async fn choose(followed: &Followed, reading: &Reading) -> Option<Failure> {
    let (api, suspects) = (&followed.cluster.api, &reading.verdict.suspects);
    let (first, pod) = suspects.first()?;
    if first.rank.is_some() && pod.is_none() {
        let evicted = eviction_on_record(api, reading).await;
        return evicted.or_else(|| Some(first.clone()));
    }
    if suspects.len() == 1 || first.rank.is_none() {
        return Some(first.clone());
    }
    // They ended in the same second. Logs have finer times, and the peers of a replica that has
    // died say so, after it has said its last.
    let lookups: Vec<_> = suspects
        .iter()
        .map(|it| last_output(api, it.1.as_deref()))
        .collect();
    let times = futures::stream::iter(lookups).buffered(CALLS_AT_ONCE);
    let times: Vec<_> = times.collect().await;
    let (earliest, _) = suspects.iter().zip(times).min_by_key(|(_, time)| *time)?;
    Some(earliest.0.clone())
}

/// When the replica began its last line, or `None` if it wrote none.
async fn last_output(api: &Api, pod: Option<&str>) -> Option<Timestamp> {
    let params = LogParams {
        container: Some(marks::CONTAINER.to_owned()),
        tail_lines: Some(1),
        timestamps: true,
        ..LogParams::default()
    };
    let log = api.log(pod?, &params).await.ok()?;
    let (mut log, mut start) = (log.take(STAMP_BYTES), Vec::new());
    let read = tokio::time::timeout(api.timeout, log.read_to_end(&mut start));
    read.await.ok()?.ok()?;
    let start = String::from_utf8_lossy(&start);
    start.split(' ').next()?.parse().ok()
}

/// A pod that vanished while nobody watched may have left an event, for an hour.
async fn eviction_on_record(api: &Api, reading: &Reading) -> Option<Failure> {
    for reason in EVICTION_EVENTS {
        let events: Vec<Event> = api.list_where(&format!("reason={reason}")).await.ok()?;
        let evicted = events.iter().find_map(|event| {
            let pod = event.involved_object.name.as_ref()?;
            let mut jobs = reading.objects.jobs.iter();
            let (job, rank) = jobs.find_map(|it| Some((it, job::rank_of_pod(it, pod)?)))?;
            let message = event.message.as_deref().unwrap_or(reason);
            let is_eviction = job::has_failed(job, rank) && !message.starts_with("Cancelling");
            is_eviction.then(|| end::preempted(rank, message))
        });
        if evicted.is_some() {
            return evicted;
        }
    }
    None
}
