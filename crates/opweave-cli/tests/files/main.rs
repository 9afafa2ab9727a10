//! Every kind of file, through the command that reads it.

#![allow(clippy::unwrap_used)]

mod limits;
mod saved;
#[path = "../queues/user.rs"]
#[allow(dead_code, reason = "the queues' tests use the rest")]
mod user;
