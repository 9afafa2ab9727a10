//! What a rank knows of its job, shared between its own threads and those that read its lines.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::error::{Error, Result};
use crate::frame::Kind;
use crate::line::Line;
use crate::settings::Settings;

pub(crate) type Answerer = Box<dyn Fn(&[u8]) -> Vec<u8> + Send + Sync>;

pub(crate) struct Room {
    pub(crate) me: Settings,
    /// Why the job is over. The first cause stays.
    pub(crate) alarm: OnceLock<Error>,
    pub(crate) answerer: OnceLock<Answerer>,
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
    pub(crate) strangers: BTreeMap<u64, TcpStream>,
    /// The latest callers that were turned away, for the error that names who is missing.
    pub(crate) refusals: VecDeque<String>,
    /// Open questions, and their answers once they are in.
    pub(crate) answers: HashMap<u64, Option<Vec<u8>>>,
    pub(crate) questions_asked: u64,
    pub(crate) threads: Vec<JoinHandle<()>>,
}

#[derive(Default)]
pub(crate) struct Peer {
    pub(crate) address: Option<SocketAddr>,
    /// Two, when both ranks called at once. Only the first is written to, which keeps the order.
    pub(crate) lines: Vec<Arc<Line>>,
    pub(crate) said_goodbye: bool,
    pub(crate) letters: VecDeque<(u64, Vec<u8>)>,
    pub(crate) letter_bytes: usize,
    pub(crate) streams: HashMap<u64, TcpStream>,
}

impl Peer {
    /// Whether it has left, and all that it said before has been read.
    pub(crate) fn has_left(&self) -> bool {
        self.said_goodbye && self.lines.is_empty()
    }
}

impl Room {
    pub(crate) fn new(me: Settings) -> Arc<Self> {
        let peers = (0..me.size).map(|_| Peer::default()).collect();
        Arc::new(Self {
            me,
            alarm: OnceLock::new(),
            answerer: OnceLock::new(),
            state: Mutex::new(State {
                peers,
                ..State::default()
            }),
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
            found = match (find(state), self.alarm.get()) {
                (Some(Ok(found)), _) => Some(Ok(found)),
                // A rank that left after an alarm is fallout, not the cause.
                (_, Some(alarm)) => Some(Err(alarm.clone())),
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
    pub(crate) fn raise(&self, cause: Error) -> Error {
        let (rank, message) = (cause.rank().unwrap_or(self.me.rank), cause.to_string());
        let mut first = false;
        let alarm = self.alarm.get_or_init(|| {
            first = true;
            cause
        });
        if first {
            for line in self.update(|state| state.lines()) {
                line.say(Kind::Alarm, rank as u64, message.as_bytes());
            }
        }
        alarm.clone()
    }

    /// Starts a thread that is waited for on leaving.
    pub(crate) fn spawn(
        self: &Arc<Self>,
        state: &mut State,
        work: impl FnOnce(&Arc<Self>) + Send + 'static,
    ) -> std::io::Result<()> {
        let room = Arc::clone(self);
        let thread = thread::Builder::new().name("opweave-meet".into());
        state.threads.retain(|thread| !thread.is_finished());
        state.threads.push(thread.spawn(move || work(&room))?);
        Ok(())
    }

    /// On rank 0: who has not come yet, and who was turned away.
    pub(crate) fn missing(&self) -> String {
        const NAMED: usize = 16;
        let state = self.lock();
        let absent = |&rank: &usize| state.peers[rank].address.is_none();
        let ranks: Vec<_> = (1..self.me.size).filter(absent).collect();
        let named: Vec<_> = ranks
            .iter()
            .take(NAMED)
            .map(|rank| format!("rank {rank}"))
            .collect();
        let mut text = match ranks.len() {
            0 => "the last rank has only just come".to_owned(),
            1 => format!("{} is missing", named.concat()),
            2..=NAMED => format!("{} are missing", named.join(", ")),
            all => format!("{} and {} more are missing", named.join(", "), all - NAMED),
        };
        for refusal in &state.refusals {
            text += &format!("; {refusal}");
        }
        text
    }
}

impl State {
    pub(crate) fn lines(&self) -> Vec<Arc<Line>> {
        self.peers
            .iter()
            .flat_map(|peer| &peer.lines)
            .cloned()
            .collect()
    }
}
