//! From a lone process to a job in which everyone knows where everyone listens.

use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use opweave_exec_error::{Error, ErrorKind, Result};

use crate::dial;
use crate::frame::Frame;
use crate::handshake::{Failure, Purpose};
use crate::listener::describe_ports;
use crate::shared::{Peer, Shared, State, cannot, has_left};
use crate::torchrun::Store;
use crate::wire::new_token;

/// The pause between rounds of calls to rank 0 grows from the first to the second.
const RETRY_PAUSES: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(200));
/// How long a port may keep a caller waiting before the next one is tried.
const CALL_TIMEOUT: Duration = Duration::from_secs(2);
/// How often a wait asks whether it has been interrupted.
const INTERRUPT_EVERY: Duration = Duration::from_millis(50);

/// Waits until all ranks have come. This one listens on `my_port`.
pub(crate) fn join(
    shared: &Arc<Shared>,
    my_port: u16,
    interrupted: &dyn Fn() -> bool,
) -> Result<()> {
    let (rank, ranks, start) = (shared.me.rank, shared.me.size, Instant::now());
    let joining = Joining {
        shared,
        interrupted,
        start,
    };
    match rank {
        0 => joining.lead()?,
        _ => joining.follow(my_port)?,
    }
    tracing::debug!(rank, ranks, took = ?start.elapsed(), "all ranks have met");
    Ok(())
}

struct Joining<'a> {
    shared: &'a Arc<Shared>,
    interrupted: &'a dyn Fn() -> bool,
    start: Instant,
}

impl Joining<'_> {
    /// Rank 0's part: waits for everyone, then sends their addresses.
    fn lead(&self) -> Result<()> {
        let all_here = |state: &State| state.peers[1..].iter().all(|peer| peer.address.is_some());
        if !self.wait_until(all_here)? {
            return Err(self.shared.abort(self.too_late(&self.shared.missing())));
        }
        // Before any rank can go on to join another job through it.
        let _ = self.shared.me.store.as_ref().map(Store::forget_token);
        let me = &self.shared.me;
        if me.token.is_empty() {
            let token = new_token().map_err(|error| cannot("make a token", error))?;
            me.drawn.get_or_init(|| token);
        }
        let (addresses, connections) = self.shared.update(|state| {
            state.met = true;
            let addresses = state.peers.iter().filter_map(|peer| peer.address);
            (Frame::Addresses(addresses.collect()), state.connections())
        });
        for connection in connections {
            if let Some(token) = me.drawn.get() {
                connection.send(&Frame::Token(token.clone()));
            }
            connection.send(&addresses);
            connection.flush();
        }
        Ok(())
    }

    /// Any other rank's part: calls rank 0 until it answers, then waits for the addresses.
    fn follow(&self, my_port: u16) -> Result<()> {
        let shared = self.shared;
        let (address, stream) = self.find_rank_0(my_port)?;
        shared.lock().peers[0].address = Some(address);
        let rank_0 = dial::adopt(shared, stream, 0)?;
        if self.wait_until(|state| state.met)? {
            return Ok(());
        }
        let missing = shared.request(&rank_0, Frame::WhoIsMissing)(CALL_TIMEOUT);
        if shared.lock().met {
            return Ok(());
        }
        let missing = missing.unwrap_or_else(|| b"rank 0 has stopped answering".to_vec());
        Err(shared.abort(self.too_late(&String::from_utf8_lossy(&missing))))
    }

    fn find_rank_0(&self, my_port: u16) -> Result<(SocketAddr, TcpStream)> {
        let me = &self.shared.me;
        let (host, ports, mut pause) = (&me.host, describe_ports(&me.ports), RETRY_PAUSES.0);
        loop {
            let obstacle = match self.try_each_address(my_port)? {
                Ok(found) => return Ok(found),
                Err(obstacle) => format!("rank 0 is missing from {host}, {ports}: {obstacle}"),
            };
            if self.time_left().is_zero() {
                return Err(self.too_late(&obstacle));
            }
            tracing::debug!(rank = me.rank, ?pause, "{obstacle}; trying again");
            thread::sleep(pause.min(self.time_left()));
            pause = (pause + pause / 4).min(RETRY_PAUSES.1);
        }
    }

    /// Tries each address and port once. The inner error says what stood in the way this time.
    fn try_each_address(&self, my_port: u16) -> Result<Result<(SocketAddr, TcpStream), String>> {
        let me = &self.shared.me;
        self.check_interrupt()?;
        // Looked up afresh each time: a cluster's DNS learns of rank 0 only once it runs.
        let hosts: Vec<_> = match (me.host.as_str(), 0).to_socket_addrs() {
            Ok(hosts) => hosts.collect(),
            Err(error) => return Ok(Err(format!("its name does not resolve ({error})"))),
        };
        let (mut obstacle, mut refusal) = (None, None);
        let on_each_host = |&port| hosts.iter().map(move |&host| (port, host));
        for (port, mut address) in me.ports.iter().flat_map(on_each_host) {
            self.check_interrupt()?;
            if obstacle.is_some() && self.time_left().is_zero() {
                break;
            }
            address.set_port(port);
            match dial::connect(me, address, 0, Purpose::Join(my_port), CALL_TIMEOUT) {
                Ok(stream) => return Ok(Ok((address, stream))),
                Err(Failure::Refused(reason)) => refusal = Some((address, reason)),
                Err(Failure::OtherJob) => {
                    obstacle = Some(format!("another job listens on port {port}"))
                }
                Err(Failure::Leaving) => obstacle = Some("it has given up".to_owned()),
                Err(Failure::Io(error)) => obstacle = obstacle.or(Some(error.to_string())),
            }
        }
        if let Some((address, reason)) = refusal {
            let message = format_args!("rank 0 at {address} refused this process: {reason}");
            return Err(Error::new(ErrorKind::Join, message));
        }
        Ok(Err(obstacle.unwrap_or("its name has no address".into())))
    }

    /// Whether `done` came true in time.
    fn wait_until(&self, done: impl Fn(&State) -> bool) -> Result<bool> {
        let find = |state: &mut State| match state.peers.iter().position(Peer::has_left) {
            _ if done(state) => Some(Ok(())),
            left => left.map(|rank| Err(has_left(rank))),
        };
        loop {
            let left = self.time_left();
            match self.shared.wait(left.min(INTERRUPT_EVERY), find) {
                Ok(Some(())) => return Ok(true),
                Ok(None) if left.is_zero() => return Ok(false),
                Ok(None) => self.check_interrupt()?,
                Err(error) => return Err(self.shared.abort(error)),
            }
        }
    }

    fn check_interrupt(&self) -> Result<()> {
        if (self.interrupted)() {
            let message = "interrupted while waiting for the other ranks";
            return Err(Error::new(ErrorKind::Interrupted, message));
        }
        Ok(())
    }

    fn time_left(&self) -> Duration {
        let timeout = self.shared.me.join_timeout;
        timeout.saturating_sub(self.start.elapsed())
    }

    fn too_late(&self, missing: &str) -> Error {
        let me = &self.shared.me;
        let (size, timeout) = (me.size, humantime::format_duration(me.join_timeout));
        let message = format_args!("the {size} ranks did not meet within {timeout}: {missing}");
        Error::new(ErrorKind::Join, message)
            .with_hint("OPWEAVE_JOIN_TIMEOUT sets how long they wait")
    }
}
