//! NCCL itself: finding it, and calling it by its rules.

mod api;
mod call;
mod comms;
mod library;
mod locate;
mod queue;
mod session;
mod watchdog;

pub(crate) use call::Work;
pub(crate) use library::{Id, Library, Version};
pub(crate) use locate::Places;
pub(crate) use session::{Session, Setup};
