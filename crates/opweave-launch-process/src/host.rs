//! This machine as a queue.

use std::fs;
use std::num::NonZero;
use std::path::Path;
use std::thread;

use opweave_select::{Environment, InstanceType, JobQueue};

pub(crate) fn queue(gpus: usize) -> JobQueue {
    let cpus = cpus() as u64;
    let host = InstanceType::new("this machine", cpus, memory_bytes() >> 20)
        .with_gpus(gpus as u64)
        .with_hosts(1);
    let environment = Environment::new(crate::BACKEND, cpus)
        .with_shared(true)
        .with_used_vcpus(load().min(cpus))
        .with_instance_type(host);
    JobQueue::new(crate::BACKEND).with_environment(environment)
}

/// What the affinity mask and the cgroup allow.
pub(crate) fn cpus() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get)
}

fn load() -> u64 {
    let loads = fs::read_to_string("/proc/loadavg").unwrap_or_default();
    let last_minute = loads
        .split(' ')
        .next()
        .and_then(|load| load.parse::<f64>().ok());
    last_minute.map_or(0, |load| load.round() as u64)
}

/// The machine's memory, or the limit of a cgroup that this process is in, if that is less.
fn memory_bytes() -> u64 {
    let info = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let total = info.lines().find_map(|line| {
        line.strip_prefix("MemTotal:")?
            .trim()
            .strip_suffix(" kB")?
            .parse::<u64>()
            .ok()
    });
    let total = total.map_or(u64::MAX, |kib| kib.saturating_mul(1024));
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    groups
        .lines()
        .filter_map(cgroup_limit)
        .fold(total, u64::min)
}

fn cgroup_limit(line: &str) -> Option<u64> {
    let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
    let (root, file) = match controllers {
        "" => ("/sys/fs/cgroup", "memory.max"),
        "memory" => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
        _ => return None,
    };
    let limit = |group: &Path| {
        fs::read_to_string(Path::new(root).join(group).join(file))
            .ok()?
            .trim()
            .parse()
            .ok()
    };
    Path::new(group.trim_start_matches('/'))
        .ancestors()
        .filter_map(limit)
        .min()
}
