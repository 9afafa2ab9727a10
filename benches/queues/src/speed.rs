//! Times the selectors over many queues.

use std::time::Instant;

use anyhow::{Result, ensure};
use opweave_bench::{Report, median};
use opweave_select::{Environment, InstanceType, JobQueue, Need, Order, choose};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

const RUNS: usize = 11;

pub(crate) fn report() -> Result<()> {
    let report = Report::new("Selecting a queue");
    let need = Need::new(4).with_gpus(8).with_memory_mib(500_000);
    let rows = [
        (10_000, "soonest", 50.0),
        (10_000, "free-capacity", 50.0),
        (100_000, "soonest", 1000.0),
    ];
    for (count, name, limit) in rows {
        let queues = queues(count);
        let millis = median(RUNS, || {
            let order = Order::from_name(name, &need).unwrap_or(Order::Name);
            let (queues, start) = (queues.clone(), Instant::now());
            let selection = choose(queues, "team?-*", &need, order);
            let elapsed = start.elapsed();
            ensure!(!selection.kept().is_empty() && !selection.dropped().is_empty());
            Ok(elapsed.as_secs_f64() * 1e3)
        })?;
        report.under(&format!("{count} queues by `{name}`"), "ms", millis, limit);
    }
    Ok(())
}

fn queues(count: usize) -> Vec<JobQueue> {
    let rng = &mut ChaCha8Rng::seed_from_u64(0);
    let hosts = [
        InstanceType::new("p4d.24xlarge", 96, 1_132_462).with_gpus(8),
        InstanceType::new("g5.12xlarge", 48, 188_743).with_gpus(4),
        InstanceType::new("c5.4xlarge", 16, 31_457),
    ];
    let queue = |index| {
        let name = format!("team{}-cluster-{index}", rng.random_range(0..10));
        let waiting = rng.random_range(0..4);
        let mut queue = JobQueue::new(&name).with_waiting(waiting, waiting * 192);
        for number in 0..rng.random_range(1..=3) {
            let most = 96 * rng.random_range(1..=64);
            let environment = Environment::new(format!("{name}-{number}"), most)
                .with_used_vcpus(rng.random_range(0..=most))
                .with_instance_type(hosts[rng.random_range(0..hosts.len())].clone());
            queue = queue.with_environment(environment);
        }
        queue
    };
    (0..count).map(queue).collect()
}
