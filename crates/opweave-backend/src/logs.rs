//! A job's output, as a stream of byte chunks.

use crate::Feed;

/// A job's output. Each worker's bytes on each stream come once and in order.
pub type LogStream = Feed<LogChunk>;

/// Some of one worker's output. It need not be text, and need not end at the end of a line.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LogChunk {
    /// Who wrote it.
    pub rank: u32,
    /// Where they wrote it.
    pub stream: Stream,
    /// What they wrote.
    pub bytes: Vec<u8>,
}

/// One of a worker's two output streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Stream {
    /// Standard output, and both streams where a backend merges them.
    Stdout,
    /// Standard error.
    Stderr,
}

/// Which output to read. By default, what all workers have written so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LogQuery {
    /// Only this worker's.
    pub rank: Option<u32>,
    /// Whether to go on until the job has ended.
    pub follow: bool,
    /// Only this attempt's, counted from 1.
    pub attempt: Option<u32>,
    /// Of what has been written so far, only each worker's last lines. A backend is never asked this.
    pub tail: Option<usize>,
}

impl LogChunk {
    /// `bytes` that `rank` wrote to `stream`.
    pub fn new(rank: u32, stream: Stream, bytes: impl Into<Vec<u8>>) -> Self {
        let bytes = bytes.into();
        Self {
            rank,
            stream,
            bytes,
        }
    }
}

impl LogQuery {
    /// Reads only one worker's output.
    #[must_use]
    pub fn rank(mut self, rank: u32) -> Self {
        self.rank = Some(rank);
        self
    }

    /// Reads only one attempt's output.
    #[must_use]
    pub fn attempt(mut self, number: u32) -> Self {
        self.attempt = Some(number);
        self
    }

    /// Begins with each worker's last `lines`.
    #[must_use]
    pub fn tail(mut self, lines: usize) -> Self {
        self.tail = Some(lines);
        self
    }

    /// Goes on until the job has ended.
    #[must_use]
    pub fn follow(mut self) -> Self {
        self.follow = true;
        self
    }

    /// Whether `rank`'s output is asked for.
    pub fn wants(&self, rank: u32) -> bool {
        self.rank.is_none_or(|only| only == rank)
    }
}
