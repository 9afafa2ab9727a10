//! The listening socket, and who gets past it.

use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, Type};

use crate::error::{Error, Result};
use crate::fork::NotInherited;
use crate::handshake::{self, Hello, Purpose, Rebuff};
use crate::line::{self, Line};
use crate::room::{Room, State};

/// Handshakes that may be under way at once, beyond one for each rank. Past that the oldest is
/// dropped, so that silent connections can neither pile up nor keep a rank out.
const SPARE_HANDSHAKES: usize = 64;
/// Streams from one rank that nobody has accepted yet.
const MAX_STREAMS: usize = 4096;
const REFUSALS_KEPT: usize = 4;
/// How long to stand back when `accept` fails, as it does when descriptors run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub(crate) struct Door {
    listener: Arc<NotInherited<TcpListener>>,
    pub(crate) port: u16,
}

impl Door {
    /// Listens on the first of `ports` that is free.
    pub(crate) fn open(room: &Arc<Room>, ports: &[u16]) -> Result<Self> {
        let mut last = io::Error::from(io::ErrorKind::AddrInUse);
        for &port in ports {
            match bind(room.me.listen, port).and_then(|listener| Self::attend(room, listener)) {
                Ok(door) => return Ok(door),
                Err(error) => last = error,
            }
        }
        let (rank, ports) = (room.me.rank, describe_ports(ports));
        Err(Error::system(
            format_args!("listen for rank {rank} on {ports}"),
            last,
        ))
    }

    fn attend(room: &Arc<Room>, listener: TcpListener) -> io::Result<Self> {
        let port = listener.local_addr()?.port();
        let listener = Arc::new(NotInherited::new(listener));
        let ours = Arc::clone(&listener);
        room.spawn(&mut room.lock(), move |room| accept_all(room, &ours))?;
        Ok(Self { listener, port })
    }

    /// Wakes the thread in `accept`, which then sees that this rank is leaving.
    pub(crate) fn shut(&self) {
        let _ = SockRef::from(&**self.listener).shutdown(Shutdown::Both);
    }
}

pub(crate) fn describe_ports(ports: &[u16]) -> String {
    match ports {
        [first, .., last] => format!("ports {first} to {last}"),
        [0] | [] => "any port".to_owned(),
        [port] => format!("port {port}"),
    }
}

fn bind(address: Option<IpAddr>, port: u16) -> io::Result<TcpListener> {
    let on = |ip: IpAddr| {
        let address = SocketAddr::new(ip, port);
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        if ip.is_ipv6() && ip.is_unspecified() {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())?;
        socket.listen(i32::MAX)?;
        io::Result::Ok(socket.into())
    };
    match address {
        Some(ip) => on(ip),
        None => on(Ipv6Addr::UNSPECIFIED.into()).or_else(|error| match error.kind() {
            io::ErrorKind::AddrInUse => Err(error),
            _ => on(Ipv4Addr::UNSPECIFIED.into()),
        }),
    }
}

fn accept_all(room: &Arc<Room>, listener: &TcpListener) {
    for number in 0.. {
        let accepted = listener
            .accept()
            .and_then(|(stream, from)| Ok((stream.try_clone()?, stream, from)));
        let mut state = room.lock();
        if state.leaving {
            return;
        }
        let (handle, stream, from) = match accepted {
            Ok(accepted) => accepted,
            Err(error) => {
                drop(state);
                note_refusal(
                    room,
                    format!("rank {} cannot take calls: {error}", room.me.rank),
                );
                thread::sleep(ACCEPT_PAUSE);
                continue;
            }
        };
        if state.strangers.len() >= room.me.size + SPARE_HANDSHAKES
            && let Some((_, oldest)) = state.strangers.pop_first()
        {
            let _ = oldest.shutdown(Shutdown::Both);
        }
        let from = from.ip().to_canonical();
        if room
            .spawn(&mut state, move |room| greet(room, stream, from, number))
            .is_ok()
        {
            state.strangers.insert(number, handle);
        }
    }
}

fn greet(room: &Arc<Room>, mut stream: TcpStream, from: IpAddr, number: u64) {
    let _ = stream.set_nodelay(true);
    let _ = stream.set_read_timeout(Some(room.me.link_timeout.max(Duration::from_secs(1))));
    let admitted = handshake::examine(&mut stream, &room.me).and_then(|(hello, proof)| {
        room.lock().strangers.remove(&number);
        admit(room, stream.try_clone()?, from, &hello, &proof)
    });
    match admitted {
        Ok(line) => {
            drop(stream);
            if let Some(line) = line {
                line.listen(room);
            }
        }
        Err(rebuff) => {
            if let Rebuff::Refused(reason) = &rebuff {
                note_refusal(room, format!("a caller from {from} was refused: {reason}"));
            }
            let _ = handshake::write_reply(&mut stream, Err(&rebuff));
            // Closing with part of its hello unread would reset the connection under the reply.
            if room.lock().strangers.contains_key(&number) && !matches!(rebuff, Rebuff::Io(_)) {
                let _ = stream.shutdown(Shutdown::Write);
                let _ = io::copy(&mut (&stream).take(4096), &mut io::sink());
            }
            room.lock().strangers.remove(&number);
        }
    }
}

fn admit(
    room: &Room,
    mut stream: TcpStream,
    from: IpAddr,
    hello: &Hello,
    proof: &[u8],
) -> std::result::Result<Option<Arc<Line>>, Rebuff> {
    stream.set_read_timeout(None)?;
    let rank = hello.from;
    if let Purpose::Stream(label) = hello.purpose {
        if room.lock().peers[rank].streams.len() >= MAX_STREAMS {
            return Err(Rebuff::Refused(format!(
                "rank {rank} has opened more than {MAX_STREAMS} unused streams"
            )));
        }
        line::keep_alive(&stream, room.me.link_timeout)?;
        // In one go: once it has the reply, the caller may write all it has and leave the job.
        return room.update(|state| {
            handshake::write_reply(&mut stream, Ok(proof))?;
            state.peers[rank].streams.insert(label, stream);
            Ok(None)
        });
    }
    let line = Line::new(stream, rank, room.me.link_timeout)?;
    // The line is known before the caller hears that it is admitted, so that a goodbye cannot
    // miss it; and no frame gets ahead of that reply.
    let held = line.outbox.hold();
    room.update(|state| {
        if state.leaving {
            return Err(Rebuff::Leaving);
        }
        if let Purpose::Join(port) = hello.purpose {
            seat(room, state, rank, SocketAddr::new(from, port))?;
        } else if state.peers[rank].lines.len() >= 4 {
            return Err(Rebuff::Refused(format!("rank {rank} is connected already")));
        }
        state.peers[rank].lines.push(Arc::clone(&line));
        Ok(())
    })?;
    let _ = handshake::write_reply(&mut &*line.outbox.stream, Ok(proof));
    drop(held);
    Ok(Some(line))
}

fn seat(
    room: &Room,
    state: &mut State,
    rank: usize,
    address: SocketAddr,
) -> std::result::Result<(), Rebuff> {
    if room.me.rank != 0 {
        return Err(Rebuff::OtherJob);
    }
    if let Some(first) = state.peers[rank].address {
        return Err(Rebuff::Refused(format!(
            "rank {rank} has already joined, from {}",
            first.ip()
        )));
    }
    state.peers[rank].address = Some(address);
    Ok(())
}

fn note_refusal(room: &Room, refusal: String) {
    let refusals = &mut room.lock().refusals;
    if !refusals.contains(&refusal) {
        tracing::warn!("{refusal}");
        refusals.truncate(REFUSALS_KEPT - 1);
        refusals.push_front(refusal);
    }
}
