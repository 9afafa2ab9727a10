//! How rank 0 times its rounds, for opweave and for the floors alike.

#![allow(clippy::print_stdout)]

use std::time::{Duration, Instant};

use anyhow::Result;

/// The least time and the least number of rounds, of the warm-up and of the measurement.
const WARM_UP: (Duration, usize) = (Duration::from_millis(20), 2);
const MEASURED: (Duration, usize) = (Duration::from_millis(80), 7);

/// Prints the median time of `round` in microseconds.
pub(crate) fn print_median(mut round: impl FnMut() -> Result<()>) -> Result<()> {
    time(WARM_UP, &mut round)?;
    let mut times = time(MEASURED, &mut round)?;
    times.sort_unstable();
    println!("{}", times[times.len() / 2].as_secs_f64() * 1e6);
    Ok(())
}

fn time(
    (duration, count): (Duration, usize),
    round: &mut impl FnMut() -> Result<()>,
) -> Result<Vec<Duration>> {
    let (first, mut times) = (Instant::now(), Vec::with_capacity(1 << 20));
    let mut start = first;
    while start - first < duration || times.len() < count {
        round()?;
        let end = Instant::now();
        times.push(end - start);
        start = end;
    }
    Ok(times)
}
