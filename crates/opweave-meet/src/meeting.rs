//! A rank's place in a job.

use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io, mem, thread};

use opweave_exec_error::{BoxError, Error, ErrorKind, Result};
use parking_lot::Mutex;

use crate::connection::Connection;
use crate::fork::OwnerProcess;
use crate::frame::{Frame, MAX_BODY};
use crate::handshake::{Failure, Purpose};
use crate::listener::Listener;
use crate::settings::Settings;
use crate::shared::{Peer, Shared, cannot, has_left};
use crate::wire::new_token;
use crate::{dial, join};

/// How long a broken connection waits for an abort that would explain it.
const GRACE: Duration = Duration::from_millis(500);

/// A rank's place in a job. Dropping it leaves the job in good order.
pub struct Meeting {
    shared: Arc<Shared>,
    listener: Option<Listener>,
    /// Keeps two threads from both opening a control connection to one rank.
    dialing: Mutex<()>,
    process: OwnerProcess,
}

impl Meeting {
    /// Waits until all ranks have come. Gives up once `interrupted`, which is asked several times
    /// a second, says so.
    pub fn join(mut settings: Settings, interrupted: &dyn Fn() -> bool) -> Result<Self> {
        if let Some(store) = &settings.store {
            // Without it the job is as open as under any other launcher, and says so.
            let token = store
                .token()
                .inspect_err(|why| tracing::debug!("torchrun's store: {why}"));
            settings.token = token.unwrap_or_default();
        }
        let meeting = Self::open(settings)?;
        join::join(&meeting.shared, meeting.port(), interrupted)?;
        if let Some(warning) = meeting.warning() {
            tracing::warn!("{warning}");
        }
        Ok(meeting)
    }

    /// All ranks of a job within this process, in order. A single rank opens no socket.
    pub fn on_loopback(size: usize) -> Result<Vec<Self>> {
        let token = new_token().map_err(|error| cannot("make a token", error))?;
        let mut settings = Settings::loopback(size, token)?;
        let mut ranks = vec![Self::open(settings.clone())?];
        settings.ports = vec![ranks[0].port()];
        for rank in 1..size {
            settings.rank = rank;
            ranks.push(Self::open(settings.clone())?);
        }
        let join = |rank: &Self| join::join(&rank.shared, rank.port(), &|| false);
        let failed = |cause: BoxError| ranks[0].shared.abort(cannot("start a rank", cause));
        thread::scope(|scope| {
            let start = |rank| thread::Builder::new().spawn_scoped(scope, move || join(rank));
            let others: io::Result<Vec<_>> = ranks[1..].iter().map(start).collect();
            let mut others = others.map_err(|error| failed(error.into()))?.into_iter();
            join(&ranks[0])?;
            others.try_for_each(|other| other.join().map_err(|_| failed("it panicked".into()))?)
        })?;
        Ok(ranks)
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.shared.me.rank
    }

    /// How many ranks the job has.
    pub fn size(&self) -> usize {
        self.shared.me.size
    }

    /// What the user should be told about how this job is set up, if anything.
    pub fn warning(&self) -> Option<&'static str> {
        let me = &self.shared.me;
        let exposed = self.listener.is_some() && !me.listen.is_some_and(|ip| ip.is_loopback());
        (exposed && me.token.is_empty()).then_some(
            "OPWEAVE_JOB_TOKEN is not set, so anyone who can reach this host may join the job while it starts",
        )
    }

    /// Fails once the job is over, and in a forked child. Until then it costs two atomic loads.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.check_process()?;
        self.shared.aborted.get().cloned().map_or(Ok(()), Err)
    }

    /// Fails in a forked child, which shares the rank's memory but must not speak for it.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        #[cold]
        fn forked() -> Error {
            Error::usage("this process was forked from a rank, and cannot use that rank's job")
        }
        self.process.is_current().then_some(()).ok_or_else(forked)
    }

    /// Ends the job on every rank with `cause`, blaming `rank`. Returns the first cause, which
    /// is another if the job was over already.
    pub fn abort(&self, rank: usize, cause: Error) -> Error {
        if let Err(forked) = self.check_process() {
            return forked;
        }
        let cause = cause.with_kind(ErrorKind::Lost).at_rank(rank);
        self.shared.abort(cause)
    }

    /// Like [`abort`](Self::abort), for a broken connection. That is often fallout, so the news
    /// of the real cause is given a moment to arrive.
    pub fn abort_after_grace(&self, rank: usize, cause: Error) -> Error {
        let _ = self.shared.wait::<()>(GRACE, |_| None);
        self.abort(rank, cause)
    }

    /// Puts `message` in the inbox of rank `to`, without waiting for it to be received.
    /// Messages from one rank under one topic keep their order.
    pub fn send(&self, to: usize, topic: u64, message: &[u8]) -> Result<()> {
        if message.len() > MAX_BODY {
            return Err(Error::usage(format_args!(
                "{} bytes of set-up data or recorded times are past the limit of {} MiB",
                message.len(),
                MAX_BODY >> 20
            )));
        }
        let connection = self.connection(to, self.shared.me.link_timeout);
        let connection = connection.map_err(|failure| self.explain(to, failure))?;
        connection.send(&Frame::Message(topic, message.to_vec().into()));
        connection.flush();
        Ok(())
    }

    /// The next message from rank `from` under `topic`, or `None` after `timeout`.
    pub fn receive(&self, from: usize, topic: u64, timeout: Duration) -> Result<Option<Vec<u8>>> {
        self.wait_for(from, timeout, |peer| peer.take(topic))
    }

    /// Makes sure of a control connection to `rank`, so that a cut between the two is noticed.
    pub fn watch(&self, rank: usize) -> Result<()> {
        let connected = self.connection(rank, self.shared.me.link_timeout).map(drop);
        connected.map_err(|failure| self.explain(rank, failure))
    }

    /// Opens an authenticated stream that rank `to` gets from [`accept`](Self::accept).
    pub fn connect(&self, to: usize, label: u64) -> Result<TcpStream> {
        self.dial(to, Purpose::Stream(label), self.shared.me.link_timeout)
            .map_err(|failure| self.explain(to, failure))
    }

    /// The stream that rank `from` opened under `label`, or `None` after `timeout`.
    pub fn accept(&self, from: usize, label: u64, timeout: Duration) -> Result<Option<TcpStream>> {
        self.wait_for(from, timeout, |peer| peer.streams.remove(&label))
    }

    /// Says how this rank responds to [`ask`](Self::ask), from a background thread and whatever
    /// else it is doing. Only the first call counts.
    pub fn respond_with(&self, responder: impl Fn(&[u8]) -> Vec<u8> + Send + Sync + 'static) {
        let _ = self.shared.responder.set(Box::new(responder));
    }

    /// Sends `request` to each of `ranks`. The response is `None` for one that has left or does
    /// not respond within `timeout`.
    pub fn ask(&self, ranks: &[usize], request: &[u8], timeout: Duration) -> Vec<Option<Vec<u8>>> {
        let start = Instant::now();
        let left = || timeout.saturating_sub(start.elapsed());
        let frame = |id| Frame::Request(id, request.to_vec().into());
        let send = |&to: &usize| {
            Some(
                self.shared
                    .request(&self.connection(to, left()).ok()?, frame),
            )
        };
        let pending: Vec<_> = ranks.iter().map(send).collect();
        let responses = ranks.iter().zip(pending).map(|(&rank, wait)| match wait {
            None if rank == self.rank() => self.shared.respond(request),
            wait => wait?(left()),
        });
        responses.collect()
    }

    fn open(settings: Settings) -> Result<Self> {
        let shared = Shared::new(settings);
        let listener = match (shared.me.size, shared.me.rank) {
            (1, _) => None,
            (_, 0) => Some(Listener::open(&shared, &shared.me.ports)?),
            _ => Some(Listener::open(&shared, &[0])?),
        };
        Ok(Self {
            shared,
            listener,
            dialing: Mutex::new(()),
            process: OwnerProcess::current(),
        })
    }

    fn port(&self) -> u16 {
        self.listener.as_ref().map_or(0, |listener| listener.port)
    }

    fn wait_for<T>(
        &self,
        from: usize,
        timeout: Duration,
        mut find: impl FnMut(&mut Peer) -> Option<T>,
    ) -> Result<Option<T>> {
        self.check_peer(from)?;
        self.shared.wait(timeout, |state| {
            let peer = &mut state.peers[from];
            let found = find(peer).map(Ok);
            found.or_else(|| peer.has_left().then(|| Err(has_left(from))))
        })
    }

    fn connection(&self, to: usize, timeout: Duration) -> Result<Arc<Connection>, Failure> {
        let known = || {
            self.shared
                .lock()
                .peers
                .get(to)?
                .connections
                .first()
                .cloned()
        };
        if let Some(connection) = known() {
            return Ok(connection);
        }
        let _dialing = self.dialing.lock();
        if let Some(connection) = known() {
            return Ok(connection);
        }
        let stream = self.dial(to, Purpose::Control, timeout)?;
        Ok(dial::adopt(&self.shared, stream, to).map_err(io::Error::other)?)
    }

    fn dial(&self, to: usize, purpose: Purpose, timeout: Duration) -> Result<TcpStream, Failure> {
        let address = match self.shared.lock().peers.get(to) {
            Some(peer) if !peer.said_goodbye && to != self.rank() => peer.address,
            _ => None,
        };
        let address = address.ok_or(Failure::Leaving)?;
        dial::connect(&self.shared.me, address, to, purpose, timeout)
    }

    fn explain(&self, to: usize, failure: Failure) -> Error {
        if let Failure::Leaving = failure {
            let earlier = self.check_peer(to).and_then(|()| self.check());
            return earlier.err().unwrap_or_else(|| has_left(to));
        }
        let address = self.shared.lock().peers[to].address;
        let at = address.map_or(String::new(), |address| format!(" at {address}"));
        let message = format!("rank {} cannot reach rank {to}{at}: {failure}", self.rank());
        self.abort_after_grace(to, Error::lost(message))
    }

    fn check_peer(&self, rank: usize) -> Result<()> {
        match self.size() {
            size if rank >= size || rank == self.rank() => Err(Error::usage(format_args!(
                "rank {rank} is not one of the other ranks of this job of {size}"
            ))),
            _ => Ok(()),
        }
    }
}

impl Drop for Meeting {
    fn drop(&mut self) {
        // A forked child has none of the threads, and must not speak for its parent.
        if !self.process.is_current() {
            return;
        }
        let (connections, handshakes, threads) = self.shared.update(|state| {
            state.leaving = true;
            let handshakes = mem::take(&mut state.handshakes);
            (
                state.connections(),
                handshakes,
                mem::take(&mut state.threads),
            )
        });
        self.listener.iter().for_each(Listener::shut);
        for connection in &connections {
            // The thread that aborted the job may not have got to this connection yet.
            self.shared.pass_on_abort(connection);
            connection.send(&Frame::Goodbye);
        }
        for connection in &connections {
            connection.flush();
            let _ = connection.stream.shutdown(Shutdown::Both);
        }
        for stream in handshakes.values() {
            let _ = stream.shutdown(Shutdown::Both);
        }
        for other in threads {
            if other.thread().id() != thread::current().id() {
                let _ = other.join();
            }
        }
    }
}

impl fmt::Debug for Meeting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Meeting").field(&self.shared.me).finish()
    }
}
