//! The replicas' output, from their files on the shared disk.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::time::Duration;

use futures::stream;
use opweave_launch::backend::{Progress, Run};
use opweave_launch::{LogChunk, LogQuery, LogStream, Result, Stream};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::folder::{Folder, unless_missing};
use crate::run::SlurmRun;

/// How much is read from one file before the next has its turn.
const CHUNK_BYTES: u64 = 256 << 10;
/// A follower that has caught up waits twice as long each time, between these bounds.
const MIN_PAUSE: Duration = Duration::from_millis(20);
const MAX_PAUSE: Duration = Duration::from_millis(500);
/// It waits at least this long for each file, to spare the file server.
const PAUSE_PER_FILE: Duration = Duration::from_millis(2);
/// The pause after the job's status could not be learnt.
const RETRY_PAUSE: Duration = Duration::from_secs(5);

pub(crate) async fn read(run: SlurmRun, query: LogQuery) -> Result<LogStream> {
    let ranks =
        (0..run.place.replicas.min(opweave_job::MAX_REPLICAS)).filter(|&rank| query.wants(rank));
    let files = ranks.flat_map(|rank| {
        [Stream::Stdout, Stream::Stderr].map(|stream| Cursor {
            rank,
            stream,
            offset: 0,
            end: None,
        })
    });
    let mut reader = Reader {
        folder: run.place.folder.clone(),
        files: files.collect(),
        turn: 0,
        ended: query.follow.then(|| Watch(tokio::spawn(until_ended(run)))),
    };
    if !query.follow {
        reader.fix_ends().await?;
    }
    let chunks = stream::try_unfold(reader, async |mut reader| {
        Ok(reader.next().await?.map(|chunk| (chunk, reader)))
    });
    Ok(LogStream::new(chunks))
}

async fn until_ended(run: SlurmRun) {
    loop {
        match run.poll().await {
            Ok(Progress::Ended(_)) => return,
            Ok(_) => run.changed().await,
            Err(_) => sleep(RETRY_PAUSE).await,
        }
    }
}

struct Reader {
    folder: Folder,
    files: Vec<Cursor>,
    /// The file to try first.
    turn: usize,
    /// Present while more output may come.
    ended: Option<Watch>,
}

/// Finishes with the job.
struct Watch(JoinHandle<()>);

impl Drop for Watch {
    fn drop(&mut self) {
        self.0.abort();
    }
}

#[derive(Clone, Copy)]
struct Cursor {
    rank: u32,
    stream: Stream,
    offset: u64,
    end: Option<u64>,
}

impl Reader {
    async fn next(&mut self) -> Result<Option<LogChunk>> {
        let mut pause = MIN_PAUSE;
        loop {
            if let Some(chunk) = self.next_chunk().await? {
                return Ok(Some(chunk));
            }
            let Some(ended) = &mut self.ended else {
                return Ok(None);
            };
            let least =
                PAUSE_PER_FILE.saturating_mul(self.files.len().try_into().unwrap_or(u32::MAX));
            if timeout(pause.max(least), &mut ended.0).await.is_ok() {
                self.ended = None;
                self.fix_ends().await?;
            }
            pause = (pause * 2).min(MAX_PAUSE);
        }
    }

    /// Stops at what has been written by now. Otherwise a busy job might never be caught up with.
    async fn fix_ends(&mut self) -> Result<()> {
        let mut files = std::mem::take(&mut self.files);
        let measure = move |folder: &Folder| {
            folder.refresh();
            for cursor in &mut files {
                // Only opening a file makes an NFS client ask for its size.
                let file = unless_missing(File::open(folder.output(cursor.rank, cursor.stream)))?;
                let size = file.map(|file| file.metadata()).transpose()?;
                cursor.end = Some(size.as_ref().map_or(0, fs::Metadata::len));
            }
            Ok(files)
        };
        self.files = self.folder.with(measure).await?;
        Ok(())
    }

    /// Something new from the first file that has any, in turns.
    async fn next_chunk(&mut self) -> Result<Option<LogChunk>> {
        let (mut files, turn) = (std::mem::take(&mut self.files), self.turn);
        let search = move |folder: &Folder| {
            folder.refresh();
            for index in (turn..files.len()).chain(0..turn) {
                if let Some(cursor) = files.get_mut(index)
                    && let Some(chunk) = cursor.advance(folder)?
                {
                    return Ok((files, index + 1, Some(chunk)));
                }
            }
            Ok((files, turn, None))
        };
        let chunk;
        (self.files, self.turn, chunk) = self.folder.with(search).await?;
        Ok(chunk)
    }
}

impl Cursor {
    fn advance(&mut self, folder: &Folder) -> io::Result<Option<LogChunk>> {
        let left = self
            .end
            .map_or(u64::MAX, |end| end.saturating_sub(self.offset));
        if left == 0 {
            return Ok(None);
        }
        let Some(mut file) = unless_missing(File::open(folder.output(self.rank, self.stream)))?
        else {
            return Ok(None);
        };
        file.seek(SeekFrom::Start(self.offset))?;
        let mut bytes = Vec::new();
        file.take(left.min(CHUNK_BYTES)).read_to_end(&mut bytes)?;
        self.offset += bytes.len() as u64;
        Ok((!bytes.is_empty()).then(|| LogChunk::new(self.rank, self.stream, bytes)))
    }
}
