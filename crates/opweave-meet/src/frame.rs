//! What two ranks say to each other after the handshake.

use std::io::{self, Read};

use crate::wire::{invalid, read_announced, read_array};

/// The longest body. Set-up data and recorded times travel here; tensors do not.
pub(crate) const MAX_BODY: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// From rank 0: everyone is here, and the body says where.
    Roster,
    /// For the mailbox. The number is its topic.
    Letter,
    /// Answered at once, under the same number. An empty one asks who is missing.
    Question,
    Answer,
    /// The job is over. The number is the rank at fault, and the body the message.
    Alarm,
    /// The last frame of a rank that leaves in good order.
    Goodbye,
}

const KINDS: [Kind; 6] = [
    Kind::Roster,
    Kind::Letter,
    Kind::Question,
    Kind::Answer,
    Kind::Alarm,
    Kind::Goodbye,
];

#[derive(Debug)]
pub(crate) struct Frame {
    pub(crate) kind: Kind,
    pub(crate) number: u64,
    pub(crate) body: Vec<u8>,
}

impl Frame {
    pub(crate) fn read(from: &mut impl Read) -> io::Result<Self> {
        let [kind] = read_array(from)?;
        let kind = KINDS.get(usize::from(kind));
        let kind = *kind.ok_or_else(|| invalid("it sent a frame of an unknown kind"))?;
        let number = u64::from_le_bytes(read_array(from)?);
        let length = u32::from_le_bytes(read_array(from)?);
        if length as usize > MAX_BODY {
            return Err(invalid(format!(
                "it sent a frame of {length} bytes, past the limit of {MAX_BODY}"
            )));
        }
        let mut body = Vec::new();
        read_announced(from, length, &mut body)?;
        Ok(Self { kind, number, body })
    }

    /// A body past the limit is cut short.
    pub(crate) fn encode(kind: Kind, number: u64, body: &[u8]) -> Vec<u8> {
        let body = &body[..body.len().min(MAX_BODY)];
        let length = (body.len() as u32).to_le_bytes();
        [&[kind as u8][..], &number.to_le_bytes(), &length, body].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_comes_back_as_written() {
        for kind in KINDS {
            let bytes = Frame::encode(kind, 9, b"body");
            let frame = Frame::read(&mut &*bytes).unwrap();
            assert_eq!(
                (frame.kind, frame.number, &*frame.body),
                (kind, 9, &b"body"[..])
            );
        }
    }

    #[test]
    fn an_oversized_frame_is_refused_before_its_body() {
        let bytes = [&[1][..], &[0; 8], &[0xff; 4]].concat();
        let error = Frame::read(&mut &*bytes).unwrap_err();
        assert!(error.to_string().contains("past the limit"), "{error}");
    }
}
