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
//! - Reductions have NCCL's arithmetic: integers wrap, each step rounds, and a NaN may be dropped.
//! - A pool keeps what is freed until it is trimmed. NCCL takes memory for each communicator, and
//!   more at its first large collective. `cuMemFree` waits for all streams.
//! - `cuLaunchHostFunc` makes a kernel that takes as long as a test likes.
//!
//! | Variable | |
//! | --- | --- |
//! | `STAND_IN_GPUS` | the number of GPUs, 1 by default |
//! | `STAND_IN_MEMORY` | how many bytes they have |
//! | `STAND_IN_KERNEL_MILLISECONDS` | how long each of NCCL's kernels takes, at least |
//! | `STAND_IN_SKIP_WAIT` | which wait for an event does nothing, from 1, as if it were deleted |
//! | `STAND_IN_FAULT` | names a [`Fault`] |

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

mod arithmetic;
mod comm;
mod device;
mod kernel;
mod room;
mod wire;

use std::env;
use std::fmt::Display;

pub use arithmetic::reduce;

/// The exit code after a broken rule.
pub const BROKEN: i32 = 86;

/// What can be made to go wrong.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    OldDriver,
    OldNccl,
    OtherNccl,
    NoPools,
    /// Once memory has been set, queries report an illegal address.
    BadKernel,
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

fn setting(name: &str) -> Option<usize> {
    env::var(name).ok().map(|number| number.parse().unwrap())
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
