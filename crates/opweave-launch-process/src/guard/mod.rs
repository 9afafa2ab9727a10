//! The guard, seen from the supervisor that forks it.
//!
//! The guard is a subreaper, so every process that a worker starts stays its descendant, whatever
//! session or group it moves to. It takes [`Order`]s and sends [`Event`]s over a socket, kills all
//! its descendants if the supervisor goes, and exits only when it has none left.
//!
//! It is forked from a program that may have other threads, and never calls `exec`. So the code in
//! `watch`, `stages`, `family` and `sys` takes no lock, allocates nothing and does not panic: all that it
//! needs is made here first.

mod family;
mod stages;
#[allow(unsafe_code, reason = "forks, and starts programs")]
mod sys;
mod watch;

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;
use std::time::Duration;

use opweave_job::JobSpec;
use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::net::{SendFlags, Shutdown, send, shutdown};
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitOptions, getpid, kill_process, pidfd_open, waitpid,
};
use tokio::io::AsyncReadExt;

pub(crate) use self::family::kill_marked;

const NAME: &CStr = c"job-guard";

/// The file in an attempt's folder that holds its guard's id.
const PID_FILE: &str = "guard";

/// One process to start.
pub(crate) struct Worker {
    pub(crate) rank: u32,
    pub(crate) is_service: bool,
    pub(crate) path: CString,
    pub(crate) workdir: Option<CString>,
    pub(crate) args: Vec<CString>,
    /// Each as `NAME=value`.
    pub(crate) env: Vec<std::sync::Arc<CString>>,
}

/// The times that the guard keeps by itself.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    /// From SIGTERM to SIGKILL, where the guard sends the first unasked.
    grace: Duration,
    /// For a supervisor that has been stopped. One that runs comes first.
    timeout: Option<Duration>,
}

impl Limits {
    pub(crate) fn of(job: &JobSpec) -> Self {
        Self {
            grace: job.grace_or_default(),
            timeout: job.timeout.map(|limit| limit + Duration::from_secs(2)),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub(crate) enum Order {
    /// SIGTERM to every descendant, once and in stages.
    Terminate = 1,
    /// SIGKILL until none is left.
    Kill = 2,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Event {
    /// Every worker has started.
    Started,
    /// A worker could not be started, and the others are being killed.
    CannotStart {
        index: u32,
        errno: i32,
    },
    Exited {
        index: u32,
        code: i32,
    },
    Signalled {
        index: u32,
        signal: i32,
    },
    /// Some output had to be dropped.
    CannotLog {
        errno: i32,
    },
    /// The supervisor has let the job's `timeout` pass, and the workers are being stopped.
    TimedOut,
    /// No descendant is left, and the log is whole.
    Done,
}

impl Event {
    const SIZE: usize = 9;

    fn encode(self) -> [u8; Self::SIZE] {
        let (tag, index, value) = match self {
            Self::Started => (0, 0, 0),
            Self::CannotStart { index, errno } => (1, index, errno),
            Self::Exited { index, code } => (2, index, code),
            Self::Signalled { index, signal } => (3, index, signal),
            Self::CannotLog { errno } => (4, 0, errno),
            Self::TimedOut => (5, 0, 0),
            Self::Done => (6, 0, 0),
        };
        let ([a, b, c, d], [e, f, g, h]) = (index.to_ne_bytes(), value.to_ne_bytes());
        [tag, a, b, c, d, e, f, g, h]
    }

    fn decode([tag, a, b, c, d, e, f, g, h]: [u8; Self::SIZE]) -> Self {
        let (index, value) = (
            u32::from_ne_bytes([a, b, c, d]),
            i32::from_ne_bytes([e, f, g, h]),
        );
        match tag {
            0 => Self::Started,
            1 => Self::CannotStart {
                index,
                errno: value,
            },
            2 => Self::Exited { index, code: value },
            3 => Self::Signalled {
                index,
                signal: value,
            },
            4 => Self::CannotLog { errno: value },
            5 => Self::TimedOut,
            _ => Self::Done,
        }
    }
}

/// Dropping this kills the workers.
pub(crate) struct Guard {
    /// Until it has been waited for.
    pid: Option<Pid>,
    socket: tokio::net::UnixStream,
    /// The start of an event whose rest has not come.
    partial: Vec<u8>,
}

impl Guard {
    /// Forks a guard that starts `workers` and keeps `held` open for as long as it lives. The workers
    /// inherit `shared`. What they leave behind when they have all ended gets SIGTERM, and then SIGKILL.
    /// It touches `heard` at any output but a service's.
    pub(crate) fn fork(
        workers: &[Worker],
        input: Option<BorrowedFd<'_>>,
        (log, heard): (&File, Option<File>),
        held: &[BorrowedFd<'_>],
        shared: Option<BorrowedFd<'_>>,
        limits: Limits,
    ) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let socket = tokio::net::UnixStream::from_std(ours)?;

        // Copies, because these are never among the standard three, which the guard replaces.
        let held = held
            .iter()
            .map(BorrowedFd::try_clone_to_owned)
            .collect::<io::Result<Vec<_>>>()?;
        let shared = shared.map(|fd| fd.try_clone_to_owned()).transpose()?;
        let (control, log) = (
            OwnedFd::from(theirs.try_clone()?),
            OwnedFd::from(log.try_clone()?),
        );
        let heard = heard
            .map(|file| file.try_clone().map(OwnedFd::from))
            .transpose()?;
        let null = OwnedFd::from(
            File::options()
                .read(true)
                .write(true)
                .open("/dev/null")?
                .try_clone()?,
        );
        // A program that forks shares our end of the socket with its children, and then the socket
        // stays open after its death. Old kernels have to do with the socket alone.
        let supervisor = pidfd_open(getpid(), PidfdFlags::empty())
            .ok()
            .and_then(|fd| fd.try_clone().ok());

        let all = held
            .iter()
            .chain([&control, &log, &null])
            .chain(&supervisor)
            .chain(&heard)
            .chain(&shared);
        let mut keep: Vec<_> = all.map(AsRawFd::as_raw_fd).collect();
        keep.sort_unstable();
        let input = input.map(|fd| fd.try_clone_to_owned()).transpose()?;
        let mut watch = watch::Watch::new(workers, control, log, heard, supervisor, limits);
        let pid = sys::fork_alone(&keep, input.as_ref().unwrap_or(&null), &null, || {
            // Only here, since a program that another thread starts must not get it.
            let _ = shared.as_ref().map(|fd| fcntl_setfd(fd, FdFlags::empty()));
            watch.carry_out()
        })?;
        Ok(Self {
            pid: Some(pid),
            socket,
            partial: Vec::new(),
        })
    }

    /// Lets any process [`signal`] the workers, unless they have gone already.
    pub(crate) fn note_in(&self, dir: &Path) -> io::Result<()> {
        let mut unread = self.partial.as_chunks().0.iter();
        if unread.any(|&bytes| matches!(Event::decode(bytes), Event::Done)) {
            return Ok(());
        }
        fs::write(dir.join(PID_FILE), Pid::as_raw(self.pid).to_string())
    }

    /// A guard that has gone needs no orders.
    pub(crate) fn order(&self, order: Order) {
        let _ = send(&self.socket, &[order as u8], SendFlags::NOSIGNAL);
        // One that somebody has stopped would not read it.
        let _ = self.pid.map(|pid| kill_process(pid, Signal::CONT));
    }

    /// `None` once the guard has exited, and so has let go of all that it held. Safe to drop.
    pub(crate) async fn event(&mut self) -> Option<Event> {
        loop {
            if let Some(&bytes) = self.partial.first_chunk() {
                self.partial.drain(..Event::SIZE);
                return Some(Event::decode(bytes));
            }
            if !matches!(self.socket.read_buf(&mut self.partial).await, Ok(1..)) {
                // Its socket closes as it exits, so this does not block for long.
                self.pid.take().inspect(|&pid| reap(pid));
                return None;
            }
        }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if let Some(pid) = self.pid {
            let _ = shutdown(&self.socket, Shutdown::Both);
            let _ = kill_process(pid, Signal::CONT);
            // Without a thread the guard stays a zombie until this process ends, and that is all.
            let _ = thread::Builder::new().spawn(move || reap(pid));
        }
    }
}

/// Has the guard of the attempt in `dir`, which still runs, pass `signal` on to its workers.
pub(crate) fn signal(dir: &Path, signal: Signal) -> io::Result<()> {
    let noted = fs::read_to_string(dir.join(PID_FILE))?;
    let pid = noted.parse().ok().and_then(Pid::from_raw);
    // The folder may be on a disk that several machines share.
    let name = fs::read(format!("/proc/{noted}/comm")).unwrap_or_default();
    let guard = pid.filter(|_| name.trim_ascii_end() == NAME.to_bytes());
    let guard = guard.ok_or_else(|| io::Error::other("they run on another machine"))?;
    Ok(kill_process(guard, signal)?)
}

fn reap(pid: Pid) {
    while matches!(waitpid(Some(pid), WaitOptions::empty()), Err(Errno::INTR)) {}
}
