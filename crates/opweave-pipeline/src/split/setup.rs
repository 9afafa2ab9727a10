//! The ranks and the schedule that a model is split for.

use opweave_graph::Transport;

use crate::{Error, Named, Pipeline};

/// The ranks and the schedule that a model is split for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setup {
    /// The order in which each rank computes.
    pub schedule: Named,
    /// The ranks, in order.
    pub ranks: Vec<Rank>,
    /// How many microbatches make a step.
    pub microbatches: usize,
    /// The stages on each rank.
    pub chunks: usize,
    /// How values cross between ranks.
    pub transport: Transport,
    /// Whether blocks may be recomputed where memory is short.
    pub recompute: bool,
}

/// One rank's device.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rank {
    /// How many times as fast it is as the device that was measured.
    pub speed: f64,
    /// The most bytes that it may hold. It may be infinite.
    pub memory: f64,
}

impl Default for Rank {
    /// As fast as the device that was measured, with no limit on memory.
    fn default() -> Self {
        Self::new(1.0, f64::INFINITY)
    }
}

impl Rank {
    /// A rank with this speed and so many bytes.
    pub fn new(speed: f64, memory: f64) -> Self {
        Self { speed, memory }
    }
}

impl Setup {
    /// With the schedule's usual chunks, `host` transfers, and recomputing allowed.
    pub fn new(
        schedule: Named,
        ranks: impl IntoIterator<Item = Rank>,
        microbatches: usize,
    ) -> Self {
        Self {
            schedule,
            ranks: ranks.into_iter().collect(),
            microbatches,
            chunks: schedule.fixed_chunks().unwrap_or(2),
            transport: Transport::Host,
            recompute: true,
        }
    }

    pub(super) fn pipeline(&self) -> Pipeline {
        Pipeline::new(self.schedule, self.ranks.len(), self.microbatches)
            .chunks(self.chunks)
            .transport(self.transport)
    }

    pub(super) fn check(&self, blocks: usize) -> Result<(), Error> {
        for (number, &Rank { speed, memory }) in self.ranks.iter().enumerate() {
            if !(1e-3..=1e3).contains(&speed) {
                return Err(Error::new(format_args!(
                    "the speed of rank {number} is {speed}, but it must be from 0.001 to 1000"
                )));
            }
            if memory.is_nan() || memory < 0.0 {
                return Err(Error::new(format_args!(
                    "the memory of rank {number} is {memory}, but it must be 0 or more"
                )));
            }
        }
        let stages = self.ranks.len().saturating_mul(self.chunks);
        if stages > blocks {
            return Err(Error::new(format_args!(
                "{} on {} ranks has {stages} stages, but the model has only {blocks} blocks",
                self.schedule,
                self.ranks.len()
            )));
        }
        Ok(())
    }
}
