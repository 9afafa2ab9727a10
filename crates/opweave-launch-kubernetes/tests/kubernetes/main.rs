//! The launcher against a real API server and kubelet, under the role that the manual gives.

#![allow(clippy::unwrap_used, clippy::panic)]

mod alone;
mod code;
mod conformance;
mod connection;
mod detached;
mod faults;
mod kueue;
mod pods;
mod relay;
mod restarts;
mod stopping;
mod world;
