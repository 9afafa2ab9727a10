//! The replicas' output, whole and once, from a log service that promises less.
//!
//! The engine keeps one record per line, or per 16 KiB of a longer line. A followed stream can
//! break, and may end before the last records. Then the log is read again from its start, passing
//! over as many records as were delivered.

use bollard::container::LogOutput;
use bollard::errors::Error as Fault;
use bollard::query_parameters::LogsOptions;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use opweave_launch::{ErrorKind, LogChunk, LogQuery, LogStream, Result, Stream};
use tokio::time::sleep;

use crate::container::{self, Phase};
use crate::engine::{self, News, RECONNECT_PAUSE};
use crate::note::{self, Note};
use crate::run::DockerRun;

/// How many times in a row a log may fail to give anything new, while the engine can be reached.
const MAX_FAILURES: u32 = 3;
/// The size of each record of a long line but its last.
const PART_BYTES: usize = 16 << 10;

type Records = BoxStream<'static, Result<LogOutput, Fault>>;

pub(crate) fn read(run: &DockerRun, query: LogQuery) -> LogStream {
    let ranks = (0..run.place.replicas).filter(|&rank| query.wants(rank));
    let logs = ranks.map(|rank| {
        let reader = Reader::new(run.clone(), rank, query.follow);
        let chunks = stream::try_unfold(reader, async |mut reader| {
            Ok(reader.next().await?.map(|chunk| (chunk, reader)))
        });
        chunks.boxed()
    });
    if query.follow {
        LogStream::new(stream::select_all(logs))
    } else {
        LogStream::new(stream::iter(logs.collect::<Vec<_>>()).flatten())
    }
}

/// Reads one replica's log.
struct Reader {
    run: DockerRun,
    rank: u32,
    follow: bool,
    news: News,
    pass: Option<Pass>,
    delivered: u64,
    failures: u32,
    last: Option<Record>,
    /// For stdout and stderr, the time of a line that has not ended.
    open_lines: [Option<Vec<u8>>; 2],
}

/// One reading of the log from its start.
struct Pass {
    records: Records,
    count: u64,
    /// Whether nothing can come after it.
    is_last: bool,
}

#[derive(Clone, PartialEq, Eq)]
struct Record {
    stream: Stream,
    /// The same for all the parts of one line.
    time: Vec<u8>,
    bytes: Vec<u8>,
}

impl Reader {
    fn new(run: DockerRun, rank: u32, follow: bool) -> Self {
        Self {
            news: run.engine.news(),
            pass: None,
            delivered: 0,
            failures: 0,
            last: None,
            open_lines: [None, None],
            run,
            rank,
            follow,
        }
    }

    async fn next(&mut self) -> Result<Option<LogChunk>> {
        loop {
            match self.try_next().await {
                Err(error) if self.follow && error.kind() == ErrorKind::Unavailable => {}
                Err(_) if self.failures < MAX_FAILURES => self.failures += 1,
                outcome => return outcome,
            }
            self.pass = None;
            sleep(RECONNECT_PAUSE).await;
        }
    }

    async fn try_next(&mut self) -> Result<Option<LogChunk>> {
        loop {
            let Some(pass) = &mut self.pass else {
                self.pass = self.open().await?;
                if self.pass.is_none() {
                    return Ok(None);
                }
                continue;
            };
            let record = match pass.records.next().await {
                Some(Ok(output)) => Record::of(output),
                None if pass.is_last => return Ok(None),
                None => {
                    self.pass = None;
                    // The stream closes a moment before the container shows as ended.
                    self.news.wait().await;
                    continue;
                }
                // The container is gone, or going.
                Some(Err(fault)) if matches!(engine::status(&fault), Some(404 | 409)) => {
                    return Ok(None);
                }
                Some(Err(fault)) => Err(fault),
            };
            let what =
                |fault| engine::failed(format_args!("read rank {}'s log", self.rank), &fault);
            let record = record.map_err(what)?;
            pass.count += 1;
            if pass.count > self.delivered {
                return Ok(Some(self.deliver(record)));
            }
        }
    }

    /// Waits for the container to start. `None` if there is nothing more to read.
    async fn open(&mut self) -> Result<Option<Pass>> {
        let pass = |records, is_last| Pass {
            records,
            count: 0,
            is_last,
        };
        if !self.follow {
            return Ok(Some(pass(self.request(false, "all"), true)));
        }
        loop {
            self.news.clear();
            let note = note::read(&self.run.dir);
            let containers = self.run.containers().await?;
            let own = containers.iter().find(|one| one.rank == self.rank);
            match (own.map(|one| one.phase), note) {
                (Some(Phase::Running), _) => {
                    return Ok(Some(pass(self.request(true, "all"), false)));
                }
                (Some(Phase::Exited), _) if self.has_all().await => return Ok(None),
                (Some(Phase::Exited), _) => {
                    return Ok(Some(pass(self.request(false, "all"), true)));
                }
                (_, Some(Note::Waiting(_) | Note::Starting)) | (Some(Phase::Created), None) => {
                    self.news.wait().await;
                }
                _ => return Ok(None),
            }
        }
    }

    /// Whether the log's last record was delivered. That spares reading a large log twice.
    async fn has_all(&mut self) -> bool {
        let mut newest = self.request(false, "1");
        match (newest.next().await, &self.last) {
            // The full parts of one line may all look the same.
            (Some(Ok(output)), Some(last)) if last.bytes.len() != PART_BYTES => {
                Record::of(output).is_ok_and(|newest| newest == *last)
            }
            (newest, _) => newest.is_none(),
        }
    }

    fn request(&self, follow: bool, tail: &str) -> Records {
        let options = LogsOptions {
            follow,
            stdout: true,
            stderr: true,
            timestamps: true,
            tail: tail.to_owned(),
            ..Default::default()
        };
        let name = container::name(&self.run.place.name, self.rank);
        self.run.engine.api.logs(&name, Some(options)).boxed()
    }

    fn deliver(&mut self, record: Record) -> LogChunk {
        self.delivered += 1;
        self.failures = 0;
        let [stdout, stderr] = &mut self.open_lines;
        let open_line = match record.stream {
            Stream::Stdout => stdout,
            Stream::Stderr => stderr,
        };
        let mut bytes = Vec::with_capacity(record.bytes.len() + 1);
        // Docker 20.10 drops the newline at the end of a long line. A new time shows where it was.
        if open_line.take().is_some_and(|time| time != record.time) {
            bytes.push(b'\n');
        }
        bytes.extend(&record.bytes);
        *open_line = (!record.bytes.ends_with(b"\n")).then(|| record.time.clone());
        let chunk = LogChunk::new(self.rank, record.stream, bytes);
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
