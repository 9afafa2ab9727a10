//! A role: replicas that run one command, and what each of them needs.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Size, Workers};

/// Replicas that run the same command with the same resources.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Role {
    /// The role's unique name.
    pub name: String,
    /// How many replicas run.
    #[cfg_attr(test, schemars(range(min = 1, max = crate::MAX_REPLICAS)))]
    pub replicas: u32,
    /// Processes in each replica, or `gpus` for one per GPU. By default, 1.
    #[serde(skip_serializing_if = "Workers::is_one")]
    pub workers: Workers,
    /// Run as a helper, outside `RANK` and `WORLD_SIZE`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub service: bool,
    /// The container image.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// The program and its arguments. No shell interprets them.
    #[serde(deserialize_with = "crate::file::command")]
    pub command: Vec<String>,
    /// The folder that the command starts in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workdir: Option<String>,
    /// Environment variables.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
    /// Names of secret variables to copy from your environment.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub secret_env: Vec<String>,
    /// What each replica needs.
    pub resources: Resources,
    /// Storage to mount. Each has a `source`, an absolute `target`, and optionally `read_only`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<Mount>,
}

/// What one replica needs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Resources {
    /// CPUs, which may be a fraction.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, schemars(extend("exclusiveMinimum" = 0)))]
    pub cpus: Option<f64>,
    /// Memory, such as `16GiB`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, schemars(with = "Option<opweave_schemas::Size>"))]
    pub memory: Option<Size>,
    /// Whole GPUs.
    pub gpus: u32,
    /// The type of host, such as `p4d.24xlarge`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instance_type: Option<String>,
    /// Counts of other devices, such as `neuron` or `efa`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub devices: BTreeMap<String, u32>,
    #[serde(skip)]
    pub(crate) has_gpus_given: Given,
}

/// Whether a value was written out, so that no default replaces it. It takes no part in equality.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Given(pub(crate) bool);

impl PartialEq for Given {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Resources {
    /// Sets the GPUs. Even 0 then beats what the settings files say.
    pub fn set_gpus(&mut self, gpus: u32) {
        (self.gpus, self.has_gpus_given) = (gpus, Given(true));
    }

    /// The GPUs, unless they are left to the settings files.
    pub fn given_gpus(&self) -> Option<u32> {
        (self.gpus > 0 || self.has_gpus_given.0).then_some(self.gpus)
    }
}

/// Storage that a replica sees.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Mount {
    /// What to mount. Each backend gives this its own meaning.
    pub source: String,
    /// The absolute path at which the replica sees it.
    pub target: String,
    /// Whether the replica is kept from writing to it.
    #[serde(default)]
    pub read_only: bool,
}

impl Default for Role {
    fn default() -> Self {
        Self {
            name: "worker".to_owned(),
            replicas: 1,
            workers: Workers::Count(1),
            service: false,
            image: None,
            command: Vec::new(),
            workdir: None,
            env: BTreeMap::new(),
            secret_env: Vec::new(),
            resources: Resources::default(),
            mounts: Vec::new(),
        }
    }
}

impl Role {
    /// One replica of `command`: a program and its arguments.
    pub fn new(command: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            command: command.into_iter().map(Into::into).collect(),
            ..Self::default()
        }
    }

    /// Sets the name.
    #[must_use]
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Sets how many copies run.
    #[must_use]
    pub fn replicas(mut self, replicas: u32) -> Self {
        self.replicas = replicas;
        self
    }

    /// Sets how many processes each replica runs.
    #[must_use]
    pub fn workers(mut self, workers: impl Into<Workers>) -> Self {
        self.workers = workers.into();
        self
    }

    /// How many processes each replica runs.
    pub fn worker_count(&self) -> u32 {
        match self.workers {
            Workers::Count(count) => count,
            Workers::Gpus => self.resources.gpus,
        }
    }

    /// How many processes all its replicas run together.
    pub fn size(&self) -> u32 {
        self.replicas.saturating_mul(self.worker_count())
    }

    /// Makes it a service, which runs beside the gang and is stopped when the gang ends. If it
    /// fails, the job fails.
    #[must_use]
    pub fn service(mut self) -> Self {
        self.service = true;
        self
    }

    /// Sets the container image.
    #[must_use]
    pub fn image(mut self, image: impl Into<String>) -> Self {
        self.image = Some(image.into());
        self
    }

    /// Sets the folder that the command starts in.
    #[must_use]
    pub fn workdir(mut self, folder: impl Into<String>) -> Self {
        self.workdir = Some(folder.into());
        self
    }

    /// Sets one environment variable.
    #[must_use]
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Passes on one variable of the caller's environment, without recording its value.
    #[must_use]
    pub fn secret_env(mut self, name: impl Into<String>) -> Self {
        self.secret_env.push(name.into());
        self
    }

    /// Sets the CPUs of one replica.
    #[must_use]
    pub fn cpus(mut self, cpus: f64) -> Self {
        self.resources.cpus = Some(cpus);
        self
    }

    /// Sets the memory of one replica.
    #[must_use]
    pub fn memory(mut self, memory: Size) -> Self {
        self.resources.memory = Some(memory);
        self
    }

    /// Sets the GPUs of one replica.
    #[must_use]
    pub fn gpus(mut self, gpus: u32) -> Self {
        self.resources.set_gpus(gpus);
        self
    }

    /// Sets the kind of host, by the backend's name for it.
    #[must_use]
    pub fn instance_type(mut self, name: impl Into<String>) -> Self {
        self.resources.instance_type = Some(name.into());
        self
    }

    /// Sets how many of a device, such as `neuron` or `efa`, one replica needs.
    #[must_use]
    pub fn device(mut self, name: impl Into<String>, count: u32) -> Self {
        self.resources.devices.insert(name.into(), count);
        self
    }

    /// Adds a mount.
    #[must_use]
    pub fn mount(mut self, mount: Mount) -> Self {
        self.mounts.push(mount);
        self
    }
}

/// From `SOURCE:TARGET` or `SOURCE:TARGET:ro`. The source may hold colons.
impl std::str::FromStr for Mount {
    type Err = crate::Error;

    fn from_str(text: &str) -> Result<Self, crate::Error> {
        let paths = text.strip_suffix(":ro").or(text.strip_suffix(":rw"));
        let parts = paths.unwrap_or(text).rsplit_once(':');
        let (source, target) = parts.filter(|(_, it)| it.starts_with('/')).ok_or_else(|| {
            crate::Error::new("write SOURCE:TARGET or SOURCE:TARGET:ro, with an absolute TARGET")
        })?;
        let read_only = text.ends_with(":ro");
        Ok(Self {
            read_only,
            ..Self::new(source, target)
        })
    }
}

impl Mount {
    /// A mount of `source` at `target` that the replica may write to.
    pub fn new(source: impl Into<String>, target: impl Into<String>) -> Self {
        Self {
            source: source.into(),
            target: target.into(),
            read_only: false,
        }
    }

    /// Keeps the replica from writing to it.
    #[must_use]
    pub fn read_only(mut self) -> Self {
        self.read_only = true;
        self
    }
}
