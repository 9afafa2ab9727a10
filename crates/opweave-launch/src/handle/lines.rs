//! Weaving several replicas' output into whole lines, each behind its rank, in bounded memory.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::{LogChunk, Stream};

/// A longer line is passed on in parts, and is broken if another replica writes meanwhile.
const MAX_HELD_BYTES: usize = 64 << 10;

/// Bytes to write, in order.
pub(crate) type Pieces = Vec<(Stream, Vec<u8>)>;

pub(crate) struct Lines {
    prefixed: bool,
    /// The names that follow some ranks in their prefix.
    pub(crate) services: BTreeMap<u32, String>,
    /// The starts of lines whose ends have not come, and since when they are held.
    held: BTreeMap<(u32, Stream), (Instant, Vec<u8>)>,
    /// For each stream, whose line has been passed on in part.
    open: [Option<u32>; 2],
    ready: Pieces,
}

impl Lines {
    pub(crate) fn new(prefixed: bool) -> Self {
        Self {
            prefixed,
            services: BTreeMap::new(),
            held: BTreeMap::new(),
            open: [None; 2],
            ready: Vec::new(),
        }
    }

    pub(crate) fn push(&mut self, chunk: LogChunk) {
        let (rank, stream, bytes) = (chunk.rank, chunk.stream, chunk.bytes);
        if !self.prefixed {
            return self.ready.push((stream, bytes));
        }
        let whole = bytes
            .iter()
            .rposition(|&byte| byte == b'\n')
            .map_or(0, |last| last + 1);
        let (lines, rest) = bytes.split_at(whole);
        if !lines.is_empty() {
            self.release(rank, stream);
            self.pass_on(rank, stream, lines);
        }
        if !rest.is_empty() {
            let (_, held) = self
                .held
                .entry((rank, stream))
                .or_insert_with(|| (Instant::now(), Vec::new()));
            held.extend_from_slice(rest);
            if held.len() >= MAX_HELD_BYTES {
                self.release(rank, stream);
            }
        }
    }

    pub(crate) fn held_since(&self) -> Option<Instant> {
        self.held.values().map(|(since, _)| *since).min()
    }

    pub(crate) fn release_older_than(&mut self, age: Duration, now: Instant) {
        let old = self
            .held
            .iter()
            .filter(|(_, (since, _))| *since + age <= now);
        for (rank, stream) in old.map(|(key, _)| *key).collect::<Vec<_>>() {
            self.release(rank, stream);
        }
    }

    pub(crate) fn take(&mut self) -> Pieces {
        std::mem::take(&mut self.ready)
    }

    /// All that is left, with every line ended.
    pub(crate) fn finish(mut self) -> Pieces {
        self.release_older_than(Duration::ZERO, Instant::now());
        for (stream, open) in [Stream::Stdout, Stream::Stderr].into_iter().zip(self.open) {
            self.ready.extend(open.map(|_| (stream, b"\n".to_vec())));
        }
        self.ready
    }

    fn release(&mut self, rank: u32, stream: Stream) {
        if let Some((_, held)) = self.held.remove(&(rank, stream)) {
            self.pass_on(rank, stream, &held);
        }
    }

    fn pass_on(&mut self, rank: u32, stream: Stream, bytes: &[u8]) {
        let mut out = self
            .ready
            .pop_if(|(last, _)| *last == stream)
            .map(|(_, out)| out)
            .unwrap_or_default();
        let open = &mut self.open[usize::from(stream == Stream::Stderr)];
        if open.take_if(|owner| *owner != rank).is_some() {
            out.push(b'\n');
        }
        let prefix = match self.services.get(&rank) {
            Some(name) => format!("[{rank} {name}] "),
            None => format!("[{rank}] "),
        };
        for line in bytes.split_inclusive(|&byte| byte == b'\n') {
            if open.is_none() {
                out.extend_from_slice(prefix.as_bytes());
            }
            out.extend_from_slice(line);
            *open = (!line.ends_with(b"\n")).then_some(rank);
        }
        self.ready.push((stream, out));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(pieces: Pieces) -> String {
        String::from_utf8(pieces.into_iter().flat_map(|(_, bytes)| bytes).collect()).unwrap()
    }

    fn out(rank: u32, text: &str) -> LogChunk {
        LogChunk::new(rank, Stream::Stdout, text)
    }

    #[test]
    fn lines_that_arrive_in_parts_stay_whole() {
        let mut lines = Lines::new(true);
        for chunk in [
            out(0, "ab"),
            out(1, "x\ny"),
            out(0, "c\n\nd"),
            out(1, "z\n"),
        ] {
            lines.push(chunk);
        }
        assert_eq!(
            text(lines.finish()),
            "[1] x\n[0] abc\n[0] \n[1] yz\n[0] d\n"
        );
    }

    #[test]
    fn a_line_that_is_slow_to_end_is_shown_and_then_continued() {
        let mut lines = Lines::new(true);
        lines.push(out(0, "10%"));
        lines.release_older_than(Duration::ZERO, Instant::now());
        assert_eq!(text(lines.take()), "[0] 10%");
        lines.push(out(0, " 20%"));
        lines.release_older_than(Duration::ZERO, Instant::now());
        lines.push(out(1, "other\n"));
        lines.push(out(0, " done\n"));
        assert_eq!(text(lines.finish()), " 20%\n[1] other\n[0]  done\n");
    }

    #[test]
    fn an_endless_line_is_not_held() {
        let mut lines = Lines::new(true);
        let mut passed = 0;
        for _ in 0..100 {
            lines.push(out(0, &"x".repeat(10_000)));
            passed += text(lines.take()).len();
        }
        assert!(passed > 1_000_000 - MAX_HELD_BYTES);
        assert_eq!(
            passed + text(lines.finish()).len(),
            "[0] \n".len() + 1_000_000
        );
    }
}
