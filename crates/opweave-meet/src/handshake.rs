//! How every connection opens.
//!
//! ```text
//! caller: hello          listener: a challenge, or why not
//! caller: its proof      listener: its own proof, or why not
//! ```
//!
//! A hello's first four fields and the form of a reply are the same in every protocol version,
//! so that any two releases can tell each other what is wrong.

use std::io::{self, Read, Write};

use hmac::{Hmac, Mac};
use sha2::{Digest, Sha256};

use crate::settings::Settings;
use crate::wire::{invalid, random, read_array};

const MAGIC: [u8; 8] = *b"opweave\0";
/// Covers all that ranks say to each other, in the transports too.
const VERSION: u32 = 2;

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// To rank 0: the caller has arrived, and listens on this port.
    Join(u16),
    /// Frames between two ranks that have met.
    Control,
    /// A bare stream, for whoever accepts this label.
    Stream(u64),
}

#[derive(Debug)]
pub(crate) struct Hello {
    job: [u8; 32],
    pub(crate) from: usize,
    to: usize,
    size: usize,
    pub(crate) purpose: Purpose,
    nonce: [u8; 16],
}

/// Why a handshake did not end in a connection.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("another job answers in its place")]
    OtherJob,
    #[error("{0}")]
    Refused(String),
    #[error("it is leaving the job")]
    Leaving,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// The caller's side, from start to end. `challenged` runs once a rank of this job has answered.
pub(crate) fn initiate<S: Read + Write>(
    stream: &mut S,
    me: &Settings,
    to: usize,
    purpose: Purpose,
    challenged: impl FnOnce(&mut S) -> io::Result<()>,
) -> Result<(), Failure> {
    let (job, nonce) = (Sha256::digest(&me.job).into(), random()?);
    let hello = Hello {
        job,
        from: me.rank,
        to,
        size: me.size,
        purpose,
        nonce,
    };
    stream.write_all(&hello.encode())?;
    let challenge = read_reply(stream)?;
    challenged(stream)?;
    let ours = proof(me, b"caller", &hello, &challenge)?.finalize();
    stream.write_all(&ours.into_bytes())?;
    let theirs = read_reply(stream)?;
    let verdict = proof(me, b"listener", &hello, &challenge)?.verify_slice(&theirs);
    verdict.map_err(|_| Failure::Refused("the listener does not hold this job's token".into()))
}

/// The listener's side, up to its last word. Returns the caller's hello and the proof with which
/// [`write_reply`] would admit it. `await_token` returns once rank 0's token has had time to come.
pub(crate) fn verify(
    stream: &mut (impl Read + Write),
    me: &Settings,
    await_token: impl FnOnce(),
) -> Result<(Hello, Vec<u8>), Failure> {
    let hello = Hello::read(stream, Sha256::digest(&me.job).into())?;
    let challenge: [u8; 16] = random()?;
    write_reply(stream, Ok(&challenge))?;
    let theirs: [u8; 32] = read_array(stream)?;
    let Hello { from, to, size, .. } = hello;
    if key(me, hello.purpose).is_none() {
        await_token();
    }
    let expected = proof(me, b"caller", &hello, &challenge)?;
    let reason = if expected.verify_slice(&theirs).is_err() {
        format!("rank {from} does not hold this job's token (OPWEAVE_JOB_TOKEN)")
    } else if size != me.size {
        format!(
            "rank {from} has WORLD_SIZE {size}, but rank {} has {}",
            me.rank, me.size
        )
    } else if to != me.rank || from >= size || from == to {
        format!("rank {from} called rank {to}, and reached rank {}", me.rank)
    } else {
        let ours = proof(me, b"listener", &hello, &challenge)?.finalize();
        return Ok((hello, ours.into_bytes().to_vec()));
    };
    Err(Failure::Refused(reason))
}

pub(crate) fn write_reply(to: &mut impl Write, reply: Result<&[u8], &Failure>) -> io::Result<()> {
    let (code, body) = match reply {
        Ok(body) => (0, body),
        Err(Failure::OtherJob) => (1, &[][..]),
        Err(Failure::Refused(reason)) => (2, reason.as_bytes()),
        Err(Failure::Leaving) => (3, &[][..]),
        Err(Failure::Io(_)) => return Ok(()),
    };
    let length = u16::try_from(body.len()).map_err(io::Error::other)?;
    to.write_all(&[&MAGIC[..], &[code], &length.to_le_bytes(), body].concat())
}

fn read_reply(from: &mut impl Read) -> Result<Vec<u8>, Failure> {
    read_magic(from)?;
    let [code] = read_array(from)?;
    let mut body = vec![0; u16::from_le_bytes(read_array(from)?).into()];
    from.read_exact(&mut body)?;
    match code {
        0 => Ok(body),
        1 => Err(Failure::OtherJob),
        3 => Err(Failure::Leaving),
        _ => Err(Failure::Refused(
            String::from_utf8_lossy(&body).replace(char::is_control, " "),
        )),
    }
}

impl Hello {
    fn read(from: &mut impl Read, our_job: [u8; 32]) -> Result<Self, Failure> {
        read_magic(from)?;
        let job = read_array(from)?;
        let mut number = || read_array(from).map(u32::from_le_bytes);
        let (version, rank) = (number()?, number()? as usize);
        if job != our_job {
            return Err(Failure::OtherJob);
        }
        if version != VERSION {
            return Err(Failure::Refused(format!(
                "rank {rank} speaks protocol version {version}, but this job speaks version {VERSION}: \
                 give every rank the same release of opweave"
            )));
        }
        let (to, size, purpose) = (number()? as usize, number()? as usize, number()?);
        let label = u64::from_le_bytes(read_array(from)?);
        let purpose = match (purpose, u16::try_from(label)) {
            (0, Ok(port)) => Purpose::Join(port),
            (1, _) => Purpose::Control,
            (2, _) => Purpose::Stream(label),
            _ => return Err(invalid("a hello of an unknown kind").into()),
        };
        let nonce = read_array(from)?;
        Ok(Self {
            job,
            from: rank,
            to,
            size,
            purpose,
            nonce,
        })
    }

    fn encode(&self) -> Vec<u8> {
        let (purpose, label) = match self.purpose {
            Purpose::Join(port) => (0, port.into()),
            Purpose::Control => (1, 0),
            Purpose::Stream(label) => (2, label),
        };
        let numbers = [
            VERSION,
            self.from as u32,
            self.to as u32,
            self.size as u32,
            purpose,
        ];
        let numbers = numbers.map(u32::to_le_bytes).concat();
        [
            &MAGIC[..],
            &self.job,
            &numbers,
            &u64::to_le_bytes(label),
            &self.nonce,
        ]
        .concat()
    }
}

fn read_magic(from: &mut impl Read) -> io::Result<()> {
    if read_array(from)? == MAGIC {
        Ok(())
    } else {
        Err(invalid("something other than opweave answers there"))
    }
}

/// Without a token anyone may join, but only those who have joined may connect afterwards.
fn key(me: &Settings, purpose: Purpose) -> Option<&String> {
    match purpose {
        Purpose::Control | Purpose::Stream(_) if me.token.is_empty() => me.drawn.get(),
        _ => Some(&me.token),
    }
}

fn proof(me: &Settings, side: &[u8], hello: &Hello, challenge: &[u8]) -> io::Result<Hmac<Sha256>> {
    let key = key(me, hello.purpose).ok_or_else(|| invalid("the ranks have not met"))?;
    let mac = Hmac::<Sha256>::new_from_slice(key.as_bytes());
    let mac = mac.map_err(|error| io::Error::other(error.to_string()))?;
    Ok(mac
        .chain_update(side)
        .chain_update(hello.encode())
        .chain_update(challenge))
}
