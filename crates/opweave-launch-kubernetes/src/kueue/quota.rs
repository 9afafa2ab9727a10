//! A local queue and its quota, in the selectors' terms.
//!
//! Kueue counts quota and knows no hosts. So each flavor is an environment of one shared host, as
//! large as all that the queue may use of that flavor.
//!
//! A resource that no cluster queue lists is taken to be outside the quotas. A queue is kept, after
//! those that are known to fit, if only other cluster queues list the resource or if the cohorts
//! cannot be read.

use std::collections::{BTreeMap, BTreeSet};

use kube::core::{Selector, SelectorExt};
use opweave_select::{Environment, InstanceType, JobQueue, Need};

use super::cohort::{Share, Tree};
use super::objects::{ClusterQueue, Cohort, Flavor, LocalQueue, ResourceFlavor};
use crate::marks::INSTANCE_TYPE;
use crate::render::resources::DEVICES;

const CPU: &str = "cpu";
const MEMORY: &str = "memory";
const MIB: f64 = 1024.0 * 1024.0;

/// More of a resource than any job asks for. Of memory, it is in MiB.
const PLENTY: f64 = 1e9;

type Shares<'a> = BTreeMap<&'a str, Share>;

/// What the user may read of the cluster, and what the queues are wanted for.
#[derive(Default)]
pub(super) struct Quotas<'a> {
    pub(super) pools: Option<Vec<ClusterQueue>>,
    pub(super) cohorts: Option<Vec<Cohort>>,
    pub(super) flavors: Vec<ResourceFlavor>,
    pub(super) namespace_labels: Option<BTreeMap<String, String>>,
    pub(super) gpu_resource: &'a str,
    pub(super) need: Option<&'a Need>,
}

impl Quotas<'_> {
    pub(super) fn queue(&self, local: &LocalQueue) -> JobQueue {
        let pool_name = &local.spec.cluster_queue;
        let queue = JobQueue::new(local.name());
        let queue = match stopped(&local.spec.stop_policy).or(local.lacks("Active")) {
            Some(why) => queue.disabled(why),
            None => queue,
        };
        let Some(pools) = &self.pools else {
            let unknown = Environment::new(pool_name, 0).with_shared(true);
            let waiting = local.status.pending_workloads;
            return queue.with_waiting(waiting, 0).with_environment(unknown);
        };
        let Some(pool) = pools.iter().find(|pool| pool.name() == pool_name) else {
            return queue.disabled(format!("its cluster queue {pool_name} does not exist"));
        };
        // A job waits behind those of every local queue that feeds the same cluster queue.
        let mut queue = queue.with_waiting(pool.status.pending_workloads, 0);
        queue.environments = self.environments(pool);
        let obstacle = stopped(&pool.spec.stop_policy).or(pool.lacks("Active"));
        match obstacle.or(self.shuts_out(pool)) {
            Some(why) if queue.enabled => queue.disabled(why),
            _ => queue,
        }
    }

    fn shuts_out(&self, pool: &ClusterQueue) -> Option<&'static str> {
        let admits = pool.spec.namespace_selector.clone().is_some_and(|it| {
            let known = Selector::try_from(it).ok();
            let known = known.zip(self.namespace_labels.as_ref());
            known.is_none_or(|(selector, labels)| selector.matches(labels))
        });
        (!admits).then_some("its cluster queue admits no jobs from this namespace")
    }

    /// One for each flavor of the group that holds the GPUs, or else of the first group. A job takes
    /// a flavor from each of the other groups too, so each environment has the largest of those.
    fn environments(&self, pool: &ClusterQueue) -> Vec<Environment> {
        let groups = &pool.spec.resource_groups;
        let has_gpus = |flavor: &Flavor| flavor.lists(self.gpu_resource);
        let main = groups.iter().position(|it| it.flavors.iter().any(has_gpus));
        let main = main.unwrap_or(0);

        let mut common = Shares::new();
        let others = groups.iter().enumerate().filter(|(at, _)| *at != main);
        for flavor in others.flat_map(|(_, group)| &group.flavors) {
            for (name, share) in self.shares(flavor, pool) {
                let best = common.entry(name).or_default();
                (best.most, best.free) = (best.most.max(share.most), best.free.max(share.free));
            }
        }
        let flavors = groups.get(main).into_iter().flat_map(|it| &it.flavors);
        let environments = flavors.map(|flavor| {
            let mut all = common.clone();
            all.extend(self.shares(flavor, pool));
            self.environment(pool, &flavor.name, all)
        });
        environments.collect()
    }

    fn shares<'a>(&self, flavor: &'a Flavor, pool: &ClusterQueue) -> Shares<'a> {
        let share = |resource| {
            let tree = Tree {
                pools: self.pools.as_deref().unwrap_or_default(),
                cohorts: self.cohorts.as_deref().unwrap_or_default(),
                flavor: &flavor.name,
                resource,
            };
            (resource, tree.share_of(pool))
        };
        flavor.resources.iter().map(|it| share(&it.name)).collect()
    }

    fn environment(&self, pool: &ClusterQueue, flavor: &str, shares: Shares<'_>) -> Environment {
        // Kueue can be set up to leave a resource out of all quotas, or out of those that lack it.
        let (wanted, mut shares) = (self.wanted_resources(), shares);
        let unlisted = wanted.iter().filter(|it| !shares.contains_key(it.as_str()));
        let (counted, exempt): (Vec<_>, Vec<_>) =
            unlisted.partition(|name| self.pools.iter().flatten().any(|it| it.lists(name)));
        for name in exempt {
            let most = if name == MEMORY { PLENTY * MIB } else { PLENTY };
            shares.insert(name, Share { most, free: most });
        }
        let may_borrow_more = self.cohorts.is_none() && !pool.spec.cohort_name.is_empty();
        let doubt = match counted.first() {
            Some(name) => Some(format!("with {name}")),
            None => may_borrow_more.then(|| format!("of the cohort {}", pool.spec.cohort_name)),
        };

        let types = self.need.map_or_else(BTreeSet::new, Need::instance_types);
        let (own_type, wanted_type) = (self.instance_type(flavor), types.first().copied());
        // A flavor that names no type of node may have any.
        let name = own_type.or(wanted_type).unwrap_or(flavor);
        let mut environment = self.sized(format!("{}/{flavor}", pool.name()), name, &shares);
        if types.len() > 1 {
            // Each role is admitted by itself, and may take another flavor.
            environment.instance_types.clear();
        } else if let Some(doubt) = doubt {
            environment.unknown_types = vec![wanted_type.map_or(doubt, |_| name.to_owned())];
        }
        environment
    }

    fn sized(&self, environment: String, host: &str, shares: &Shares<'_>) -> Environment {
        let gpus = self.gpu_resource;
        let of = |name: &str| shares.get(name).copied().unwrap_or_default();
        let vcpus = of(CPU).most.ceil();
        let mut host = InstanceType::new(host, vcpus as u64, (of(MEMORY).most / MIB) as u64)
            .with_gpus(of(gpus).most as u64)
            .with_hosts(1);
        for (&name, share) in shares {
            if name.contains('/') && name != gpus {
                let short = DEVICES.iter().find(|(_, long)| *long == name);
                host = host.with_device(short.map_or(name, |it| it.0), share.most as u64);
                // A job may use either name.
                if self.need.is_some() {
                    host = host.with_device(name, share.most as u64);
                }
            }
        }
        let used = |share: Share| (share.most - share.free).round() as u64;
        let mut environment = Environment::new(environment, vcpus as u64)
            .with_shared(true)
            .with_used_vcpus(used(of(CPU)));
        environment.used_gpus = (host.gpus > 0).then(|| used(of(gpus)));
        environment.with_instance_type(host)
    }

    fn instance_type(&self, flavor: &str) -> Option<&str> {
        let flavor = self.flavors.iter().find(|it| it.name() == flavor)?;
        Some(flavor.spec.node_labels.get(INSTANCE_TYPE)?)
    }

    /// What the job asks for any of, by Kubernetes' names.
    fn wanted_resources(&self) -> Vec<String> {
        let Some(host) = self.need.map(Need::smallest_host) else {
            return Vec::new();
        };
        let amounts = [
            (self.gpu_resource, host.gpus),
            (CPU, host.vcpus),
            (MEMORY, host.memory_mib),
        ];
        let devices = host.devices.iter().map(|(name, &count)| {
            let long = DEVICES.iter().find(|(short, _)| short == name);
            (long.map_or(name.as_str(), |it| it.1), count)
        });
        let wanted = amounts.into_iter().chain(devices).filter(|it| it.1 > 0);
        wanted.map(|(name, _)| name.to_owned()).collect()
    }
}

fn stopped(policy: &Option<String>) -> Option<&'static str> {
    let held = policy.as_ref().is_some_and(|policy| policy != "None");
    held.then_some("it is on hold")
}
