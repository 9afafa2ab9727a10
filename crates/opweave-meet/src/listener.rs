//! The listening socket, and which callers are admitted.

use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use opweave_exec_error::Result;
use socket2::{Domain, SockRef, Socket, Type};

use crate::connection::{self, Connection};
use crate::fork::NotInherited;
use crate::handshake::{self, Failure, Hello, Purpose};
use crate::reader;
use crate::shared::{Shared, State, cannot};

/// Handshakes that may be under way at once, beyond one for each rank. Past that the oldest is
/// dropped, so that silent connections can neither pile up nor keep a rank out.
const SPARE_HANDSHAKES: usize = 64;
/// Streams from one rank that nobody has accepted yet.
const MAX_STREAMS: usize = 4096;
const REFUSALS_KEPT: usize = 4;
/// How long to stand back when `accept` fails, as it does when descriptors run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub(crate) struct Listener {
    listener: Arc<NotInherited<TcpListener>>,
    pub(crate) port: u16,
}

impl Listener {
    /// Listens on the first of `ports` that is free.
    pub(crate) fn open(shared: &Arc<Shared>, ports: &[u16]) -> Result<Self> {
        let mut last = io::Error::from(io::ErrorKind::AddrInUse);
        for &port in ports {
            match bind(shared.me.listen, port).and_then(|listener| Self::start(shared, listener)) {
                Ok(listener) => return Ok(listener),
                Err(error) => last = error,
            }
        }
        let (rank, ports) = (shared.me.rank, describe_ports(ports));
        Err(cannot(format!("listen for rank {rank} on {ports}"), last))
    }

    fn start(shared: &Arc<Shared>, listener: TcpListener) -> io::Result<Self> {
        let address = listener.local_addr()?;
        tracing::debug!(rank = shared.me.rank, %address, "listening");
        let port = address.port();
        let listener = Arc::new(NotInherited::new(listener));
        let ours = Arc::clone(&listener);
        shared.spawn(&mut shared.lock(), move |shared| accept_all(shared, &ours))?;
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

fn accept_all(shared: &Arc<Shared>, listener: &TcpListener) {
    for number in 0.. {
        let accepted = listener
            .accept()
            .and_then(|(stream, from)| Ok((stream.try_clone()?, stream, from)));
        let mut state = shared.lock();
        if state.leaving {
            return;
        }
        let (handle, stream, from) = match accepted {
            Ok(accepted) => accepted,
            Err(error) => {
                drop(state);
                let rank = shared.me.rank;
                note_refusal(shared, format!("rank {rank} cannot take calls: {error}"));
                thread::sleep(ACCEPT_PAUSE);
                continue;
            }
        };
        if state.handshakes.len() >= shared.me.size + SPARE_HANDSHAKES
            && let Some((_, oldest)) = state.handshakes.pop_first()
        {
            let _ = oldest.shutdown(Shutdown::Both);
        }
        let from = from.ip().to_canonical();
        let serve = move |shared: &Arc<Shared>| serve(shared, stream, from, number);
        if shared.spawn(&mut state, serve).is_ok() {
            state.handshakes.insert(number, handle);
        }
    }
}

/// Shakes hands with a caller, and then reads its connection if that is for control.
fn serve(shared: &Arc<Shared>, mut stream: TcpStream, from: IpAddr, number: u64) {
    let _ = stream.set_nodelay(true);
    let _ = stream.set_read_timeout(Some(shared.me.link_timeout.max(Duration::from_secs(1))));
    let rank = shared.me.rank;
    let has_met = |state: &mut State| state.met.then_some(Ok(()));
    let await_token = || drop(shared.wait(shared.me.link_timeout, has_met));
    let verified = handshake::verify(&mut stream, &shared.me, await_token);
    let admitted = verified.and_then(|(hello, proof)| {
        shared.lock().handshakes.remove(&number);
        let connection = admit(shared, stream.try_clone()?, from, &hello, &proof)?;
        tracing::debug!(rank, peer = hello.from, %from, purpose = ?hello.purpose, "admitted");
        Ok(connection)
    });
    match admitted {
        Ok(connection) => {
            drop(stream);
            if let Some(connection) = connection {
                reader::read(shared, &connection);
            }
        }
        Err(failure) => {
            tracing::debug!(rank, %from, why = %failure, "not admitted");
            if let Failure::Refused(reason) = &failure {
                note_refusal(
                    shared,
                    format!("a caller from {from} was refused: {reason}"),
                );
            }
            let _ = handshake::write_reply(&mut stream, Err(&failure));
            // Closing with part of its hello unread would reset the connection under the reply.
            if shared.lock().handshakes.contains_key(&number) && !matches!(failure, Failure::Io(_))
            {
                let _ = stream.shutdown(Shutdown::Write);
                let _ = io::copy(&mut (&stream).take(4096), &mut io::sink());
            }
            shared.lock().handshakes.remove(&number);
        }
    }
}

fn admit(
    shared: &Shared,
    mut stream: TcpStream,
    from: IpAddr,
    hello: &Hello,
    proof: &[u8],
) -> Result<Option<Arc<Connection>>, Failure> {
    stream.set_read_timeout(None)?;
    let rank = hello.from;
    if let Purpose::Stream(label) = hello.purpose {
        if shared.lock().peers[rank].streams.len() >= MAX_STREAMS {
            return Err(Failure::Refused(format!(
                "rank {rank} has opened more than {MAX_STREAMS} unused streams"
            )));
        }
        connection::keep_alive(&stream, shared.me.link_timeout)?;
        // In one go: once it has the reply, the caller may write all it has and leave the job.
        return shared.update(|state| {
            handshake::write_reply(&mut stream, Ok(proof))?;
            state.peers[rank].streams.insert(label, stream);
            Ok(None)
        });
    }
    let connection = Connection::new(stream, rank, shared.me.link_timeout)?;
    // The connection is known before the caller hears that it is admitted, so that a goodbye cannot
    // miss it; and no frame gets ahead of that reply.
    let held = connection.backlog();
    shared.update(|state| {
        if state.leaving {
            return Err(Failure::Leaving);
        }
        let peer = &mut state.peers[rank];
        let refused = |why: &str| Err(Failure::Refused(format!("rank {rank} {why}")));
        match (hello.purpose, peer.address) {
            (Purpose::Join(_), _) if shared.me.rank != 0 => return Err(Failure::OtherJob),
            (Purpose::Join(_), Some(first)) => {
                return refused(&format!("has already joined, from {}", first.ip()));
            }
            (Purpose::Join(port), None) => peer.address = Some(SocketAddr::new(from, port)),
            _ if peer.connections.len() >= 4 => return refused("is connected already"),
            _ => {}
        }
        peer.connections.push(Arc::clone(&connection));
        Ok(())
    })?;
    let _ = handshake::write_reply(&mut &*connection.stream, Ok(proof));
    drop(held);
    Ok(Some(connection))
}

fn note_refusal(shared: &Shared, refusal: String) {
    let refusals = &mut shared.lock().refusals;
    if !refusals.contains(&refusal) {
        tracing::warn!("{refusal}");
        refusals.truncate(REFUSALS_KEPT - 1);
        refusals.push_front(refusal);
    }
}
