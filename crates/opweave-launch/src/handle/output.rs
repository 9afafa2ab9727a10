//! A job's output through all its attempts, and copying it to where people read it.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use opweave_backend::calls::retry;
use opweave_job::{JobSpec, State, Status};
use opweave_store::Launched;
use tokio::time::{Instant, timeout_at};

use super::JobHandle;
use super::lines::{Lines, Pieces};
use crate::job::View;
use crate::{Error, ErrorKind, LogQuery, LogStream, Result, Stream};

/// How long the start of a line is held back for its end, such as a progress bar's.
const LINE_PATIENCE: Duration = Duration::from_secs(1);

/// How many chunks are written at a time, if they are ready.
const BATCH: usize = 8;

/// How much of a worker's output its last lines are taken from.
const TAIL_BYTES: usize = 4_096;

impl JobHandle {
    /// The job's output from its start, attempt after attempt. It is read only as fast as it is
    /// taken. Following supervises the job if nobody else does.
    pub fn logs(&self, query: LogQuery) -> LogStream {
        let workers = self.spec().map(|spec| spec.rank_count());
        if let Some((rank, workers)) = query
            .rank
            .zip(workers)
            .filter(|(rank, workers)| rank >= workers)
        {
            let last = workers.saturating_sub(1);
            let error = Error::invalid(format_args!(
                "there is no rank {rank}: the job's last is rank {last}"
            ));
            return LogStream::new(stream::iter([Err(error)]));
        }
        if let Some(count) = query.tail {
            let (mut whole, mut so_far) = (query, query);
            (whole.tail, so_far.tail, so_far.follow) = (None, None, false);
            let all = query.follow.then(|| self.logs(whole));
            let tail = super::tail::of(self.logs(so_far), count, all);
            return LogStream::new(stream::once(tail).try_flatten());
        }
        let next = move |(handle, index): (Self, usize)| async move {
            let Some(launched) = handle.launched(index, query.follow).await? else {
                return Ok::<_, Error>(None);
            };
            let logs = handle.logs_of(launched, index, query).await?;
            Ok(Some((logs, (handle, index + 1))))
        };
        LogStream::new(stream::try_unfold((self.clone(), 0), next).try_flatten())
    }

    /// Copies the job's output to `stdout` and `stderr`. Where it is that of several workers, each
    /// line is prefixed with `[rank] `, or a service's with `[rank name] `; otherwise it is copied
    /// byte for byte.
    pub async fn write_logs(
        &self,
        query: LogQuery,
        stdout: impl Write + Send + 'static,
        stderr: impl Write + Send + 'static,
    ) -> Result<()> {
        let sinks = Sinks([Box::new(stdout), Box::new(stderr)]);
        self.copy_logs(query, sinks).await?
    }

    /// The outer error is the sinks', and the inner one the backend's.
    async fn copy_logs(&self, query: LogQuery, mut sinks: Sinks) -> Result<Result<()>> {
        let is_single =
            query.rank.is_some() || self.spec().is_some_and(|spec| spec.rank_count() == 1);
        let mut lines = Lines::new(!is_single);
        lines.services = self.spec().map(JobSpec::service_names).unwrap_or_default();
        let mut batches = self.logs(query).ready_chunks(BATCH);
        let mut outcome = Ok(());
        loop {
            let due = lines.held_since().map(|since| since + LINE_PATIENCE);
            let batch = match due {
                Some(due) => timeout_at(due, batches.next())
                    .await
                    .unwrap_or(Some(Vec::new())),
                None => batches.next().await,
            };
            let Some(batch) = batch else {
                sinks.write(lines.finish()).await?;
                return Ok(outcome);
            };
            for chunk in batch {
                match chunk {
                    Ok(chunk) => lines.push(chunk),
                    Err(error) => outcome = outcome.and(Err(error)),
                }
            }
            lines.release_older_than(LINE_PATIENCE, Instant::now());
            sinks = sinks.write(lines.take()).await?;
        }
    }

    /// Copies all of the job's output as [`JobHandle::write_logs`] does, and returns the outcome.
    /// Output that cannot be fetched is a [warning](crate::Notice::Warning), not an error.
    /// Output that cannot be written is an error at the job's end, unless the job has failed.
    pub async fn follow(
        &self,
        stdout: impl Write + Send + 'static,
        stderr: impl Write + Send + 'static,
    ) -> Result<Status> {
        let sinks = Sinks([Box::new(stdout), Box::new(stderr)]);
        let unwritten = match self.copy_logs(LogQuery::default().follow(), sinks).await {
            Err(error) if error.kind() == ErrorKind::OutputClosed => return Err(error),
            Ok(Ok(())) => None,
            Ok(Err(error)) => {
                let warning = format_args!("some output is missing: {error}");
                self.job.context.warn(warning);
                None
            }
            Err(error) => Some(error).inspect(|error| self.job.context.warn(error)),
        };
        match (self.wait().await?, unwritten) {
            (status, Some(error)) if status.state == State::Succeeded => {
                let error = error.context(&status);
                Err(error.with_hint("`opweave logs` shows the output again"))
            }
            (status, _) => Ok(status),
        }
    }

    /// Up to `count` of the last lines that `rank` wrote in the last attempt, as text.
    pub async fn last_lines(&self, rank: u32, count: usize) -> Result<Vec<String>> {
        let record = self.job.record();
        // A retry that could not be launched comes after it.
        let is_last = |(_, launched): &(_, &Launched)| launched.attempt <= record.status.attempt;
        let Some((index, launched)) = record.launches.iter().enumerate().rfind(is_last) else {
            return Ok(Vec::new());
        };
        let query = LogQuery::default()
            .rank(rank)
            .attempt(record.status.attempt);
        let mut logs = self.logs_of(launched.clone(), index, query).await?;
        let mut tail = Vec::new();
        while let Some(chunk) = logs.try_next().await? {
            tail.extend(&chunk.bytes[chunk.bytes.len().saturating_sub(TAIL_BYTES)..]);
            tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
        }
        let text = String::from_utf8_lossy(&tail);
        // Of a line that was redrawn, only the last state counts.
        let shown = text
            .lines()
            .filter_map(|line| line.rsplit('\r').find(|part| !part.trim().is_empty()));
        let mut lines: Vec<String> = shown.rev().take(count).map(str::to_owned).collect();
        lines.reverse();
        Ok(lines)
    }

    /// The launch at `index`. When following, waits until the backend has it or there will be none.
    async fn launched(&self, index: usize, follow: bool) -> Result<Option<Launched>> {
        if !follow {
            let record = self.job.store.read(self.id())?;
            return Ok(record.launches.get(index).cloned());
        }
        let is_settled = |view: &View| {
            let launched = view.record.launches.get(index);
            view.record.status.state.is_final()
                || launched.is_some_and(|launched| launched.locator.is_some() || launched.removed)
        };
        let view = self
            .view_when(|view| is_settled(view) || view.fault.is_some())
            .await;
        match &view.fault {
            Some(fault) if !is_settled(&view) => Err(fault.clone()),
            _ => Ok(view.record.launches.get(index).cloned()),
        }
    }

    async fn logs_of(
        &self,
        launched: Launched,
        index: usize,
        query: LogQuery,
    ) -> Result<LogStream> {
        // A launch has the attempts up to the next one's, if its backend restarts it.
        let next = self
            .job
            .record()
            .launches
            .get(index + 1)
            .map(|it| it.attempt);
        let is_wanted = query.attempt.is_none_or(|wanted| {
            wanted == launched.attempt
                || (launched.attempt..next.unwrap_or(u32::MAX)).contains(&wanted)
        });
        if launched.removed || launched.locator.is_none() || !is_wanted {
            return Ok(LogStream::from_iter([]));
        }
        let mut views = self.view.clone();
        // A launch that never started is removed under its reader's feet.
        let removed = async move {
            let is_removed = |view: &View| {
                view.record
                    .launches
                    .get(index)
                    .is_some_and(|launched| launched.removed)
            };
            let _ = views.wait_for(is_removed).await;
        };
        let run = retry(|| self.job.run(&launched)).await?;
        let job = Arc::clone(&self.job);
        let logs = stream::once(async move { job.call("logs", run.logs(query)).await });
        let logs = logs.try_flatten();
        Ok(LogStream::new(logs.take_until(removed)))
    }
}

/// Standard output and standard error.
struct Sinks([Box<dyn Write + Send>; 2]);

impl Sinks {
    /// On a thread of its own, so that a reader who pauses does not hold up supervision.
    async fn write(mut self, pieces: Pieces) -> Result<Self> {
        if pieces.is_empty() {
            return Ok(self);
        }
        let write = move || {
            for (stream, bytes) in pieces {
                let sink = &mut self.0[usize::from(stream == Stream::Stderr)];
                sink.write_all(&bytes).and_then(|()| sink.flush())?;
            }
            Ok(self)
        };
        let written = tokio::task::spawn_blocking(write).await;
        written
            .unwrap_or_else(|panic| Err(io::Error::other(panic)))
            .map_err(|cause: io::Error| {
                let kind = match cause.kind() {
                    io::ErrorKind::BrokenPipe => ErrorKind::OutputClosed,
                    _ => ErrorKind::Other,
                };
                Error::cannot("write the job's output", cause).with_kind(kind)
            })
    }
}
