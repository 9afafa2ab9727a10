//! The connections of one communicator: a Unix socket for each member and direction.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use std::{env, thread};

use crate::{Fault, require};

const POLL: Duration = Duration::from_millis(2);

/// An `ncclResult_t`, and the warning that goes with it.
pub(crate) type Failure = (u32, &'static str);
pub(crate) const PEER_GONE: Failure = (6, "a peer has closed its connection");
pub(crate) const NO_MEMORY: Failure = (1, "Cuda failure 2 'out of memory'");
const DUPLICATE: Failure = (5, "Duplicate GPU detected");
const DUPLICATE_SINCE_2_30: Failure = (5, "Multiple Ranks are using the same GPU/Partition");

#[derive(Default)]
pub(crate) struct Wire {
    /// For sending and for receiving, each by member.
    sockets: OnceLock<[Vec<UnixStream>; 2]>,
    aborted: AtomicBool,
    /// What `ncclCommGetAsyncError` will report.
    pub(crate) failure: OnceLock<Failure>,
}

impl Wire {
    /// Waits for all members.
    pub(crate) fn connect(
        &self,
        id: &str,
        me: usize,
        members: usize,
        gpu: usize,
    ) -> Result<(), Failure> {
        let address =
            |member: usize| SocketAddr::from_abstract_name(format!("{id}-{member}")).unwrap();
        let listener = UnixListener::bind_addr(&address(me));
        require(listener.is_ok(), "each member has a position of its own");
        let listener = listener.unwrap();
        listener.set_nonblocking(true).unwrap();
        let place = format!(
            "{members} members, GPU {gpu} of {}",
            env::var("NCCL_HOSTID").unwrap_or_default()
        );

        let mut outgoing = Vec::new();
        for member in 0..members {
            let socket = self.retry(|| UnixStream::connect_addr(&address(member)))?;
            say(&socket, &format!("{me}:{place}")).map_err(|_| PEER_GONE)?;
            outgoing.push(socket);
        }
        let mut incoming = Vec::new();
        for _ in 0..members {
            let (socket, _) = self.retry(|| listener.accept())?;
            let hello = hear(&socket).map_err(|_| PEER_GONE)?;
            let (member, theirs) = hello.split_once(':').unwrap();
            require(
                theirs.starts_with(&format!("{members} ")),
                "all members agree on their number",
            );
            incoming.push((member.parse::<usize>().unwrap(), theirs == place, socket));
        }
        if incoming
            .iter()
            .any(|&(member, same_place, _)| member != me && same_place)
        {
            return Err(match Fault::OtherNccl.is_on() {
                true => DUPLICATE_SINCE_2_30,
                false => DUPLICATE,
            });
        }
        incoming.sort_by_key(|&(member, ..)| member);
        self.sockets.get_or_init(|| {
            [
                outgoing,
                incoming.into_iter().map(|(.., socket)| socket).collect(),
            ]
        });
        Ok(())
    }

    /// Waits until `to` makes its next receive, which must be for `what`.
    pub(crate) fn send(&self, to: usize, what: &str, bytes: &[u8]) -> io::Result<()> {
        let mut socket = &self.sockets.get().unwrap()[0][to];
        let theirs = hear(socket)?;
        require(
            theirs == what,
            format_args!(
                "calls match in order, but this member has {what} and member {to} has {theirs}"
            ),
        );
        socket.write_all(bytes)
    }

    pub(crate) fn receive(&self, from: usize, what: &str, len: usize) -> io::Result<Vec<u8>> {
        let (mut socket, mut bytes) = (&self.sockets.get().unwrap()[1][from], vec![0; len]);
        say(socket, what)?;
        socket.read_exact(&mut bytes).map(|()| bytes)
    }

    /// Waits until all other members have closed too, or are gone.
    pub(crate) fn close(&self) {
        let [outgoing, incoming] = self.sockets.get().unwrap();
        outgoing
            .iter()
            .for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
        incoming
            .iter()
            .for_each(|mut socket| drop(socket.read(&mut [0])));
    }

    pub(crate) fn abort(&self) {
        self.aborted.store(true, SeqCst);
        self.sockets
            .get()
            .into_iter()
            .flatten()
            .flatten()
            .for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }

    pub(crate) fn wait_for_abort(&self) {
        while !self.aborted.load(SeqCst) {
            thread::sleep(POLL);
        }
    }

    fn retry<T>(&self, attempt: impl Fn() -> io::Result<T>) -> Result<T, Failure> {
        while !self.aborted.load(SeqCst) {
            match attempt() {
                Ok(done) => return Ok(done),
                Err(_) => thread::sleep(POLL),
            }
        }
        Err(PEER_GONE)
    }
}

fn say(mut socket: &UnixStream, text: &str) -> io::Result<()> {
    socket.write_all(&[&[text.len() as u8], text.as_bytes()].concat())
}

fn hear(mut socket: &UnixStream) -> io::Result<String> {
    let mut len = [0];
    socket.read_exact(&mut len)?;
    let mut text = vec![0; len[0].into()];
    socket.read_exact(&mut text)?;
    Ok(String::from_utf8(text).unwrap())
}
