//! The calls that rustix does not make safe: forking, starting a program, and signals.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::io;
use std::marker::PhantomData;
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;
use std::sync::atomic::{AtomicI32, Ordering};

use rustix::io::Errno;
use rustix::process::{self, Pid, Resource, Rlimit, Signal};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

use super::Worker;

const LAST_SIGNAL: c_int = 64;

/// Runs `body` in a copy of this process that has every signal blocked, `input` and `null` as its
/// standard streams, and no other descriptor but those in `keep`, which is sorted.
///
/// `body` must take no lock and allocate nothing, since another thread may have held either.
pub(super) fn fork_alone(
    keep: &[RawFd],
    input: &OwnedFd,
    null: &OwnedFd,
    body: impl FnOnce(),
) -> io::Result<Pid> {
    // Blocked from before the fork, so that none of the program's handlers ever runs in the copy.
    let before = set_signal_mask(&signal_set(libc::sigfillset));
    // SAFETY: `clone` with only an exit signal is `fork` without the handlers that libraries have
    // registered for it. The copy has its own memory, runs only what follows, and never returns.
    let pid = unsafe {
        libc::syscall(
            libc::SYS_clone,
            libc::SIGCHLD as libc::c_long,
            0usize,
            0usize,
            0usize,
            0usize,
        )
    };
    if pid == 0 {
        let _exit_even_on_panic = Exit;
        for signal in 1..=LAST_SIGNAL {
            // SAFETY: the default action needs no handler. Signals that cannot be set are refused.
            unsafe { libc::signal(signal, libc::SIG_DFL) };
        }
        let _ = (dup2_stdin(input), dup2_stdout(null), dup2_stderr(null));
        let mut first = 3;
        for &kept in keep {
            close_range(first, kept - 1);
            first = kept + 1;
        }
        close_range(first, RawFd::MAX);
        body();
    }
    let forked = i32::try_from(pid)
        .ok()
        .filter(|&pid| pid > 0)
        .and_then(Pid::from_raw)
        .ok_or_else(io::Error::last_os_error);
    set_signal_mask(&before);
    forked
}

/// Ends the forked copy without running any of the program's own code.
struct Exit;

impl Drop for Exit {
    fn drop(&mut self) {
        // SAFETY: `_exit` takes no pointer and runs no handler.
        unsafe { libc::_exit(0) }
    }
}

/// Only for the forked copy.
fn close_range(first: RawFd, last: RawFd) {
    // SAFETY: the owners of these descriptors are values that the copy neither uses nor drops.
    let failed = first <= last
        && unsafe {
            libc::syscall(
                libc::SYS_close_range,
                first as c_uint,
                last as c_uint,
                0 as c_uint,
            )
        } != 0;
    if failed {
        // Before Linux 5.9, and under some container profiles.
        super::family::each_number_in(c"/proc/self/fd", |listing, fd| {
            if (first..=last).contains(&fd) && fd != std::os::fd::AsRawFd::as_raw_fd(&listing) {
                // SAFETY: as above.
                unsafe { libc::close(fd) };
            }
        });
    }
}

fn signal_set(fill: unsafe extern "C" fn(*mut libc::sigset_t) -> c_int) -> libc::sigset_t {
    let mut set = MaybeUninit::zeroed();
    // SAFETY: `fill` is `sigfillset` or `sigemptyset`, which write only to the set, and a set of
    // zeros is valid to begin with.
    unsafe {
        fill(set.as_mut_ptr());
        set.assume_init()
    }
}

/// Sets the calling thread's mask, and returns the one before.
fn set_signal_mask(mask: &libc::sigset_t) -> libc::sigset_t {
    let mut before = signal_set(libc::sigemptyset);
    // SAFETY: both pointers are to initialised sets.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, mask, &raw mut before) };
    before
}

/// A descriptor that is readable while a SIGCHLD, SIGUSR1 or SIGUSR2 is pending.
pub(super) fn signals() -> rustix::io::Result<OwnedFd> {
    let mut set = signal_set(libc::sigemptyset);
    // SAFETY: the set is initialised, and -1 asks for a new descriptor.
    let fd = unsafe {
        for signal in [libc::SIGCHLD, libc::SIGUSR1, libc::SIGUSR2] {
            libc::sigaddset(&raw mut set, signal);
        }
        libc::signalfd(-1, &raw const set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK)
    };
    if fd < 0 {
        return Err(last_errno());
    }
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

fn last_errno() -> Errno {
    Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)
}

/// A worker as `execve` takes it.
pub(super) struct Exec<'a> {
    path: &'a CStr,
    workdir: Option<&'a CStr>,
    args: Vec<*const c_char>,
    env: Vec<*const c_char>,
    /// The pointers lead into this.
    worker: PhantomData<&'a Worker>,
}

/// Room for the few calls between `clone` and `execve`.
pub(super) struct Stack(Box<[MaybeUninit<u128>]>);

impl Stack {
    pub(super) fn new() -> Self {
        Self(Box::new_uninit_slice((128 << 10) / mem::size_of::<u128>()))
    }
}

struct Child<'a> {
    exec: &'a Exec<'a>,
    streams: [BorrowedFd<'a>; 2],
    open_files: Rlimit,
    parent: Pid,
    errno: AtomicI32,
}

impl<'a> Exec<'a> {
    pub(super) fn new(worker: &'a Worker) -> Self {
        Self {
            path: &worker.path,
            workdir: worker.workdir.as_deref(),
            args: worker
                .args
                .iter()
                .map(|arg| arg.as_ptr())
                .chain([ptr::null()])
                .collect(),
            env: worker
                .env
                .iter()
                .map(|pair| pair.as_ptr())
                .chain([ptr::null()])
                .collect(),
            worker: PhantomData,
        }
    }

    /// Starts the program in a process group of its own, to be killed when the caller dies. Only
    /// for the forked copy, which has one thread and no signal handler.
    ///
    /// The child borrows the caller's memory until `execve`, so the time does not grow with it.
    pub(super) fn spawn(
        &self,
        stdout: &OwnedFd,
        stderr: &OwnedFd,
        open_files: Rlimit,
        stack: &mut Stack,
    ) -> rustix::io::Result<Pid> {
        let child = Child {
            exec: self,
            streams: [stdout.as_fd(), stderr.as_fd()],
            open_files,
            parent: process::getpid(),
            errno: AtomicI32::new(0),
        };
        let top = stack.0.as_mut_ptr_range().end.cast();
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
        // SAFETY: `top` ends an aligned stack that nothing else uses. CLONE_VFORK suspends this
        // thread until the child has called `execve` or exited, so the stack and `child` outlive it.
        let pid =
            unsafe { libc::clone(child_main, top, flags, (&raw const child).cast_mut().cast()) };
        match child.errno.load(Ordering::Acquire) {
            0 => Pid::from_raw(pid.max(0)).ok_or_else(last_errno),
            errno => Err(Errno::from_raw_os_error(errno)),
        }
    }
}

extern "C" fn child_main(child: *mut c_void) -> c_int {
    // SAFETY: `spawn` passes a `Child`, and keeps it alive and unchanged while this runs.
    let child = unsafe { &*child.cast::<Child<'_>>() };
    let errno = child.set_up().err().unwrap_or_else(|| {
        let exec = child.exec;
        // SAFETY: the path is a C string, and both lists are of C strings that the `Exec` borrows,
        // with a null at the end.
        unsafe { libc::execve(exec.path.as_ptr(), exec.args.as_ptr(), exec.env.as_ptr()) };
        last_errno()
    });
    child.errno.store(errno.raw_os_error(), Ordering::Release);
    127
}

impl Child<'_> {
    fn set_up(&self) -> rustix::io::Result<()> {
        process::setpgid(None, None)?;
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if process::getppid() != Some(self.parent) {
            return Err(Errno::SRCH);
        }
        dup2_stdout(self.streams[0])?;
        dup2_stderr(self.streams[1])?;
        self.exec.workdir.map_or(Ok(()), process::chdir)?;
        process::setrlimit(Resource::Nofile, self.open_files)?;
        set_signal_mask(&signal_set(libc::sigemptyset));
        Ok(())
    }
}
