//! Jobs of threads, and short ways to write graphs.

use std::thread;
use std::time::{Duration, Instant};

use opweave::exec::{Job, JobBuilder, SharedMemory, Tcp};
use opweave::graph::{Graph, GraphBuilder, Task};
use opweave::schedule::{self, Plan};

/// Only a hang takes this long, however loaded the machine.
pub(crate) const AGES: Duration = Duration::from_secs(120);

/// A builder for each transport, with its name.
pub(crate) fn transports() -> [(&'static str, JobBuilder); 3] {
    let plain = || Job::builder().emulate_nccl(true);
    [
        ("thread", plain()),
        ("shm", plain().transport(SharedMemory::default())),
        ("tcp", plain().transport(Tcp::default())),
    ]
}

/// Runs `rank` on a thread for each rank of a new job.
pub(crate) fn on_ranks<T: Send>(
    builder: JobBuilder,
    ranks: usize,
    rank: impl Fn(Job) -> T + Sync,
) -> Vec<T> {
    thread::scope(|scope| {
        let threads: Vec<_> = builder
            .threads(ranks)
            .unwrap()
            .into_iter()
            .map(|job| scope.spawn(|| rank(job)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

pub(crate) fn on_each_transport(ranks: usize, rank: impl Fn(Job) + Sync) {
    for (name, builder) in transports() {
        println!("over {name}");
        on_ranks(builder, ranks, &rank);
    }
}

/// Tasks written as `name@actor<input,input`. One with no inputs takes the execution's.
pub(crate) fn graph(tasks: &str) -> GraphBuilder {
    let mut builder = Graph::builder();
    for task in tasks.split_whitespace() {
        let (name, rest) = task.split_once('@').unwrap();
        builder.task(match rest.split_once('<') {
            Some((actor, inputs)) => Task::new(name, actor).inputs(inputs.split(',')),
            None => Task::new(name, rest).takes_input(),
        });
    }
    builder
}

pub(crate) fn plan(builder: &GraphBuilder) -> Plan {
    schedule::plan(&builder.build().unwrap()).unwrap()
}

pub(crate) fn wait_until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < AGES, "the condition never came true");
        thread::sleep(Duration::from_millis(1));
    }
}

#[track_caller]
pub(crate) fn assert_says(error: &impl std::fmt::Display, parts: &[&str]) {
    let text = error.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in: {text}");
    }
}
