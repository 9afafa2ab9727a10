//! The workers' output, from their files on the shared disk.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use opweave_backend::{
    Error, LogChunk, LogQuery, LogSink, LogSource, Logs, Progress, Result, Run, Stream, async_trait,
};
use tokio::sync::Semaphore;

use crate::folder::{Folder, unless_missing};
use crate::run::SlurmRun;

const STREAMS: [Stream; 2] = [Stream::Stdout, Stream::Stderr];
/// How much is read from one file before the next has its turn.
const CHUNK_BYTES: u64 = 256 << 10;
/// How many ranks' files are read at once.
const AT_ONCE: usize = 4;
/// A follower waits at least this long for each rank that it follows, to spare the file server.
const PAUSE_PER_RANK: Duration = Duration::from_millis(4);

/// The files are there to read whether or not Slurm answers. So the first look does not ask it.
pub(crate) struct Files {
    run: SlurmRun,
    least_pause: Duration,
    turns: Semaphore,
    has_looked: AtomicBool,
}

impl Files {
    pub(crate) fn new(run: SlurmRun, query: LogQuery) -> Self {
        let ranks = query.rank.map_or(run.place.ranks, |_| 1);
        Self {
            least_pause: (PAUSE_PER_RANK * ranks).max(Duration::from_millis(20)),
            turns: Semaphore::new(AT_ONCE),
            has_looked: AtomicBool::new(false),
            run,
        }
    }
}

#[async_trait]
impl LogSource for Files {
    /// After how many restarts the two files were written, and the offset in each.
    type Cursor = (usize, [u64; 2]);

    async fn look(&self) -> Result<Logs> {
        let mut logs = Logs::default();
        logs.ended = self.has_looked.swap(true, Ordering::Relaxed)
            && matches!(self.run.poll().await?, Progress::Ended(_));
        let ranks = self.run.place.ranks.min(opweave_job::MAX_REPLICAS);
        let history = self.run.history().await?;
        let (last, first) = (history.restarted.len(), history.label.map(|it| it.attempt));
        // The workers of a requeued job may still be saving.
        let open = last.saturating_sub(history.notes.started.is_none().into());
        for (restarts, number) in (0..=last).zip(0..) {
            if let Some(first) = first {
                logs.of_attempt(first.saturating_add(number));
            }
            (0..ranks).for_each(|rank| logs.add(rank, restarts.to_string(), restarts >= open));
        }
        Ok(logs)
    }

    async fn changed(&self) {
        self.run.changed().await;
    }

    fn pauses(&self) -> RangeInclusive<Duration> {
        self.least_pause..=self.least_pause.max(Duration::from_millis(500))
    }

    async fn read(&self, name: &str, cursor: &mut Self::Cursor, sink: &mut LogSink) -> Result<()> {
        let restarts = name.parse().map_err(Error::other)?;
        if cursor.0 != restarts {
            *cursor = (restarts, [0; 2]);
        }
        let (folder, rank) = (self.run.place.folder.after(restarts), sink.rank());
        let offsets = &mut cursor.1;
        // Only what has been written by now. Otherwise a busy job might never be caught up with.
        let mut ends = [None; 2];
        loop {
            let _turn = self.turns.acquire().await.map_err(Error::other)?;
            let from = *offsets;
            let read = move |folder: &Folder| {
                folder.refresh();
                let [out, err] =
                    [0, 1].map(|at| next_chunk(folder, rank, STREAMS[at], from[at], ends[at]));
                Ok([out?, err?])
            };
            for (at, (bytes, end)) in folder.with(read).await?.into_iter().enumerate() {
                offsets[at] += bytes.len() as u64;
                // A file may have been cut short.
                ends[at] = Some(if bytes.is_empty() { 0 } else { end });
                sink.send(LogChunk::new(rank, STREAMS[at], bytes)).await;
            }
            if offsets.iter().zip(ends).all(|(at, end)| Some(*at) >= end) {
                return Ok(());
            }
        }
    }
}

/// Some of a file's bytes from `offset` on, and `end`, or else the file's size.
fn next_chunk(
    folder: &Folder,
    rank: u32,
    stream: Stream,
    offset: u64,
    end: Option<u64>,
) -> io::Result<(Vec<u8>, u64)> {
    // Only opening a file makes an NFS client ask for its size.
    let Some(mut file) = unless_missing(File::open(folder.output(rank, stream)))? else {
        return Ok((Vec::new(), 0));
    };
    let (mut bytes, end) = (Vec::new(), end.unwrap_or(file.metadata()?.len()));
    file.seek(SeekFrom::Start(offset))?;
    file.take(end.saturating_sub(offset).min(CHUNK_BYTES))
        .read_to_end(&mut bytes)?;
    Ok((bytes, end))
}
