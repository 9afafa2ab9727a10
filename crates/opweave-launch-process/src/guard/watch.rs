//! What the guard does. Nothing here may allocate, lock or panic once it is forked.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::{Timespec, epoll};
use rustix::fs::{OFlags, fcntl_setfl, ftruncate};
use rustix::io::{Errno, Result, pwrite, read};
use rustix::net::{SendFlags, Shutdown, send, shutdown};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{self, Pid, PidfdFlags, Resource, Rlimit, Signal, WaitOptions};

use super::family::each_descendant;
use super::stages::Stages;
use super::sys::{self, Exec, Stack};
use super::{Event, Limits, NAME, Order, Worker};
use crate::log::{HEADER, MAX_PAYLOAD, header};

/// What epoll reports for these. A pipe is its worker's index × 2, plus 1 for standard error.
const CONTROL: u64 = u64::MAX;
const SIGNALS: u64 = u64::MAX - 1;
const SUPERVISOR: u64 = u64::MAX - 2;

/// How often signals go out again, for those whose turn has come or that were being forked.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(20);

/// How often the clock is read for the job's `timeout`.
const DEADLINE_INTERVAL: Duration = Duration::from_secs(1);

/// A pipe holds at most 1 MiB, unless root has raised the limit.
const MAX_READS_AT_END: usize = 1_024;

/// All that the guard needs, made before the fork. Its buffers are left untouched: after each fork,
/// every page that the supervisor writes costs it a fault.
pub(super) struct Watch<'a> {
    slots: Vec<Slot<'a>>,
    control: OwnedFd,
    supervisor: Option<OwnedFd>,
    /// Watches the workers' pidfds, where the kernel has those.
    endings: Option<OwnedFd>,
    log: LogWriter,
    heard: Option<OwnedFd>,
    grace: Duration,
    deadline: Option<Instant>,
    stack: Stack,
    stages: Stages,
    /// When `stages` is next advanced.
    next_stage: Instant,
    stage: Stage,
}

struct Slot<'a> {
    rank: u32,
    is_service: bool,
    exec: Exec<'a>,
    /// From its start until it is reaped, during which the id cannot be another process's.
    pid: Option<Pid>,
    pidfd: Option<OwnedFd>,
    pipes: [Option<OwnedFd>; 2],
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Running,
    /// With the time for SIGKILL, once the workers have all ended. Until then the supervisor says when.
    Terminated(Option<Instant>),
    Killing,
}

struct LogWriter {
    file: OwnedFd,
    length: u64,
    frame: Vec<u8>,
    has_failed: bool,
}

impl<'a> Watch<'a> {
    pub(super) fn new(
        workers: &'a [Worker],
        control: OwnedFd,
        log: OwnedFd,
        heard: Option<OwnedFd>,
        supervisor: Option<OwnedFd>,
        limits: Limits,
    ) -> Self {
        let slot = |worker: &'a Worker| Slot {
            rank: worker.rank,
            is_service: worker.is_service,
            exec: Exec::new(worker),
            pid: None,
            pidfd: None,
            pipes: [None, None],
        };
        Self {
            slots: workers.iter().map(slot).collect(),
            log: LogWriter {
                file: log,
                length: 0,
                frame: Vec::with_capacity(HEADER + MAX_PAYLOAD),
                has_failed: false,
            },
            endings: None,
            stack: Stack::new(),
            stages: Stages::new(),
            next_stage: Instant::now(),
            stage: Stage::Running,
            control,
            heard,
            supervisor,
            grace: limits.grace,
            deadline: limits.timeout.and_then(|it| Instant::now().checked_add(it)),
        }
    }

    /// The guard's whole life.
    pub(super) fn carry_out(&mut self) {
        match self.settle_in() {
            Ok((epoll, signals)) => {
                self.start_workers(&epoll);
                self.watch(&epoll, &signals);
            }
            Err(errno) => self.tell(Event::CannotStart {
                index: 0,
                errno: errno.raw_os_error(),
            }),
        }
        self.tell(Event::Done);
    }

    fn settle_in(&self) -> Result<(OwnedFd, OwnedFd)> {
        // Away from the terminal, and from the name by which somebody might kill the supervisor.
        process::setsid()?;
        let _ = rustix::thread::set_name(NAME);
        process::set_child_subreaper(Some(process::getpid()))?;
        let (epoll, signals) = (epoll::create(epoll::CreateFlags::CLOEXEC)?, sys::signals()?);
        listen(&epoll, &self.control, CONTROL)?;
        listen(&epoll, &signals, SIGNALS)?;
        self.supervisor
            .iter()
            .try_for_each(|supervisor| listen(&epoll, supervisor, SUPERVISOR))?;
        Ok((epoll, signals))
    }

    fn start_workers(&mut self, epoll: &OwnedFd) {
        // Three descriptors a worker may be more than the usual limit, which the workers get back.
        let open_files = process::getrlimit(Resource::Nofile);
        let _ = process::setrlimit(
            Resource::Nofile,
            Rlimit {
                current: open_files.maximum,
                ..open_files
            },
        );
        self.endings = epoll::create(epoll::CreateFlags::CLOEXEC).ok();
        let started = self
            .slots
            .iter_mut()
            .zip(0..)
            .try_for_each(|(slot, index)| {
                let started = slot.start(index, epoll, open_files, &mut self.stack);
                slot.pidfd = slot
                    .pid
                    .and_then(|pid| process::pidfd_open(pid, PidfdFlags::empty()).ok());
                if let Some((endings, pidfd)) = self.endings.as_ref().zip(slot.pidfd.as_ref()) {
                    let _ = listen(endings, pidfd, index.into());
                }
                started.map_err(|errno| Event::CannotStart {
                    index,
                    errno: errno.raw_os_error(),
                })
            });
        if started.is_err() {
            self.stage = Stage::Killing;
        }
        self.tell(started.err().unwrap_or(Event::Started));
    }

    fn watch(&mut self, epoll: &OwnedFd, signals: &OwnedFd) {
        let mut events = [MaybeUninit::uninit(); 64];
        while self.reap() {
            let timeout = self.press().and_then(|it| Timespec::try_from(it).ok());
            // Leaves out `reap` and `press` for as long as only output comes.
            let mut has_news = false;
            while !has_news {
                let ready =
                    epoll::wait(epoll, &mut events, timeout.as_ref()).map(|(ready, _)| &*ready);
                let is_late = || self.deadline.is_some_and(|it| it <= Instant::now());
                has_news = self.stage != Stage::Running || is_late();
                for event in ready.unwrap_or_default() {
                    let token = { event.data }.u64();
                    has_news |= token >= SUPERVISOR;
                    match token {
                        SIGNALS => self.take_signal(signals),
                        CONTROL => self.take_order(epoll),
                        SUPERVISOR => self.abandon(epoll),
                        pipe => _ = self.copy_output(epoll, pipe as usize),
                    }
                }
            }
        }
        for pipe in 0..2 * self.slots.len() {
            // Bounded, since a worker may have handed its pipe to a process that is not ours.
            let _ = (0..MAX_READS_AT_END).all(|_| self.copy_output(epoll, pipe));
        }
    }

    fn take_order(&mut self, epoll: &OwnedFd) {
        let mut order = [0];
        match read(&self.control, &mut order) {
            Ok(1) if order == [Order::Terminate as u8] => self.terminate(),
            Ok(1) => self.stage = Stage::Killing,
            _ => self.abandon(epoll),
        }
    }

    /// Passes SIGUSR1 and SIGUSR2 on. SIGCHLD only wakes the guard.
    fn take_signal(&self, signals: &OwnedFd) {
        let mut info = [0; 128];
        let number = read(signals, &mut info).ok().and(info.first_chunk());
        let is_it = |it: &Signal| number == Some(&it.as_raw().to_ne_bytes());
        if let Some(signal) = [Signal::USR1, Signal::USR2].into_iter().find(is_it) {
            let gang = self.slots.iter().filter(|slot| !slot.is_service);
            for pid in gang.filter_map(|slot| slot.pid) {
                let _ = process::kill_process(pid, signal);
            }
        }
    }

    /// The supervisor has gone. Its descriptors stay readable, so they are not listened to again.
    fn abandon(&mut self, epoll: &OwnedFd) {
        for source in self.supervisor.iter().chain([&self.control]) {
            let _ = epoll::delete(epoll, source);
        }
        // Nor can `tell` block any more.
        let _ = shutdown(&self.control, Shutdown::Both);
        self.stage = Stage::Killing;
    }

    /// Reports the workers that have ended, and says whether any descendant is left.
    fn reap(&mut self) -> bool {
        loop {
            let first = self
                .first_to_end()
                .and_then(|pid| process::waitpid(Some(pid), WaitOptions::NOHANG).ok()?);
            let (pid, status) = match first.map_or_else(
                || process::wait(WaitOptions::NOHANG),
                |first| Ok(Some(first)),
            ) {
                Ok(Some(ended)) => ended,
                Err(Errno::CHILD) => return false,
                Ok(None) | Err(_) => return true,
            };
            let Some((slot, index)) = self
                .slots
                .iter_mut()
                .zip(0..)
                .find(|(slot, _)| slot.pid == Some(pid))
            else {
                continue;
            };
            (slot.pid, slot.pidfd) = (None, None);
            self.tell(match status.terminating_signal() {
                Some(signal) => Event::Signalled { index, signal },
                None => Event::Exited {
                    index,
                    code: status.exit_status().unwrap_or(1),
                },
            });
        }
    }

    /// Of several that have ended, `wait` gives the one that started first, which on a busy machine
    /// may be a victim of the real cause. Epoll keeps them in the order in which they ended.
    fn first_to_end(&self) -> Option<Pid> {
        let mut event = [MaybeUninit::uninit()];
        let (ended, _) = epoll::wait(
            self.endings.as_ref()?,
            &mut event,
            Some(&Timespec::default()),
        )
        .ok()?;
        self.slots.get({ ended.first()?.data }.u64() as usize)?.pid
    }

    /// Sends the signals that are due, and returns how long to wait at most before the next.
    fn press(&mut self) -> Option<Duration> {
        let now = Instant::now();
        let (is_done, is_late) = (
            self.slots.iter().all(|slot| slot.pid.is_none()),
            self.deadline.is_some_and(|deadline| deadline <= now),
        );
        if (is_done || is_late) && self.stage == Stage::Running {
            if !is_done {
                self.tell(Event::TimedOut);
            }
            self.terminate();
            self.stage = Stage::Terminated(now.checked_add(self.grace));
        }
        if matches!(self.stage, Stage::Terminated(Some(kill)) if kill <= now) {
            self.stage = Stage::Killing;
        }
        match self.stage {
            Stage::Running => return self.deadline.map(|_| DEADLINE_INTERVAL),
            Stage::Terminated(_) if now < self.next_stage => {}
            Stage::Terminated(_) => {
                self.stages.advance();
                // Looking at thousands of processes must leave the CPU to their saves.
                self.next_stage = now.checked_add(now.elapsed() * 8).unwrap_or(now);
            }
            Stage::Killing => self.kill_all(),
        }
        Some(SIGNAL_INTERVAL)
    }

    fn terminate(&mut self) {
        if self.stage == Stage::Running {
            self.stage = Stage::Terminated(None);
            let is_worker = |pid| self.slots.iter().any(|it| Pid::as_raw(it.pid) == pid);
            self.stages.list(is_worker);
        }
    }

    /// Each error means that the process has ended, or is not ours to signal.
    fn kill_all(&self) {
        // A group is killed at one stroke, however fast it forks.
        for group in self.slots.iter().filter_map(|slot| slot.pid) {
            let _ = process::kill_process_group(group, Signal::KILL);
        }
        each_descendant(|process, _| {
            let _ = Pid::from_raw(process.pid).map(|pid| process::kill_process(pid, Signal::KILL));
        });
    }

    /// Moves one read from a pipe to the log, and says whether there was anything.
    fn copy_output(&mut self, epoll: &OwnedFd, pipe: usize) -> bool {
        let Some(slot) = self.slots.get_mut(pipe / 2) else {
            return false;
        };
        let Some(source) = &slot.pipes[pipe % 2] else {
            return false;
        };
        // This is within its capacity, so nothing is allocated.
        self.log.frame.resize(HEADER, 0);
        let length = match read(source, spare_capacity(&mut self.log.frame)) {
            Ok(length @ 1..) => length,
            Err(Errno::AGAIN) => return false,
            _ => {
                let _ = epoll::delete(epoll, source);
                slot.pipes[pipe % 2] = None;
                return false;
            }
        };
        if let Some(heard) = self.heard.as_ref().filter(|_| !slot.is_service) {
            let _ = pwrite(heard, b".", 0);
        }
        if let Err(errno) = self.log.append(slot.rank, 1 + (pipe % 2) as u8, length)
            && !std::mem::replace(&mut self.log.has_failed, true)
        {
            self.tell(Event::CannotLog {
                errno: errno.raw_os_error(),
            });
        }
        true
    }

    /// A supervisor that has gone is noticed on the socket's other side.
    fn tell(&self, event: Event) {
        let _ = send(&self.control, &event.encode(), SendFlags::NOSIGNAL);
    }
}

impl Slot<'_> {
    fn start(
        &mut self,
        index: u32,
        epoll: &OwnedFd,
        open_files: Rlimit,
        stack: &mut Stack,
    ) -> Result<()> {
        // Pipes, not the file: a worker that reopens /dev/stdout would truncate a file.
        let open_pipe = |stream: u64| {
            let (ours, theirs) = pipe_with(PipeFlags::CLOEXEC)?;
            fcntl_setfl(&ours, OFlags::NONBLOCK)?;
            listen(epoll, &ours, 2 * u64::from(index) + stream).map(|()| (ours, theirs))
        };
        let ((our_out, stdout), (our_err, stderr)) = (open_pipe(0)?, open_pipe(1)?);
        self.pipes = [Some(our_out), Some(our_err)];
        self.pid = Some(self.exec.spawn(&stdout, &stderr, open_files, stack)?);
        Ok(())
    }
}

impl LogWriter {
    /// Writes the frame whose payload is in place: all of it, or none.
    fn append(&mut self, rank: u32, descriptor: u8, length: usize) -> Result<()> {
        let frame = self.frame.get_mut(..HEADER + length).ok_or(Errno::RANGE)?;
        *frame.first_chunk_mut().ok_or(Errno::RANGE)? = header(rank, length as u32, descriptor);
        let mut written = 0;
        while let Some(rest @ [_, ..]) = frame.get(written..) {
            written +=
                pwrite(&self.file, rest, self.length + written as u64).inspect_err(|_| {
                    let _ = ftruncate(&self.file, self.length);
                })?;
        }
        self.length += written as u64;
        Ok(())
    }
}

fn listen(epoll: &OwnedFd, source: &OwnedFd, token: u64) -> Result<()> {
    epoll::add(
        epoll,
        source,
        epoll::EventData::new_u64(token),
        epoll::EventFlags::IN,
    )
}
