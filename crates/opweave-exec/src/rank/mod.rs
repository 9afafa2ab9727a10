//! This process's place in a job, which all its runs share.

mod device;
mod gather;
mod wait;

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io, mem, thread};

pub(crate) use device::{Device, Turn};
pub(crate) use gather::Gather;
use opweave_meet::{Meeting, OwnerProcess, wire};
use opweave_tensor::{Error, ErrorKind, Result};
use opweave_transport::device::DeviceTransport;
use opweave_transport::host::Transport;
use parking_lot::Mutex;
pub(crate) use wait::{Limits, Wait, is_pause};

use crate::diagnostics::{ProgressFile, Registry, Watcher, detect_deadlocks};

const HEAD_START: Duration = Duration::from_millis(200);

pub(crate) struct Rank {
    // First, so that transports finish sending before the rank says goodbye.
    pub(crate) options: JobOptions,
    pub(crate) registry: Arc<Registry>,
    pub(crate) meeting: Arc<Meeting>,
    /// After the meeting, since closing it may wait for ranks that wait to hear the goodbye.
    pub(crate) device: Option<Arc<Device>>,
    watchers: Vec<Watcher>,
    /// That of the run which was started last. It also holds for leaving.
    pub(crate) timeout: Mutex<Option<Duration>>,
    process: OwnerProcess,
}

#[derive(Clone, Default)]
pub(crate) struct JobOptions {
    pub(crate) transports: Vec<Arc<dyn Transport>>,
    pub(crate) device: Option<Arc<dyn DeviceTransport>>,
    pub(crate) emulate_nccl: Option<bool>,
    pub(crate) pool_limit: Option<usize>,
    pub(crate) join_timeout: Option<Duration>,
    pub(crate) link_timeout: Option<Duration>,
    pub(crate) progress: Option<ProgressFile>,
    pub(crate) interrupt: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
}

impl Rank {
    pub(crate) fn new(options: JobOptions, meeting: Meeting) -> Result<Arc<Self>> {
        let registry = Arc::new(Registry::new(meeting.rank()));
        let responder = Arc::clone(&registry);
        meeting.respond_with(move |request| {
            let response = wire::decode(request).and_then(|request| responder.respond(request));
            response.as_ref().map(wire::encode).unwrap_or_default()
        });
        let mut rank = Self {
            device: options.device.as_deref().map(Device::open),
            options,
            registry,
            meeting: Arc::new(meeting),
            watchers: Vec::new(),
            timeout: Mutex::default(),
            process: OwnerProcess::current(),
        };
        let (meeting, registry) = (|| Arc::clone(&rank.meeting), || Arc::clone(&rank.registry));
        // A rank that is alone waits for no other.
        let detector = (rank.meeting.size() > 1).then(|| detect_deadlocks(meeting(), registry()));
        let progress = (rank.options.progress.clone()).map(|it| it.keep(meeting(), registry()));
        let watchers: io::Result<_> = detector.into_iter().chain(progress).collect();
        rank.watchers = watchers.map_err(|cause| rank.no_thread(cause))?;
        Ok(Arc::new(rank))
    }

    pub(crate) fn number(&self) -> usize {
        self.meeting.rank()
    }

    /// Ends the job through this rank's own fault, and returns the first cause.
    pub(crate) fn abort(&self, cause: Error) -> Error {
        self.meeting.abort(self.number(), cause)
    }

    /// Ends the job because a thread could not be started.
    pub(crate) fn no_thread(&self, cause: io::Error) -> Error {
        let context = format!("rank {} cannot start a thread", self.number());
        self.abort(Error::caused_by(ErrorKind::Lost, cause).context(context))
    }

    /// Holds back an error that is only the fallout of another rank's leaving. That rank is likely
    /// on its way out with the real error, and a launcher reports the first to exit and stops the rest.
    pub(crate) fn let_the_cause_go_first(&self) {
        thread::sleep(HEAD_START);
    }

    /// Waits until all that was sent is on its way. Giving up ends the job, so that no reader takes
    /// the rest for never having been sent.
    pub(crate) fn flush(&self) -> Result<()> {
        self.meeting.check_process()?;
        let wait = Wait::new(Limits::user(*self.timeout.lock()));
        let is_sending = || self.options.transports.iter().any(|one| one.is_sending());
        wait.until(self, || !is_sending()).map_err(|error| {
            let error = error.context(format_args!(
                "rank {} has left the job with values that another rank has not read",
                self.number()
            ));
            self.abort(error.clone());
            error
        })
    }

    /// Whether this is a forked child's copy, in which dropping a run must not end it.
    pub(crate) fn is_forked(&self) -> bool {
        !self.process.is_current()
    }
}

impl JobOptions {
    pub(crate) fn interrupted(&self) -> bool {
        self.interrupt.as_ref().is_some_and(|asked| asked())
    }

    pub(crate) fn transport_names(&self) -> Vec<String> {
        Vec::from_iter(self.transports.iter().map(|one| one.name().to_owned()))
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let watchers = mem::take(&mut self.watchers);
        if self.is_forked() {
            return mem::forget((mem::take(&mut self.options), self.device.take(), watchers));
        }
        // The other ranks have been told why.
        let _ = self.flush();
        // Once the job is over it is just dropped, which aborts it.
        if let (Some(device), Ok(())) = (&self.device, self.meeting.check()) {
            device.communicator.lock().close();
        }
        watchers.into_iter().for_each(Watcher::stop);
    }
}

impl fmt::Debug for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.number(), self.meeting.size())
    }
}
