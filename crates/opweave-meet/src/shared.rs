//! What a rank knows of its job, shared between its own threads and those that read its connections.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fmt::Display;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use opweave_exec_error::{BoxError, Error, ErrorKind, Result};

use crate::connection::Connection;
use crate::frame::{Frame, MAX_BODY};
use crate::settings::Settings;
use crate::wire::invalid;

/// How much one rank may put in another's inbox before any of it is received.
const MAX_INBOX: usize = 4 * MAX_BODY;
/// What a message counts for beyond its body, so that empty ones are bounded too.
const OVERHEAD: usize = 1024;

type Responder = Box<dyn Fn(&[u8]) -> Vec<u8> + Send + Sync>;

pub(crate) struct Shared {
    pub(crate) me: Settings,
    /// Why the job is over. The first cause stays.
    pub(crate) aborted: OnceLock<Error>,
    pub(crate) responder: OnceLock<Responder>,
    /// std's, since threads sleep here, and a forked child would inherit `parking_lot`'s list of them.
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) peers: Vec<Peer>,
    /// Whether all ranks have come.
    pub(crate) met: bool,
    pub(crate) leaving: bool,
    /// Connections whose handshake is under way, oldest first.
    pub(crate) handshakes: BTreeMap<u64, TcpStream>,
    /// The latest callers that were refused, for the error that names who is missing.
    pub(crate) refusals: VecDeque<String>,
    /// Open requests, and their responses once they are in.
    pub(crate) responses: HashMap<u64, Option<Vec<u8>>>,
    requests_sent: u64,
    pub(crate) threads: Vec<JoinHandle<()>>,
}

#[derive(Default)]
pub(crate) struct Peer {
    pub(crate) address: Option<SocketAddr>,
    /// Two, when both ranks called at once. Only the first is written to, which keeps the order.
    pub(crate) connections: Vec<Arc<Connection>>,
    pub(crate) said_goodbye: bool,
    pub(crate) streams: HashMap<u64, TcpStream>,
    /// Each message with its topic.
    inbox: VecDeque<(u64, Vec<u8>)>,
    inbox_bytes: usize,
}

impl Shared {
    pub(crate) fn new(me: Settings) -> Arc<Self> {
        let mut state = State::default();
        state.peers.resize_with(me.size, Peer::default);
        Arc::new(Self {
            me,
            aborted: OnceLock::new(),
            responder: OnceLock::new(),
            state: Mutex::new(state),
            changed: Condvar::new(),
        })
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the state and wakes those who wait on it.
    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.lock());
        self.changed.notify_all();
        result
    }

    /// Waits until `find` has an outcome, the job is over, or `timeout` has passed.
    pub(crate) fn wait<T>(
        &self,
        timeout: Duration,
        mut find: impl FnMut(&mut State) -> Option<Result<T>>,
    ) -> Result<Option<T>> {
        let mut found = None;
        let pending = |state: &mut State| {
            found = match (find(state), self.aborted.get()) {
                (Some(Ok(found)), _) => Some(Ok(found)),
                // A rank that left after an abort is fallout, not the cause.
                (_, Some(cause)) => Some(Err(cause.clone())),
                (other, None) => other,
            };
            found.is_none()
        };
        drop(
            self.changed
                .wait_timeout_while(self.lock(), timeout, pending),
        );
        found.transpose()
    }

    /// Ends the job on every rank, unless it has ended already. Returns the first cause.
    pub(crate) fn abort(&self, cause: Error) -> Error {
        if self.aborted.set(cause.clone()).is_ok() {
            tracing::debug!(
                rank = self.me.rank,
                cause = cause.message(),
                "the job is over"
            );
            let connections = self.update(|state| state.connections());
            connections.iter().for_each(|to| self.pass_on_abort(to));
        }
        self.aborted.get().cloned().unwrap_or(cause)
    }

    /// Tells a peer why the job is over, if it is.
    pub(crate) fn pass_on_abort(&self, to: &Arc<Connection>) {
        if let Some(cause) = self.aborted.get() {
            let blamed = cause.rank().unwrap_or(self.me.rank);
            to.send(&Frame::Abort(cause.clone().at_rank(blamed)));
        }
    }

    /// Sends a request with a new id. What is returned waits for the response, up to a timeout.
    /// In a job that is already over, a response also shows that the peer knows of that.
    pub(crate) fn request<F: FnOnce(u64) -> Frame>(
        &self,
        to: &Arc<Connection>,
        request: F,
    ) -> impl FnOnce(Duration) -> Option<Vec<u8>> + use<'_, F> {
        let (peer, mut state) = (to.peer, self.lock());
        state.requests_sent += 1;
        let id = state.requests_sent;
        state.responses.insert(id, None);
        drop(state);
        let was_over = self.aborted.get().is_some();
        self.pass_on_abort(to);
        to.send(&request(id));
        move |timeout| {
            let pending = |state: &mut State| {
                let has_come = matches!(state.responses.get(&id), Some(Some(_)));
                let has_ended = !was_over && self.aborted.get().is_some();
                !has_come && !has_ended && !state.peers[peer].connections.is_empty()
            };
            drop(
                self.changed
                    .wait_timeout_while(self.lock(), timeout, pending),
            );
            self.lock().responses.remove(&id).flatten()
        }
    }

    pub(crate) fn respond(&self, request: &[u8]) -> Option<Vec<u8>> {
        self.responder.get().map(|responder| responder(request))
    }

    /// Starts a thread that is waited for on leaving.
    pub(crate) fn spawn(
        self: &Arc<Self>,
        state: &mut State,
        work: impl FnOnce(&Arc<Self>) + Send + 'static,
    ) -> io::Result<()> {
        let shared = Arc::clone(self);
        let thread = thread::Builder::new().name("opweave-meet".into());
        state.threads.retain(|thread| !thread.is_finished());
        state.threads.push(thread.spawn(move || work(&shared))?);
        Ok(())
    }

    /// On rank 0: who has not come yet, and who was refused.
    pub(crate) fn missing(&self) -> String {
        const NAMED: usize = 16;
        let state = self.lock();
        let absent = (1..self.me.size).filter(|&rank| state.peers[rank].address.is_none());
        let ranks = Vec::from_iter(absent.map(|rank| format!("rank {rank}")));
        let named = ranks[..ranks.len().min(NAMED)].join(", ");
        let mut text = match ranks.len() {
            0 => "the last rank has only just come".to_owned(),
            1 => format!("{named} is missing"),
            2..=NAMED => format!("{named} are missing"),
            all => format!("{named} and {} more are missing", all - NAMED),
        };
        text.extend(state.refusals.iter().map(|refusal| format!("; {refusal}")));
        text
    }
}

impl State {
    pub(crate) fn connections(&self) -> Vec<Arc<Connection>> {
        let all = self.peers.iter().flat_map(|peer| &peer.connections);
        all.cloned().collect()
    }
}

impl Peer {
    /// Whether it has left, and all that it sent before has been read.
    pub(crate) fn has_left(&self) -> bool {
        self.said_goodbye && self.connections.is_empty()
    }

    pub(crate) fn put(&mut self, topic: u64, message: Vec<u8>) -> io::Result<()> {
        self.inbox_bytes += message.len() + OVERHEAD;
        if self.inbox_bytes > MAX_INBOX {
            return Err(invalid(format!(
                "it sent more than {MAX_INBOX} bytes that nobody asked for"
            )));
        }
        self.inbox.push_back((topic, message));
        Ok(())
    }

    pub(crate) fn take(&mut self, topic: u64) -> Option<Vec<u8>> {
        let place = self.inbox.iter().position(|(known, _)| *known == topic)?;
        let (_, message) = self.inbox.remove(place)?;
        self.inbox_bytes -= message.len() + OVERHEAD;
        Some(message)
    }
}

/// The error for a socket or a thread that the operating system refused.
pub(crate) fn cannot(doing: impl Display, cause: impl Into<BoxError>) -> Error {
    Error::caused_by(ErrorKind::Join, cause).context(format_args!("cannot {doing}"))
}

/// The error for a rank that was waited for, but has left in good order.
pub(crate) fn has_left(rank: usize) -> Error {
    Error::new(ErrorKind::Closed, format!("rank {rank} has left the job")).at_rank(rank)
}
