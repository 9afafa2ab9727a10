//! The thread that reads a control connection.

use std::io::{self, BufReader};
use std::net::SocketAddr;
use std::sync::Arc;

use opweave_exec_error::{Error, ErrorKind};
use serde_bytes::ByteBuf;

use crate::connection::Connection;
use crate::frame::Frame;
use crate::shared::Shared;
use crate::wire::invalid;

/// A rank that asks on and on without reading gets no more responses than this.
const MAX_UNSENT: usize = 64;

/// Reads until the connection ends, and aborts the job if it ends without a goodbye.
pub(crate) fn read(shared: &Shared, connection: &Arc<Connection>) {
    let outcome = read_frames(shared, connection);
    let said_goodbye = outcome.is_ok();
    if let Err(cause) = outcome
        && !shared.lock().leaving
    {
        shared.abort(lost(shared, connection, cause).at_rank(connection.peer));
    }
    shared.update(|state| {
        let peer = &mut state.peers[connection.peer];
        peer.connections
            .retain(|other| !Arc::ptr_eq(other, connection));
        peer.said_goodbye |= said_goodbye;
    });
}

fn read_frames(shared: &Shared, connection: &Arc<Connection>) -> io::Result<()> {
    let mut stream = BufReader::with_capacity(1024, &*connection.stream);
    let respond = |id, body: Vec<u8>| {
        if connection.unsent() < MAX_UNSENT {
            connection.send(&Frame::Response(id, ByteBuf::from(body)));
        }
    };
    loop {
        match Frame::read(&mut stream)? {
            Frame::Goodbye => return Ok(()),
            Frame::Token(token) if connection.peer == 0 => drop(shared.me.drawn.set(token)),
            Frame::Token(_) => return Err(invalid("it sent a token")),
            Frame::Addresses(addresses) => take_addresses(shared, connection, addresses)?,
            Frame::Message(topic, body) => {
                shared.update(|state| state.peers[connection.peer].put(topic, body.into_vec()))?
            }
            Frame::WhoIsMissing(id) => respond(id, shared.missing().into_bytes()),
            Frame::Request(id, body) => respond(id, shared.respond(&body).unwrap_or_default()),
            Frame::Response(id, body) => shared.update(|state| {
                if let Some(response) = state.responses.get_mut(&id) {
                    *response = Some(body.into_vec());
                }
            }),
            Frame::Abort(cause) => drop(shared.abort(cause.with_kind(ErrorKind::Lost))),
        }
    }
}

fn take_addresses(
    shared: &Shared,
    from: &Connection,
    addresses: Vec<SocketAddr>,
) -> io::Result<()> {
    if from.peer != 0 || addresses.len() + 1 != shared.me.size {
        return Err(invalid("it sent addresses that do not fit the job"));
    }
    shared.update(|state| {
        for (peer, mut address) in state.peers.iter_mut().skip(1).zip(addresses) {
            // A rank that rank 0 saw on its loopback is on rank 0's host.
            if address.ip().is_loopback() {
                address.set_ip(from.peer_ip);
            }
            peer.address = Some(address);
        }
        state.met = true;
    });
    Ok(())
}

fn lost(shared: &Shared, connection: &Connection, cause: io::Error) -> Error {
    use io::ErrorKind::*;
    let (peer, me) = (connection.peer, shared.me.rank);
    match cause.kind() {
        UnexpectedEof | ConnectionReset | BrokenPipe => Error::lost(format_args!(
            "rank {peer} was lost: its process ended without leaving the job"
        )),
        TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown => Error::lost(format_args!(
            "rank {peer} was lost: its link to rank {me} has been silent for {}, so the link or \
             the host at {} is down",
            humantime::format_duration(shared.me.link_timeout),
            connection.peer_ip,
        )),
        _ => Error::caused_by(ErrorKind::Lost, cause)
            .context(format_args!("rank {peer} was lost to rank {me}")),
    }
}
