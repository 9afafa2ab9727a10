//! The planner and the checker, through their public API.

#![allow(clippy::unwrap_used)]

mod arbitrary;
mod checking;
mod files;
mod laws;
mod operations;
mod oracle;
mod planning;
mod reordering;
mod sizes;
mod support;
mod threads;
