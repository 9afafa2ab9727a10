//! The order in which each rank computes, for each named schedule.

mod looped;
mod low_memory;
mod v_shaped;

use crate::{Action, Named};

/// The size of a pipeline. Every count is at least 1.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Size {
    pub(crate) ranks: usize,
    pub(crate) microbatches: usize,
    pub(crate) chunks: usize,
}

/// Each rank's actions.
pub(crate) fn rows(schedule: Named, size: Size) -> Vec<Vec<Action>> {
    let of_rank = match schedule {
        Named::GPipe => looped::gpipe,
        Named::LoopedBfs => looped::breadth_first,
        Named::OneForwardOneBackward | Named::Interleaved1F1B => looped::alternating,
        Named::ZeroBubble | Named::InterleavedZeroBubble => looped::zero_bubble,
        Named::ZeroBubbleV => v_shaped::zero_bubble,
        Named::DualPipeV => v_shaped::dual_pipe,
        Named::VHalf => return low_memory::half(size),
        Named::VMin => return low_memory::least(size),
    };
    (0..size.ranks).map(|rank| of_rank(size, rank)).collect()
}
