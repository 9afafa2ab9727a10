//! The executor, with ranks as threads of this process, over each transport.

#![allow(clippy::unwrap_used, clippy::panic)]

mod common;
mod random_graphs;
