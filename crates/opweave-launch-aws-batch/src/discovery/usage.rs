//! Batch reports usage by queue, and the selectors want it by environment.
//!
//! For a queue with several environments, the split is an estimate. Batch counts the vCPUs that
//! jobs asked for, so a node that asks for less than its instance counts for less than it takes.

use std::collections::BTreeMap;

use aws_sdk_batch::types::JobQueueDetail;

use super::load::Load;
use super::model::{Environments, environment_names};

/// Spreads each queue's vCPUs over its environments as Batch would have: onto hosts that exist,
/// then in the queue's order up to each limit. That is exact for a queue with one environment.
pub(super) fn by_environment<'a>(
    loads: &[(&'a JobQueueDetail, Load)],
    environments: &Environments,
) -> BTreeMap<&'a str, u64> {
    let by_queue = loads
        .iter()
        .map(|(queue, load)| (environment_names(queue), load.used_vcpus));
    let mut by_queue: Vec<_> = by_queue.collect();
    by_queue.sort_by_key(|(names, _)| names.len());

    let mut used = BTreeMap::<&str, u64>::new();
    for (names, vcpus) in &by_queue {
        let mut left = vcpus.unwrap_or(0);
        let limits: [fn(&Environments, &str) -> u64; 3] = [
            Environments::desired_vcpus,
            Environments::max_vcpus,
            // Batch may pass a limit by one instance.
            |_, _| u64::MAX,
        ];
        for limit in limits {
            for name in names {
                let used = used.entry(name).or_default();
                let share = left.min(limit(environments, name).saturating_sub(*used));
                *used += share;
                left -= share;
            }
        }
    }
    let unknown = by_queue.iter().filter(|(_, vcpus)| vcpus.is_none());
    for name in unknown.flat_map(|(names, _)| names) {
        let used = used.entry(name).or_default();
        *used = environments.desired_vcpus(name).max(*used);
    }
    used
}
