//! One attempt's processes: getting their GPUs and ports, starting them, and telling how they did.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::env;
use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use opweave_backend::support::gpus_wanted;
use opweave_backend::{
    Env, Error, ErrorKind, Exit, Failure, GANG_VARS, Launch, PROGRESS_FILE_VAR, RESULT_FILE_VAR,
    Result, TOKEN_VAR,
};
use opweave_gpus::{Allocation, Ledger};
use opweave_job::Replica;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use tokio::task::yield_now;

use crate::environment::{Layout, result_file};
use crate::guard::{Event, Guard, Limits, Worker};
use crate::join::Outer;
use crate::log::Log;
use crate::program::{self, Program};
use crate::{host, ports};

/// How much of a result file is read.
const MAX_RESULT_BYTES: u64 = 4_096;

pub(crate) struct Gang {
    pub(crate) launch: Launch,
    pub(crate) outer: Option<Arc<Outer>>,
    ledger: Ledger,
    /// One for each role.
    programs: Vec<Program>,
    /// Until the guard has it. While it is open, readers of the log wait for more.
    log: Option<File>,
}

/// The answer to asking for the attempt's GPUs.
pub(crate) enum Gpus {
    /// `None` for a job that wants none.
    Ready(Option<Allocation>),
    Busy(String),
}

impl Gang {
    pub(crate) fn new(launch: Launch, ledger: Ledger, outer: Option<Arc<Outer>>) -> Result<Self> {
        let attempt = launch.attempt();
        let programs = attempt
            .job()
            .roles
            .iter()
            .map(|role| program::find(role, attempt.base()))
            .collect::<Result<_>>()?;
        let log = Some(Log::of(attempt.dir()).create()?);
        Ok(Self {
            launch,
            outer,
            ledger,
            programs,
            log,
        })
    }

    pub(crate) fn take_gpus(&self) -> Result<Gpus> {
        let attempt = self.launch.attempt();
        let count = gpus_wanted(attempt.job());
        if count == 0 {
            return Ok(Gpus::Ready(None));
        }
        // Pinned, so that after a crash the next job first has this one's processes swept away.
        let taken = self.ledger.take(&attempt.id().to_string(), count);
        match taken.and_then(|gpus| self.ledger.pin(&gpus).map(|()| gpus)) {
            Ok(allocation) => Ok(Gpus::Ready(Some(allocation))),
            Err(why @ (opweave_gpus::Error::Busy { .. } | opweave_gpus::Error::Expired)) => {
                Ok(Gpus::Busy(why.to_string()))
            }
            Err(error) => Err(Error::new(ErrorKind::NeverStarted, error.message())
                .with_hints(error.hint())
                .with_source(error)),
        }
    }

    /// Takes back the GPUs of jobs that have ended with nobody to clear up after them.
    pub(crate) async fn reclaim_gpus(&self) {
        // What is wrong with the ledger shows when GPUs are next asked for.
        let _ = self.ledger.reclaim(|job| self.launch.has_ended(job)).await;
    }

    /// Starts every worker or none. From here on the job's processes alone hold the GPUs, the ports
    /// and the log, so they are free exactly when the last process has gone.
    pub(crate) async fn start(&mut self, gpus: Option<Allocation>) -> Result<Guard> {
        let mut guard = self.fork(gpus).await?;
        let (index, errno) = match guard.event().await {
            Some(Event::Started) => {
                // Without it, only passing a signal on fails, and that says so.
                let _ = guard.note_in(self.launch.attempt().dir());
                return Ok(guard);
            }
            Some(Event::CannotStart { index, errno }) => (index, Errno::from_raw_os_error(errno)),
            _ => (0, Errno::CANCELED),
        };
        while guard.event().await.is_some() {}

        let replica =
            (self.launch.attempt().job().replicas()).find(|it| it.ranks().contains(&index));
        let program = replica
            .and_then(|replica| replica.role.command.first())
            .map_or("", String::as_str);
        let message = format!(
            "cannot run `{program}` as rank {}: {errno}",
            self.rank(index)
        );
        let error = Error::new(ErrorKind::NeverStarted, message);
        Err(match errno {
            Errno::NOEXEC => error.with_hint("a script needs a first line such as `#!/bin/sh`"),
            Errno::NOENT => {
                error.with_hint("the file is there, so the interpreter that it names is not")
            }
            _ => error,
        })
    }

    /// What the end of the worker at `index` means, unless it succeeded.
    pub(crate) fn failure(&self, index: u32, exit: Exit) -> Option<Failure> {
        let mut result = Vec::new();
        // The worker may have put anything there, such as a pipe that would never end.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        if let Ok(file) = rustix::fs::open(
            result_file(self.launch.attempt(), index),
            flags,
            Mode::empty(),
        ) {
            let _ = File::from(file)
                .take(MAX_RESULT_BYTES)
                .read_to_end(&mut result);
        }
        Failure::of_replica(self.rank(index), exit, &result)
    }

    fn rank(&self, index: u32) -> u32 {
        let workers = self.launch.attempt().job().world_size();
        index
            + self
                .outer
                .as_ref()
                .map_or(0, |outer| outer.first_rank(workers))
    }

    async fn fork(&mut self, gpus: Option<Allocation>) -> Result<Guard> {
        let log = self
            .log
            .take()
            .ok_or_else(|| Error::other("the attempt was started twice"))?;
        let claims = match self.outer {
            Some(_) => None,
            None => Some([ports::claim()?, ports::claim()?]),
        };
        let error = |cause| {
            Error::cannot("start the job's processes", cause).with_kind(ErrorKind::NeverStarted)
        };
        let workers = self.workers(&Layout {
            gpus: gpus.as_ref().map_or(&[], Allocation::gpus),
            cpus: LazyCell::new(host::cpus),
            ports: claims.as_ref().map_or(ports::USUAL, |claims| {
                claims.each_ref().map(|claim| claim.port)
            }),
            outer: self.outer.as_deref(),
        });
        let workers = workers.map_err(error)?;
        let claims = claims.iter().flatten().map(|claim| claim.socket.as_fd());
        let held: Vec<_> = claims.collect();
        let (job, dir) = (self.launch.attempt().job(), self.launch.attempt().dir());
        let input = self.launch.input().filter(|_| job.rank_count() == 1);
        let (shared, limits) = (gpus.as_ref().map(AsFd::as_fd), Limits::of(job));
        let heard = job.has_services().then(|| Log::of(dir).create_heard());
        let logs = (&log, heard.transpose().map_err(error)?);
        // After a fork, each page that this process writes costs a fault. So jobs that start together
        // all get ready, then all fork, and only then tidy up.
        yield_now().await;
        let guard = Guard::fork(&workers, input, logs, &held, shared, limits);
        yield_now().await;
        guard.map_err(error)
    }

    fn workers(&self, layout: &Layout<'_>) -> io::Result<Vec<Worker>> {
        let attempt = self.launch.attempt();
        let mut inherited = BTreeMap::new();
        // Under torchrun, these would send the workers of a job of their own to the outer job's store.
        let is_stale =
            |name: &OsStr| self.outer.is_none() && name.as_bytes().starts_with(b"TORCHELASTIC_");
        for (name, value) in env::vars_os().filter(|(name, _)| !is_stale(name)) {
            let pair = pair(&name, &value)?;
            inherited.insert(name, pair);
        }
        let worker = |(rank, (replica, mut own)): (u32, (Replica<'_>, Env))| {
            let program = &self.programs[replica.role_index];
            own.extend(self.launch.secret_env(replica.role_index));
            if self.outer.is_some() {
                own.remove(TOKEN_VAR);
            }
            let result = result_file(attempt, rank);
            let mut own: BTreeMap<&OsStr, &OsStr> = own
                .iter()
                .map(|(name, value)| (name.as_ref(), value.as_ref()))
                .collect();
            own.insert(RESULT_FILE_VAR.as_ref(), result.as_os_str());
            let progress = Log::of(attempt.dir()).progress_file();
            let is_service = replica.role.service;
            if attempt.job().stall_timeout.is_some() && !is_service {
                own.insert(PROGRESS_FILE_VAR.as_ref(), progress.as_os_str());
            }
            if let Some(workdir) = &program.workdir {
                own.entry("PWD".as_ref()).or_insert(workdir.as_os_str());
            }
            let kept = inherited
                .iter()
                .filter(|(name, _)| !own.contains_key(name.as_os_str()))
                .filter(|(name, _)| !(is_service && GANG_VARS.iter().any(|it| name == it)));
            let kept = kept.map(|(_, pair)| Ok(Arc::clone(pair)));
            Ok(Worker {
                rank: self.rank(rank),
                is_service,
                path: c_path(&program.path)?,
                workdir: program.workdir.as_deref().map(c_path).transpose()?,
                args: replica
                    .role
                    .command
                    .iter()
                    .map(|arg| CString::new(arg.as_str()))
                    .collect::<Result<_, _>>()?,
                env: kept
                    .chain(own.iter().map(|(name, value)| pair(name, value)))
                    .collect::<io::Result<_>>()?,
            })
        };
        (0..)
            .zip(layout.environments(attempt))
            .map(worker)
            .collect()
    }
}

impl Drop for Gang {
    fn drop(&mut self) {
        let attempt = self.launch.attempt();
        if gpus_wanted(attempt.job()) > 0 {
            // If this fails, the next job that waits for them takes them back.
            let _ = self.ledger.unpin(&attempt.id().to_string());
        }
    }
}

fn pair(name: &OsStr, value: &OsStr) -> io::Result<Arc<CString>> {
    Ok(Arc::new(CString::new(
        [name.as_bytes(), b"=", value.as_bytes()].concat(),
    )?))
}

fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}
