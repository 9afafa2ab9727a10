//! Pipeline-parallel training schedules as ordinary graphs, and PyTorch's schedule CSV.
//!
//! A [`Pipeline`] only says in which order each rank computes. Where the transfers go, and that
//! they cannot deadlock, is the planner's work, as for any other graph.
//!
//! ```
//! use opweave_pipeline::{Named, Pipeline};
//!
//! let graph = Pipeline::new(Named::OneForwardOneBackward, 4, 8).graph()?;
//! let plan = opweave_schedule::plan(&graph)?;
//! assert_eq!(plan.makespan(), 33.0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod action;
mod copies;
pub mod csv;
mod error;
mod given;
mod named;
mod order;
mod pipeline;
pub mod split;
mod stages;

pub use action::{Action, Pass};
pub use error::Error;
pub use given::Order;
pub use named::Named;
pub use pipeline::Pipeline;
pub use stages::Stage;
