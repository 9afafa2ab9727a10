//! Estimates how long a job would wait in each queue, from one snapshot of them all.
//!
//! Nobody knows how long the running jobs will take, so waits are in units of a typical job's
//! length. The two constants and the tie-breaks were chosen in the simulation of `benches/queues`.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use ordered_float::OrderedFloat;

use crate::{Environment, InstanceType, JobQueue, Need, fit};

/// How much a job's own size counts beside the work ahead of it. Its hosts must all be free at once.
const GANG_WEIGHT: f64 = 2.0;
/// How much longer it takes to gather a whole environment than the rate of endings suggests: the
/// last hosts are held by the longest jobs.
const TAIL_WEIGHT: f64 = 4.0;

/// Less is sooner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Wait {
    /// There is room. Best is the place with no rivals, then with the smallest hosts, then with the
    /// tightest fit, which leaves large hosts and large gaps to the jobs that need them.
    None {
        contested: bool,
        demand: OrderedFloat<f64>,
        free_vcpus: u64,
    },
    /// So many typical job lengths.
    About(OrderedFloat<f64>),
    /// The instance types are unknown, so only the load can be compared.
    Unknown(OrderedFloat<f64>),
    /// The job could never run here.
    Endless,
}

/// Each queue's sort key. A blocked queue comes after all others.
pub(crate) fn waits(queues: &[JobQueue], need: &Need) -> Vec<(bool, Wait)> {
    let backlogs = Backlogs::new(queues, need);
    let wait = |queue: &JobQueue| {
        let open = queue.environments.iter();
        let open = open.filter(|e| queue.enabled && fit::may_run(e, need));
        let wait = open.map(|e| wait_in(queue, e, need, &backlogs)).min();
        (queue.blocked.is_some(), wait.unwrap_or(Wait::Endless))
    };
    queues.iter().map(wait).collect()
}

fn wait_in(queue: &JobQueue, environment: &Environment, need: &Need, all: &Backlogs<'_>) -> Wait {
    let Some(demand) = demand(environment, need) else {
        return Wait::Unknown(queue.utilization().into());
    };
    let ahead = all.ahead_of(queue, environment);
    let free_vcpus = environment.free_vcpus();
    if backlog(queue, demand) as f64 + demand <= free_vcpus as f64 {
        return Wait::None {
            contested: ahead > 0,
            demand: demand.into(),
            free_vcpus,
        };
    }
    // A full environment frees all of its vCPUs in about one job length.
    let size = environment.max_vcpus.max(1) as f64;
    let to_free = (ahead as f64 + GANG_WEIGHT * demand - free_vcpus as f64).max(1.0);
    Wait::About((to_free / size * (1.0 + TAIL_WEIGHT * demand / size)).into())
}

/// The vCPUs that the job takes away from others, on the type where that is least.
fn demand(environment: &Environment, need: &Need) -> Option<f64> {
    let on = |host: &InstanceType| {
        let hosts = need.roles.iter().map(|role| {
            // On a shared host, a replica with half of the GPUs is as good as half of the host.
            let shares = role.amounts.iter();
            let shares = shares.map(|(what, &amount)| amount as f64 / what.on(host).max(1) as f64);
            let share = shares.fold(0.0, f64::max).min(1.0);
            role.replicas as f64 * if environment.shared { share } else { 1.0 }
        });
        hosts.sum::<f64>() * host.vcpus as f64
    };
    let usable = fit::usable(environment, need);
    let types = environment.instance_types.iter();
    let demands = types.filter(|host| usable(host)).map(on);
    demands.min_by(f64::total_cmp)
}

/// The waiting vCPUs. Jobs of unknown size are taken to be like the one at hand.
fn backlog(queue: &JobQueue, demand: f64) -> u64 {
    match queue.waiting_vcpus {
        0 => (queue.waiting_jobs as f64 * demand) as u64,
        known => known,
    }
}

/// Region, name, limit and usage. Environments that agree in all four are the same hosts.
type Pool<'a> = (Option<&'a str>, &'a str, u64, u64);

/// For each environment and priority, the vCPUs that wait for it at that priority or above.
struct Backlogs<'a>(BTreeMap<(Pool<'a>, Reverse<i64>), u64>);

impl<'a> Backlogs<'a> {
    fn new(queues: &'a [JobQueue], need: &Need) -> Self {
        let mut waiting = BTreeMap::<_, u64>::new();
        let busy = |queue: &&JobQueue| queue.waiting_jobs > 0 || queue.waiting_vcpus > 0;
        for queue in queues.iter().filter(busy) {
            // A queue's backlog drains into its environments in proportion to their sizes.
            let total: f64 = queue.environments.iter().map(|e| e.max_vcpus as f64).sum();
            for environment in &queue.environments {
                let backlog = backlog(queue, demand(environment, need).unwrap_or(0.0));
                let share = backlog as f64 * environment.max_vcpus as f64 / total.max(1.0);
                let sum = waiting.entry(key(queue, environment)).or_default();
                *sum = sum.saturating_add(share.ceil() as u64);
            }
        }
        let mut above = None;
        for ((pool, _), sum) in &mut waiting {
            let higher = above.filter(|(other, _)| other == pool);
            *sum = sum.saturating_add(higher.map_or(0, |(_, sum)| sum));
            above = Some((*pool, *sum));
        }
        Self(waiting)
    }

    fn ahead_of(&self, queue: &'a JobQueue, environment: &'a Environment) -> u64 {
        let key = key(queue, environment);
        let nearest = self.0.range(..=key).next_back();
        let same_pool = nearest.filter(|((pool, _), _)| *pool == key.0);
        same_pool.map_or(0, |(_, &sum)| sum)
    }
}

fn key<'a>(queue: &'a JobQueue, environment: &'a Environment) -> (Pool<'a>, Reverse<i64>) {
    let pool = (
        queue.region.as_deref(),
        environment.name.as_str(),
        environment.max_vcpus,
        environment.used_vcpus,
    );
    (pool, Reverse(queue.priority))
}
