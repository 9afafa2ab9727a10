//! A rank's place in a job.

use std::fmt::{self, Display};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crate::door::Door;
use crate::error::{Error, ErrorKind, Result};
use crate::fork::Birthplace;
use crate::frame::{Kind, MAX_BODY};
use crate::handshake::{self, Purpose, Rebuff};
use crate::join::{self, Arrival};
use crate::line::{ENVELOPE, Line};
use crate::room::{Peer, Room};
use crate::settings::Settings;

/// How long a failed call waits for an alarm that would explain it.
const ALARM_DELAY: Duration = Duration::from_millis(500);

/// A rank's place in a job. Dropping it leaves the job in good order.
pub struct Meeting {
    pub(crate) room: Arc<Room>,
    door: Option<Door>,
    /// Keeps two threads from both opening a line to one rank.
    calling: Mutex<()>,
    birthplace: Birthplace,
}

impl Meeting {
    /// Waits until all ranks have come. Gives up once `interrupted`, which is asked several times
    /// a second, says so.
    pub fn join(settings: Settings, interrupted: &dyn Fn() -> bool) -> Result<Self> {
        let meeting = Self::open(settings)?;
        meeting.arrive(interrupted)?;
        if let Some(warning) = meeting.warning() {
            tracing::warn!("{warning}");
        }
        Ok(meeting)
    }

    /// All ranks of a job within this process, in order. A single rank opens no socket.
    pub fn on_loopback(size: usize) -> Result<Vec<Self>> {
        let token =
            handshake::random::<16>().map_err(|error| Error::system("make a token", error))?;
        let settings = Settings::loopback(size, format!("{token:x?}"))?;
        let mut ranks = vec![Self::open(settings.clone())?];
        let ports: Vec<_> = ranks[0].door.iter().map(|door| door.port).collect();
        for rank in 1..size {
            ranks.push(Self::open(Settings {
                rank,
                ports: ports.clone(),
                ..settings.clone()
            })?);
        }
        thread::scope(|scope| {
            let failed =
                |cause: &dyn Display| ranks[0].room.raise(Error::system("start a rank", cause));
            let start = |rank| {
                thread::Builder::new().spawn_scoped(scope, move || Self::arrive(rank, &|| false))
            };
            let others = ranks[1..]
                .iter()
                .map(start)
                .collect::<std::io::Result<Vec<_>>>();
            let others = others.map_err(|error| failed(&error))?;
            ranks[0].arrive(&|| false)?;
            others
                .into_iter()
                .try_for_each(|other| other.join().map_err(|_| failed(&"it panicked"))?)
        })?;
        Ok(ranks)
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.room.me.rank
    }

    /// How many ranks the job has.
    pub fn size(&self) -> usize {
        self.room.me.size
    }

    /// What the user should be told about how this job is set up, if anything.
    pub fn warning(&self) -> Option<&'static str> {
        let me = &self.room.me;
        let exposed =
            self.door.is_some() && !me.listen.is_some_and(|address| address.is_loopback());
        (exposed && me.token.is_empty()).then_some(
            "OPWEAVE_JOB_TOKEN is not set, so anyone who can reach this host may join the job",
        )
    }

    /// Fails once the job is over. Until then it costs one atomic load.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.room
            .alarm
            .get()
            .map_or(Ok(()), |alarm| Err(alarm.clone()))
    }

    /// Ends the job on every rank with `message`, blaming `rank`. Returns the first cause, which
    /// is another if the job was over already.
    pub fn raise(&self, rank: usize, message: impl Display) -> Error {
        self.room.raise(Error::lost(rank, message))
    }

    /// Like [`raise`](Self::raise), for a broken connection. That is often fallout, so the news
    /// of the real cause is given a moment to arrive.
    pub fn suspect(&self, rank: usize, message: impl Display) -> Error {
        let cause = self.room.wait::<()>(ALARM_DELAY, |_| None).err();
        cause.unwrap_or_else(|| self.raise(rank, message))
    }

    /// Puts `letter` in the mailbox of rank `to`, without waiting for it to be collected.
    /// Letters from one rank under one topic keep their order.
    pub fn send(&self, to: usize, topic: u64, letter: &[u8]) -> Result<()> {
        if letter.len() > MAX_BODY {
            let message = format_args!(
                "{} bytes of set-up data or recorded times are past the limit of {} MiB",
                letter.len(),
                MAX_BODY >> 20
            );
            return Err(Error::new(ErrorKind::Usage, message));
        }
        self.line(to, self.room.me.link_timeout)
            .map_err(|failed| self.explain(to, failed))?
            .say_at_length(Kind::Letter, topic, letter);
        Ok(())
    }

    /// The next letter from rank `from` under `topic`, or `None` after `timeout`.
    pub fn receive(&self, from: usize, topic: u64, timeout: Duration) -> Result<Option<Vec<u8>>> {
        self.wait_for(from, timeout, |peer| {
            let place = peer.letters.iter().position(|letter| letter.0 == topic)?;
            let (_, letter) = peer.letters.remove(place)?;
            peer.letter_bytes -= letter.len() + ENVELOPE;
            Some(letter)
        })
    }

    /// Makes sure of a direct line to `rank`, so that a cut between the two is noticed.
    pub fn watch(&self, rank: usize) -> Result<()> {
        self.line(rank, self.room.me.link_timeout)
            .map(drop)
            .map_err(|failed| self.explain(rank, failed))
    }

    /// Opens an authenticated stream that rank `to` gets from [`accept`](Self::accept).
    pub fn connect(&self, to: usize, label: u64) -> Result<TcpStream> {
        self.call(to, Purpose::Stream(label), self.room.me.link_timeout)
            .map_err(|failed| self.explain(to, failed))
    }

    /// The stream that rank `from` opened under `label`, or `None` after `timeout`.
    pub fn accept(&self, from: usize, label: u64, timeout: Duration) -> Result<Option<TcpStream>> {
        self.wait_for(from, timeout, |peer| peer.streams.remove(&label))
    }

    /// Says how this rank answers [`ask`](Self::ask), from a background thread and whatever else
    /// it is doing. Only the first call counts.
    pub fn answer_with(&self, answerer: impl Fn(&[u8]) -> Vec<u8> + Send + Sync + 'static) {
        let _ = self.room.answerer.set(Box::new(answerer));
    }

    /// Puts `question`, which must not be empty, to each of `ranks`. The answer is `None` for one
    /// that has left or does not answer within `timeout`.
    pub fn ask(&self, ranks: &[usize], question: &[u8], timeout: Duration) -> Vec<Option<Vec<u8>>> {
        let mut answers = self.put_question(ranks, question, timeout);
        for (_, answer) in ranks
            .iter()
            .zip(&mut answers)
            .filter(|&(&rank, _)| rank == self.rank())
        {
            *answer = self.room.answerer.get().map(|answerer| answerer(question));
        }
        answers
    }

    pub(crate) fn put_question(
        &self,
        ranks: &[usize],
        question: &[u8],
        timeout: Duration,
    ) -> Vec<Option<Vec<u8>>> {
        let start = Instant::now();
        let left = || timeout.saturating_sub(start.elapsed());
        let put = |&rank: &usize| {
            let line = self.line(rank, left()).ok()?;
            let number = self.room.update(|state| {
                state.questions_asked += 1;
                state.answers.insert(state.questions_asked, None);
                state.questions_asked
            });
            line.say(Kind::Question, number, question);
            Some((rank, number))
        };
        let collect = |asked: Option<(usize, u64)>| {
            let (rank, number) = asked?;
            let _ = self.room.wait(left(), |state| {
                let answered = matches!(state.answers.get(&number), Some(Some(_)));
                (answered || state.peers[rank].has_left()).then_some(Ok(()))
            });
            self.room.lock().answers.remove(&number).flatten()
        };
        ranks
            .iter()
            .map(put)
            .collect::<Vec<_>>()
            .into_iter()
            .map(collect)
            .collect()
    }

    fn open(settings: Settings) -> Result<Self> {
        let room = Room::new(settings);
        let door = match (room.me.size, room.me.rank) {
            (1, _) => None,
            (_, 0) => Some(Door::open(&room, &room.me.ports)?),
            _ => Some(Door::open(&room, &[0])?),
        };
        Ok(Self {
            room,
            door,
            calling: Mutex::new(()),
            birthplace: Birthplace::default(),
        })
    }

    fn arrive(&self, interrupted: &dyn Fn() -> bool) -> Result<()> {
        let arrival = Arrival {
            meeting: self,
            interrupted,
            start: Instant::now(),
        };
        match &self.door {
            Some(door) if self.rank() != 0 => arrival.attend(door.port),
            _ => arrival.host(),
        }
    }

    fn wait_for<T>(
        &self,
        from: usize,
        timeout: Duration,
        mut find: impl FnMut(&mut Peer) -> Option<T>,
    ) -> Result<Option<T>> {
        if from >= self.size() || from == self.rank() {
            return Err(self.no_such_rank(from));
        }
        self.room.wait(timeout, |state| {
            let peer = &mut state.peers[from];
            find(peer)
                .map(Ok)
                .or_else(|| peer.has_left().then(|| Err(Error::left(from))))
        })
    }

    fn line(&self, to: usize, timeout: Duration) -> std::result::Result<Arc<Line>, Rebuff> {
        let known = || {
            self.room
                .lock()
                .peers
                .get(to)
                .and_then(|peer| peer.lines.first().cloned())
        };
        if let Some(line) = known() {
            return Ok(line);
        }
        let _calling = self.calling.lock().unwrap_or_else(PoisonError::into_inner);
        if known().is_none() {
            let stream = self.call(to, Purpose::Line, timeout)?;
            join::adopt(&self.room, stream, to).map_err(std::io::Error::other)?;
        }
        known().ok_or(Rebuff::Leaving)
    }

    fn call(
        &self,
        to: usize,
        purpose: Purpose,
        timeout: Duration,
    ) -> std::result::Result<TcpStream, Rebuff> {
        let state = self.room.lock();
        let peer = state
            .peers
            .get(to)
            .filter(|peer| !peer.said_goodbye && to != self.rank());
        let address = peer.and_then(|peer| peer.address).ok_or(Rebuff::Leaving)?;
        drop(state);
        join::call(&self.room, address, to, purpose, timeout)
    }

    fn explain(&self, to: usize, failed: Rebuff) -> Error {
        let cause = match failed {
            _ if to >= self.size() || to == self.rank() => return self.no_such_rank(to),
            Rebuff::Leaving => return self.check().err().unwrap_or_else(|| Error::left(to)),
            Rebuff::OtherJob => "another job answers in its place".to_owned(),
            Rebuff::Refused(reason) => reason,
            Rebuff::Io(error) => error.to_string(),
        };
        let address = self.room.lock().peers[to].address;
        let at = address
            .map(|address| format!(" at {address}"))
            .unwrap_or_default();
        self.suspect(
            to,
            format_args!("rank {} cannot reach rank {to}{at}: {cause}", self.rank()),
        )
    }

    fn no_such_rank(&self, rank: usize) -> Error {
        let message = format_args!(
            "rank {rank} is not one of the other ranks of this job of {}",
            self.size()
        );
        Error::new(ErrorKind::Usage, message)
    }
}

impl Drop for Meeting {
    fn drop(&mut self) {
        // A forked child has none of the threads, and must not speak for its parent.
        if !self.birthplace.is_here() {
            return;
        }
        let (lines, strangers, threads) = self.room.update(|state| {
            state.leaving = true;
            (
                state.lines(),
                std::mem::take(&mut state.strangers),
                std::mem::take(&mut state.threads),
            )
        });
        self.door.iter().for_each(Door::shut);
        for line in &lines {
            // The thread that raised the alarm may not have got to this line yet.
            if let Some(alarm) = self.room.alarm.get() {
                let rank = alarm.rank().unwrap_or(self.rank());
                line.say(Kind::Alarm, rank as u64, alarm.to_string().as_bytes());
            }
            line.say(Kind::Goodbye, 0, &[]);
        }
        lines.iter().for_each(|line| line.hang_up());
        for stranger in strangers.values() {
            let _ = stranger.shutdown(Shutdown::Both);
        }
        for thread in threads
            .into_iter()
            .filter(|other| other.thread().id() != thread::current().id())
        {
            let _ = thread.join();
        }
    }
}

impl fmt::Debug for Meeting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Meeting").field(&self.room.me).finish()
    }
}
