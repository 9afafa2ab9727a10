//! A local queue and its quota, in the selectors' terms.
//!
//! Kueue counts quota and knows no hosts. So each flavor is an environment of one shared host, as
//! large as all that the queue may use of that flavor.

use std::collections::BTreeMap;

use opweave_select::{Environment, InstanceType, JobQueue};

use super::objects::{ClusterQueue, Flavor, LocalQueue, Resource};
use crate::render::resources::DEVICES;

const CPU: &str = "cpu";
const MIB: f64 = 1024.0 * 1024.0;

/// What a cluster queue may use of one resource, and how much of that it could have now.
#[derive(Clone, Copy, Default)]
struct Share {
    most: f64,
    free: f64,
}

/// `pools` is every cluster queue, where the user may list them.
pub(super) fn queue(
    local: &LocalQueue,
    pools: Option<&[ClusterQueue]>,
    gpu_resource: &str,
) -> JobQueue {
    let pool_name = &local.spec.cluster_queue;
    let queue = JobQueue::new(local.name());
    let queue = match stopped(&local.spec.stop_policy).or(local.lacks("Active")) {
        Some(why) => queue.disabled(why),
        None => queue,
    };
    let Some(pools) = pools else {
        let unknown = Environment::new(pool_name, 0).with_shared(true);
        let waiting = local.status.pending_workloads;
        return queue.with_waiting(waiting, 0).with_environment(unknown);
    };
    let Some(pool) = pools.iter().find(|pool| pool.name() == pool_name) else {
        return queue.disabled(format!("its cluster queue {pool_name} does not exist"));
    };
    // A job waits behind those of every local queue that feeds the same cluster queue.
    let mut queue = queue.with_waiting(pool.status.pending_workloads, 0);
    queue.environments = environments(pool, pools, gpu_resource);
    match stopped(&pool.spec.stop_policy).or(pool.lacks("Active")) {
        Some(why) if queue.enabled => queue.disabled(why),
        _ => queue,
    }
}

fn stopped(policy: &Option<String>) -> Option<&'static str> {
    let held = policy.as_ref().is_some_and(|policy| policy != "None");
    held.then_some("it is on hold")
}

/// One for each flavor of the group that holds the GPUs, or else of the first group. A job takes a
/// flavor from each of the other groups too, so each environment has the largest of those.
fn environments(pool: &ClusterQueue, pools: &[ClusterQueue], gpus: &str) -> Vec<Environment> {
    let groups = &pool.spec.resource_groups;
    let has_gpus = |flavor: &Flavor| flavor.resources.iter().any(|it| it.name == gpus);
    let main = groups.iter().position(|it| it.flavors.iter().any(has_gpus));
    let main = main.unwrap_or(0);

    let mut common = BTreeMap::<&str, Share>::new();
    let others = groups.iter().enumerate().filter(|(at, _)| *at != main);
    for flavor in others.flat_map(|(_, group)| &group.flavors) {
        for (name, share) in shares(flavor, pool, pools) {
            let best = common.entry(name).or_default();
            (best.most, best.free) = (best.most.max(share.most), best.free.max(share.free));
        }
    }
    let flavors = groups.get(main).into_iter().flat_map(|it| &it.flavors);
    let environments = flavors.map(|flavor| {
        let mut all = common.clone();
        all.extend(shares(flavor, pool, pools));
        environment(pool.name(), &flavor.name, &all, gpus)
    });
    environments.collect()
}

fn environment(
    pool: &str,
    flavor: &str,
    shares: &BTreeMap<&str, Share>,
    gpus: &str,
) -> Environment {
    let of = |name: &str| shares.get(name).copied().unwrap_or_default();
    let vcpus = of(CPU).most.ceil();
    let mut host = InstanceType::new(flavor, vcpus as u64, (of("memory").most / MIB) as u64)
        .with_gpus(of(gpus).most as u64)
        .with_hosts(1);
    for (&name, share) in shares {
        if name.contains('/') && name != gpus {
            let short = DEVICES.iter().find(|(_, long)| *long == name);
            host = host.with_device(short.map_or(name, |it| it.0), share.most as u64);
        }
    }
    // The selectors measure use in vCPUs, but a GPU queue with no GPU left is full.
    let used_part = |share: Share| match share.most > 0.0 {
        true => 1.0 - share.free / share.most,
        false => 0.0,
    };
    let used = (used_part(of(CPU)).max(used_part(of(gpus))) * vcpus).round();
    Environment::new(format!("{pool}/{flavor}"), vcpus as u64)
        .with_shared(true)
        .with_used_vcpus(used as u64)
        .with_instance_type(host)
}

fn shares<'a>(
    flavor: &'a Flavor,
    pool: &ClusterQueue,
    pools: &[ClusterQueue],
) -> Vec<(&'a str, Share)> {
    let cohort = &pool.spec.cohort_name;
    let is_lender = |other: &&ClusterQueue| {
        !cohort.is_empty() && other.spec.cohort_name == *cohort && other.name() != pool.name()
    };
    let share = |quota: &Resource| {
        let used = |pool: &ClusterQueue| {
            let reserved = find(&pool.status.flavors_reservation, &flavor.name, &quota.name);
            reserved.map_or(0.0, |reserved| reserved.total.0)
        };
        let (mut lent, mut spare) = (0.0, 0.0);
        for lender in pools.iter().filter(is_lender) {
            let mut groups = lender.spec.resource_groups.iter();
            let theirs = groups.find_map(|it| find(&it.flavors, &flavor.name, &quota.name));
            if let Some(theirs) = theirs {
                let limit = theirs.lending_limit.unwrap_or(theirs.nominal_quota).0;
                lent += limit;
                spare += limit.min(theirs.nominal_quota.0 - used(lender));
            }
        }
        let limit = quota.borrowing_limit.map_or(f64::INFINITY, |limit| limit.0);
        let own = quota.nominal_quota.0;
        Share {
            most: own + limit.min(lent),
            free: (own + limit.min(spare) - used(pool)).max(0.0),
        }
    };
    let quotas = flavor.resources.iter();
    quotas.map(|it| (it.name.as_str(), share(it))).collect()
}

fn find<'a>(flavors: &'a [Flavor], flavor: &str, resource: &str) -> Option<&'a Resource> {
    let flavor = flavors.iter().find(|it| it.name == flavor)?;
    flavor.resources.iter().find(|it| it.name == resource)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// A cluster queue of a cohort, with CPUs in one group and GPUs in another.
    fn pool(name: &str, gpus: Value, used_gpus: u32) -> ClusterQueue {
        let mut gpus = gpus;
        gpus["name"] = json!("nvidia.com/gpu");
        let cpus = json!({ "name": "cpu", "nominalQuota": 100, "borrowingLimit": 0 });
        let groups = [("any", cpus), ("h100", gpus)].map(
            |(flavor, quota)| json!({ "flavors": [{ "name": flavor, "resources": [quota] }] }),
        );
        let used = json!({ "name": "h100", "resources": [{ "name": "nvidia.com/gpu", "total": used_gpus }] });
        let pool = json!({
            "metadata": { "name": name },
            "spec": { "cohort": "all", "resourceGroups": groups },
            "status": { "flavorsReservation": [used], "pendingWorkloads": 3 },
        });
        serde_json::from_value(pool).unwrap()
    }

    fn described(spec: Value, pools: &[ClusterQueue]) -> JobQueue {
        let local = serde_json::from_value(json!({ "spec": spec })).unwrap();
        queue(&local, Some(pools), "nvidia.com/gpu")
    }

    #[test]
    fn a_queue_counts_what_it_may_borrow() {
        let pools = [
            pool("ours", json!({ "nominalQuota": 8 }), 4),
            pool("idle", json!({ "nominalQuota": 16, "lendingLimit": 4 }), 0),
            pool("busy", json!({ "nominalQuota": 8 }), 10),
        ];
        let queue = described(json!({ "clusterQueue": "ours" }), &pools);
        // Of at most 8 + 4 + 8 GPUs, 4 + 4 - 2 are to be had.
        let host = InstanceType::new("h100", 100, 0)
            .with_gpus(20)
            .with_hosts(1);
        let expected = Environment::new("ours/h100", 100).with_shared(true);
        let expected = expected.with_used_vcpus(70).with_instance_type(host);
        assert_eq!(
            (queue.environments, queue.waiting_jobs),
            (vec![expected], 3)
        );
    }

    #[test]
    fn a_queue_on_hold_or_without_quota_is_disabled() {
        let pools = [pool("ours", json!({ "nominalQuota": 8 }), 0)];
        let with = |pool, policy| json!({ "clusterQueue": pool, "stopPolicy": policy });
        assert!(described(with("ours", "None"), &pools).enabled);
        assert!(!described(with("ours", "Hold"), &pools).enabled);
        assert!(!described(with("gone", "None"), &pools).enabled);
    }
}
