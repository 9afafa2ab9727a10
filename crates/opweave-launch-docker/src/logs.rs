//! The replicas' output, whole and once, from a log service that promises less.
//!
//! The engine keeps one record per line, or per 16 KiB of a longer line. A followed stream can
//! break, and may end before the last records. Then the log is read again from its start, passing
//! over as many records as were delivered.
//!
//! Podman may give a record that is only half written, and a followed stream then skips its rest.
//! So its log is polled, and the last record counts once two reads agree on it.

use std::ops::RangeInclusive;
use std::time::Duration;

use bollard::container::LogOutput;
use bollard::errors::Error as Fault;
use bollard::query_parameters::LogsOptions;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use opweave_backend::{Activity, LogChunk, LogSink, LogSource, Logs, Result, Stream, async_trait};
use tokio::time::{Instant, sleep};

use crate::container::{Container, Phase};
use crate::engine::{self, RECONNECT_PAUSE};
use crate::note::{self, Note};
use crate::run::DockerRun;

/// The size of each record of a long line but its last.
const PART_BYTES: usize = 16 << 10;
const LONGEST_REST: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Cursor {
    delivered: u64,
    last: Option<Record>,
    /// The last record of a poll, if it is not yet known to be whole, and its number.
    unsure: Option<(u64, Record)>,
    /// For stdout and stderr, the time of a line that has not ended.
    open_lines: [Option<Vec<u8>>; 2],
}

#[derive(PartialEq, Eq)]
struct Record {
    stream: Stream,
    /// The same for all the parts of one line.
    time: Vec<u8>,
    bytes: Vec<u8>,
}

#[async_trait]
impl LogSource for DockerRun {
    type Cursor = Cursor;

    async fn look(&self) -> Result<Logs> {
        self.news.lock().clear();
        let (note, mut logs) = (note::read(&self.dir), Logs::default());
        logs.ended = !matches!(note, Some(Note::Waiting(_) | Note::Starting));
        for one in self.containers().await? {
            match one.phase {
                Phase::Created => logs.ended &= note.is_some(),
                phase => {
                    logs.ended &= phase == Phase::Exited;
                    logs.add_replica(one.ranks(), one.name(), phase == Phase::Running);
                }
            }
        }
        Ok(logs)
    }

    async fn changed(&self) {
        opweave_backend::Run::changed(self).await;
    }

    fn pauses(&self) -> RangeInclusive<Duration> {
        RECONNECT_PAUSE..=RECONNECT_PAUSE
    }

    async fn read(&self, name: &str, cursor: &mut Cursor, sink: &mut LogSink) -> Result<()> {
        // Podman's times are whole seconds, so they tell neither records nor lines apart.
        let has_exact_times = self.engine.podman.is_none();
        if !sink.follows() && has_exact_times && self.has_all(name, cursor).await {
            return Ok(());
        }
        let (rank, start) = (sink.rank(), Instant::now());
        let polls = sink.follows() && self.engine.podman.is_some();
        let read = async {
            let mut records = self.records(name, sink.follows() && !polls, "all");
            let (mut count, mut held) = (0, None);
            while let Some(output) = records.next().await {
                let mut record = Record::of(output?)?;
                if !has_exact_times {
                    record.time.clear();
                }
                count += 1;
                if count > cursor.delivered {
                    let whole = if polls {
                        held.replace(record)
                    } else {
                        Some(record)
                    };
                    if let Some(record) = whole {
                        sink.send(cursor.deliver(rank, record)).await;
                    }
                }
            }
            if let Some(record) = cursor.confirm(held.map(|record| (count, record))) {
                sink.send(cursor.deliver(rank, record)).await;
            }
            if polls {
                // Each poll reads the whole log, so a long one is polled less often.
                sleep(start.elapsed().min(LONGEST_REST)).await;
            }
            Ok(())
        };
        match engine::call(&format!("read the log of {name}"), read).await {
            // With these, the container is gone, or going.
            Err(fault) if !matches!(engine::status(&fault), Some(404 | 409)) => Err(
                engine::failed(format_args!("read rank {rank}'s log"), &fault),
            ),
            _ => Ok(()),
        }
    }
}

impl DockerRun {
    /// What the ends of the containers' logs show.
    pub(crate) async fn last_output(&self) -> Result<Activity> {
        let (mut activity, tail) = (Activity::default(), Activity::LINES.to_string());
        let mut gang = self.containers().await?;
        gang.retain(|one| !one.is_service());
        for name in gang.iter().map(Container::name) {
            let records = self
                .records(&name, false, &tail)
                .map(|it| it.and_then(Record::of));
            let what = format!("read the end of the log of {name}");
            let records: Result<Vec<_>, _> = engine::call(&what, records.try_collect()).await;
            for record in records.map_err(|fault| engine::failed(&what, &fault))? {
                if let Ok(at) = String::from_utf8_lossy(&record.time)
                    .trim()
                    .parse::<Timestamp>()
                {
                    activity.saw_line(at.into(), &String::from_utf8_lossy(&record.bytes));
                }
            }
        }
        Ok(activity)
    }

    /// Whether the log's last record was delivered. That spares reading a large log twice.
    async fn has_all(&self, name: &str, cursor: &Cursor) -> bool {
        // The full parts of one line may all look the same.
        let Some(last) = cursor
            .last
            .as_ref()
            .filter(|it| it.bytes.len() != PART_BYTES)
        else {
            return false;
        };
        let newest = self.records(name, false, "1").next().await;
        newest.is_some_and(|it| it.and_then(Record::of).is_ok_and(|it| it == *last))
    }

    fn records(
        &self,
        name: &str,
        follow: bool,
        tail: &str,
    ) -> BoxStream<'static, Result<LogOutput, Fault>> {
        let options = LogsOptions {
            follow,
            stdout: true,
            stderr: true,
            timestamps: true,
            tail: tail.to_owned(),
            ..Default::default()
        };
        self.engine.api.logs(name, Some(options)).boxed()
    }
}

impl Cursor {
    /// Gives the `last` record of a poll, if the poll before ended in the same.
    fn confirm(&mut self, last: Option<(u64, Record)>) -> Option<Record> {
        let before = std::mem::replace(&mut self.unsure, last);
        let is_whole = before == self.unsure;
        Some(self.unsure.take_if(|_| is_whole)?.1)
    }

    fn deliver(&mut self, rank: u32, record: Record) -> LogChunk {
        self.delivered += 1;
        let open_line = &mut self.open_lines[usize::from(record.stream == Stream::Stderr)];
        let mut bytes = Vec::with_capacity(record.bytes.len() + 1);
        // Docker 20.10 drops the newline at the end of a long line. A new time shows where it was.
        if open_line.take().is_some_and(|time| time != record.time) {
            bytes.push(b'\n');
        }
        bytes.extend(&record.bytes);
        *open_line = (!record.bytes.ends_with(b"\n")).then(|| record.time.clone());
        let chunk = LogChunk::new(rank, record.stream, bytes);
        self.last = Some(record);
        chunk
    }
}

impl Record {
    fn of(output: LogOutput) -> Result<Self, Fault> {
        let (stream, message) = match output {
            LogOutput::StdOut { message } => (Stream::Stdout, message),
            LogOutput::StdErr { message } => (Stream::Stderr, message),
            // This is how bollard hands on the engine's own complaint, and half of a frame.
            _ => return Err(broken()),
        };
        let space = message.iter().position(|&byte| byte == b' ');
        let (time, rest) = message.split_at(space.ok_or_else(broken)? + 1);
        Ok(Self {
            stream,
            time: time.to_vec(),
            bytes: rest.to_vec(),
        })
    }
}

fn broken() -> Fault {
    let error = "the stream broke off".to_owned();
    Fault::DockerStreamError { error }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_record_of_a_poll_counts_once_it_has_stopped_growing() {
        let mut cursor = Cursor::default();
        let mut poll = |number, text: &str| {
            let record = Record {
                stream: Stream::Stdout,
                time: Vec::new(),
                bytes: text.into(),
            };
            cursor.confirm(Some((number, record))).map(|it| it.bytes)
        };
        assert_eq!(poll(1, "ha\n"), None);
        assert_eq!(poll(1, "half\n"), None);
        assert_eq!(poll(2, "half\n"), None);
        assert_eq!(poll(2, "half\n"), Some(b"half\n".into()));
    }
}
