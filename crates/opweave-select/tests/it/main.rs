//! The selectors, through the public API.

#![allow(clippy::unwrap_used)]

mod account;
mod fit;
mod laws;
mod orders;

use opweave_select::{Environment, InstanceType, JobQueue};

fn p4d() -> InstanceType {
    InstanceType::new("p4d.24xlarge", 96, 1_132_462).with_gpus(8)
}

fn c5() -> InstanceType {
    InstanceType::new("c5.4xlarge", 16, 31_457)
}

/// `all` hosts of one type, `busy` of them in use.
fn hosts(name: &str, kind: InstanceType, all: u64, busy: u64) -> Environment {
    Environment::new(name, all * kind.vcpus)
        .with_used_vcpus(busy * kind.vcpus)
        .with_instance_type(kind)
}

/// A queue with p4d hosts of its own.
fn gpu_queue(name: &str, all: u64, busy: u64) -> JobQueue {
    JobQueue::new(name).with_environment(hosts(name, p4d(), all, busy))
}

fn names(queues: &[JobQueue]) -> Vec<&str> {
    queues.iter().map(|queue| queue.name.as_str()).collect()
}
