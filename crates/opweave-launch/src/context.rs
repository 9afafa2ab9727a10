//! What the jobs of one `Launchers` share: the backends, the settings and the records.

use std::fmt::Display;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use opweave_backend::{Detached, Env};
use opweave_job::{Config, JobSpec, Settings};
use opweave_store::{Record, Store};
use opweave_text::closest;

use crate::{Error, Launcher, Notice, Result};

#[derive(Clone, Default)]
pub(crate) struct Context {
    pub(crate) launchers: Vec<Arc<dyn Launcher>>,
    pub(crate) config: Config,
    pub(crate) state_dir: Option<PathBuf>,
    /// Where notices go. By default, nowhere.
    pub(crate) listener: Option<Arc<dyn Fn(Notice) + Send + Sync>>,
    /// Values for `secret_env` that beat the environment's.
    pub(crate) secrets: Env,
    /// The standard input of a lone local worker.
    pub(crate) input: Option<Arc<OwnedFd>>,
}

impl Context {
    /// The launcher for `backend`.
    pub(crate) fn launcher(&self, backend: &str) -> Result<&Arc<dyn Launcher>> {
        let found = self.launchers.iter().find(|one| one.backend() == backend);
        found.ok_or_else(|| {
            let names = self.backends();
            let hint = match closest(backend, names.iter().copied()) {
                Some(meant) => format!("did you mean `{meant}`?"),
                None => format!("the backends are {}", names.join(", ")),
            };
            Error::invalid(format_args!("unknown backend `{backend}`")).with_hint(hint)
        })
    }

    pub(crate) fn backends(&self) -> Vec<&str> {
        self.launchers.iter().map(|one| one.backend()).collect()
    }

    /// What the job's present backend does by itself. It needs a `keeper` if it runs on this machine.
    pub(crate) fn native(&self, record: &Record) -> Detached {
        let both = (self.launcher(record.backend()).ok()).zip(record.job.as_ref());
        both.map_or_else(Detached::default, |(launcher, job)| launcher.detached(job))
    }

    pub(crate) fn store(&self) -> Result<Store> {
        let dir = self.state_dir.clone();
        Ok(Store::new(dir.map_or_else(opweave_store::default_dir, Ok)?))
    }

    /// `settings`, with the settings files below them.
    pub(crate) fn filled_in(&self, settings: Settings) -> Settings {
        let mut job = JobSpec::default();
        job.settings = settings;
        self.config.apply(&mut job);
        job.settings
    }

    pub(crate) fn notify(&self, notice: Notice) {
        if let Some(listener) = &self.listener {
            listener(notice);
        }
    }

    pub(crate) fn warn(&self, message: impl Display) {
        self.notify(Notice::Warning(message.to_string()));
    }
}
