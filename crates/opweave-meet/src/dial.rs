//! Opening a connection to another rank.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use opweave_exec_error::Result;

use crate::connection::{self, Connection};
use crate::handshake::{self, Failure, Purpose};
use crate::reader;
use crate::settings::Settings;
use crate::shared::{Shared, cannot};

/// Connects to rank `to` at `address`, and shakes hands.
pub(crate) fn connect(
    me: &Settings,
    address: SocketAddr,
    to: usize,
    purpose: Purpose,
    timeout: Duration,
) -> Result<TcpStream, Failure> {
    let (start, timeout) = (Instant::now(), timeout.max(Duration::from_millis(1)));
    let attempt = || {
        let mut stream = TcpStream::connect_timeout(&address, timeout)?;
        // A call to a closed ephemeral port of this host can be given that very port, and answer itself.
        if stream.local_addr()? == address {
            return Err(io::Error::from(io::ErrorKind::ConnectionRefused).into());
        }
        stream.set_nodelay(true)?;
        if let Purpose::Stream(_) = purpose {
            connection::keep_alive(&stream, me.link_timeout)?;
        }
        stream.set_read_timeout(Some(timeout))?;
        // Hanging up on a listener that may just have admitted this rank would look like its death.
        let challenged =
            |stream: &mut TcpStream| stream.set_read_timeout(Some(timeout.max(me.link_timeout)));
        handshake::initiate(&mut stream, me, to, purpose, challenged)?;
        stream.set_read_timeout(None)?;
        Ok(stream)
    };
    let (outcome, rank, took) = (attempt(), me.rank, start.elapsed());
    match &outcome {
        Ok(_) => tracing::debug!(rank, to, %address, ?purpose, ?took, "connected"),
        Err(why) => tracing::debug!(rank, to, %address, ?purpose, ?took, %why, "not connected"),
    }
    outcome
}

/// Keeps a control connection that this rank opened, and starts its reader.
pub(crate) fn adopt(
    shared: &Arc<Shared>,
    stream: TcpStream,
    peer: usize,
) -> Result<Arc<Connection>> {
    let adopted = Connection::new(stream, peer, shared.me.link_timeout).and_then(|connection| {
        shared.update(|state| {
            let ours = Arc::clone(&connection);
            shared.spawn(state, move |shared| reader::read(shared, &ours))?;
            let connections = &mut state.peers[peer].connections;
            connections.push(connection);
            Ok(Arc::clone(&connections[0]))
        })
    });
    adopted.map_err(|error| cannot(format_args!("keep a connection to rank {peer}"), error))
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::thread;

    use super::*;
    use crate::Meeting;

    #[test]
    fn a_job_without_a_token_admits_no_stranger_once_it_has_met() {
        let free = TcpListener::bind("127.0.0.1:0").and_then(|it| it.local_addr());
        let (address, ages) = (free.unwrap(), Duration::from_secs(120));
        let settings = |rank| Settings {
            rank,
            ports: vec![address.port()],
            ..Settings::loopback(3, String::new()).unwrap()
        };
        let joining = [0, 1, 2].map(settings);
        let joining = joining.map(|it| thread::spawn(|| Meeting::join(it, &|| false)));
        let ranks = joining.map(|it| it.join().unwrap().unwrap());
        ranks[1].connect(2, 7).unwrap();
        assert!(ranks[2].accept(1, 7, ages).unwrap().is_some());

        let stranger = settings(1);
        stranger.drawn.set(String::new()).unwrap();
        for purpose in [Purpose::Join(1), Purpose::Control, Purpose::Stream(7)] {
            let called = connect(&stranger, address, 0, purpose, ages);
            assert!(matches!(called, Err(Failure::Refused(_))), "{called:?}");
        }
    }
}
