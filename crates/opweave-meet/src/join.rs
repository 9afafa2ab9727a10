//! From a lone process to a job in which everyone knows where everyone listens.

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use crate::door::describe_ports;
use crate::error::{Error, ErrorKind, Result};
use crate::frame::Kind;
use crate::handshake::{self, Purpose, Rebuff};
use crate::line::{self, Line};
use crate::meeting::Meeting;
use crate::room::{Room, State};

/// The pause between rounds of calls to rank 0 grows from the first to the second.
const RETRY_PAUSES: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(200));
/// How long a port may keep a caller waiting before the next one is tried.
const CALL_TIMEOUT: Duration = Duration::from_secs(2);
/// How often a wait asks whether it has been interrupted.
const INTERRUPT_EVERY: Duration = Duration::from_millis(50);
/// An IPv6 address and a port.
const ROSTER_ENTRY: usize = 18;

/// One rank's wait for the others.
pub(crate) struct Arrival<'a> {
    pub(crate) meeting: &'a Meeting,
    pub(crate) interrupted: &'a dyn Fn() -> bool,
    pub(crate) start: Instant,
}

impl Arrival<'_> {
    /// Rank 0's part: waits for everyone, then sends the roster.
    pub(crate) fn host(&self) -> Result<()> {
        let room = &self.meeting.room;
        let all_here = |state: &mut State| {
            state
                .peers
                .iter()
                .skip(1)
                .all(|peer| peer.address.is_some())
        };
        if !self.wait_until(all_here)? {
            return Err(room.raise(self.too_late(&room.missing())));
        }
        let (roster, lines) = room.update(|state| {
            state.met = true;
            (
                encode_roster(state.peers.iter().filter_map(|peer| peer.address)),
                state.lines(),
            )
        });
        lines
            .iter()
            .for_each(|line| line.say_at_length(Kind::Roster, 0, &roster));
        Ok(())
    }

    /// Any other rank's part: calls rank 0 until it answers, then waits for the roster.
    pub(crate) fn attend(&self, my_port: u16) -> Result<()> {
        let room = &self.meeting.room;
        let (address, stream) = self.find_host(my_port)?;
        room.lock().peers[0].address = Some(address);
        adopt(room, stream, 0)?;
        if self.wait_until(|state| state.met)? {
            return Ok(());
        }
        let missing = self
            .meeting
            .put_question(&[0], &[], CALL_TIMEOUT)
            .pop()
            .flatten();
        if room.lock().met {
            return Ok(());
        }
        let missing = missing.unwrap_or_else(|| b"rank 0 has stopped answering".to_vec());
        Err(room.raise(self.too_late(&String::from_utf8_lossy(&missing))))
    }

    fn find_host(&self, my_port: u16) -> Result<(SocketAddr, TcpStream)> {
        let me = &self.meeting.room.me;
        let mut pause = RETRY_PAUSES.0;
        loop {
            let obstacle = match self.call_around(my_port)? {
                Ok(found) => return Ok(found),
                Err(obstacle) => obstacle,
            };
            if self.time_left().is_zero() {
                let (host, ports) = (&me.host, describe_ports(&me.ports));
                return Err(self.too_late(&format!(
                    "rank 0 is missing from {host}, {ports}: {obstacle}"
                )));
            }
            thread::sleep(pause.min(self.time_left()));
            pause = (pause + pause / 4).min(RETRY_PAUSES.1);
        }
    }

    /// Tries each address and port once. The inner error says what stood in the way this time.
    fn call_around(
        &self,
        my_port: u16,
    ) -> Result<std::result::Result<(SocketAddr, TcpStream), String>> {
        let me = &self.meeting.room.me;
        self.check_interrupt()?;
        // Looked up afresh each time: a cluster's DNS learns of rank 0 only once it runs.
        let hosts: Vec<_> = match (me.host.as_str(), 0).to_socket_addrs() {
            Ok(hosts) => hosts.collect(),
            Err(error) => return Ok(Err(format!("its name does not resolve ({error})"))),
        };
        let (mut obstacle, mut refusal) = (None, None);
        for (&port, mut address) in me
            .ports
            .iter()
            .flat_map(|port| hosts.iter().map(move |&host| (port, host)))
        {
            self.check_interrupt()?;
            if obstacle.is_some() && self.time_left().is_zero() {
                break;
            }
            address.set_port(port);
            match call(
                &self.meeting.room,
                address,
                0,
                Purpose::Join(my_port),
                CALL_TIMEOUT,
            ) {
                Ok(stream) => return Ok(Ok((address, stream))),
                Err(Rebuff::Refused(reason)) => {
                    refusal = Some(format!(
                        "rank 0 at {address} refused this process: {reason}"
                    ))
                }
                Err(Rebuff::OtherJob) => {
                    obstacle = Some(format!("another job listens on port {port}"))
                }
                Err(Rebuff::Leaving) => obstacle = Some("it has given up".to_owned()),
                Err(Rebuff::Io(error)) => obstacle = obstacle.or(Some(error.to_string())),
            }
        }
        match refusal {
            Some(refusal) => Err(Error::new(ErrorKind::Refused, refusal)),
            None => Ok(Err(
                obstacle.unwrap_or_else(|| "its name has no address".to_owned())
            )),
        }
    }

    /// Whether `done` came true in time.
    fn wait_until(&self, done: impl Fn(&mut State) -> bool) -> Result<bool> {
        let room = &self.meeting.room;
        let find = |state: &mut State| match state.peers.iter().position(|peer| peer.has_left()) {
            _ if done(state) => Some(Ok(())),
            left => left.map(|rank| Err(Error::left(rank))),
        };
        loop {
            let left = self.time_left();
            match room
                .wait(left.min(INTERRUPT_EVERY), find)
                .map_err(|error| room.raise(error))?
            {
                Some(()) => return Ok(true),
                None if left.is_zero() => return Ok(false),
                None => self.check_interrupt()?,
            }
        }
    }

    fn check_interrupt(&self) -> Result<()> {
        if (self.interrupted)() {
            return Err(Error::new(
                ErrorKind::Interrupted,
                "interrupted while waiting for the other ranks",
            ));
        }
        Ok(())
    }

    fn time_left(&self) -> Duration {
        self.meeting
            .room
            .me
            .join_timeout
            .saturating_sub(self.start.elapsed())
    }

    fn too_late(&self, missing: &str) -> Error {
        let me = &self.meeting.room.me;
        let (size, timeout) = (me.size, humantime::format_duration(me.join_timeout));
        let message = format_args!(
            "the {size} ranks did not meet within {timeout}: {missing}\n\
             hint: OPWEAVE_JOIN_TIMEOUT sets how long they wait"
        );
        Error::new(ErrorKind::Timeout, message)
    }
}

/// Connects to rank `to` at `address`, and shakes hands.
pub(crate) fn call(
    room: &Room,
    address: SocketAddr,
    to: usize,
    purpose: Purpose,
    timeout: Duration,
) -> std::result::Result<TcpStream, Rebuff> {
    let timeout = timeout.max(Duration::from_millis(1));
    let mut stream = TcpStream::connect_timeout(&address, timeout)?;
    // A call to a closed ephemeral port of this host can be given that very port, and answer itself.
    if stream.local_addr()? == address {
        return Err(io::Error::from(io::ErrorKind::ConnectionRefused).into());
    }
    stream.set_nodelay(true)?;
    if let Purpose::Stream(_) = purpose {
        line::keep_alive(&stream, room.me.link_timeout)?;
    }
    stream.set_read_timeout(Some(timeout))?;
    // Hanging up on a listener that may just have admitted this rank would look like its death.
    let challenged =
        |stream: &mut TcpStream| stream.set_read_timeout(Some(timeout.max(room.me.link_timeout)));
    handshake::call(&mut stream, &room.me, to, purpose, challenged)?;
    stream.set_read_timeout(None)?;
    Ok(stream)
}

/// Makes a line of a connection that this rank opened.
pub(crate) fn adopt(room: &Arc<Room>, stream: TcpStream, peer: usize) -> Result<()> {
    let adopted = Line::new(stream, peer, room.me.link_timeout).and_then(|line| {
        room.update(|state| {
            let ours = Arc::clone(&line);
            room.spawn(state, move |room| ours.listen(room))?;
            state.peers[peer].lines.push(line);
            Ok(())
        })
    });
    adopted.map_err(|error| Error::system(format_args!("keep a connection to rank {peer}"), error))
}

fn encode_roster(addresses: impl Iterator<Item = SocketAddr>) -> Vec<u8> {
    let mut roster = Vec::new();
    for address in addresses {
        let ip = match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        roster.extend(ip.octets());
        roster.extend(address.port().to_le_bytes());
    }
    roster
}

/// The addresses of ranks 1 and up. One that rank 0 saw on its loopback is on rank 0's `host`.
pub(crate) fn decode_roster(roster: &[u8], host: IpAddr) -> Vec<SocketAddr> {
    let entry = |&[ref ip @ .., low, high]: &[u8; ROSTER_ENTRY]| {
        let ip = Ipv6Addr::from(*ip).to_canonical();
        SocketAddr::new(
            if ip.is_loopback() { host } else { ip },
            u16::from_le_bytes([low, high]),
        )
    };
    roster.as_chunks().0.iter().map(entry).collect()
}
