//! The command, as a user runs it.
//!
//! One program, since each would link every backend's client. A module that is named after a
//! suite holds that suite's tests.

#![allow(
    clippy::unwrap_used,
    clippy::panic,
    reason = "this is how a test fails"
)]

#[cfg(all(feature = "aws-batch", feature = "kubernetes", feature = "slurm"))]
mod clusters;
#[cfg(feature = "docker")]
mod docker;
mod files;
#[cfg(feature = "slurm")]
mod flagship;
mod jobs;
#[cfg(feature = "kubernetes")]
mod kubernetes;
mod logging;
#[cfg(all(
    feature = "aws-batch",
    feature = "docker",
    feature = "kubernetes",
    feature = "slurm"
))]
mod manual;
#[cfg(feature = "aws-batch")]
mod moto;
mod netns;
mod ping;
mod planning;
mod queues;
mod ranks;
#[cfg_attr(not(all(feature = "docker", feature = "slurm")), allow(dead_code))]
mod scenarios;
#[cfg(feature = "slurm")]
mod slurm;
mod torch;

use opweave_testing::User;

const OPWEAVE: &str = env!("CARGO_BIN_EXE_opweave");

fn user() -> User {
    User::new(OPWEAVE)
}
