//! The fuzzer's way to the decoders.

use std::io::{self, Read, Write};

use crate::frame::Frame;
use crate::handshake::{self, Purpose};
use crate::settings::Settings;

/// Feeds `bytes` to every decoder that a peer can reach, as a peer that lacks the job's token.
pub fn fuzz(bytes: &[u8]) {
    let mut listener = Peer::saying(bytes);
    let called = handshake::initiate(&mut listener, &rank("1"), 0, Purpose::Control, |_| Ok(()));
    assert!(called.is_err());

    // Laid over a true hello, the bytes get past the hash of the job's name.
    let mut silent = Peer::saying(&[]);
    let _ = handshake::initiate(&mut silent, &rank("1"), 0, Purpose::Control, |_| Ok(()));
    let hello = silent.heard.into_iter().chain(std::iter::repeat(0));
    let forged: Vec<u8> = hello.zip(bytes).map(|(one, other)| one ^ other).collect();
    assert!(handshake::verify(&mut Peer::saying(&forged), &rank("0"), || ()).is_err());

    // A number has several encodings, so it is the second round that must change nothing.
    let mut rest = bytes;
    while let Ok(frame) = Frame::read(&mut rest) {
        let encoded = frame.encode();
        let again = Frame::read(&mut &*encoded).expect("it was just encoded");
        assert_eq!(again.encode(), encoded);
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
