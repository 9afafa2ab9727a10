//! Turns a graph into a plan that cannot deadlock, and checks any schedule.
//!
//! An NCCL send or receive blocks until the peer takes part, so two actors that each send first
//! hang for ever. [`plan`] rules that out before anything runs, and places each transfer where
//! it costs least. [`reorder`] also chooses the order in which each actor computes.
//! [`check`] plays any [`Schedule`], however it was made, and is the only way to
//! get a [`Plan`].
//!
//! Reading a plan file needs the feature `files`, which is on by default. Without it, the planner
//! depends on no TOML, YAML or I/O. The feature `dag` gives [`Operations`] as a `daggy::Dag`.
//!
//! ```
//! use opweave_graph::{Graph, Task, Transport};
//!
//! // Each actor needs what the other produces.
//! let graph = Graph::builder()
//!     .transport(Transport::Nccl)
//!     .task(Task::new("a0", "A"))
//!     .task(Task::new("b0", "B"))
//!     .task(Task::new("a1", "A").input("b0"))
//!     .task(Task::new("b1", "B").input("a0"))
//!     .build()?;
//!
//! let plan = opweave_schedule::plan(&graph)?;
//! assert_eq!(plan.makespan(), 2.0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod check;
mod error;
#[cfg(feature = "files")]
mod file;
mod fingerprint;
mod json;
mod lists;
mod lower;
mod operations;
mod order;
mod place;
mod plan;
mod reorder;
mod schedule;
mod search;
mod story;
mod timing;

#[doc(hidden)]
pub use check::Holding;
pub use check::check;
#[cfg(feature = "dag")]
pub use daggy;
pub use error::{Error, ErrorKind};
pub use operations::{Dependency, Operation, Operations};
pub use plan::{Plan, plan};
pub use reorder::{Reordered, reorder, reorder_with_effort};
pub use schedule::{Op, Schedule};
pub use timing::{Span, Timing};
