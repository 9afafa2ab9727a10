#![doc = include_str!("../README.md")]

#[cfg(feature = "serde")]
mod file;
mod fit;
mod misfit;
mod need;
mod order;
mod pack;
mod queue;
mod selection;
mod selectors;
mod soonest;

pub use need::Need;
pub use order::{Direction, Order};
pub use queue::{Environment, InstanceType, JobQueue};
pub use selection::{Dropped, NoQueue, Selection, choose};
pub use selectors::{Select, filter_resource, get_matching, is_pattern, name_matches, order_by};
pub use soonest::book;
