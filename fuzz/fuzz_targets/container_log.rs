//! The log that a container's workers share. The first byte is the size of the parts that it comes in.

#![no_main]

use std::ops::{Range, RangeInclusive};
use std::time::Duration;

use futures::StreamExt;
use opweave_backend::{
    LogChunk, LogQuery, LogSink, LogSource, Logs, Result, Stream, async_trait, follow,
};

const RANKS: Range<u32> = 9..12;

/// By rank.
type Output = [Vec<u8>; 3];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&size, bytes)) = bytes.split_first() else {
        return;
    };
    let size = usize::from(size) + 1;
    let in_parts = read(bytes, size);
    assert!(in_parts.concat().len() <= bytes.len());

    // Without this byte, no worker writes a mark of its own.
    let text = Vec::from_iter(bytes.iter().copied().filter(|&byte| byte != 0x1e));
    assert_eq!(read(&text, size), read(&text, usize::MAX));
    let (log, written) = write(&text);
    assert_eq!(read(&log, size), written);
});

/// Has the workers write the lines of `text` as `container.sh` would, with marks in between.
fn write(text: &[u8]) -> (Vec<u8>, Output) {
    let (mut log, mut written) = (Vec::new(), Output::default());
    for line in text.split(|&byte| byte == b'\n') {
        let (worker, is_part) = (line.len() % written.len(), line.len() % 4 == 1);
        let (rank, how) = (RANKS.start + worker as u32, if is_part { '+' } else { ' ' });
        log.extend([format!("[{rank}]{how}").as_bytes(), line, b"\n"].concat());
        written[worker].extend(line.iter().chain((!is_part).then_some(&b'\n')));
        if line.len() % 5 == 0 {
            log.extend(b"\x1eopweave: progress\n");
        }
    }
    (log, written)
}

fn read(log: &[u8], size: usize) -> Output {
    let parts = Parts(log.chunks(size).map(<[u8]>::to_vec).collect());
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().build().unwrap();
    let chunks: Vec<_> = runtime.block_on(follow(parts, LogQuery::default()).collect());
    let mut output = Output::default();
    for chunk in chunks.into_iter().map(Result::unwrap) {
        output[(chunk.rank - RANKS.start) as usize].extend(chunk.bytes);
    }
    output
}

struct Parts(Vec<Vec<u8>>);

#[async_trait]
impl LogSource for Parts {
    type Cursor = ();

    async fn look(&self) -> Result<Logs> {
        let mut logs = Logs::default();
        logs.add_replica(RANKS, "log", false);
        Ok(logs)
    }

    async fn changed(&self) {}

    fn pauses(&self) -> RangeInclusive<Duration> {
        Duration::ZERO..=Duration::ZERO
    }

    async fn read(&self, _: &str, _: &mut (), sink: &mut LogSink) -> Result<()> {
        for part in &self.0 {
            let chunk = LogChunk::new(sink.rank(), Stream::Stdout, part.as_slice());
            sink.send(chunk).await;
        }
        Ok(())
    }
}
