//! What the executor asks of a transport, and what transports share.
//!
//! A [`host`] transport carries tensors in host memory, and a [`device`] transport carries them
//! from GPU to GPU. [`threads`] is the host transport within one process.
//!
//! Only [`host`] is part of `opweave`'s API, as `opweave::exec::transport`. The rest may change in
//! any release.

pub mod device;
pub mod host;
pub mod threads;

mod peers;
mod spin;

use bytesize::ByteSize;
pub use opweave_meet::{Meeting, OwnerProcess, wire};
use opweave_tensor::{Error, ErrorKind};
pub use peers::{Cancel, Peers, SLICE, wait_for};
pub use spin::Spin;

/// The most tensors in one message.
pub const MAX_TENSORS: usize = 1 << 20;

/// The error for `wanted` bytes that do not fit in a pool of `limit`, of which some are `in_use`.
#[cold]
pub fn past_pool_limit(wanted: usize, in_use: usize, limit: usize) -> Error {
    let size = |bytes: usize| ByteSize::b(bytes as u64);
    let beside = match in_use {
        0 => String::new(),
        _ => format!(", beside the {} that are unread or kept,", size(in_use)),
    };
    let (wanted, limit) = (size(wanted), size(limit));
    let message = format_args!("{wanted}{beside} is past the pool limit of {limit}");
    Error::new(ErrorKind::Limit, message).with_hint("OPWEAVE_POOL_LIMIT raises it")
}
