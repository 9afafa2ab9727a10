//! Quantiles of any number of times, in fixed memory.

/// A time keeps this many bits after its first, so it is off by less than 0.4%.
const BITS: u32 = 7;

pub(super) struct Histogram {
    counts: Vec<u64>,
}

impl Histogram {
    pub(super) fn new() -> Self {
        Self {
            counts: vec![0; bucket(u64::MAX) + 1],
        }
    }

    pub(super) fn add(&mut self, time: u64) {
        self.counts[bucket(time)] += 1;
    }

    /// The least time that `share` of all times do not exceed.
    pub(super) fn quantile(&self, share: f64) -> u64 {
        let wanted = (self.counts.iter().sum::<u64>() as f64 * share).ceil() as u64;
        let mut seen = 0;
        let found = self.counts.iter().position(|count| {
            seen += count;
            seen >= wanted
        });
        found.map_or(0, middle)
    }
}

fn bucket(time: u64) -> usize {
    let dropped = time.max(1).ilog2().saturating_sub(BITS);
    ((dropped as usize) << BITS) + (time >> dropped) as usize
}

fn middle(bucket: usize) -> u64 {
    let dropped = (bucket >> BITS).saturating_sub(1);
    let kept = (bucket - (dropped << BITS)) as u64;
    (kept << dropped) + (1 << dropped >> 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_close_at_every_scale() {
        for scale in [1, 7, 1_000, 1_000_000_000_000] {
            let mut times = Histogram::new();
            (1..=1000).for_each(|time| times.add(time * scale));
            for (share, exact) in [(0.5, 500 * scale), (0.99, 990 * scale), (0.001, scale)] {
                assert!(
                    times.quantile(share).abs_diff(exact) <= exact / 250,
                    "{share} of {scale}"
                );
            }
        }
    }
}
