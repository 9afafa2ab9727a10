//! Following an attempt's logs, for a backend that can read one of them from a cursor. Waiting for
//! the start, reading all ranks at once and connecting again are the same everywhere.

use std::collections::{BTreeMap, HashSet};
use std::mem;
use std::ops::{Range, RangeInclusive};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Poll, ready};
use std::time::Duration;

use async_trait::async_trait;
use futures::channel::mpsc;
use futures::stream::{self, FuturesUnordered};
use futures::{FutureExt, SinkExt, StreamExt};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::activity::strip_marks;
use crate::calls::{TRIES, log_retry, pause_after, retry};
use crate::tagged::Tagged;
use crate::{Error, ErrorKind, LogChunk, LogQuery, LogStream, Result, Stream};

/// A reader pauses for this share of the time since its last output. So a short job is not kept
/// waiting, and a quiet one costs little.
const PAUSE_SHARE: u32 = 8;

/// Where one attempt's output is kept.
#[async_trait]
pub trait LogSource: Send + Sync + 'static {
    /// How far one rank's output has been delivered.
    type Cursor: Default + Send;

    /// Which logs there are now.
    async fn look(&self) -> Result<Logs>;

    /// Returns when it is worth looking again.
    async fn changed(&self);

    /// The shortest and the longest pause between two reads of one log.
    fn pauses(&self) -> RangeInclusive<Duration>;

    /// Sends what the log `name` holds beyond `cursor`, and moves that on. It must end even if the
    /// log keeps growing, unless [`LogSink::follows`]. A log that is gone is empty.
    async fn read(&self, name: &str, cursor: &mut Self::Cursor, sink: &mut LogSink) -> Result<()>;
}

/// The logs of an attempt at one moment.
#[derive(Debug, Default)]
pub struct Logs {
    by_rank: BTreeMap<u32, Vec<Log>>,
    /// Where the workers that share a rank's logs end.
    shared: BTreeMap<u32, u32>,
    /// The attempt of the logs that are being added.
    attempt: Option<u32>,
    /// Whether the logs are containers', which may hold marks.
    has_marks: bool,
    /// Whether no output is still to come.
    pub ended: bool,
}

#[derive(Debug)]
struct Log {
    name: String,
    is_growing: bool,
    attempt: Option<u32>,
}

/// Where one read sends its output.
#[derive(Debug)]
pub struct LogSink {
    rank: u32,
    /// The ranks that share the log, the one that is wanted of them, and the log's two streams.
    shared: Option<(Range<u32>, LogQuery, [Tagged; 2])>,
    /// The end of the output so far, while it may yet be a mark.
    held: Vec<u8>,
    name: String,
    follows: bool,
    logs: watch::Receiver<Logs>,
    output: mpsc::Sender<LogChunk>,
    last_sent: Option<Instant>,
    /// Whether any rank's read has been let in. If so, a refusal is of a login that may be renewed.
    has_rights: Arc<AtomicBool>,
}

impl Logs {
    /// Adds a log that is read after `rank`'s others.
    pub fn add(&mut self, rank: u32, name: impl Into<String>, growing: bool) {
        self.by_rank.entry(rank).or_default().push(Log {
            name: name.into(),
            is_growing: growing,
            attempt: self.attempt,
        });
    }

    /// For a backend that restarts jobs itself: says whose logs are added from now on.
    pub fn of_attempt(&mut self, number: u32) -> &mut Self {
        self.attempt = Some(number);
        self
    }

    /// Leaves out the logs of the attempts that `query` does not ask for.
    fn only(mut self, query: LogQuery) -> Self {
        let is_wanted = |log: &Log| log.attempt.zip(query.attempt).is_none_or(|(a, b)| a == b);
        self.by_rank
            .values_mut()
            .for_each(|it| it.retain(is_wanted));
        self
    }

    /// Adds the log of a container that runs the workers `ranks`. If those are several, it is sorted
    /// by the prefixes that [`shell::CONTAINER`](crate::shell::CONTAINER) gives their lines.
    pub fn add_replica(&mut self, ranks: Range<u32>, name: impl Into<String>, growing: bool) {
        self.add(ranks.start, name, growing);
        self.has_marks = true;
        if ranks.len() > 1 {
            self.shared.insert(ranks.start, ranks.end);
        }
    }

    fn sharing(&self, rank: u32) -> Option<Range<u32>> {
        Some(rank..*self.shared.get(&rank)?)
    }

    fn of(&self, rank: u32) -> impl Iterator<Item = &Log> {
        self.by_rank.get(&rank).into_iter().flatten()
    }

    fn is_growing(&self, rank: u32, name: &str) -> bool {
        !self.ended && self.of(rank).any(|log| log.name == name && log.is_growing)
    }
}

impl LogSink {
    /// Whose log is being read. Of workers that share one, this is the first.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// Whether the read may stay for output that has yet to be written. If so, another follows it.
    pub fn follows(&self) -> bool {
        self.follows
    }

    /// Whether the log may still grow, as of the last look.
    pub fn is_growing(&self) -> bool {
        self.logs.borrow().is_growing(self.rank, &self.name)
    }

    /// Returns once `chunk` has been taken.
    pub async fn send(&mut self, mut chunk: LogChunk) {
        if chunk.stream == Stream::Stdout && self.logs.borrow().has_marks {
            chunk.bytes.splice(..0, mem::take(&mut self.held));
            self.held = strip_marks(&mut chunk.bytes);
        }
        self.pass_on(chunk).await;
    }

    async fn pass_on(&mut self, chunk: LogChunk) {
        if chunk.bytes.is_empty() {
            return;
        }
        let chunks = match &mut self.shared {
            None => vec![chunk],
            Some((ranks, query, streams)) => {
                let stream = &mut streams[usize::from(chunk.stream == Stream::Stderr)];
                let mut sorted = stream.sort(&chunk, ranks);
                sorted.retain(|it| query.wants(it.rank) && !it.bytes.is_empty());
                sorted
            }
        };
        for chunk in chunks {
            // The receiver is dropped only together with the readers.
            let _ = self.output.send(chunk).await;
        }
        self.last_sent = Some(Instant::now());
        self.has_rights.store(true, Ordering::Relaxed);
    }
}

/// The pause of a reader that has had nothing for as long as `idle`.
pub fn idle_pause(idle: Duration, bounds: &RangeInclusive<Duration>) -> Duration {
    (idle / PAUSE_SHARE).min(*bounds.end()).max(*bounds.start())
}

/// The output that `query` asks for. Nothing is read unless it is taken. One replica's error comes
/// once the others have ended or failed too, so that it costs them nothing.
pub fn follow(source: impl LogSource, query: LogQuery) -> LogStream {
    let (output, mut chunks) = mpsc::channel(0);
    let mut reading = read_all(source, query, output).boxed().fuse();
    let mut error = None;
    LogStream::new(stream::poll_fn(move |context| {
        if let Poll::Ready(outcome) = reading.poll_unpin(context) {
            error = outcome.err();
        }
        let chunk = ready!(chunks.poll_next_unpin(context));
        Poll::Ready(chunk.map(Ok).or_else(|| error.take().map(Err)))
    }))
}

async fn read_all(
    source: impl LogSource,
    query: LogQuery,
    output: mpsc::Sender<LogChunk>,
) -> Result<()> {
    let (looks, mut logs) = watch::channel(Logs::default());
    let (mut known, has_rights) = (HashSet::new(), Arc::new(AtomicBool::new(false)));
    let mut new_readers = |logs: &Logs| -> Vec<_> {
        let ranks = logs.by_rank.keys().copied();
        let is_wanted = |rank| match logs.sharing(rank).zip(query.rank) {
            Some((ranks, wanted)) => ranks.contains(&wanted),
            None => query.wants(rank),
        };
        let ranks = ranks.filter(|&rank| is_wanted(rank) && known.insert(rank));
        let reader = |rank| {
            let shared = logs.sharing(rank);
            let (name, logs, output) = (String::new(), looks.subscribe(), output.clone());
            let sink = LogSink {
                rank,
                shared: shared.map(|ranks| (ranks, query, Default::default())),
                held: Vec::new(),
                name,
                follows: false,
                logs,
                output,
                last_sent: None,
                has_rights: Arc::clone(&has_rights),
            };
            read_rank(&source, query.follow, sink)
        };
        ranks.map(reader).collect()
    };
    let mut outcome = Ok(());
    if !query.follow {
        let seen = retry(|| source.look()).await?.only(query);
        let readers = new_readers(&seen);
        looks.send_replace(seen);
        for reader in readers {
            outcome = outcome.and(reader.await);
        }
        return outcome;
    }
    let mut looking = pin!(keep_looking(&source, query, &looks));
    let (mut readers, mut ended) = (FuturesUnordered::new(), false);
    while !(readers.is_empty() && (ended || outcome.is_err())) {
        tokio::select! {
            biased;
            error = &mut looking => return Err(error),
            Ok(()) = logs.changed() => {
                let logs = logs.borrow_and_update();
                ended = logs.ended;
                readers.extend(new_readers(&logs));
            }
            Some(read) = readers.next() => outcome = outcome.and(read),
        }
    }
    outcome
}

/// Returns only if the attempt could never be seen. A login that expires later may be renewed.
async fn keep_looking(
    source: &impl LogSource,
    query: LogQuery,
    looks: &watch::Sender<Logs>,
) -> Error {
    let (mut has_seen, mut failures) = (false, 0);
    while !looks.borrow().ended {
        if has_seen && failures == 0 {
            source.changed().await;
        }
        match source.look().await {
            Ok(logs) => {
                (has_seen, failures) = (true, 0);
                looks.send_replace(logs.only(query));
            }
            Err(error) if has_seen || error.kind() == ErrorKind::Unavailable => {
                failures += 1;
                let pause = pause_after(failures).min(*source.pauses().end());
                log_retry(error, pause);
                sleep(pause).await;
            }
            Err(error) => return error,
        }
    }
    std::future::pending().await
}

/// Reads each of one rank's logs to its end, in turn.
async fn read_rank<S: LogSource>(source: &S, follow: bool, mut sink: LogSink) -> Result<()> {
    let (mut cursor, mut done, mut outcome) = (S::Cursor::default(), Vec::new(), Ok(()));
    loop {
        let (next, ended) = {
            let logs = sink.logs.borrow_and_update();
            let mut names = logs.of(sink.rank).map(|log| &log.name);
            (
                names.find(|name| !done.contains(*name)).cloned(),
                logs.ended,
            )
        };
        match next {
            Some(name) => {
                sink.name.clone_from(&name);
                outcome =
                    outcome.and(read_log(source, follow, &name, &mut cursor, &mut sink).await);
                let rest = LogChunk::new(sink.rank, Stream::Stdout, mem::take(&mut sink.held));
                sink.pass_on(rest).await;
                done.push(name);
            }
            None if follow && !ended && outcome.is_ok() && sink.logs.changed().await.is_ok() => {}
            None => return outcome,
        }
    }
}

/// A followed read may end early, so only one that began after the log's end counts as whole.
async fn read_log<S: LogSource>(
    source: &S,
    follow: bool,
    name: &str,
    cursor: &mut S::Cursor,
    sink: &mut LogSink,
) -> Result<()> {
    let (began, mut failures) = (Instant::now(), 0);
    loop {
        sink.follows = follow && sink.is_growing();
        let before = sink.last_sent;
        let outcome = source.read(name, cursor, sink).await;
        let pause = idle_pause(sink.last_sent.unwrap_or(began).elapsed(), &source.pauses());
        let is_denied = matches!(&outcome, Err(error) if error.kind() == ErrorKind::Denied);
        let has_rights = sink.has_rights.fetch_or(!is_denied, Ordering::Relaxed);
        match outcome {
            Ok(()) if !sink.follows => return Ok(()),
            Ok(()) => failures = 0,
            Err(error) if is_denied && !has_rights => return Err(error),
            Err(error) => {
                // A follower sits out an outage. After the end it must be one of the whole service,
                // or else the log is lost.
                let is_out = |error: &Error| is_denied || error.kind() == ErrorKind::Unavailable;
                let is_live = !sink.logs.borrow().ended;
                let is_excused = sink.last_sent != before
                    || (follow
                        && is_out(&error)
                        && (is_live || source.look().await.is_err_and(|it| is_out(&it))));
                failures = if is_excused { 0 } else { failures + 1 };
                if failures == TRIES {
                    return Err(error);
                }
                log_retry(error, pause);
            }
        }
        let (rank, follows) = (sink.rank, sink.follows);
        let stopped_growing = sink
            .logs
            .wait_for(|logs| follows && !logs.is_growing(rank, name));
        let _ = timeout(pause, stopped_growing).await;
    }
}
