//! A job's output, from CloudWatch Logs. Each attempt of each node has a stream of its own there.

use std::ops::RangeInclusive;
use std::time::Duration;

use aws_sdk_batch::types::JobDetail;
use opweave_backend::shell::Report;
use opweave_backend::{
    Error, LogChunk, LogSink, LogSource, Logs, Progress, Result, Run, Stream, async_trait,
};
use serde_json::json;
use tokio::time::sleep;

use crate::clock::{now_millis, since};
use crate::facts::has_ended;
use crate::fault::Cause;
use crate::reports::log_group;
use crate::run::BatchRun;

#[async_trait]
impl LogSource for BatchRun {
    /// The stream that is being read, and the token to go on from.
    type Cursor = (String, Option<String>);

    async fn look(&self) -> Result<Logs> {
        let ((progress, sighting), mut logs) = (self.describe().await?, Logs::default());
        let delay = self.region.api.timing.log_delay;
        let mut still_arriving = Duration::ZERO;
        let group = sighting.as_ref().map_or("", |it| log_group(&it.job));
        for node in sighting.iter().flat_map(|it| &it.nodes) {
            let mut streams = node.detail.iter().flat_map(|it| streams(it)).peekable();
            let mut numbers = sighting.iter().flat_map(|it| it.first_attempt()..);
            while let Some((name, stopped)) = streams.next() {
                logs.of_attempt(numbers.next().unwrap_or(1));
                let left = delay.saturating_sub(stopped.map_or(Duration::ZERO, since));
                still_arriving = still_arriving.max(left);
                // Lines may come later still, so only a newer stream or the job's end closes one.
                let growing = streams.peek().is_none() || !left.is_zero();
                let name = json!((group, name, node.reports())).to_string();
                logs.add_replica(node.ranks.clone(), name, growing);
            }
        }
        logs.ended = matches!(progress, Progress::Ended(_));
        if logs.ended {
            sleep(still_arriving).await;
        }
        Ok(logs)
    }

    async fn changed(&self) {
        Run::changed(self).await;
    }

    fn pauses(&self) -> RangeInclusive<Duration> {
        let interval = self.region.api.timing.poll_interval;
        interval..=interval
    }

    async fn read(&self, name: &str, cursor: &mut Self::Cursor, sink: &mut LogSink) -> Result<()> {
        if cursor.0 != name {
            *cursor = (name.to_owned(), None);
        }
        let (api, asked_at, token) = (&self.region.api, now_millis(), &mut cursor.1);
        let (group, stream, has_report): (String, String, bool) =
            serde_json::from_str(name).map_err(|cause| Error::cannot("find a log", cause))?;
        let request = api.logs.get_log_events().log_group_name(group);
        let request = request.log_stream_name(stream).start_from_head(true);
        loop {
            self.region.pace_log_read().await;
            let page = request.clone().set_next_token(token.clone()).send();
            let page = match api.call("logs:GetLogEvents", page).await {
                // A stream is named before it exists.
                Err(fault) if fault.cause == Cause::NotFound => return Ok(()),
                page => page?,
            };
            let lines = page.events().iter().filter_map(|event| event.message());
            let is_report = |line: &str| has_report && Report::parse(line.as_bytes()).is_some();
            let lines = lines.filter(|line| !is_report(line));
            let text: String = lines.flat_map(|line| [line, "\n"]).collect();
            sink.send(LogChunk::new(sink.rank(), Stream::Stdout, text))
                .await;
            // An empty page is not the end: getting the same token back is. A busy stream never gets
            // there, so the output so far ends at the time of asking.
            let newest = page.events().last().and_then(|event| event.timestamp());
            let next = page.next_forward_token.or(token.clone());
            if std::mem::replace(token, next) == *token
                || (sink.is_growing() && newest >= Some(asked_at))
            {
                return Ok(());
            }
        }
    }
}

/// A node's streams, oldest attempt first, each with the time of its end.
fn streams(node: &JobDetail) -> impl Iterator<Item = (&str, Option<i64>)> {
    let earlier = node.attempts().iter();
    let earlier =
        earlier.filter_map(|it| Some((it.container()?.log_stream_name()?, it.stopped_at())));
    let name = node.container().and_then(|c| c.log_stream_name());
    // Between two attempts, the node may still name the stream of the last one.
    let current = name.filter(|name| earlier.clone().all(|(known, _)| known != *name));
    let stopped = node.stopped_at().filter(|_| has_ended(node));
    earlier.chain(current.map(|name| (name, stopped)))
}
