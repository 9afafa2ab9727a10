//! The follower, on a service that is slow to start, cuts reads short and goes away.

#![allow(clippy::unwrap_used, reason = "a test's helpers")]

use std::ops::{Range, RangeInclusive};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::StreamExt;
use opweave_backend::{
    Error, ErrorKind, LogChunk, LogQuery, LogSink, LogSource, Logs, Result, Stream, async_trait,
    follow,
};
use proptest::collection::vec;
use proptest::prelude::*;
use tokio::time::{Instant, sleep};

use crate::seconds;

/// Each rank writes one byte in each second of its life: the count of those before.
struct Service {
    began: Instant,
    lives: Vec<Range<u64>>,
    outage: Range<u64>,
    /// After how many bytes each read in turn breaks off.
    cuts: Vec<u8>,
    reads: AtomicUsize,
    /// What every read of rank 0 fails with, and in which seconds.
    broken: Option<(ErrorKind, Range<u64>)>,
}

impl Service {
    fn new(lives: impl IntoIterator<Item = Range<u64>>) -> Self {
        Self {
            began: Instant::now(),
            lives: lives.into_iter().collect(),
            outage: 0..0,
            cuts: Vec::new(),
            reads: AtomicUsize::new(0),
            broken: None,
        }
    }

    fn now(&self) -> Result<u64> {
        let now = self.began.elapsed().as_secs();
        match self.outage.contains(&now) {
            true => Err(Error::unavailable("it is away")),
            false => Ok(now),
        }
    }
}

#[async_trait]
impl LogSource for Service {
    type Cursor = u8;

    async fn look(&self) -> Result<Logs> {
        let (now, mut logs) = (self.now()?, Logs::default());
        for (rank, life) in (0..).zip(&self.lives).filter(|(_, life)| life.start <= now) {
            logs.add(rank, "log", now < life.end);
        }
        logs.ended = self.lives.iter().all(|life| life.end <= now);
        Ok(logs)
    }

    async fn changed(&self) {
        sleep(seconds(1)).await;
    }

    fn pauses(&self) -> RangeInclusive<Duration> {
        seconds(1)..=seconds(4)
    }

    async fn read(&self, _: &str, cursor: &mut u8, sink: &mut LogSink) -> Result<()> {
        if let Some((kind, time)) = &self.broken
            && sink.rank() == 0
            && time.contains(&self.now()?)
        {
            return Err(Error::new(*kind, "it is broken"));
        }
        let life = &self.lives[sink.rank() as usize];
        let written = (self.now()?.min(life.end) - life.start) as u8;
        let cut = self.cuts.get(self.reads.fetch_add(1, Ordering::Relaxed));
        let end = cut.map_or(written, |cut| written.min(*cursor + cut));
        sink.send(LogChunk::new(
            sink.rank(),
            Stream::Stdout,
            Vec::from_iter(*cursor..end),
        ))
        .await;
        *cursor = end;
        if end < written {
            Err(Error::unavailable("it broke off"))
        } else {
            Ok(())
        }
    }
}

/// Each rank's bytes, and the error that came after them all.
async fn read(service: Service, query: LogQuery) -> (Vec<Vec<u8>>, Option<Error>) {
    let mut ranks = vec![Vec::new(); service.lives.len()];
    let mut items: Vec<_> = follow(service, query).collect().await;
    let error = items.pop_if(|last| last.is_err()).and_then(Result::err);
    for chunk in items.into_iter().map(Result::unwrap) {
        ranks[chunk.rank as usize].extend(chunk.bytes);
    }
    (ranks, error)
}

proptest! {
    #[test]
    fn every_byte_comes_once_and_in_order(
        lives in vec((0..20u64, 0..30u64), 1..4),
        outage in (0..50u64, 0..200u64),
        cuts in vec(1..5u8, 0..40),
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build()?;
        let found = runtime.block_on(async {
            let service = Service::new(lives.iter().map(|&(start, length)| start..start + length));
            let outage = outage.0..outage.0 + outage.1;
            read(Service { outage, cuts, ..service }, LogQuery::default().follow()).await
        });
        let written = lives.iter().map(|&(_, length)| Vec::from_iter(0..length as u8));
        prop_assert_eq!(found, (written.collect(), None));
    }
}

#[tokio::test(start_paused = true)]
async fn the_output_so_far_waits_for_nobody() {
    let service = Service::new([0..100, 50..100, 1..100]);
    sleep(seconds(3)).await;
    let began = Instant::now();
    let (ranks, error) = read(service, LogQuery::default()).await;
    assert_eq!(
        (ranks, error),
        (vec![vec![0, 1, 2], vec![], vec![0, 1]], None)
    );
    assert_eq!(began.elapsed(), Duration::ZERO);
}

fn broken(kind: ErrorKind, time: Range<u64>, lives: &[Range<u64>]) -> Service {
    Service {
        broken: Some((kind, time)),
        ..Service::new(lives.to_vec())
    }
}

#[tokio::test(start_paused = true)]
async fn a_log_that_cannot_be_read_is_an_error_that_costs_the_others_nothing() {
    for kind in [ErrorKind::Unavailable, ErrorKind::Denied, ErrorKind::Other] {
        let (ranks, error) = read(
            broken(kind, 0..u64::MAX, &[0..2, 0..60]),
            LogQuery::default().follow(),
        )
        .await;
        assert_eq!(
            (ranks, error.unwrap().kind()),
            (vec![vec![], (0..60).collect()], kind)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_error_that_will_not_pass_is_told_long_before_the_end() {
    for kind in [ErrorKind::Denied, ErrorKind::Other] {
        let (began, service) = (Instant::now(), broken(kind, 0..u64::MAX, &[0..200, 0..200]));
        let (_, error) = read(service, LogQuery::default().rank(0).follow()).await;
        assert_eq!(error.unwrap().kind(), kind);
        assert!(began.elapsed() < seconds(10));
    }
}

#[tokio::test(start_paused = true)]
async fn a_login_that_expires_and_an_outage_of_the_logs_alone_are_sat_out() {
    for kind in [ErrorKind::Denied, ErrorKind::Unavailable] {
        // Rank 0 has begun and ended before its log can be read.
        let (ranks, error) = read(
            broken(kind, 5..100, &[10..12, 0..200]),
            LogQuery::default().follow(),
        )
        .await;
        assert_eq!((ranks, error), (vec![vec![0, 1], (0..200).collect()], None));
    }
}

/// The log of a container with one worker, which arrives in parts of this size.
struct Container(&'static [u8], usize);

#[async_trait]
impl LogSource for Container {
    type Cursor = ();

    async fn look(&self) -> Result<Logs> {
        let mut logs = Logs::default();
        logs.add_replica(0..1, "log", false);
        Ok(logs)
    }

    async fn changed(&self) {}

    fn pauses(&self) -> RangeInclusive<Duration> {
        seconds(1)..=seconds(1)
    }

    async fn read(&self, _: &str, _: &mut (), sink: &mut LogSink) -> Result<()> {
        for part in self.0.chunks(self.1) {
            sink.send(LogChunk::new(0, Stream::Stdout, part)).await;
        }
        Ok(())
    }
}

#[tokio::test(start_paused = true)]
async fn marks_are_left_out_wherever_the_log_is_cut() {
    let log = b"10%\x1eopweave: progress\n 20%\n\x1e\x1eopweave: stall 1 x\nend\x1eop";
    for size in 1..=log.len() {
        let chunks = follow(Container(log, size), LogQuery::default());
        let output = chunks.map(|chunk| chunk.unwrap().bytes).concat().await;
        assert_eq!(output, b"10% 20%\n\x1eend\x1eop", "in parts of {size}");
    }
}
