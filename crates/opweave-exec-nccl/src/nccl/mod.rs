//! NCCL itself: finding it, and calling it by its rules.

mod api;
mod call;
mod library;
mod locate;
mod session;

pub(crate) use call::Work;
pub(crate) use library::{Id, Library, Version};
pub(crate) use locate::Places;
pub(crate) use session::Session;
