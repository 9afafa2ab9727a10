//! The `[docker]` table, and which jobs Docker can honour.

use bollard::models::ResourcesUlimits;
use opweave_backend::support::{gpus_wanted, role_fault, setting_fault, ulimit};
use opweave_backend::{Error, Result};
use opweave_job::{JobSpec, Role, Settings, Size};
use serde::Deserialize;

use crate::reference::Reference;
use crate::{BACKEND, startup};

/// The networks that every engine has. Containers on them cannot find each other by name.
const BUILT_IN_NETWORKS: [&str; 4] = ["bridge", "default", "host", "none"];

/// A network is a Linux bridge, which has 1,023 ports.
const MAX_REPLICAS: usize = 1_000;
/// More than any host has.
const MAX_GPUS: usize = 1_024;

#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Options {
    /// `unix://PATH` or `tcp://HOST:PORT`. By default, the engine that `docker` uses.
    pub(crate) host: Option<String>,
    /// When to pull the image: `missing` (default), `always` or `never`.
    pub(crate) pull: Pull,
    /// An existing network to join. By default, a new one.
    pub(crate) network: Option<String>,
    /// `NAME`, `UID` or `UID:GID`. By default, the image's user.
    pub(crate) user: Option<String>,
    /// Run privileged containers.
    pub(crate) privileged: bool,
    /// The size of `/dev/shm`. By default, `memory`, or else half of the host's.
    #[cfg_attr(test, schemars(with = "Option<opweave_schemas::Size>"))]
    pub(crate) shm_size: Option<Size>,
    /// A list of device files, or folders of them.
    pub(crate) devices: Vec<String>,
    /// A list of `NAME:SOFT:HARD`. -1 means no limit.
    #[cfg_attr(test, schemars(with = "Vec<String>"))]
    pub(crate) ulimits: Vec<Ulimit>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Pull {
    #[default]
    Missing,
    Always,
    Never,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Ulimit(pub(crate) ResourcesUlimits);

impl Options {
    pub(crate) fn of(settings: &Settings) -> Result<Self> {
        let options: Self = settings.get(BACKEND)?;
        let fault = |key, message: &str| Err(settings.error_at(BACKEND, key, message).into());
        if options.devices.iter().any(|path| !path.starts_with('/')) {
            return fault("devices", "`devices` are paths, such as /dev/infiniband");
        }
        if options
            .network
            .as_deref()
            .is_some_and(|name| !is_name(name))
        {
            return fault("network", "`network` is not the name of a network");
        }
        if options.shm_size.is_some_and(|size| size.bytes() == 0) {
            return fault("shm_size", "`shm_size` must be more than 0");
        }
        Ok(options)
    }

    pub(crate) fn has_built_in_network(&self) -> bool {
        (self.network.as_deref()).is_some_and(|name| BUILT_IN_NETWORKS.contains(&name))
    }
}

impl TryFrom<String> for Ulimit {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (name, soft, hard) = ulimit(&text)?;
        Ok(Self(ResourcesUlimits {
            name: Some(name),
            soft: Some(soft),
            hard: Some(hard),
        }))
    }
}

/// Whether Docker takes `text` as the name of a volume or a network.
pub(crate) fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && (text.chars()).all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}

/// Refuses a job with a key that Docker cannot honour.
pub(crate) fn check(job: &JobSpec) -> Result<()> {
    for role in &job.roles {
        check_role(job, role).map_err(|fault| role_fault(role, fault))?;
    }
    job.check_copies(BACKEND, |_, role| role.replicas.min(MAX_REPLICAS as u32))?;
    for (key, count, limit) in [
        ("replicas", job.replica_count() as usize, MAX_REPLICAS),
        ("gpus", gpus_wanted(job), MAX_GPUS),
    ] {
        if count > limit {
            return Err(Error::invalid(format_args!(
                "the job has more `{key}` than the limit of {limit} on Docker"
            )));
        }
    }
    if Options::of(&job.settings)?.has_built_in_network() && job.replica_count() > 1 {
        let error = Error::invalid("replicas cannot find each other on a built-in `network`")
            .with_hint("leave it out, or name one made with `docker network create`");
        return Err(setting_fault(&job.settings, BACKEND, "network", &error));
    }
    Ok(())
}

fn check_role(job: &JobSpec, role: &Role) -> Result<()> {
    let refuse = |why: &str| Err(Error::invalid(why));
    let Some(image) = &role.image else {
        return refuse("Docker needs an `image`");
    };
    Reference::parse(image).map_err(Error::invalid)?;
    startup::check(job, role)?;
    let resources = &role.resources;
    if resources.instance_type.is_some() {
        return refuse("Docker has one host, so it takes no `instance_type`");
    }
    if !resources.devices.is_empty() {
        return Err(
            Error::invalid("Docker does not hand out `devices` by count")
                .with_hint("list their paths as `devices` in [docker]"),
        );
    }
    if resources.cpus.is_some_and(|cpus| cpus < 0.01) {
        return refuse("Docker's least `cpus` is 0.01");
    }
    match &role.workdir {
        Some(folder) if !folder.starts_with('/') && job.code.is_none() => refuse(&format!(
            "`workdir` is a folder in the container, so `{folder}` must be an absolute path"
        )),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_past_a_limit_is_refused_by_its_name() {
        let job = |replicas, gpus| {
            JobSpec::new(Role::new(["run"]).image("i").replicas(replicas).gpus(gpus))
        };
        assert_eq!(check(&job(1_000, 1)), Ok(()));
        for (job, words) in [
            (job(1_001, 0), "`replicas` than the limit of 1000"),
            (job(2, u32::MAX), "`gpus` than the limit of 1024"),
        ] {
            let error = check(&job).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }

    #[test]
    fn the_schema_is_published() {
        opweave_schemas::assert_backend_published::<Options>(BACKEND);
    }
}
