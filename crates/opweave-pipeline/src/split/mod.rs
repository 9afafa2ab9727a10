//! Chooses where to cut a model into stages, and which blocks to recompute, from measurements.
//!
//! [`choose`] is a pure function, and its search is bounded by a count of its work. So ranks that
//! have the same [`Measurement`] agree on the result.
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
