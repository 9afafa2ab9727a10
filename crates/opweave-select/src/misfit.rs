//! Says in words why `fit` turned a queue down.

use crate::need::{Resource, Role};
use crate::{Environment, InstanceType, JobQueue, Need, fit, pack};

/// Why `queue`, which does not fit, does not.
pub(crate) fn of_queue(queue: &JobQueue, need: &Need) -> String {
    if !queue.enabled {
        let reason = queue.disabled_reason.as_deref();
        return reason.unwrap_or("the queue is disabled").to_owned();
    }
    if let Some(most) = queue.max_seconds.filter(|&most| most < need.seconds) {
        let (asked, most) = (need.seconds.div_ceil(60), most / 60);
        return format!("the job's `timeout` is {asked} min, and the limit is {most}");
    }
    match queue.environments.as_slice() {
        [] => "the queue has no environments".to_owned(),
        [only] => of_environment(only, need),
        several => {
            let each = |e: &Environment| format!("{}: {}", e.name, of_environment(e, need));
            several.iter().map(each).collect::<Vec<_>>().join("; ")
        }
    }
}

/// What to say about an environment that was kept without its fit being known.
pub(crate) fn doubt(queue: &JobQueue, environment: &Environment) -> Option<String> {
    let (queue, name) = (&queue.name, &environment.name);
    let unknown = environment.unknown_types.join(", ");
    let what = match (environment.instance_types.is_empty(), unknown.is_empty()) {
        (false, true) => return None,
        (true, true) => "are unknown, so the job may not fit".to_owned(),
        (true, false) => format!("include unknown ones ({unknown}), so the job may not fit"),
        (false, false) => format!("include unknown ones ({unknown}), which were not counted"),
    };
    Some(format!(
        "queue {queue}: the instance types of {name} {what}"
    ))
}

fn of_environment(environment: &Environment, need: &Need) -> String {
    let replicas = need.replicas();
    if !environment.enabled {
        let reason = environment.disabled_reason.as_deref();
        return reason.unwrap_or("the environment is disabled").to_owned();
    }
    if !fit::is_open(environment, need) {
        return format!("it runs no multi-node jobs, and this one has {replicas} replicas");
    }
    let types: Vec<_> = environment.instance_types.iter().collect();
    let mut suit_all = types.clone();
    for role in &need.roles {
        if let Some(reason) = of_replica(role, &types) {
            return reason;
        }
        suit_all.retain(|host| role.fits(host));
    }
    if environment.shared {
        return of_packing(environment, need);
    }
    let Some(smallest) = suit_all.iter().min_by_key(|host| host.vcpus) else {
        return "no one instance type suits every role".to_owned();
    };
    let (name, most) = (&smallest.name, environment.max_vcpus);
    let vcpus = pack::times(replicas, smallest.vcpus);
    format!("{replicas} × {name} is {vcpus} vCPUs, and the limit is {most}")
}

/// Why none of `types` holds even one replica.
fn of_replica(role: &Role, types: &[&InstanceType]) -> Option<String> {
    let mut left: Vec<_> = types.iter().filter(|host| role.allows(host)).collect();
    if let (Some(name), []) = (&role.instance_type, left.as_slice()) {
        return Some(format!("it has no instance type {name}"));
    }
    let mut narrowed_by = Vec::new();
    for (resource, &amount) in &role.amounts {
        let best = left.iter().rev().max_by_key(|host| resource.on(host))?;
        let (asked, most) = (quantity(resource, amount.into()), resource.on(best));
        if most < amount {
            let among = match narrowed_by.is_empty() {
                true => String::new(),
                false => format!(" with {}", narrowed_by.join(" and ")),
            };
            let (most, name) = (available(resource, most.into()), &best.name);
            return Some(format!(
                "a replica needs {asked}, and the most{among} is {most} ({name})"
            ));
        }
        let before = left.len();
        left.retain(|host| resource.on(host) >= amount);
        if left.len() < before {
            narrowed_by.push(asked);
        }
    }
    None
}

/// Why replicas that each fit on a host do not all fit at once.
fn of_packing(environment: &Environment, need: &Need) -> String {
    let (replicas, max_vcpus) = (need.replicas(), environment.max_vcpus);
    let types = environment.instance_types.iter();
    let (counted, alternatives): (Vec<_>, Vec<_>) = types.partition(|host| host.hosts.is_some());
    let pools = alternatives.chunks(1).chain([counted.as_slice()]);

    for resource in need.roles.iter().flat_map(|role| role.amounts.keys()) {
        let in_pool = |pool: &[&InstanceType]| {
            let all = |host| pack::times(pack::host_count(host, max_vcpus), resource.on(host));
            pool.iter().copied().map(all).fold(0, u128::saturating_add)
        };
        let mut most = pools.clone().map(in_pool).max().unwrap_or(0);
        if *resource == Resource::MilliCpus {
            most = most.min(pack::times(max_vcpus, 1000));
        }
        let total = pack::total(need, resource);
        if total > most {
            let (total, most) = (quantity(resource, total), available(resource, most));
            return format!("the job needs {total} in all, and it has {most}");
        }
    }
    let room = pools.map(|pool| pack::placed(pool.iter().copied(), max_vcpus, need));
    let room = room.max().unwrap_or(0);
    format!("its hosts hold only {room} of the {replicas} replicas")
}

fn quantity(resource: &Resource, amount: u128) -> String {
    let number = match resource {
        Resource::MemoryMib => return format!("{amount} MiB of memory"),
        _ => available(resource, amount),
    };
    let plural = if number == "1" { "" } else { "s" };
    match resource {
        Resource::Gpus => format!("{number} GPU{plural}"),
        Resource::Device(name) => format!("{number} {name} device{plural}"),
        _ => format!("{number} CPU{plural}"),
    }
}

fn available(resource: &Resource, amount: u128) -> String {
    match resource {
        Resource::MilliCpus => (amount as f64 / 1000.0).to_string(),
        Resource::MemoryMib => format!("{amount} MiB usable"),
        Resource::Gpus | Resource::Device(_) => amount.to_string(),
    }
}
