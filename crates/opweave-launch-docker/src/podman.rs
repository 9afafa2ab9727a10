//! Where Podman's Docker socket takes a request differently from Docker.

use std::path::Path;

use bollard::models::{HostConfig, HostConfigLogConfig, MountType, SystemVersion};
use opweave_backend::support::gpus_wanted;
use opweave_backend::{Attempt, Error, ErrorKind, Result};

use crate::{host, request};

/// Before this, the socket drops a request for GPUs without a word.
const FIRST_WITH_GPUS: Podman = Podman { major: 5, minor: 5 };

/// Podman answers with 500 if a container is removed during a call, and only its words tell.
pub(crate) fn says_gone(message: &str) -> bool {
    let causes = ["no such container", "container has already been removed"];
    causes.iter().any(|cause| message.trim().ends_with(cause))
}

/// Its version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Podman {
    major: u32,
    minor: u32,
}

impl Podman {
    /// `None` for Docker.
    pub(crate) fn of(version: &SystemVersion) -> Option<Self> {
        let mut parts = version.components.iter().flatten();
        let engine = parts.find(|part| part.name == "Podman Engine")?;
        let mut numbers = engine.version.split('.').map(|it| it.parse().unwrap_or(0));
        Some(Self {
            major: numbers.next().unwrap_or(0),
            minor: numbers.next().unwrap_or(0),
        })
    }

    /// Refuses what Podman would take, and not do as it is told.
    pub(crate) fn check(self, attempt: &Attempt, engine_host: &str) -> Result<()> {
        let job = attempt.job();
        if gpus_wanted(job) > 0 && self < FIRST_WITH_GPUS {
            let Self { major, minor } = self;
            return Err(Error::invalid(format_args!(
                "Podman {major}.{minor} would ignore `gpus`, which need Podman 5.5 or later"
            )));
        }
        for mount in job.roles.iter().flat_map(|role| &role.mounts) {
            let mount = request::mount(mount, attempt.origin())?;
            let (source, target) = (mount.source.unwrap_or_default(), mount.target);
            // It joins a mount's fields with commas, and reads them back as CSV.
            let mut paths = target.iter().chain([&source]);
            if let Some(path) = paths.find(|path| path.contains([',', '"', '\n'])) {
                return Err(Error::invalid(format_args!(
                    "Podman cannot mount {path:?}, which holds a comma, a quote or a line break"
                )));
            }
            // It would make an empty folder, and a slip of the pen would pass for lost data.
            if mount.typ == Some(MountType::BIND)
                && host::is_local(engine_host)
                && Path::new(&source).try_exists().is_ok_and(|exists| !exists)
            {
                let message = format!("cannot mount {source}, which does not exist");
                return Err(Error::new(ErrorKind::NeverStarted, message));
            }
        }
        Ok(())
    }
}

/// Turns a request for Docker into one for Podman.
pub(crate) fn adapt(config: &mut HostConfig) {
    // It has no `local`. This one keeps every byte too.
    config.log_config = Some(HostConfigLogConfig {
        typ: Some("k8s-file".to_owned()),
        config: Some([("max-size".to_owned(), "1000t".to_owned())].into()),
    });
    // Its default of 2,048 counts threads, of which a few workers with data loaders have more.
    config.pids_limit = Some(0);
    for gpus in config.device_requests.iter_mut().flatten() {
        (gpus.driver, gpus.capabilities) = (Some("cdi".to_owned()), None);
        for id in gpus.device_ids.iter_mut().flatten() {
            id.insert_str(0, "nvidia.com/gpu=");
        }
    }
}
