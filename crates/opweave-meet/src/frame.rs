//! What two ranks send each other after the handshake: a length, then one [`Frame`].

use std::io::{self, Read};
use std::net::SocketAddr;

use opweave_exec_error::Error;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::wire::{self, invalid, read_announced, read_array};

/// The longest body. Set-up data and recorded times travel here; tensors do not.
pub(crate) const MAX_BODY: usize = 64 << 20;
/// With room for the variant, a number and the body's length.
const MAX_FRAME: usize = MAX_BODY + 32;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Frame {
    /// From rank 0: everyone is here, and ranks 1 and up listen at these addresses.
    Addresses(Vec<SocketAddr>),
    /// For the inbox, under a topic.
    Message(u64, ByteBuf),
    /// Gets a response at once, with the same id.
    Request(u64, ByteBuf),
    /// A request to rank 0, while it waits for ranks to join.
    WhoIsMissing(u64),
    Response(u64, ByteBuf),
    /// The job is over.
    Abort(Error),
    /// The last frame of a rank that leaves in good order.
    Goodbye,
    /// From rank 0, before the addresses: the token of a job that had none.
    Token(String),
}

impl Frame {
    pub(crate) fn read(from: &mut impl Read) -> io::Result<Self> {
        let length = u32::from_le_bytes(read_array(from)?);
        if length as usize > MAX_FRAME {
            return Err(invalid(format!(
                "it sent a frame of {length} bytes, past the limit of {MAX_FRAME}"
            )));
        }
        let mut bytes = Vec::new();
        read_announced(from, length, &mut bytes)?;
        wire::decode(&bytes).ok_or_else(|| invalid("it sent a frame that makes no sense"))
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let bytes = wire::encode(self);
        [&(bytes.len() as u32).to_le_bytes()[..], &bytes].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_comes_back_as_written() {
        let body = || ByteBuf::from(b"body");
        let addresses = ["10.0.0.1:7", "[::1]:8"].map(|address| address.parse().unwrap());
        for frame in [
            Frame::Addresses(addresses.into()),
            Frame::Message(u64::MAX, body()),
            Frame::Request(9, body()),
            Frame::WhoIsMissing(9),
            Frame::Response(9, body()),
            Frame::Abort(Error::lost("gone").with_hint("wait")),
            Frame::Goodbye,
            Frame::Token("drawn".into()),
        ] {
            let again = Frame::read(&mut &*frame.encode()).unwrap();
            assert_eq!(format!("{again:?}"), format!("{frame:?}"));
        }
    }

    #[test]
    fn the_longest_body_passes() {
        let longest = Frame::Message(u64::MAX, vec![0; MAX_BODY].into());
        assert!(Frame::read(&mut &*longest.encode()).is_ok());
    }

    #[test]
    fn an_oversized_frame_is_refused_before_its_body() {
        let error = Frame::read(&mut &[0xff; 4][..]).unwrap_err();
        assert!(error.to_string().contains("past the limit"), "{error}");
    }
}
