//! The replicas' output. Kubernetes merges stdout and stderr.

mod activity;
mod cursor;
mod gaps;
mod saved;

use std::collections::HashMap;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::time::Duration;

use futures::AsyncReadExt;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use kube::api::LogParams;
use opweave_backend::{
    Error, ErrorKind, LogChunk, LogSink, LogSource, Logs, Progress, Result, Stream, async_trait,
};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

pub(crate) use self::activity::activity;
use self::cursor::{Cursor, Start};
use self::gaps::Gap;
pub(crate) use self::gaps::Gaps;
pub(crate) use self::saved::Saved;
use crate::marks;
use crate::run::Followed;
use crate::state::{job, pod, restarts};

const CHUNK_BYTES: usize = 32 * 1024;

/// Stands for this machine's copy of a rank's log. No pod can have this name.
const SAVED: &str = "(saved)";

/// The start-up program has written its first line by this long after its start.
const START_UP_TIME: SignedDuration = SignedDuration::from_secs(5);

/// A connection can die without a word. One that has been silent for this long is made anew: the
/// shorter time is for a worker that has ended.
const SILENCE: Duration = Duration::from_secs(120);
const SILENCE_AFTER_END: Duration = Duration::from_secs(5);

pub(crate) struct PodLogs {
    followed: Arc<Followed>,
    follow: bool,
    /// The version of the last look, and whether the attempt was waiting.
    last: Mutex<(u64, bool)>,
    /// What the last look showed of each replica, by its first rank.
    replicas: Mutex<HashMap<u32, Replica>>,
}

#[derive(Clone, Default)]
struct Replica {
    ranks: Range<u32>,
    /// Whether it may have run in a pod that is gone.
    is_gone: bool,
    /// If its log begins with the start-up program's first line, when that was written.
    marked_at: Option<Timestamp>,
    /// Whether it had gone back to its queue before the first look.
    was_requeued: bool,
}

#[async_trait]
impl LogSource for PodLogs {
    type Cursor = Cursor;

    async fn look(&self) -> Result<Logs> {
        let (reading, mut logs) = (self.followed.read().await?, Logs::default());
        let progress = &reading.verdict.progress;
        *self.last.lock() = (reading.version, *progress != Progress::Running);
        logs.ended = matches!(progress, Progress::Ended(_));
        let (objects, mut pods) = (&reading.objects, HashMap::<_, Vec<_>>::new());
        for pod in &objects.pods {
            pods.entry(pod::rank(pod)).or_default().push(pod);
        }
        let jobs = objects.jobs.iter();
        let jobs = jobs.flat_map(|it| job::ranks(it).map(move |rank| (rank, it)));
        let (jobs, mut replicas) = (HashMap::<_, _>::from_iter(jobs), self.replicas.lock());
        for ranks in self.followed.replicas() {
            let (rank, job) = (ranks.start, jobs.get(&ranks.start).copied());
            let mut pods = pods.remove(&Some(rank)).unwrap_or_default();
            pods.sort_by_key(|pod| pod.creation_timestamp());
            let lacks_one =
                (pods.last()).is_some_and(|it| restarts::before(it).0 as usize >= pods.len());
            let replica = replicas.entry(rank).or_insert_with(|| Replica {
                ranks: ranks.clone(),
                was_requeued: lacks_one || job.is_some_and(job::was_requeued),
                ..Replica::default()
            });
            replica.is_gone = pods.is_empty() && job.is_none_or(|it| may_have_run(it, rank));
            for pod in pods.into_iter().filter(|it| pod::has_started(it)) {
                replica.marked_at = pod::started_at(pod).filter(|_| pod::has_start_up_program(pod));
                if let Some(first) = objects.first_number() {
                    logs.of_attempt(first.saturating_add(restarts::before(pod).0));
                }
                let is_growing = pod::is_active(pod, Timestamp::now());
                logs.add_replica(ranks.clone(), pod.name_any(), is_growing);
            }
            if logs.ended || !self.follow {
                objects.number().map(|number| logs.of_attempt(number));
                logs.add_replica(ranks, SAVED, false);
            }
        }
        Ok(logs)
    }

    async fn changed(&self) {
        let (version, waiting) = *self.last.lock();
        self.followed.subscription.changed(version, waiting).await;
    }

    fn pauses(&self) -> RangeInclusive<Duration> {
        Duration::from_millis(500)..=Duration::from_secs(8)
    }

    async fn read(&self, pod: &str, cursor: &mut Cursor, sink: &mut LogSink) -> Result<()> {
        if pod == SAVED {
            return self.read_saved(cursor, sink).await;
        }
        let (api, rank) = (&self.followed.cluster.api, sink.rank());
        let (is_whole, is_resumed) = (cursor.since().is_none(), cursor.pod.as_deref() == Some(pod));
        let mut log = match api.log(pod, &params(sink.follows(), cursor.since())).await {
            // The pod has gone, or its container never ran or has been cleared away.
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Invalid) => {
                return Ok(());
            }
            other => other?,
        };
        let broken = |cause: &dyn std::fmt::Display| {
            Error::unavailable(format_args!("the output of rank {rank} broke off: {cause}"))
        };
        cursor.pod = Some(pod.to_owned());
        let (mut decoder, mut buffer) = (cursor.decoder(), vec![0; CHUNK_BYTES]);
        let (mut heard, mut checks_start) = (Instant::now(), is_whole);
        loop {
            let read = timeout(SILENCE_AFTER_END, log.read(&mut buffer)).await;
            let limit = match (sink.follows(), sink.is_growing()) {
                (false, _) => api.timeout,
                (true, true) => SILENCE,
                (true, false) => SILENCE_AFTER_END,
            };
            let count = match read {
                Err(_) if heard.elapsed() < limit => continue,
                Err(_) => return Err(broken(&"nothing came")),
                Ok(Err(error)) => return Err(broken(&error)),
                Ok(Ok(count)) => count,
            };
            let output = match count {
                0 => decoder.flush(),
                _ => decoder.decode(&buffer[..count]),
            };
            let mut is_rotated = is_resumed && std::mem::take(&mut decoder.has_skipped);
            if let Some(start) = decoder.start.filter(|_| checks_start) {
                checks_start = false;
                is_rotated |= self.lacks_start(rank, pod, start).await;
            }
            if is_rotated {
                self.note(Gap::Rotated, rank);
            }
            send(sink, output).await;
            if count == 0 {
                return Ok(());
            }
            heard = Instant::now();
        }
    }
}

impl PodLogs {
    pub(crate) fn new(followed: Arc<Followed>, follow: bool) -> Self {
        Self {
            followed,
            follow,
            last: Mutex::default(),
            replicas: Mutex::default(),
        }
    }

    fn replica(&self, rank: u32) -> Replica {
        self.replicas.lock().get(&rank).cloned().unwrap_or_default()
    }

    fn note(&self, gap: Gap, rank: u32) {
        self.followed.gaps.add(gap, self.replica(rank).ranks);
        // A follower may go on for days. The other kinds are told together, at the end.
        if self.follow && gap == Gap::Rotated {
            self.followed.gaps.tell();
        }
    }

    /// Whether a log that was asked for from its beginning has lost that.
    async fn lacks_start(&self, rank: u32, pod: &str, start: Start) -> bool {
        let Some(marked_at) = self.replica(rank).marked_at else {
            return self.followed.saved.began_earlier(pod, start.stamp).await;
        };
        let is_due = Timestamp::now().duration_since(marked_at) > START_UP_TIME;
        !start.is_marked && (start.stamp.is_some() || is_due)
    }

    /// Passes on what only this machine's copy of the log has.
    async fn read_saved(&self, cursor: &mut Cursor, sink: &mut LogSink) -> Result<()> {
        use tokio::io::AsyncReadExt;
        if self.follow {
            self.followed.saved.wait().await;
        }
        let (path, replica) = (
            self.followed.saved.path(sink.rank()),
            self.replica(sink.rank()),
        );
        if replica.was_requeued {
            self.note(Gap::Requeued, sink.rank());
        }
        let failed = |error| Error::cannot(format_args!("read {}", path.display()), error);
        let mut file = match tokio::fs::File::open(&path).await {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                if replica.is_gone && cursor.pod.is_none() {
                    self.note(Gap::Deleted, sink.rank());
                }
                return Ok(());
            }
            other => other.map_err(failed)?,
        };
        let (mut decoder, mut buffer) = (cursor.decoder(), vec![0; CHUNK_BYTES]);
        while let count @ 1.. = file.read(&mut buffer).await.map_err(failed)? {
            send(sink, decoder.decode(&buffer[..count])).await;
        }
        send(sink, decoder.flush()).await;
        Ok(())
    }
}

impl Drop for PodLogs {
    fn drop(&mut self) {
        self.followed.gaps.tell();
    }
}

/// Whether the replica `rank` of `job`, which has no pod now, may have run in one.
fn may_have_run(job: &Job, rank: u32) -> bool {
    let is_unstarted = marks::annotation(job, marks::UNSTARTED) == Some(true);
    let is_over = job::is_over(job) || job::stopped_as(job).is_some();
    !is_unstarted && (is_over || job::has_completed(job, rank) || job::has_failed(job, rank))
}

async fn send(sink: &mut LogSink, bytes: Vec<u8>) {
    sink.send(LogChunk::new(sink.rank(), Stream::Stdout, bytes))
        .await;
}

fn params(follow: bool, since_time: Option<Timestamp>) -> LogParams {
    LogParams {
        container: Some(marks::CONTAINER.to_owned()),
        timestamps: true,
        follow,
        since_time,
        ..LogParams::default()
    }
}
