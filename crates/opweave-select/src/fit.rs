//! Whether a job could ever run in a queue, however long it had to wait.

use crate::{Environment, InstanceType, JobQueue, Need, pack};

/// Leaves only the environments and instance types that can run the job. If there are none it
/// returns false, and `queue` is as it was.
pub(crate) fn narrow(queue: &mut JobQueue, need: &Need) -> bool {
    if !queue.enabled || !queue.environments.iter().any(|e| may_run(e, need)) {
        return false;
    }
    queue.environments.retain(|e| may_run(e, need));
    for environment in &mut queue.environments {
        let usable = usable_types(environment, need);
        let mut usable = usable.into_iter();
        let types = &mut environment.instance_types;
        types.retain(|_| usable.next().unwrap_or(false));
    }
    true
}

pub(crate) fn may_run(environment: &Environment, need: &Need) -> bool {
    is_open(environment, need)
        && (may_have_other_types(environment, need)
            || usable_types(environment, need).contains(&true))
}

pub(crate) fn is_open(environment: &Environment, need: &Need) -> bool {
    environment.enabled && (environment.multi_node || need.replicas() == 1)
}

/// Whether a type that nobody has described might suit the job.
fn may_have_other_types(environment: &Environment, need: &Need) -> bool {
    if environment.unknown_types.is_empty() {
        return environment.instance_types.is_empty();
    }
    let named = need.roles.iter().filter_map(|r| r.instance_type.as_deref());
    environment.unknown_types.iter().any(|unknown| {
        let covers = |name: &str| name == unknown || name.split('.').next() == Some(unknown);
        named.clone().all(covers)
    })
}

/// For each of the environment's instance types, whether the job can run on it.
pub(crate) fn usable_types(environment: &Environment, need: &Need) -> Vec<bool> {
    let types = environment.instance_types.iter();
    if !environment.shared {
        let usable = |host: &InstanceType| {
            need.roles.iter().all(|role| role.fits(host))
                && need.replicas().saturating_mul(host.vcpus) <= environment.max_vcpus
        };
        return types.map(usable).collect();
    }
    // Hosts that have been counted exist side by side. The others are alternatives, each of which
    // could take up the whole of `max_vcpus`.
    let counted = types.clone().filter(|host| host.hosts.is_some());
    let together = pack::fits(counted, environment.max_vcpus, need);
    let usable = |host: &InstanceType| match host.hosts {
        Some(hosts) => together && hosts > 0 && need.roles.iter().any(|role| role.fits(host)),
        None => pack::fits([host], environment.max_vcpus, need),
    };
    types.map(usable).collect()
}
