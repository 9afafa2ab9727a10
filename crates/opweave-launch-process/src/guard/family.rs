//! Finding processes in `/proc`.

use std::ffi::CStr;
use std::fs;
use std::io::Write;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{Mode, OFlags, RawDir, open, openat};
use rustix::process::{Pid, Signal, getpid, kill_process};

/// Bounds the walk to an ancestor, which ids that are reused meanwhile could lead in a circle.
const MAX_DEPTH: usize = 4_096;

#[derive(Clone, Copy)]
pub(super) struct Process {
    pub(super) pid: i32,
    pub(super) group: i32,
    parent: i32,
    started: u64,
}

/// Calls `visit` with each descendant of this process. Allocates nothing.
pub(super) fn each_descendant(mut visit: impl FnMut(Process)) {
    let own = getpid().as_raw_pid();
    let mut born = None;
    each_number_in(c"/proc", |proc, pid| {
        let born =
            *born.get_or_insert_with(|| Process::read(proc, own).map_or(0, |own| own.started));
        let Some(process) = Process::read(proc, pid) else {
            return;
        };
        let line = std::iter::successors(Some(process), |child| {
            // An older process has only older ancestors.
            (child.started >= born).then(|| Process::read(proc, child.parent))?
        });
        if line.take(MAX_DEPTH).any(|ancestor| ancestor.parent == own) {
            visit(process);
        }
    });
}

/// Calls `visit` with the open folder and each number that names something in it. Allocates nothing.
pub(super) fn each_number_in(folder: &CStr, mut visit: impl FnMut(BorrowedFd<'_>, i32)) {
    let Ok(folder) = open(
        folder,
        OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC,
        Mode::empty(),
    ) else {
        return;
    };
    let mut buffer = [MaybeUninit::uninit(); 8_192];
    let mut entries = RawDir::new(&folder, &mut buffer);
    while let Some(Ok(entry)) = entries.next() {
        if let Some(number) = number(entry.file_name().to_bytes()) {
            visit(folder.as_fd(), number);
        }
    }
}

impl Process {
    fn read(proc: BorrowedFd<'_>, pid: i32) -> Option<Self> {
        let mut name = [0; 32];
        write!(name.as_mut_slice(), "{pid}/stat").ok()?;
        let name = CStr::from_bytes_until_nul(&name).ok()?;
        let file = openat(proc, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
        let mut text = [0; 1_024];
        let length = rustix::io::read(file, &mut text).ok()?;
        Self::parse(pid, text.get(..length)?)
    }

    fn parse(pid: i32, stat: &[u8]) -> Option<Self> {
        // The name stands in brackets, and may hold anything. The state follows it, as field 3.
        let after_name = stat.rsplit(|&byte| byte == b')').next()?;
        let field = |index: usize| after_name.split(|&byte| byte == b' ').nth(index - 2);
        Some(Self {
            pid,
            parent: number(field(4)?)?,
            group: number(field(5)?)?,
            started: number(field(22)?)?,
        })
    }
}

fn number<T: std::str::FromStr>(digits: &[u8]) -> Option<T> {
    std::str::from_utf8(digits).ok()?.parse().ok()
}

/// Kills each process that was started with a variable beginning with `mark`, and says whether
/// there was any. This is all that can find a job's processes once their guard has been killed.
pub(crate) fn kill_marked(mark: &[u8]) -> bool {
    let mut found = false;
    each_number_in(c"/proc", |_, pid| {
        let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        let is_marked = environment
            .split(|&byte| byte == 0)
            .any(|pair| pair.starts_with(mark));
        if let Some(pid) = Pid::from_raw(pid).filter(|&pid| is_marked && pid != getpid()) {
            found |= kill_process(pid, Signal::KILL).is_ok();
        }
    });
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pass_for_fields() {
        let stat = b"77 (x) S 1 1 (y) R 5 6 7 0 -1 4194304 1 0 0 0 0 0 0 0 20 0 1 0 999 4 5";
        let process = Process::parse(77, stat).unwrap();
        assert_eq!(
            (process.parent, process.group, process.started),
            (5, 6, 999)
        );
    }
}
