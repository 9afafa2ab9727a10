//! An attempt's log: one file for all replicas, in the order in which their output was read.
//!
//! It is a sequence of frames. Each is the rank and the length as little-endian 32-bit numbers, the
//! stream's descriptor (1 or 2) as one byte, and then that many bytes of output. The writer holds a
//! lock on the file until no process of the attempt is left.

use std::fs::{File, OpenOptions, TryLockError};
use std::io;
use std::ops::RangeInclusive;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use opweave_backend::{
    Activity, Error, LogChunk, LogQuery, LogSink, LogSource, LogStream, Logs, Result, Stream,
    async_trait, follow, idle_pause,
};
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};
use tokio::time::{Instant, sleep};

pub(crate) const HEADER: usize = 9;
pub(crate) const MAX_PAYLOAD: usize = 64 << 10;

pub(crate) fn header(rank: u32, length: u32, descriptor: u8) -> [u8; HEADER] {
    let ([a, b, c, d], [e, f, g, h]) = (rank.to_le_bytes(), length.to_le_bytes());
    [a, b, c, d, e, f, g, h, descriptor]
}

/// The log of the attempt in some folder.
#[derive(Clone)]
pub(crate) struct Log {
    path: PathBuf,
}

impl Log {
    pub(crate) fn of(dir: &Path) -> Self {
        Self {
            path: dir.join("output.log"),
        }
    }

    /// Where the attempt's workers note their steps.
    pub(crate) fn progress_file(&self) -> PathBuf {
        self.path.with_file_name("progress")
    }

    pub(crate) fn activity(&self) -> Activity {
        let heard = Some(self.heard_file()).filter(|path| path.exists());
        Activity::of_files([heard.unwrap_or(self.path.clone())], &self.progress_file())
    }

    /// Where services write to the log too, this file has the time of the gang's last output.
    fn heard_file(&self) -> PathBuf {
        self.path.with_file_name("heard")
    }

    pub(crate) fn create_heard(&self) -> io::Result<File> {
        File::create(self.heard_file())
    }

    /// The file for the writer, locked.
    pub(crate) fn create(&self) -> Result<File> {
        let file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&self.path);
        file.and_then(|file| file.lock().map(|()| file))
            .map_err(|cause| self.error(cause))
    }

    /// Whether any process of the attempt may still run.
    pub(crate) fn has_writer(&self) -> Result<bool> {
        match File::open(&self.path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(false),
            file => file
                .and_then(|file| is_locked(&file))
                .map_err(|cause| self.error(cause)),
        }
    }

    /// With `consume`, what has been read is deleted.
    pub(crate) fn read(&self, query: LogQuery, consume: bool) -> Result<LogStream> {
        // It stays open, so that a reader who lags loses nothing if the job is removed.
        let file = match File::options().read(true).write(consume).open(&self.path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                return Ok(LogStream::from_iter([]));
            }
            file => file.map_err(|cause| self.error(cause))?,
        };
        let (log, last_output) = (self.clone(), Mutex::new(Instant::now()));
        Ok(follow(
            Reader {
                log,
                file,
                query,
                consume,
                last_output,
            },
            query,
        ))
    }

    fn error(&self, cause: io::Error) -> Error {
        Error::cannot(format_args!("use the log {}", self.path.display()), cause)
    }
}

fn is_locked(file: &File) -> io::Result<bool> {
    match file.try_lock_shared() {
        Ok(()) => file.unlock().map(|()| false),
        Err(TryLockError::WouldBlock) => Ok(true),
        Err(TryLockError::Error(cause)) => Err(cause),
    }
}

struct Reader {
    log: Log,
    file: File,
    query: LogQuery,
    consume: bool,
    last_output: Mutex<Instant>,
}

#[async_trait]
impl LogSource for Reader {
    /// Always at the start of a frame.
    type Cursor = u64;

    async fn look(&self) -> Result<Logs> {
        let mut logs = Logs::default();
        logs.ended = !is_locked(&self.file).map_err(|cause| self.log.error(cause))?;
        // One reader serves all the wanted ranks.
        logs.add(self.query.rank.unwrap_or(0), "", true);
        Ok(logs)
    }

    async fn changed(&self) {
        let idle = self.last_output.lock().elapsed();
        sleep(idle_pause(idle, &self.pauses())).await;
    }

    fn pauses(&self) -> RangeInclusive<Duration> {
        Duration::from_millis(1)..=Duration::from_millis(50)
    }

    async fn read(&self, _: &str, offset: &mut u64, sink: &mut LogSink) -> Result<()> {
        let failed = |cause| self.log.error(cause);
        let (end, mut buffer) = (self.file.metadata().map_err(failed)?.len(), Vec::new());
        while *offset < end {
            // A long log must not keep the runtime from its other tasks.
            tokio::task::consume_budget().await;
            buffer.resize(2 * (HEADER + MAX_PAYLOAD), 0);
            let Some(chunks) = self.whole_frames(&mut buffer, offset).map_err(failed)? else {
                break;
            };
            for chunk in chunks {
                sink.send(chunk).await;
            }
            *self.last_output.lock() = Instant::now();
        }
        Ok(())
    }
}

impl Reader {
    /// The wanted output among the next frames, or `None` if no whole frame is there yet.
    fn whole_frames(
        &self,
        buffer: &mut [u8],
        offset: &mut u64,
    ) -> io::Result<Option<Vec<LogChunk>>> {
        let filled = self.file.read_at(buffer, *offset)?;
        let mut rest = &buffer[..filled];
        let mut chunks: Vec<LogChunk> = Vec::new();
        while let Some((&[a, b, c, d, e, f, g, h, descriptor], after)) = rest.split_first_chunk() {
            let (rank, length) = (
                u32::from_le_bytes([a, b, c, d]),
                u32::from_le_bytes([e, f, g, h]) as usize,
            );
            let stream = match descriptor {
                1 if length <= MAX_PAYLOAD => Stream::Stdout,
                2 if length <= MAX_PAYLOAD => Stream::Stderr,
                // What came before the damage is delivered first.
                _ if rest.len() < filled => break,
                _ => return Err(io::Error::other(format!("it is damaged at byte {offset}"))),
            };
            let Some((payload, after)) = after.split_at_checked(length) else {
                break;
            };
            rest = after;
            match chunks.last_mut() {
                Some(last) if (last.rank, last.stream) == (rank, stream) => {
                    last.bytes.extend_from_slice(payload)
                }
                _ if self.query.wants(rank) => chunks.push(LogChunk::new(rank, stream, payload)),
                _ => {}
            }
        }
        let taken = (filled - rest.len()) as u64;
        *offset += taken;
        if self.consume && taken > 0 {
            // A file system that cannot do this just keeps the bytes.
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(&self.file, hole, 0, *offset);
        }
        Ok((taken > 0).then_some(chunks))
    }
}
