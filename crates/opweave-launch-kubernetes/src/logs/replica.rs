//! Reading one replica's output.

use std::time::Duration;

use futures::channel::mpsc;
use futures::{AsyncReadExt, SinkExt};
use opweave_launch::{Error, ErrorKind, LogChunk, Result, Stream};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::cursor::Cursor;
use super::{View, params};
use crate::run::Followed;

const CHUNK_BYTES: usize = 32 * 1024;

/// The pause before connecting again. It doubles while that brings nothing new.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);

/// A connection can die without a word. One that has been silent for this long is made anew: the
/// shorter time is for a worker that has ended.
const SILENCE: Duration = Duration::from_secs(120);
const SILENCE_AFTER_END: Duration = Duration::from_secs(5);

/// How often a whole log is asked for before its node is taken to be out of reach.
const TRIES: u32 = 3;

pub(super) struct Reader<'a> {
    followed: &'a Followed,
    rank: u32,
    view: watch::Receiver<View>,
    output: mpsc::Sender<LogChunk>,
    cursor: Cursor,
    pause: Duration,
}

impl<'a> Reader<'a> {
    pub(super) fn new(
        followed: &'a Followed,
        rank: u32,
        view: watch::Receiver<View>,
        output: mpsc::Sender<LogChunk>,
    ) -> Self {
        Self {
            followed,
            rank,
            view,
            output,
            cursor: Cursor::default(),
            pause: FIRST_PAUSE,
        }
    }

    pub(super) async fn read_so_far(mut self) -> Result<()> {
        let source = self.view.borrow().pods.get(&self.rank).cloned();
        let mut result = Ok(());
        if let Some(source) = source {
            for tries_left in (0..TRIES).rev() {
                result = self.read_pod(&source.pod, false).await;
                if result.is_ok() || tries_left == 0 {
                    break;
                }
                sleep(FIRST_PAUSE).await;
            }
        }
        self.read_saved().await.and(result)
    }

    pub(super) async fn follow(mut self) -> Result<()> {
        let (mut whole, mut failures, mut result) = (None, 0, Ok(()));
        loop {
            let (source, ended) = {
                let view = self.view.borrow_and_update();
                (view.pods.get(&self.rank).cloned(), view.ended)
            };
            let Some(source) = source.filter(|it| whole.as_ref() != Some(&it.pod)) else {
                if ended || self.view.changed().await.is_err() {
                    self.followed.saved.wait().await;
                    return self.read_saved().await.and(result);
                }
                continue;
            };
            // A followed log may end early, so only one read after the worker's end counts as whole.
            match self.read_pod(&source.pod, source.growing).await {
                // Later on, it is a login that has expired, and may be renewed.
                Err(error)
                    if error.kind() == ErrorKind::Denied && self.cursor.since().is_none() =>
                {
                    return Err(error);
                }
                _ if source.growing => self.pause().await,
                Err(_) if failures + 1 < TRIES => {
                    failures += 1;
                    // A new view shows that the API server, at least, can be reached.
                    self.view.mark_unchanged();
                    let _ = self.view.changed().await;
                }
                last => (whole, result) = (Some(source.pod), last),
            }
        }
    }

    /// Passes on what one connection brings.
    async fn read_pod(&mut self, pod: &str, follow: bool) -> Result<()> {
        let api = &self.followed.cluster.api;
        let mut log = match api.log(pod, &params(follow, self.cursor.since())).await {
            // The pod has gone, or its container never ran or has been cleared away.
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Invalid) => {
                return Ok(());
            }
            other => other?,
        };
        let rank = self.rank;
        let broken = |cause: &dyn std::fmt::Display| {
            Error::unavailable(format_args!("the output of rank {rank} broke off: {cause}"))
        };
        let mut decoder = self.cursor.decoder();
        let mut buffer = vec![0; CHUNK_BYTES];
        let mut heard = Instant::now();
        loop {
            let Ok(count) = timeout(SILENCE_AFTER_END, log.read(&mut buffer)).await else {
                let limit = match (follow, is_growing(&self.view.borrow(), rank)) {
                    (false, _) => api.timeout,
                    (true, true) => SILENCE,
                    (true, false) => SILENCE_AFTER_END,
                };
                if heard.elapsed() >= limit {
                    return Err(broken(&"nothing came"));
                }
                continue;
            };
            let count = count.map_err(|error| broken(&error))?;
            if count == 0 {
                return Ok(());
            }
            if send(&mut self.output, rank, decoder.decode(&buffer[..count])).await {
                self.pause = FIRST_PAUSE;
            }
            heard = Instant::now();
        }
    }

    /// Passes on what only this machine's copy of the log has.
    async fn read_saved(&mut self) -> Result<()> {
        use tokio::io::AsyncReadExt;
        let path = self.followed.saved.path(self.rank);
        let failed = |error| Error::other(format_args!("cannot read {}: {error}", path.display()));
        let mut file = match tokio::fs::File::open(&path).await {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(()),
            other => other.map_err(failed)?,
        };
        let mut decoder = self.cursor.decoder();
        let mut buffer = vec![0; CHUNK_BYTES];
        while let count @ 1.. = file.read(&mut buffer).await.map_err(failed)? {
            let bytes = decoder.decode(&buffer[..count]);
            send(&mut self.output, self.rank, bytes).await;
        }
        Ok(())
    }

    /// Waits before connecting again, but not past the worker's end.
    async fn pause(&mut self) {
        let rank = self.rank;
        let ended = self.view.wait_for(|view| !is_growing(view, rank));
        let _ = timeout(self.pause, ended).await;
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
    }
}

fn is_growing(view: &View, rank: u32) -> bool {
    view.pods.get(&rank).is_some_and(|source| source.growing)
}

/// Says whether there was anything to send.
async fn send(output: &mut mpsc::Sender<LogChunk>, rank: u32, bytes: Vec<u8>) -> bool {
    // The receiver is dropped only together with the readers.
    !bytes.is_empty()
        && (output
            .send(LogChunk::new(rank, Stream::Stdout, bytes))
            .await)
            .is_ok()
}
