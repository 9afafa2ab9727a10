//! PyTorch's schedule CSV: a row for each rank, and an action in each cell.
//!
//! The file has no costs, so a graph read from one gets the default [`Stage`](crate::Stage).
//! Its transfers count as `nccl`, and the two halves of an overlapped pair run one after the other.

mod cells;
mod complete;
mod read;
mod write;

pub use read::{Contents, is_csv, read};
pub(crate) use write::rows_of;
pub use write::write;

/// The two forms of the file, named as PyTorch's `format` argument names them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Form {
    /// Only F, B, I and W. PyTorch places the transfers.
    ComputeOnly,
    /// With sends, receives, waits, sharding and gradient reduction.
    ComputeComms,
}
