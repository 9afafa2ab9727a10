//! The order in which each rank computes, for each named schedule.

mod looped;
mod v_shaped;

use crate::{Action, Named};

/// The size of a pipeline. Every count is at least 1.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Size {
    pub(crate) ranks: usize,
    pub(crate) microbatches: usize,
    pub(crate) chunks: usize,
}

pub(crate) fn of_rank(schedule: Named, size: Size, rank: usize) -> Vec<Action> {
    match schedule {
        Named::GPipe => looped::gpipe(size, rank),
        Named::LoopedBfs => looped::breadth_first(size, rank),
        Named::OneForwardOneBackward | Named::Interleaved1F1B => looped::alternating(size, rank),
        Named::ZeroBubble | Named::InterleavedZeroBubble => looped::zero_bubble(size, rank),
        Named::ZeroBubbleV => v_shaped::zero_bubble(size, rank),
        Named::DualPipeV => v_shaped::dual_pipe(size, rank),
    }
}
