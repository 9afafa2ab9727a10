//! Which workers each node runs. It is kept with the job, so that any machine can tell.

use std::ops::Range;

use aws_sdk_batch::types::JobDetail;
use opweave_job::{JobSpec, Role};

/// A parameter of the job, since the user may take all the tags that are left.
pub(crate) const PARAMETER: &str = "opweaveWorkers";

/// Likewise, of a job with services: the index of their first node.
pub(crate) const SERVICES_PARAMETER: &str = "opweaveFirstService";

/// How many of `job`'s nodes come before its services.
pub(crate) fn gang_nodes(job: &JobDetail) -> usize {
    let first = job.parameters().and_then(|all| all.get(SERVICES_PARAMETER));
    first.and_then(|it| it.parse().ok()).unwrap_or(usize::MAX)
}

/// Each role's replicas and workers, as in `1x1 4x8`, unless every node has one worker.
pub(crate) fn describe(job: &JobSpec) -> Option<String> {
    let shape = |role: &Role| format!("{}x{}", role.replicas, role.worker_count());
    let shapes: Vec<_> = job.roles.iter().map(shape).collect();
    (job.rank_count() > job.replica_count()).then(|| shapes.join(" "))
}

/// The ranks of each of `job`'s nodes, and more after the last.
pub(crate) fn by_node(job: &JobDetail) -> impl Iterator<Item = Range<u32>> {
    let shapes = job.parameters().and_then(|all| all.get(PARAMETER));
    let shapes = shapes.into_iter().flat_map(|text| text.split(' '));
    let workers = shapes.filter_map(|shape| {
        let (replicas, workers) = shape.split_once('x')?;
        Some(std::iter::repeat_n(
            workers.parse().ok()?,
            replicas.parse().ok()?,
        ))
    });
    let workers = workers.flatten().chain(std::iter::repeat(1));
    workers.scan(0u32, |next, count| {
        let first = std::mem::replace(next, next.saturating_add(count));
        Some(first..*next)
    })
}
