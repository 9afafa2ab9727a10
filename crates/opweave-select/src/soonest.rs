//! Estimates how long a job would wait in a queue, from one snapshot of it.

use ordered_float::OrderedFloat;

use crate::{Environment, InstanceType, JobQueue, Need, fit};

/// Less is sooner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Wait {
    /// There is room, behind whatever waits already.
    None(OrderedFloat<f64>),
    /// So many typical job lengths.
    About(OrderedFloat<f64>),
    /// The instance types are unknown, so only the load can be compared.
    Unknown(OrderedFloat<f64>),
    /// The job could never run here.
    Endless,
}

/// A blocked queue comes after all others.
pub(crate) fn wait(queue: &JobQueue, need: &Need) -> (bool, Wait) {
    let open = queue.environments.iter();
    let open = open.filter(|e| queue.enabled && fit::may_run(e, need));
    let wait = open.map(|e| wait_in(queue, e, need)).min();
    (queue.blocked.is_some(), wait.unwrap_or(Wait::Endless))
}

fn wait_in(queue: &JobQueue, environment: &Environment, need: &Need) -> Wait {
    let Some(demand) = demand(environment, need) else {
        return Wait::Unknown(queue.utilization().into());
    };
    let spare = environment.free_vcpus() as f64 - queue.waiting_vcpus as f64 - demand;
    if spare >= 0.0 {
        Wait::None((-spare).into())
    } else {
        Wait::About((-spare / environment.max_vcpus.max(1) as f64).into())
    }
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
    let usable = fit::usable_types(environment, need);
    let types = environment.instance_types.iter().zip(usable);
    let demands = types
        .filter(|(_, usable)| *usable)
        .map(|(host, _)| on(host));
    demands.min_by(f64::total_cmp)
}
