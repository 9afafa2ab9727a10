//! The seeded fleets and jobs. These were fixed before `soonest` was tuned: a change here makes
//! the figures incomparable.

use opweave_select::{InstanceType, Need};
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

const JOBS: usize = 10_000;
/// The jobs that fill the empty fleet, whose waits are not counted.
pub(crate) const WARM_UP: usize = 1_000;

/// (hosts, GPUs of a host) of each environment.
const POOLS: [(u64, u64); 10] = [
    (64, 8),
    (32, 8),
    (16, 8),
    (16, 8),
    (8, 8),
    (4, 8),
    (32, 4),
    (16, 4),
    (8, 4),
    (4, 4),
];
/// The hosts of each environment without GPUs, in a mixed fleet.
const CPU_POOLS: [u64; 3] = [32, 16, 8];
/// (replicas, share of the jobs).
const SIZES: [(u64, f64); 5] = [(1, 0.5), (2, 0.2), (4, 0.15), (8, 0.1), (16, 0.05)];
const MEDIAN_SECONDS: f64 = 3600.0;
const LONGEST_SECONDS: f64 = 24.0 * 3600.0;
const OUTAGE_SECONDS: f64 = 3600.0;
const SECONDS_BETWEEN_OUTAGES: f64 = 100.0 * 3600.0;

pub(crate) struct Workload {
    pub(crate) pools: Vec<Pool>,
    /// In order of name.
    pub(crate) queues: Vec<Queue>,
    /// In order of arrival.
    pub(crate) jobs: Vec<Job>,
}

/// A compute environment.
pub(crate) struct Pool {
    pub(crate) hosts: u64,
    pub(crate) host: InstanceType,
    /// From when to when it can get no hosts, in order. Running jobs carry on.
    pub(crate) outages: Vec<(u64, u64)>,
}

pub(crate) struct Queue {
    pub(crate) priority: i64,
    pub(crate) pools: Vec<usize>,
}

#[derive(Clone, Copy)]
pub(crate) struct Job {
    pub(crate) arrives: u64,
    pub(crate) seconds: u64,
    pub(crate) replicas: u64,
    pub(crate) gpus: u64,
}

impl Job {
    pub(crate) fn need(&self) -> Need {
        Need::new(self.replicas).with_gpus(self.gpus)
    }
}

impl Workload {
    /// Jobs that ask for `load` of the fleet's host-hours.
    pub(crate) fn new(seed: u64, load: f64) -> Self {
        let rng = &mut ChaCha8Rng::seed_from_u64(seed);
        let queues = queues(rng);
        let jobs = jobs(rng, load);
        let end = jobs.last().map_or(0, |job| job.arrives);
        let pools = POOLS.map(|(hosts, gpus)| Pool {
            hosts,
            host: match gpus {
                8 => InstanceType::new("p4d.24xlarge", 96, 1_132_462).with_gpus(8),
                _ => InstanceType::new("g5.12xlarge", 48, 188_743).with_gpus(4),
            },
            outages: outages(rng, end),
        });
        Self {
            pools: pools.into(),
            queues,
            jobs,
        }
    }

    /// The same, with hosts without GPUs too, and jobs without GPUs that ask for `load` of those.
    pub(crate) fn mixed(seed: u64, load: f64) -> Self {
        let (mut all, rng) = (Self::new(seed, load), &mut ChaCha8Rng::seed_from_u64(!seed));
        let end = all.jobs.last().map_or(0, |job| job.arrives);
        let share =
            CPU_POOLS.iter().sum::<u64>() as f64 / POOLS.iter().map(|it| it.0).sum::<u64>() as f64;
        let more = jobs(rng, load * share)
            .into_iter()
            .take_while(|job| job.arrives <= end);
        all.jobs.extend(more.map(|job| Job { gpus: 0, ..job }));
        all.jobs.sort_by_key(|job| job.arrives);
        for hosts in CPU_POOLS {
            all.queues.push(Queue {
                priority: 5,
                pools: vec![all.pools.len()],
            });
            let host = InstanceType::new("c6i.16xlarge", 64, 125_829);
            all.pools.push(Pool {
                hosts,
                host,
                outages: outages(rng, end),
            });
        }
        all.queues.shuffle(rng);
        all
    }
}

/// A queue for each pool, two more that share a pool at another priority, and two queues that
/// overflow into a second pool.
fn queues(rng: &mut ChaCha8Rng) -> Vec<Queue> {
    let queue = |priority, pool| Queue {
        priority,
        pools: vec![pool],
    };
    let mut queues: Vec<_> = (0..POOLS.len()).map(|pool| queue(5, pool)).collect();
    let mut pools: Vec<_> = (0..POOLS.len()).collect();
    pools.shuffle(rng);
    queues.extend([queue(1, pools[0]), queue(10, pools[1])]);
    queues[pools[2]].pools.push(pools[3]);
    queues[pools[4]].pools.push(pools[5]);
    queues.shuffle(rng);
    queues
}

fn jobs(rng: &mut ChaCha8Rng, load: f64) -> Vec<Job> {
    let job = |_| {
        let mut pick = rng.random::<f64>();
        let size = SIZES.iter().find(|(_, share)| {
            pick -= share;
            pick < 0.0
        });
        Job {
            arrives: 0,
            seconds: (MEDIAN_SECONDS * normal(rng).exp()).clamp(1.0, LONGEST_SECONDS) as u64,
            replicas: size.map_or(1, |size| size.0),
            gpus: if rng.random_bool(0.5) { 8 } else { 4 },
        }
    };
    let mut jobs: Vec<Job> = (0..JOBS).map(job).collect();
    let work: u64 = jobs.iter().map(|job| job.replicas * job.seconds).sum();
    let hosts: u64 = POOLS.iter().map(|pool| pool.0).sum();
    let gap = work as f64 / (load * hosts as f64) / JOBS as f64;
    let mut now = 0.0;
    for job in &mut jobs {
        now += exponential(rng, gap);
        job.arrives = now as u64;
    }
    jobs
}

fn outages(rng: &mut ChaCha8Rng, end: u64) -> Vec<(u64, u64)> {
    let (mut outages, mut now) = (Vec::new(), 0);
    loop {
        let from = now + exponential(rng, SECONDS_BETWEEN_OUTAGES) as u64;
        now = from + exponential(rng, OUTAGE_SECONDS) as u64;
        if from > end {
            return outages;
        }
        outages.push((from, now));
    }
}

fn exponential(rng: &mut ChaCha8Rng, mean: f64) -> f64 {
    -mean * (1.0 - rng.random::<f64>()).ln()
}

/// Box and Muller's method.
fn normal(rng: &mut ChaCha8Rng) -> f64 {
    exponential(rng, 2.0).sqrt() * (std::f64::consts::TAU * rng.random::<f64>()).cos()
}
