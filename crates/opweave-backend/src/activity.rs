//! When an attempt last showed progress.
//!
//! An opweave worker adds a byte to the file in [`PROGRESS_FILE_VAR`] when it has taken a step.
//! While it waits in vain, it writes `RANK WORDS` to that path with `.stall` after it. In a
//! container, `shell/watch.sh` passes both on as marks in the log.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use opweave_job::Reason;

use crate::Failure;

/// The variable that names the file for a worker's steps. Set it for a job with a `stall_timeout`.
pub const PROGRESS_FILE_VAR: &str = "OPWEAVE_PROGRESS_FILE";

/// Starts a mark, which goes on to the end of the line.
const MARK: &str = "\x1eopweave: ";
/// A pipe keeps no longer write whole.
const MAX_MARK_BYTES: usize = 4096;
const MAX_NOTE_BYTES: u64 = 2_000;

/// The signs of life of an attempt's workers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Activity {
    last: Option<SystemTime>,
    /// The newest note of who is waited for, and its time.
    note: Option<(SystemTime, String)>,
}

impl Activity {
    /// How many of a log's last lines are enough for [`Activity::saw_line`].
    pub const LINES: u8 = 16;

    /// When the latest sign was, by the clock of the host that gave it.
    pub fn last(&self) -> Option<SystemTime> {
        self.last
    }

    /// Takes in a sign, such as a replica's start.
    pub fn saw(&mut self, at: SystemTime) {
        self.last = self.last.max(Some(at));
    }

    /// Takes in one of the last lines of a container's log.
    pub fn saw_line(&mut self, at: SystemTime, line: &str) {
        let mark = line.split_once(MARK).map(|(_, mark)| mark);
        match mark.and_then(|mark| mark.strip_prefix("stall ")) {
            Some(note) => self.note = self.note.take().max(Some((at, note.to_owned()))),
            None => self.saw(at),
        }
    }

    /// Takes in the times of the workers' files of `output`, and of their `progress` file.
    pub fn of_files(output: impl IntoIterator<Item = PathBuf>, progress: &Path) -> Self {
        let mut activity = Self::default();
        // Only opening a file makes an NFS client ask for its time.
        let time = |file: &File| file.metadata().and_then(|it| it.modified()).ok();
        let paths = output.into_iter().chain([progress.to_owned()]);
        let times = paths.filter_map(|path| time(&File::open(path).ok()?));
        activity.last = times.max();
        if let Ok(file) = File::open(progress.with_added_extension("stall")) {
            let (at, mut note) = (time(&file), String::new());
            let _ = file.take(MAX_NOTE_BYTES).read_to_string(&mut note);
            activity.note = at.map(|at| (at, note));
        }
        activity
    }

    /// The failure of an attempt that has shown no more than this for as long as `limit`.
    pub fn stall(&self, limit: Duration) -> Failure {
        let note = self.note.as_ref().filter(|(at, _)| Some(*at) >= self.last);
        Failure::stalled(limit, note.map_or("", |(_, note)| note))
    }
}

impl Failure {
    /// No progress for as long as `limit`. `note` is what a worker wrote of it, or nothing.
    pub fn stalled(limit: Duration, note: &str) -> Self {
        let limit = humantime::format_duration(limit);
        let message = format!("showed no progress for its stall_timeout of {limit}");
        let line = note.lines().next().unwrap_or_default();
        let (rank, words) = line.trim().split_once(' ').unwrap_or_default();
        let words = words.replace(char::is_control, " ");
        match rank.parse() {
            Ok(rank) => Self::new(Reason::Stalled, format_args!("{message}: {words}")).rank(rank),
            Err(_) => Self::new(Reason::Stalled, message),
        }
    }
}

/// Takes the marks out of a part of a container's log. Also takes out, and gives, what may be the
/// start of a mark that the next part ends.
pub(crate) fn strip_marks(bytes: &mut Vec<u8>) -> Vec<u8> {
    let mut from = 0;
    while let Some(start) = memchr::memmem::find(&bytes[from..], MARK.as_bytes())
        && let Some(length) = memchr::memchr(b'\n', &bytes[from + start..])
    {
        from += start;
        bytes.drain(from..=from + length);
    }
    let mark = MARK.as_bytes();
    let start = memchr::memrchr(mark[0], bytes).filter(|&start| {
        let rest = &bytes[start..];
        mark.starts_with(rest) || (rest.starts_with(mark) && rest.len() < MAX_MARK_BYTES)
    });
    bytes.split_off(start.unwrap_or(bytes.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mark_in_the_middle_of_a_line_leaves_it_whole() {
        let mut log = b"10%\x1eopweave: progress\n 20%\n\x1eopweave: stall 1 x\n\x1e\n".to_vec();
        assert_eq!(strip_marks(&mut log), b"");
        assert_eq!(log, b"10% 20%\n\x1e\n");
    }

    #[test]
    fn a_note_is_no_progress_and_holds_until_there_is_some() {
        let (at, limit) = (
            |s| SystemTime::UNIX_EPOCH + Duration::from_secs(s),
            Duration::MAX,
        );
        let mut activity = Activity::default();
        activity.saw_line(at(1), "loss 4.6");
        activity.saw_line(at(5), "\x1eopweave: stall 3 the others wait for rank 3\n");
        assert_eq!(
            (activity.last(), activity.stall(limit).rank),
            (Some(at(1)), Some(3))
        );
        activity.saw_line(at(6), "\x1eopweave: progress");
        assert_eq!(
            (activity.last(), activity.stall(limit).rank),
            (Some(at(6)), None)
        );
    }
}
