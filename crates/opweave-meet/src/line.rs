//! A connection to another rank, and the thread that reads it.

use std::io::{self, BufReader};
use std::net::{IpAddr, Shutdown, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};

use crate::error::Error;
use crate::frame::{Frame, Kind, MAX_BODY};
use crate::join;
use crate::outbox::Outbox;
use crate::room::Room;
use crate::wire::invalid;

/// How much one rank may put in another's mailbox before any of it is collected.
const MAX_MAILBOX: usize = 4 * MAX_BODY;
/// What a letter counts for beyond its body, so that empty ones are bounded too.
pub(crate) const ENVELOPE: usize = 1024;
/// A rank that asks on and on without reading gets no more answers than this.
const MAX_UNSENT: usize = 64;
const KEEPALIVE_EVERY: Duration = Duration::from_secs(1);
/// Well below the minutes after which a firewall or NAT forgets an idle connection.
const STREAM_IDLE: Duration = Duration::from_secs(30);

/// Probes a stream while it is idle, so that nothing between the ranks drops it unnoticed. It gives
/// up later than a line does, which leaves a cut link for the line to report.
pub(crate) fn keep_alive(stream: &TcpStream, link_timeout: Duration) -> io::Result<()> {
    let interval = link_timeout.clamp(KEEPALIVE_EVERY, Duration::from_secs(i16::MAX as u64));
    let probes = TcpKeepalive::new()
        .with_time(STREAM_IDLE)
        .with_interval(interval);
    SockRef::from(stream).set_tcp_keepalive(&probes.with_retries(3))
}

pub(crate) struct Line {
    peer: usize,
    peer_ip: IpAddr,
    pub(crate) outbox: Arc<Outbox>,
}

impl Line {
    /// The kernel watches the link, so that a rank that is busy, swapped out or stopped in a
    /// debugger does not count as lost.
    pub(crate) fn new(
        stream: TcpStream,
        peer: usize,
        link_timeout: Duration,
    ) -> io::Result<Arc<Self>> {
        let socket = SockRef::from(&stream);
        socket.set_tcp_keepalive(
            &TcpKeepalive::new()
                .with_time(KEEPALIVE_EVERY)
                .with_interval(KEEPALIVE_EVERY),
        )?;
        let longest = Duration::from_millis(i32::MAX as u64);
        socket.set_tcp_user_timeout(Some(link_timeout.clamp(KEEPALIVE_EVERY, longest)))?;
        let peer_ip = stream.peer_addr()?.ip().to_canonical();
        Ok(Arc::new(Self {
            peer,
            peer_ip,
            outbox: Outbox::new(stream),
        }))
    }

    /// Sends a frame, without waiting.
    pub(crate) fn say(&self, kind: Kind, number: u64, body: &[u8]) {
        self.outbox.put(Frame::encode(kind, number, body));
    }

    /// Sends a frame that may be long, and waits for room, so that such frames do not pile up.
    pub(crate) fn say_at_length(&self, kind: Kind, number: u64, body: &[u8]) {
        self.say(kind, number, body);
        self.outbox.flush();
    }

    pub(crate) fn hang_up(&self) {
        self.outbox.flush();
        let _ = self.outbox.stream.shutdown(Shutdown::Both);
    }

    /// Reads until the line ends, and raises the alarm if it ends without a goodbye.
    pub(crate) fn listen(self: &Arc<Self>, room: &Room) {
        let outcome = self.read_frames(room);
        if let Err(cause) = &outcome
            && !room.lock().leaving
        {
            room.raise(Error::lost(self.peer, self.describe(room, cause)));
        }
        room.update(|state| {
            let peer = &mut state.peers[self.peer];
            peer.lines.retain(|line| !Arc::ptr_eq(line, self));
            peer.said_goodbye |= outcome.is_ok();
        });
    }

    fn read_frames(&self, room: &Room) -> io::Result<()> {
        let mut stream = BufReader::with_capacity(1024, &*self.outbox.stream);
        loop {
            let Frame { kind, number, body } = Frame::read(&mut stream)?;
            match kind {
                Kind::Goodbye => return Ok(()),
                Kind::Roster => self.take_roster(room, &body)?,
                Kind::Letter => self.take_letter(room, number, body)?,
                Kind::Question => {
                    let answer = match room.answerer.get() {
                        _ if body.is_empty() => room.missing().into_bytes(),
                        Some(answerer) => answerer(&body),
                        None => Vec::new(),
                    };
                    if self.outbox.unsent() < MAX_UNSENT {
                        self.say(Kind::Answer, number, &answer);
                    }
                }
                Kind::Answer => room.update(|state| {
                    state
                        .answers
                        .entry(number)
                        .and_modify(|answer| *answer = Some(body));
                }),
                Kind::Alarm => {
                    room.raise(Error::lost(number as usize, String::from_utf8_lossy(&body)));
                }
            }
        }
    }

    fn take_roster(&self, room: &Room, body: &[u8]) -> io::Result<()> {
        let addresses = join::decode_roster(body, self.peer_ip);
        if self.peer != 0 || addresses.len() + 1 != room.me.size {
            return Err(invalid("it sent a roster that does not fit the job"));
        }
        room.update(|state| {
            for (peer, address) in state.peers.iter_mut().skip(1).zip(addresses) {
                peer.address = Some(address);
            }
            state.met = true;
        });
        Ok(())
    }

    fn take_letter(&self, room: &Room, topic: u64, body: Vec<u8>) -> io::Result<()> {
        room.update(|state| {
            let peer = &mut state.peers[self.peer];
            peer.letter_bytes += body.len() + ENVELOPE;
            if peer.letter_bytes > MAX_MAILBOX {
                return Err(invalid(format!(
                    "it sent more than {MAX_MAILBOX} bytes that nobody asked for"
                )));
            }
            peer.letters.push_back((topic, body));
            Ok(())
        })
    }

    fn describe(&self, room: &Room, cause: &io::Error) -> String {
        use io::ErrorKind::*;
        let (peer, me) = (self.peer, room.me.rank);
        match cause.kind() {
            UnexpectedEof | ConnectionReset | BrokenPipe => {
                format!("rank {peer} was lost: its process ended without leaving the job")
            }
            TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown => format!(
                "rank {peer} was lost: its link to rank {me} has been silent for {}, so the link \
                 or the host at {} is down",
                humantime::format_duration(room.me.link_timeout),
                self.peer_ip,
            ),
            _ => format!("rank {peer} was lost to rank {me}: {cause}"),
        }
    }
}
