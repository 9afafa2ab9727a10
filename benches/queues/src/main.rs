//! How long jobs wait under each way of choosing a queue, and how long choosing takes.
//!
//! **`waits`** is a seeded simulation, so its figures do not depend on the machine.
//!
//! - The fleet is 200 hosts of two types, in ten environments of 4 to 64 hosts, behind twelve
//!   queues. Two environments are shared by queues of different priority, and two queues overflow
//!   into a second environment. Each environment is out of capacity for about an hour in a hundred,
//!   and a queue shows as blocked once that holds up its first job.
//! - Each run has 10,000 jobs of 1 to 16 replicas, half of which fit only the larger hosts. Lengths
//!   are log-normal, with a median of an hour and at most a day. Arrivals are a Poisson stream at
//!   the rate that asks for the stated share of all host-hours. The first 1,000 are not counted.
//! - Every job is placed by the same chooser, among the queues that fit, from an exact snapshot.
//!   The all-knowing one also knows every job's length and when each present outage will end. It
//!   plays the fleet forward for each queue and takes the earliest start, with ties settled as
//!   `soonest` settles them. It does not know what will arrive later.
//! - `everywhere` puts a copy in each queue that fits, and withdraws the others the moment one starts.
//! - The mixed fleet has 56 more hosts without GPUs, in three environments, and a second stream of
//!   jobs without GPUs that asks for the same share of those. Such a job fits every host.
//! - Waits are pooled over ten seeds. `soonest` was tuned on other seeds, which `tuning` plays.
//!
//! **`speed`** is the median of 11 runs of the whole chain, account included, over random queues of
//! one to three environments. Every name matches, and about half of the queues fit.

mod fleet;
mod speed;
mod waits;
mod workload;

use std::ops::Range;

use anyhow::{Result, bail};

const TUNING_SEEDS: Range<u64> = 0..10;
const REPORTED_SEEDS: Range<u64> = 1000..1010;

fn main() -> Result<()> {
    match std::env::args().nth(1).as_deref() {
        None => waits::report(REPORTED_SEEDS).and_then(|()| speed::report()),
        Some("waits") => waits::report(REPORTED_SEEDS),
        Some("tuning") => waits::report(TUNING_SEEDS),
        Some("speed") => speed::report(),
        Some(other) => bail!("unknown part `{other}`: there are waits, tuning and speed"),
    }
}
