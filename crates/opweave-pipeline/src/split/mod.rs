//! Chooses where to cut a model into stages, and which blocks to recompute, from measurements.
//!
//! [`choose`] is a pure function, and its search is bounded by a count of its work. So ranks that
//! have the same [`Measurement`] agree on the result.
//!
//! For given cuts, a rank that is short of memory recomputes the blocks that make it fit in the
//! least added time. A candidate is judged by playing the schedule with its costs, and the best is
//! planned and checked. With one stage on each rank, a split that fits is found whenever one exists.
//! With more, a large model may have one that the search misses.
//!
//! ```
//! use opweave_pipeline::Named;
//! use opweave_pipeline::split::{Block, Measurement, Rank, Setup, choose};
//!
//! let blocks = [("embed", 1.0), ("layer", 2.0), ("head", 3.0)];
//! let model = Measurement::new(blocks.map(|(name, time)| Block::new(name, time, 2.0 * time)));
//! let setup = Setup::new(Named::OneForwardOneBackward, [Rank::default(); 2], 8);
//! let split = choose(&model, &setup)?;
//! assert_eq!(split.cuts(), [2]);
//! assert_eq!(split.step_time, 81.0);
//! # Ok::<(), opweave_pipeline::split::Refusal>(())
//! ```

mod auto;
mod choice;
mod cuts;
mod layout;
mod measurement;
mod predict;
mod search;
mod setup;
mod share;

pub use choice::{Refusal, choose, evaluate};
pub use measurement::{Block, Measurement, Tie};
pub use predict::{Part, Split};
pub use setup::{Ordering, Rank, Setup};
