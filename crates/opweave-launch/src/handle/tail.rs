//! The last lines of each worker's output.

use std::collections::{BTreeMap, VecDeque};

use futures::{StreamExt, TryStreamExt, future, stream};

use crate::{LogChunk, LogStream, Result, Stream};

/// Of a longer line, such as a progress bar that is redrawn for days, only the end is kept.
const MAX_LINE_BYTES: usize = 64 << 10;

/// The last `count` lines that each worker has in `so_far`, and then what `all` has beyond that.
pub(super) async fn of(
    mut so_far: LogStream,
    count: usize,
    all: Option<LogStream>,
) -> Result<LogStream> {
    // By rank, each line with its number among all lines.
    let mut kept = BTreeMap::<u32, VecDeque<(u64, LogChunk)>>::new();
    let (mut seen, mut number) = (BTreeMap::<(u32, Stream), usize>::new(), 0);
    while let Some(LogChunk {
        rank,
        stream,
        bytes,
        ..
    }) = so_far.try_next().await?
    {
        *seen.entry((rank, stream)).or_default() += bytes.len();
        let lines = kept.entry(rank).or_default();
        for part in bytes.split_inclusive(|&byte| byte == b'\n') {
            let last = lines.iter_mut().rfind(|(_, line)| line.stream == stream);
            match last.filter(|(_, line)| !line.bytes.ends_with(b"\n")) {
                Some((_, LogChunk { bytes, .. })) => {
                    bytes.extend(part);
                    bytes.drain(..bytes.len().saturating_sub(MAX_LINE_BYTES));
                }
                None => lines.push_back((number, LogChunk::new(rank, stream, part))),
            }
            number += 1;
            lines.drain(..lines.len().saturating_sub(count));
        }
    }
    let mut lines = Vec::from_iter(kept.into_values().flatten());
    lines.sort_by_key(|(number, _)| *number);
    let later = stream::iter(all)
        .flatten()
        .try_filter_map(move |mut chunk| {
            let left = seen.entry((chunk.rank, chunk.stream)).or_default();
            *left -= chunk.bytes.drain(..chunk.bytes.len().min(*left)).count();
            future::ok((!chunk.bytes.is_empty()).then_some(chunk))
        });
    Ok(LogStream::new(
        stream::iter(lines).map(|(_, line)| Ok(line)).chain(later),
    ))
}
