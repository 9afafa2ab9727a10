//! Estimates how long a job would wait in each queue, from one snapshot of them all.
//!
//! Nobody knows how long the running jobs will take, so waits are in units of a typical job's
//! length. The two constants and the tie-breaks were chosen in the simulation of `benches/queues`.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use ordered_float::OrderedFloat;

use crate::need::Resource;
use crate::{Environment, InstanceType, JobQueue, Need, fit, pack};

/// How much a job's own size counts beside the work ahead of it. Its hosts must all be free at once.
const GANG_WEIGHT: f64 = 2.0;
/// How much longer it takes to gather a whole environment than the rate of endings suggests: the
/// last hosts are held by the longest jobs.
const TAIL_WEIGHT: f64 = 4.0;

/// Less is sooner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Wait {
    /// There is room. Best is the place with no accelerators that the job would leave idle, then with
    /// no rivals, then with the smallest hosts, then with the tightest fit. That leaves GPUs, large
    /// hosts and large gaps to the jobs that need them. Sizes are in what the job needs most.
    None {
        /// On all of the hosts that it may get, and on any.
        wastes: (bool, bool),
        contested: bool,
        demand: OrderedFloat<f64>,
        free: OrderedFloat<f64>,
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
        let open = open.filter(|e| fit::admits(queue, need) && fit::may_run(e, need));
        let wait = open.map(|e| wait_in(queue, e, need, &backlogs)).min();
        (queue.blocked.is_some(), wait.unwrap_or(Wait::Endless))
    };
    queues.iter().map(wait).collect()
}

pub(crate) fn why_first(queues: &[JobQueue], need: &Need) -> &'static str {
    let waits = waits(queues, need);
    let next = waits.get(1).filter(|(is_blocked, _)| !is_blocked);
    match (waits.first(), next.map(|(_, wait)| wait)) {
        (Some((true, _)), _) => "every queue that fits is blocked",
        (Some((_, ours @ Wait::None { .. })), Some(theirs @ Wait::None { .. })) => {
            why_better(ours, theirs)
        }
        (Some((_, Wait::None { .. })), _) => "it alone has room for the job now",
        (Some((_, Wait::About(_))), _) => {
            "every queue is busy, and its wait should be the shortest"
        }
        _ => "no queue's hosts are known, and it is the least used",
    }
}

fn why_better(ours: &Wait, theirs: &Wait) -> &'static str {
    let parts = |wait: &Wait| match *wait {
        Wait::None {
            wastes,
            contested,
            demand,
            free,
        } => (wastes, contested, demand, free),
        _ => Default::default(),
    };
    let (ours, theirs) = (parts(ours), parts(theirs));
    let reasons = [
        (
            ours.0 != theirs.0,
            "it has room now, on hosts without accelerators that the job would leave idle",
        ),
        (
            ours.1 != theirs.1,
            "it has room now, and no other job waits for it",
        ),
        (
            ours.2 != theirs.2,
            "it has room now, on the smallest hosts that hold the job",
        ),
        (
            ours.3 != theirs.3,
            "it has room now, and is the tightest fit",
        ),
    ];
    let first = reasons.into_iter().find(|(differs, _)| *differs);
    first.map_or("it has room now, and is the first by name", |(_, why)| why)
}

/// Changes a snapshot of `queues` as sending a job to `chosen` would, so that the next job is ranked
/// with that one counted.
pub fn book(queues: &mut [JobQueue], chosen: &JobQueue, need: &Need) {
    let mut same = queues.iter();
    let Some(index) = same.position(|it| it.identity() == chosen.identity()) else {
        return;
    };
    let queue = queues[index].clone();
    let open = queue.environments.iter().filter(|e| fit::may_run(e, need));
    let mut sized = open.filter_map(|e| Some((e, demand(e, need)?.0)));
    let any = sized.clone().next().map_or(0.0, |(_, demand)| demand);
    let has_room =
        |&(e, demand): &(_, f64)| backlog(&queue, demand) as f64 + demand <= free(e, need);
    let Some((taken, demand)) = sized.find(has_room) else {
        queues[index].waiting_vcpus = backlog(&queue, any).saturating_add(any.ceil() as u64);
        queues[index].waiting_jobs = queue.waiting_jobs.saturating_add(1);
        return;
    };
    let total = |resource| u64::try_from(pack::total(need, &resource)).unwrap_or(u64::MAX);
    let vcpus = match taken.used_gpus {
        Some(_) => total(Resource::MilliCpus)
            .div_ceil(1000)
            .max(need.replicas()),
        None => demand.ceil() as u64,
    };
    let place = (&queue.backend, &queue.region);
    let near = (queues.iter_mut()).filter(|it| (&it.backend, &it.region) == place);
    for same in near
        .flat_map(|it| &mut it.environments)
        .filter(|e| e.name == taken.name)
    {
        same.used_vcpus = same.used_vcpus.saturating_add(vcpus);
        same.used_gpus = (same.used_gpus).map(|it| it.saturating_add(total(Resource::Gpus)));
    }
}

fn wait_in(queue: &JobQueue, environment: &Environment, need: &Need, all: &Backlogs<'_>) -> Wait {
    let Some((demand, host)) = demand(environment, need) else {
        return Wait::Unknown(queue.utilization().into());
    };
    let (ahead, free) = (all.ahead_of(queue, environment), free(environment, need));
    if backlog(queue, demand) as f64 + demand <= free {
        let scale = |vcpus: f64| match scarcest(need) {
            Some(resource) => vcpus * resource.on(host) as f64 / host.vcpus.max(1) as f64,
            None => vcpus,
        };
        return Wait::None {
            wastes: wastes(environment, need),
            contested: ahead > 0,
            demand: scale(demand).into(),
            free: scale(free).into(),
        };
    }
    // A full environment frees all of its vCPUs in about one job length.
    let size = environment.max_vcpus.max(1) as f64;
    let to_free = (ahead as f64 + GANG_WEIGHT * demand - free).max(1.0);
    Wait::About((to_free / size * (1.0 + TAIL_WEIGHT * demand / size)).into())
}

/// The GPUs or the device that the job asks for, if any.
fn scarcest(need: &Need) -> Option<&Resource> {
    let first = need.roles.iter().flat_map(|role| role.amounts.keys()).min();
    first.filter(|it| matches!(it, Resource::Gpus | Resource::Device(_)))
}

fn wastes(environment: &Environment, need: &Need) -> (bool, bool) {
    let unwanted = [Resource::Gpus, Resource::Device("neuron".to_owned())];
    let unwanted = unwanted.iter().filter(|it| pack::total(need, it) == 0);
    let is_wasted = |host: &InstanceType| unwanted.clone().any(|it| it.on(host) > 0);
    let usable = fit::usable(environment, need);
    let hosts = || environment.instance_types.iter().filter(|it| usable(it));
    let any = environment.instance_types.iter().any(is_wasted) && hosts().any(is_wasted);
    (any && hosts().all(is_wasted), any)
}

/// The part of the environment that is free for this job, in vCPUs.
fn free(environment: &Environment, need: &Need) -> f64 {
    let cpus = environment.free_vcpus();
    let Some(taken) = environment.vcpus_of_used_gpus() else {
        return cpus as f64;
    };
    let by_gpus = environment.max_vcpus - taken;
    let wanted = pack::total(need, &Resource::MilliCpus).div_ceil(1000);
    (match scarcest(need) {
        Some(Resource::Gpus) if wanted.max(need.replicas().into()) <= cpus.into() => by_gpus,
        Some(Resource::Gpus) => by_gpus.min(cpus),
        _ => cpus,
    }) as f64
}

/// The vCPUs that the job takes away from others, on the type where that is least.
fn demand<'a>(environment: &'a Environment, need: &Need) -> Option<(f64, &'a InstanceType)> {
    let on = |host: &InstanceType| {
        let hosts = need.roles.iter().map(|role| {
            // On a shared host, a replica with half of the GPUs is as good as half of the host. One
            // that asks for nothing still takes a CPU.
            let shares = role.amounts.iter();
            let shares = shares.map(|(what, &amount)| amount as f64 / what.on(host).max(1) as f64);
            let share = shares.reduce(f64::max);
            let share = share.unwrap_or(1.0 / host.vcpus.max(1) as f64).min(1.0);
            role.replicas as f64 * if environment.shared { share } else { 1.0 }
        });
        hosts.sum::<f64>() * host.vcpus as f64
    };
    let usable = fit::usable(environment, need);
    let types = environment.instance_types.iter();
    let demands = types
        .filter(|host| usable(host))
        .map(|host| (on(host), host));
    demands.min_by(|a, b| a.0.total_cmp(&b.0))
}

/// The waiting vCPUs. Jobs of unknown size are taken to be like the one at hand.
fn backlog(queue: &JobQueue, demand: f64) -> u64 {
    match queue.waiting_vcpus {
        0 => (queue.waiting_jobs as f64 * demand) as u64,
        known => known,
    }
}

/// Backend, region, name, limit and usage. Environments that agree in all five are the same hosts.
type Pool<'a> = (Option<&'a str>, Option<&'a str>, &'a str, u64, u64);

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
                let backlog = backlog(queue, demand(environment, need).map_or(0.0, |it| it.0));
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
        queue.backend.as_deref(),
        queue.region.as_deref(),
        environment.name.as_str(),
        environment.max_vcpus,
        environment.used_vcpus,
    );
    (pool, Reverse(queue.priority))
}

#[cfg(test)]
mod tests {
    use crate::{Order, choose};

    use super::*;

    fn queue(name: &str, host: InstanceType, hosts: u64) -> JobQueue {
        let pool = Environment::new(name, hosts * host.vcpus).with_instance_type(host);
        JobQueue::new(name).with_environment(pool)
    }

    fn ranked(queues: &[JobQueue], need: &Need) -> String {
        let selection = choose(queues.to_vec(), "*", need, Order::Soonest(need.clone()));
        Vec::from_iter(selection.kept().iter().map(|it| &*it.name)).join(" ")
    }

    #[test]
    fn a_job_without_accelerators_leaves_them_alone_while_it_can() {
        let small = || InstanceType::new("small", 4, 0);
        let mut queues = [
            queue("gpu", small().with_gpus(1), 2),
            queue("trn", small().with_device("neuron", 1), 2),
            queue("z-cpu", InstanceType::new("large", 64, 0), 1),
        ];
        assert_eq!(ranked(&queues, &Need::new(1)), "z-cpu gpu trn");
        let chosen = queues[2].clone();
        book(&mut queues, &chosen, &Need::new(1));
        assert_eq!(ranked(&queues, &Need::new(1)), "gpu trn z-cpu");
    }

    #[test]
    fn a_job_with_gpus_goes_by_gpus_and_by_its_time() {
        let host = |vcpus, gpus| InstanceType::new("host", vcpus, 0).with_gpus(gpus);
        let queues = [
            queue("eight", host(32, 8), 1),
            queue("one", host(64, 1), 1).with_max_seconds(60),
        ];
        let need = Need::new(1).with_gpus(1);
        assert_eq!(ranked(&queues, &need.clone().with_seconds(60)), "one eight");
        assert_eq!(ranked(&queues, &need.with_seconds(61)), "eight");

        let shared = |name, vcpus, gpus| {
            let mut queue = queue(name, host(64, 8), 1);
            let pool = &mut queue.environments[0];
            (pool.shared, pool.used_vcpus, pool.used_gpus) = (true, vcpus, Some(gpus));
            queue
        };
        let queues = [shared("no-gpus", 1, 8), shared("yes", 60, 0)];
        assert_eq!(ranked(&queues, &Need::new(1).with_gpus(8)), "yes no-gpus");
    }
}
