//! An attempt's log: one file for all replicas, in the order in which their output was read.
//!
//! It is a sequence of frames. Each is the rank and the length as little-endian 32-bit numbers, the
//! stream's descriptor (1 or 2) as one byte, and then that many bytes of output. The writer holds a
//! lock on the file until no process of the attempt is left.

use std::fs::{File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::{StreamExt, stream};
use opweave_launch::{Error, LogChunk, LogQuery, LogStream, Result, Stream};
use rustix::fs::{FallocateFlags, fallocate};

pub(crate) const HEADER: usize = 9;
pub(crate) const MAX_PAYLOAD: usize = 64 << 10;

/// A follower that has caught up waits for this share of the time since the last output, within
/// these bounds. So a short job is not kept waiting, and a quiet one costs little.
const PAUSE_SHARE: u32 = 8;
const MIN_PAUSE: Duration = Duration::from_millis(1);
const MAX_PAUSE: Duration = Duration::from_millis(50);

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

    /// The file for the writer, locked.
    pub(crate) fn create(&self) -> Result<File> {
        let file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&self.path);
        file.and_then(|file| file.lock().map(|()| file))
            .map_err(|cause| self.error(&cause))
    }

    /// Whether any process of the attempt may still run.
    pub(crate) fn has_writer(&self) -> Result<bool> {
        match File::open(&self.path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(false),
            file => file
                .and_then(|file| is_locked(&file))
                .map_err(|cause| self.error(&cause)),
        }
    }

    /// With `consume`, what has been read is deleted.
    pub(crate) fn read(&self, query: LogQuery, consume: bool) -> Result<LogStream> {
        let file = match OpenOptions::new()
            .read(true)
            .write(consume)
            .open(&self.path)
        {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                return Ok(LogStream::from_iter([]));
            }
            file => file.map_err(|cause| self.error(&cause))?,
        };
        // Without an end, a reader might never catch up with a busy job.
        let end = if query.follow {
            None
        } else {
            Some(file.metadata().map_err(|cause| self.error(&cause))?.len())
        };
        let reader = Reader {
            file,
            query,
            consume,
            offset: 0,
            end,
            buffer: vec![0; 2 * (HEADER + MAX_PAYLOAD)],
        };
        let log = self.clone();
        let batches = stream::unfold(Some(reader), |reader| async move {
            let mut reader = reader?;
            match reader.next().await {
                Ok(chunks) => Some((chunks?.into_iter().map(Ok).collect(), Some(reader))),
                Err(cause) => Some((vec![Err(cause)], None)),
            }
        });
        let chunks = batches.flat_map(stream::iter);
        Ok(LogStream::new(chunks.map(move |chunk| {
            chunk.map_err(|cause| log.error(&cause))
        })))
    }

    fn error(&self, cause: &io::Error) -> Error {
        Error::other(format_args!(
            "cannot use the log {}: {cause}",
            self.path.display()
        ))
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
    file: File,
    query: LogQuery,
    consume: bool,
    /// Always at the start of a frame.
    offset: u64,
    /// Known once the writer has gone.
    end: Option<u64>,
    buffer: Vec<u8>,
}

impl Reader {
    async fn next(&mut self) -> io::Result<Option<Vec<LogChunk>>> {
        let mut idle = Duration::ZERO;
        loop {
            // A long log must not keep the runtime from its other tasks.
            tokio::task::consume_budget().await;
            if self.end.is_some_and(|end| self.offset >= end) {
                return Ok(None);
            }
            if let Some(chunks) = self.whole_frames()? {
                return Ok(Some(chunks));
            }
            if self.end.is_some() {
                return Ok(None);
            }
            if is_locked(&self.file)? {
                let pause = (idle / PAUSE_SHARE).clamp(MIN_PAUSE, MAX_PAUSE);
                tokio::time::sleep(pause).await;
                idle += pause;
            } else {
                self.end = Some(self.file.metadata()?.len());
            }
        }
    }

    /// The wanted output among the next frames, or `None` if no whole frame is there yet.
    fn whole_frames(&mut self) -> io::Result<Option<Vec<LogChunk>>> {
        let filled = self.file.read_at(&mut self.buffer, self.offset)?;
        let mut rest = &self.buffer[..filled];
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
                _ => {
                    return Err(io::Error::other(format!(
                        "it is damaged at byte {}",
                        self.offset
                    )));
                }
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
        self.offset += taken;
        if self.consume && taken > 0 {
            // A file system that cannot do this just keeps the bytes.
            let _ = fallocate(
                &self.file,
                FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                0,
                self.offset,
            );
        }
        Ok((taken > 0).then_some(chunks))
    }
}
