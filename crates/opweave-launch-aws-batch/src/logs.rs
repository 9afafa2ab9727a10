//! A job's output, from CloudWatch Logs. Each attempt of each node has a stream of its own there.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use aws_sdk_batch::types::JobDetail;
use futures::stream;
use opweave_launch::backend::Progress;
use opweave_launch::{ErrorKind, LogChunk, LogQuery, LogStream, Result, Stream};
use tokio::time::{Instant, sleep_until};

use crate::clock::{now_millis, since};
use crate::fault::Cause;
use crate::run::{BatchRun, Sighting};

const GROUP: &str = "/aws/batch/job";

pub(crate) fn stream(run: BatchRun, query: LogQuery) -> LogStream {
    let reader = Reader {
        run,
        query,
        asked_at: now_millis(),
        ranks: BTreeMap::new(),
        round: VecDeque::new(),
        next_look: Instant::now(),
        whole_at: None,
        last_round: false,
    };
    LogStream::new(stream::try_unfold(reader, |mut reader| async move {
        Ok(reader.next().await?.map(|chunk| (chunk, reader)))
    }))
}

/// Reads in rounds: look at the job, then take a page from each rank in turn until all are drained.
struct Reader {
    run: BatchRun,
    query: LogQuery,
    asked_at: i64,
    ranks: BTreeMap<u32, Cursor>,
    /// The ranks that may have more in this round.
    round: VecDeque<u32>,
    next_look: Instant,
    /// When the last lines will have arrived, once the job has ended.
    whole_at: Option<Instant>,
    last_round: bool,
}

#[derive(Default)]
struct Cursor {
    /// Oldest attempt first, each with the token to go on from.
    streams: Vec<(String, Option<String>)>,
    /// The one being read in this round.
    at: usize,
}

impl Reader {
    async fn next(&mut self) -> Result<Option<LogChunk>> {
        loop {
            let step = match self.round.pop_front() {
                Some(rank) => self.read(rank).await,
                None if self.last_round => return Ok(None),
                None => self.begin_round().await.map(|()| None),
            };
            match step {
                Ok(Some(chunk)) => return Ok(Some(chunk)),
                Ok(None) => {}
                // The tokens have not moved, so the next round loses and repeats nothing.
                Err(error)
                    if error.kind() == ErrorKind::Unavailable
                        && self.query.follow
                        && !self.last_round => {}
                Err(error) => return Err(error),
            }
        }
    }

    async fn begin_round(&mut self) -> Result<()> {
        let timing = self.run.region.api.timing;
        sleep_until(self.next_look).await;
        self.next_look = Instant::now() + timing.poll_interval;
        let (progress, sighting) = self.run.look().await?;
        if matches!(progress, Progress::Ended(_)) {
            let left = sighting
                .as_ref()
                .map_or(Duration::ZERO, |s| still_arriving(s, timing.log_delay));
            let whole_at = *self.whole_at.get_or_insert(Instant::now() + left);
            self.next_look = self.next_look.min(whole_at);
        }
        self.last_round = match self.whole_at {
            Some(whole_at) => whole_at <= Instant::now(),
            None => !self.query.follow,
        };
        let nodes = (0..).zip(sighting.iter().flat_map(|sighting| &sighting.nodes));
        for (rank, node) in nodes.filter(|(rank, _)| self.query.wants(*rank)) {
            let cursor = self.ranks.entry(rank).or_default();
            for name in node.iter().flat_map(|node| stream_names(node)) {
                if cursor.streams.iter().all(|(known, _)| known != name) {
                    cursor.streams.push((name.to_owned(), None));
                }
            }
            cursor.at = 0;
            self.round.push_back(rank);
        }
        Ok(())
    }

    /// Reads one page.
    async fn read(&mut self, rank: u32) -> Result<Option<LogChunk>> {
        let cursor = self.ranks.entry(rank).or_default();
        let is_newest = cursor.at + 1 == cursor.streams.len();
        let Some((name, token)) = cursor.streams.get_mut(cursor.at) else {
            return Ok(None);
        };
        let region = &self.run.region;
        let request = (region.api.logs.get_log_events())
            .log_group_name(GROUP)
            .log_stream_name(&*name)
            .start_from_head(true)
            .set_next_token(token.clone());
        region.pace_log_read().await;
        let page = region
            .api
            .call("logs:GetLogEvents", || request.clone().send());
        let (events, next) = match page.await {
            Ok(page) => (page.events.unwrap_or_default(), page.next_forward_token),
            // A stream is named before it exists.
            Err(fault) if fault.cause == Cause::NotFound => (Vec::new(), None),
            Err(fault) => return Err(fault.into()),
        };
        // An empty page is not the end: getting the same token back is. A busy stream never gets
        // there, so the output so far ends at the time of asking.
        let newest = events.last().and_then(|event| event.timestamp());
        let is_recent = newest.is_some_and(|at| at >= self.asked_at);
        let drained =
            next.is_none() || next == *token || (is_recent && is_newest && self.whole_at.is_none());
        *token = next.or(token.take());
        cursor.at += usize::from(drained);
        self.round.push_back(rank);

        let lines = events
            .iter()
            .flat_map(|e| [e.message().unwrap_or_default(), "\n"]);
        let text: String = lines.collect();
        Ok((!text.is_empty()).then(|| LogChunk::new(rank, Stream::Stdout, text)))
    }
}

fn stream_names(node: &JobDetail) -> impl Iterator<Item = &str> {
    let earlier = node.attempts().iter();
    let earlier = earlier.filter_map(|attempt| attempt.container()?.log_stream_name());
    earlier.chain(node.container().and_then(|c| c.log_stream_name()))
}

/// How much longer the last lines of an ended job may take to arrive.
fn still_arriving(sighting: &Sighting, delay: Duration) -> Duration {
    let nodes = sighting.nodes.iter().flatten();
    let nodes = nodes.filter(|node| stream_names(node).next().is_some());
    let left =
        nodes.map(|node| delay.saturating_sub(node.stopped_at().map_or(Duration::ZERO, since)));
    left.max().unwrap_or_default()
}
