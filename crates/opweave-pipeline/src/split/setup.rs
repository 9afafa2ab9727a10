//! The ranks and the schedule that a model is split for.

use opweave_graph::Transport;

use crate::{Error, Named, Order, Pipeline};

/// The ranks and the schedule that a model is split for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setup {
    /// The order in which each rank computes.
    pub schedule: Ordering,
    /// The ranks, in order.
    pub ranks: Vec<Rank>,
    /// How many microbatches make a step.
    pub microbatches: usize,
    /// The stages on each rank. With [`Ordering::Auto`], of the schedules that take any number.
    pub chunks: usize,
    /// How many copies of the pipeline there are, each with such ranks and so many microbatches.
    pub copies: usize,
    /// How values cross between ranks.
    pub transport: Transport,
    /// Whether blocks may be recomputed where memory is short.
    pub recompute: bool,
}

/// Where the order of the passes comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ordering {
    /// A published schedule.
    Named(Named),
    /// An order for just these ranks and microbatches.
    Given(Order),
    /// The best that is found for the model's costs and the ranks' memory.
    Auto,
}

impl From<Named> for Ordering {
    fn from(named: Named) -> Self {
        Self::Named(named)
    }
}

impl From<Order> for Ordering {
    fn from(order: Order) -> Self {
        Self::Given(order)
    }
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
        schedule: impl Into<Ordering>,
        ranks: impl IntoIterator<Item = Rank>,
        microbatches: usize,
    ) -> Self {
        let schedule = schedule.into();
        let fixed = match schedule {
            Ordering::Named(named) => named.fixed_chunks(),
            _ => None,
        };
        Self {
            schedule,
            ranks: ranks.into_iter().collect(),
            microbatches,
            chunks: fixed.unwrap_or(2),
            copies: 1,
            transport: Transport::Host,
            recompute: true,
        }
    }

    pub(super) fn with(&self, schedule: impl Into<Ordering>) -> Self {
        Self {
            schedule: schedule.into(),
            ..self.clone()
        }
    }

    /// The fewest, if the order is yet to be chosen.
    pub(super) fn stages(&self) -> usize {
        match &self.schedule {
            Ordering::Named(_) => self.ranks.len().saturating_mul(self.chunks),
            Ordering::Given(order) => order.stages(),
            Ordering::Auto => self.ranks.len(),
        }
    }

    pub(super) fn pipeline(&self) -> Result<Pipeline, Error> {
        let pipeline = match &self.schedule {
            &Ordering::Named(named) => Pipeline::new(named, self.ranks.len(), self.microbatches),
            Ordering::Given(order) => Pipeline::in_order(order.clone()),
            Ordering::Auto => return Err(Error::new("the order is yet to be chosen")),
        };
        Ok(pipeline.chunks(self.chunks).transport(self.transport))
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
        if self.copies == 0 {
            return Err(Error::new("a pipeline needs at least one copy"));
        }
        let (ranks, stages) = (self.ranks.len(), self.stages());
        if let Ordering::Given(order) = &self.schedule
            && (order.ranks(), order.microbatches()) != (ranks, self.microbatches)
        {
            return Err(Error::new(format_args!(
                "the order is for {} ranks and {} microbatches, not for {ranks} and {}",
                order.ranks(),
                order.microbatches(),
                self.microbatches
            )));
        }
        if stages > blocks {
            let name = match self.schedule {
                Ordering::Named(named) => named.name(),
                _ => "the order",
            };
            return Err(Error::new(format_args!(
                "{name} on {ranks} ranks has {stages} stages, but the model has only {blocks} blocks"
            )));
        }
        Ok(())
    }
}
