//! The restarts that a gang's pods make themselves, with `pod/again.sh`.
//!
//! Each pod's annotations count its predecessors. Those that failed are still there to say why, but
//! an evicted one is not.

use k8s_openapi::api::core::v1::Pod;
use opweave_backend::{Failure, Restarts};

use super::end::{self, End};
use super::{Objects, job, pod};
use crate::marks;

/// How many restarts came before `pod`, and how many of those followed an interruption.
pub(crate) fn before(pod: &Pod) -> (u32, u32) {
    let count = |key| marks::annotation(pod, key).unwrap_or(0u32);
    let interruptions = count(marks::INTERRUPTIONS);
    (
        count(marks::FAILURES).saturating_add(interruptions),
        interruptions,
    )
}

/// How many restarts the Job has begun, and whether the last is one too many. A Job replaces an
/// evicted pod whether or not a restart is left.
fn begun(objects: &Objects) -> Option<(u32, bool)> {
    let Restarts { retries, requeue } = job::restarts(objects.jobs.first()?)?;
    let (all, interruptions) = objects.pods.iter().map(before).max()?;
    Some((all, all - interruptions.min(requeue) > retries))
}

pub(super) fn count(objects: &Objects) -> u32 {
    begun(objects).map_or(0, |(all, is_spent)| all - u32::from(is_spent))
}

/// The failure of a gang that was interrupted, and has no restart left.
pub(super) fn spent(objects: &Objects) -> Option<Failure> {
    let (all, _) = begun(objects).filter(|(_, is_spent)| *is_spent)?;
    Some(cause(objects, all - 1))
}

/// How each attempt ended that another has followed.
pub(crate) fn ended(objects: &Objects) -> Vec<Failure> {
    // More would be no count of the Job controller's.
    let count = count(objects).min(u16::MAX.into());
    (0..count)
        .map(|restarts| cause(objects, restarts))
        .collect()
}

fn cause(objects: &Objects, restarts: u32) -> Failure {
    let pods = objects.pods.iter().filter(|it| before(it).0 == restarts);
    let ends = pods.filter_map(
        |it| match end::of_pod(pod::rank(it)?, it, pod::deleted_at(it))? {
            End::Failed(fault) | End::Deleted(fault) => Some(fault),
            _ => None,
        },
    );
    let first = ends.min_by_key(|fault| fault.at);
    first.map_or_else(end::interrupted, |fault| fault.failure)
}
