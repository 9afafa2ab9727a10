//! Whether a job could ever run in a queue, however long it had to wait.
//!
//! In a shared environment, replicas need only pack onto the hosts. Packing is exact for one role
//! or one host. Otherwise it is first fit, largest first, which can miss a very tight arrangement.

use crate::{Environment, InstanceType, JobQueue, Need, pack};

/// Leaves only the environments and instance types that can run the job. If there are none it
/// returns false, and `queue` is as it was.
pub(crate) fn narrow(queue: &mut JobQueue, need: &Need) -> bool {
    if !admits(queue, need) || !queue.environments.iter().any(|e| may_run(e, need)) {
        return false;
    }
    queue.environments.retain(|e| may_run(e, need));
    for environment in &mut queue.environments {
        let usable = usable(environment, need);
        environment.instance_types.retain(usable);
    }
    true
}

/// Whatever its hosts are.
pub(crate) fn admits(queue: &JobQueue, need: &Need) -> bool {
    queue.enabled && queue.max_seconds.is_none_or(|most| need.seconds <= most)
}

pub(crate) fn may_run(environment: &Environment, need: &Need) -> bool {
    is_open(environment, need)
        && (may_have_other_types(environment, need)
            || (environment.instance_types.iter()).any(usable(environment, need)))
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

/// The test of whether the job can run on one of the environment's instance types.
pub(crate) fn usable<'a>(
    environment: &Environment,
    need: &'a Need,
) -> impl Fn(&InstanceType) -> bool + use<'a> {
    let (shared, max_vcpus) = (environment.shared, environment.max_vcpus);
    // Hosts that have been counted exist side by side. The others are alternatives, each of which
    // could take up the whole of `max_vcpus`.
    let types = environment.instance_types.iter();
    let counted = types.filter(|host| host.hosts.is_some());
    let together = shared && pack::fits(counted, max_vcpus, need);
    move |host| {
        let mut roles = need.roles.iter();
        match (shared, host.hosts) {
            (true, Some(hosts)) => together && hosts > 0 && roles.any(|role| role.fits(host)),
            (true, None) => pack::fits([host], max_vcpus, need),
            (false, _) => {
                roles.all(|role| role.fits(host))
                    && pack::times(need.replicas(), host.vcpus) <= max_vcpus.into()
            }
        }
    }
}
