//! Stands in for `libcuda.so.1` and `libnccl.so.2` on a machine without a GPU.
//!
//! It is loaded under those names, so the transport runs unchanged, down to its calls of C, in
//! processes that can be killed. It is stricter than the real libraries: what they let pass by
//! luck ends the process here, with exit code [`BROKEN`] and the rule on stderr.
//!
//! - Streams run later, on threads of their own. Each use of memory must be *ordered* after the
//!   last write, and a write or a free after every use. That is worked out from the events and
//!   queries, so a race is found whether or not it happens.
//! - Addresses are not the host's. New memory is poisoned, and must not be read.
//! - Every transfer blocks its stream until the peer takes part, however small. There are no
//!   tags: calls match in order, and must agree.
//! - Setting up, each group and finalizing are "in progress" for some polls, during which neither
//!   communicator nor stream may be used. A first transfer stays so until the peer comes.
//! - A kernel whose peer is gone waits until it is aborted. After an error only an abort is
//!   allowed, and after that nothing.
//! - Destroying a communicator waits for its other members. Aborting one waits for all kernels.
//! - At exit, no communicator, event or memory may be left.
//!
//! `STAND_IN_GPUS` is the number of GPUs, 1 by default, and `STAND_IN_FAULT` names a [`Fault`].

#![allow(
    unsafe_code,
    non_snake_case,
    missing_docs,
    clippy::missing_safety_doc,
    clippy::print_stderr,
    clippy::unwrap_used
)]

pub mod cuda;
pub mod nccl;

mod comm;
mod device;
mod kernel;
mod wire;

use std::env;
use std::fmt::Display;

/// The exit code after a broken rule.
pub const BROKEN: i32 = 86;

/// What can be made to go wrong.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    OldDriver,
    OldNccl,
    OtherNccl,
    NoPools,
    /// No more than 1 MiB can be taken at once.
    LittleMemory,
    /// NCCL does not notice a lost peer, as over NVLink.
    Silence,
    /// A kernel that receives more than one byte fails.
    BadNetwork,
    /// Aborting never returns.
    StuckAbort,
}

impl Fault {
    fn is_on(self) -> bool {
        env::var("STAND_IN_FAULT").is_ok_and(|name| name == format!("{self:?}"))
    }
}

/// Tells the test what has happened.
fn note(what: impl Display) {
    // In one write, since threads and processes share the file.
    let line = format!("stand-in: {what}\n");
    eprint!("{line}");
}

fn broken(rule: impl Display) -> ! {
    note(format_args!("BROKEN RULE: {rule}"));
    // SAFETY: this ends the process at once, and may be called while it is exiting.
    unsafe { libc::_exit(BROKEN) }
}

fn require(holds: bool, rule: impl Display) {
    if !holds {
        broken(rule);
    }
}
