//! Choosing a job's backends, and then its queue among all of theirs.

mod backends;
mod placed;
mod queues;
mod ranking;

pub use self::backends::order;
pub(crate) use self::backends::{launcher, variant};
pub(crate) use self::placed::Placed;
pub(crate) use self::queues::Chooser;
pub(crate) use self::ranking::rank;
