//! Bytes between ranks, here and in the executor and the transports.

use std::io::{self, Read};

use serde::{Deserialize, Serialize};

pub(crate) const TOKEN_CHARS: usize = 32;

/// A token that nobody can guess, in hexadecimal.
pub(crate) fn new_token() -> io::Result<String> {
    Ok(format!("{:0TOKEN_CHARS$x}", u128::from_le_bytes(random()?)))
}

pub(crate) fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes)
}

/// `value` as it travels. One that cannot be encoded gives no bytes, which [`decode`] refuses.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(value).unwrap_or_default()
}

/// What [`encode`] made `bytes` of. `None` unless they are just one `T`.
pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Option<T> {
    let (value, rest) = postcard::take_from_bytes(bytes).ok()?;
    rest.is_empty().then_some(value)
}

/// The next `N` bytes.
#[inline]
pub fn read_array<const N: usize>(from: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    from.read_exact(&mut bytes)?;
    Ok(bytes)
}

/// Adds the next `length` bytes to `bytes`. Memory follows what arrives, not what was announced.
#[inline]
pub fn read_announced(from: &mut impl Read, length: u32, bytes: &mut Vec<u8>) -> io::Result<()> {
    if from.take(length.into()).read_to_end(bytes)? < length as usize {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(())
}

/// The error for bytes that make no sense.
pub fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.into())
}
