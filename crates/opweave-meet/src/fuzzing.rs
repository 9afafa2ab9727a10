//! The fuzzer's way to the decoders.

use std::io::{self, Read, Write};

use crate::frame::Frame;
use crate::handshake::{self, Purpose};
use crate::{Settings, join};

/// Feeds `bytes` to every decoder that a peer can reach, as a peer that lacks the job's token.
pub fn fuzz(bytes: &[u8]) {
    let mut listener = Peer::saying(bytes);
    let called = handshake::call(&mut listener, &rank("1"), 0, Purpose::Line, |_| Ok(()));
    assert!(called.is_err());

    // Laid over a true hello, the bytes get past the hash of the job's name.
    let mut silent = Peer::saying(&[]);
    let _ = handshake::call(&mut silent, &rank("1"), 0, Purpose::Line, |_| Ok(()));
    let hello = silent.heard.into_iter().chain(std::iter::repeat(0));
    let forged: Vec<u8> = hello.zip(bytes).map(|(one, other)| one ^ other).collect();
    assert!(handshake::examine(&mut Peer::saying(&forged), &rank("0")).is_err());

    let roster = join::decode_roster(bytes, [10, 0, 0, 1].into());
    assert!(roster.iter().all(|address| !address.ip().is_loopback()));

    let (mut rest, mut again) = (bytes, Vec::new());
    while let Ok(frame) = Frame::read(&mut rest) {
        again.extend(Frame::encode(frame.kind, frame.number, &frame.body));
        assert_eq!(again, bytes[..bytes.len() - rest.len()]);
    }
}

fn rank(rank: &str) -> Settings {
    let variable = |name: &str| match name {
        "RANK" => Some(rank),
        "WORLD_SIZE" | "MASTER_PORT" => Some("2"),
        "MASTER_ADDR" => Some("localhost"),
        "OPWEAVE_JOB_TOKEN" => Some("secret"),
        _ => None,
    };
    Settings::from_vars(|name| variable(name).map(str::to_owned)).expect("they are valid")
}

/// The other end of a connection.
struct Peer<'a> {
    says: &'a [u8],
    heard: Vec<u8>,
}

impl<'a> Peer<'a> {
    fn saying(says: &'a [u8]) -> Self {
        let heard = Vec::new();
        Self { says, heard }
    }
}

impl Read for Peer<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.says.read(buffer)
    }
}

impl Write for Peer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.heard.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
