//! Defaults for jobs, from the settings files.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use etcetera::base_strategy::{BaseStrategy, Xdg};
use opweave_text::{Fault, Source, quoted};
use serde::Deserialize;

use crate::defaults::{self, GpusOnly};
use crate::file::{self, MAX_FILE_BYTES, VERSION};
use crate::origin::Origin;
use crate::units::optional_duration;
use crate::{Error, JobSpec, Mount, Resources, Role, Settings, project, spec, torchx};

const KEYS: &[&str] = &[
    "version",
    "on",
    "queue",
    "retries",
    "requeue",
    "timeout",
    "pending_timeout",
    "stall_timeout",
    "grace",
    "order_by",
    "keep_waiting",
    "max_running",
    "code",
    "image",
    "env",
    "secret_env",
    "resources",
    "mounts",
    "profile",
];

/// The backends' keys that may hold a relative path.
const PATHS: [(&str, &str); 1] = [("kubernetes", "kubeconfig")];

/// Defaults for what a job leaves out, in layers. For each key, the first layer that has it wins.
#[derive(Clone, Debug, Default)]
pub struct Config {
    layers: Vec<Layer>,
}

/// Defaults for the keys of the same names in a job file.
#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default)]
struct Layer {
    /// The version of the file's format.
    #[serde(rename = "version")]
    #[cfg_attr(test, schemars(range(min = 1, max = VERSION)))]
    _version: Option<u32>,
    /// The backend, or several.
    #[serde(deserialize_with = "crate::file::backends")]
    #[cfg_attr(test, schemars(with = "Option<opweave_schemas::Names>"))]
    on: Option<String>,
    /// A queue's name or pattern, for this file's backend if it names one.
    queue: Option<String>,
    /// Whole-job restarts after the first attempt.
    retries: Option<u32>,
    /// Restarts after a preemption, a lost host or a time limit.
    requeue: Option<u32>,
    /// How long an attempt may run.
    #[serde(with = "optional_duration")]
    #[cfg_attr(test, schemars(with = "Option<opweave_schemas::Time>"))]
    timeout: Option<Duration>,
    /// How long an attempt may wait in one queue.
    #[serde(with = "optional_duration")]
    #[cfg_attr(test, schemars(with = "Option<opweave_schemas::Time>"))]
    pending_timeout: Option<Duration>,
    /// How long an attempt may show no progress.
    #[serde(with = "optional_duration")]
    #[cfg_attr(test, schemars(with = "Option<opweave_schemas::Time>"))]
    stall_timeout: Option<Duration>,
    /// The time from SIGTERM to SIGKILL.
    #[serde(with = "optional_duration")]
    #[cfg_attr(test, schemars(with = "Option<opweave_schemas::Time>"))]
    grace: Option<Duration>,
    /// What puts a queue first among those that match.
    order_by: Option<String>,
    /// Whether a job stays in the last queue that it can try.
    keep_waiting: Option<bool>,
    /// The most jobs of a sweep that are launched and have not ended.
    max_running: Option<u32>,
    /// A folder to ship.
    code: Option<PathBuf>,
    /// The container image of every role.
    image: Option<String>,
    /// Environment variables for every role.
    env: BTreeMap<String, String>,
    /// Names of variables that every role takes from the caller's environment.
    secret_env: Vec<String>,
    /// What each replica needs.
    resources: Resources,
    /// Storage that each replica sees.
    mounts: Vec<Mount>,
    /// Named sets of these same keys, for `--profile`.
    #[cfg_attr(test, schemars(with = "BTreeMap<String, Layer>"))]
    profile: BTreeMap<String, Layer>,
    #[serde(flatten)]
    #[cfg_attr(test, schemars(skip))]
    settings: Settings,
    #[serde(skip)]
    torchx: Option<torchx::PerBackend>,
}

impl Config {
    /// Reads those of these files that exist, the first winning:
    ///
    /// 1. the nearest `opweave.toml` from the working directory up to its repository's root;
    /// 2. `opweave/opweave.toml` in `$XDG_CONFIG_HOME`, by default `~/.config`;
    /// 3. the file that `$TORCHXCONFIG` names, or else `.torchxconfig` in the home folder and then
    ///    in the working directory, which is TorchX's order.
    pub fn load() -> Result<Self, Error> {
        let user = Xdg::new().ok();
        let read = |path: &Path| Source::read_at_most(path, MAX_FILE_BYTES);

        let mut config = Self::default();
        if let Some(path) = project::find()? {
            let mut layer = Layer::read(&read(&path)?)?;
            layer.anchor(&path);
            config.layers.push(layer);
        }
        let users = (user.iter()).map(|user| user.config_dir().join("opweave/opweave.toml"));
        for path in users.filter(|path| path.exists()) {
            config = config.then_file(&read(&path)?)?;
        }
        let mut theirs: Vec<PathBuf> = match env::var_os("TORCHXCONFIG") {
            // A way to read none at all.
            Some(path) if path.is_empty() => Vec::new(),
            Some(path) => vec![path.into()],
            None => (user.iter().map(Xdg::home_dir).chain([Path::new("")]))
                .map(|folder| folder.join(".torchxconfig"))
                .filter(|path| path.exists())
                .collect(),
        };
        // In the home folder they are one file, whose keys are to be warned of once.
        theirs.dedup_by_key(|path| path.canonicalize().ok());
        for path in theirs {
            config = config.then_torchx(&read(&path)?)?;
        }
        Ok(config)
    }

    /// Adds an `opweave.toml` below the layers so far. It has defaults for a job file's keys, and for
    /// those of every role.
    pub fn then_file(mut self, source: &Source) -> Result<Self, Error> {
        self.layers.push(Layer::read(source)?);
        Ok(self)
    }

    /// Adds a `.torchxconfig` below the layers so far. Slurm's `time` gives way to a `timeout` in
    /// any layer.
    pub fn then_torchx(mut self, source: &Source) -> Result<Self, Error> {
        let (settings, rest) = torchx::read(source)?;
        self.layers.push(Layer {
            on: settings.on.as_ref().map(|(on, _)| on.clone()),
            settings,
            torchx: Some(rest),
            ..Layer::default()
        });
        Ok(self)
    }

    /// Puts each file's `[profile.NAME]` above all the files.
    pub fn profile(mut self, name: &str) -> Result<Self, Error> {
        let profiles = || self.layers.iter().flat_map(|layer| &layer.profile);
        let named = profiles().filter(|(known, _)| *known == name);
        let chosen = Vec::from_iter(named.map(|(_, layer)| layer.clone()));
        if chosen.is_empty() {
            let names = Vec::from_iter(profiles().map(|(known, _)| known.as_str()));
            let hint = match names.as_slice() {
                [] => "a profile is a table `[profile.NAME]` in opweave.toml".to_owned(),
                names => format!("the profiles are {}", names.join(", ")),
            };
            let fault = Fault::new(format_args!("there is no profile {}", quoted(name)));
            return Err(Error(fault.with_hint(hint).suggest(name, names)));
        }
        self.layers.splice(0..0, chosen);
        Ok(self)
    }

    /// Fills in what `job` leaves out, apart from what depends on the backend, such as the queue.
    pub fn apply(&self, job: &mut JobSpec) {
        for layer in &self.layers {
            if let (None, Some(on)) = (&job.on, &layer.on) {
                job.on = Some(on.clone());
                job.settings.on.clone_from(&layer.settings.on);
            }
            job.retries = job.retries.or(layer.retries);
            job.requeue = job.requeue.or(layer.requeue);
            job.stall_timeout = job.stall_timeout.or(layer.stall_timeout);
            job.timeout = job.timeout.or(layer.timeout);
            job.pending_timeout = job.pending_timeout.or(layer.pending_timeout);
            job.grace = job.grace.or(layer.grace);
            job.order_by = job.order_by.take().or(layer.order_by.clone());
            job.keep_waiting = job.keep_waiting.or(layer.keep_waiting);
            job.max_running = job.max_running.or(layer.max_running);
            job.code = job.code.take().or(layer.code.clone());
            job.settings.fill_from(&layer.settings);
        }
        let is_local = job.on.as_deref() == Some("local");
        for given in self.layers.iter().map(Layer::role) {
            (job.roles.iter_mut()).for_each(|role| defaults::fill(role, &given, is_local));
        }
    }

    /// Fills in what holds only on `backend`, apart from the queue.
    #[doc(hidden)]
    pub fn apply_on(&self, backend: &str, job: &mut JobSpec) -> Result<(), Error> {
        self.torchx().try_for_each(|file| file.apply(backend, job))
    }

    /// A warning for each key that the files have for `backend`, and that is not used.
    #[doc(hidden)]
    pub fn ignored(&self, backend: &str) -> Vec<String> {
        let all = self.torchx().flat_map(|file| file.ignored(backend));
        all.cloned().collect()
    }

    /// The backend, or several with commas, for a job that names none.
    pub fn on(&self) -> Option<&str> {
        self.layers.iter().find_map(|layer| layer.on.as_deref())
    }

    /// The queue's name or pattern for a job on `backend` that names none.
    pub fn queue(&self, backend: &str) -> Option<&str> {
        self.layers.iter().find_map(|layer| {
            let is_for_backend =
                layer.on.is_none() || spec::backends(layer.on.as_deref()).contains(&backend);
            let general = layer.queue.as_deref().filter(|_| is_for_backend);
            layer.settings.queue(backend).or(general)
        })
    }

    /// Refuses a table that belongs to none of `backends`.
    #[doc(hidden)]
    pub fn check_backends(&self, backends: &[&str]) -> Result<(), Error> {
        let mut own = self.layers.iter().filter(|layer| layer.torchx.is_none());
        own.try_for_each(|layer| layer.settings.check_backends(backends))
    }

    fn torchx(&self) -> impl Iterator<Item = &torchx::PerBackend> {
        self.layers.iter().filter_map(|layer| layer.torchx.as_ref())
    }
}

impl Layer {
    fn read(source: &Source) -> Result<Self, Error> {
        source.check_version(VERSION)?;
        let mut layer: Self = source.parse_unquoted()?;
        let (origin, written) = (Origin::of(source), GpusOnly::of(source));
        (layer.settings).read_from(&origin, layer.on.as_deref(), KEYS)?;
        written.note_in(&mut layer.resources);
        for (name, profile) in &mut layer.profile {
            let origin = origin.in_profile(name);
            (profile.settings).read_from(&origin, profile.on.as_deref(), KEYS)?;
            if !profile.profile.is_empty() {
                let fault = Fault::new("a profile cannot have profiles").under("profile");
                return Err(Origin::error(Some(&origin), fault));
            }
            (written.profile.get(name)).inspect(|it| it.note_in(&mut profile.resources));
        }
        Ok(layer)
    }

    /// Has relative paths start from the folder of `file`, so that they mean the same in every subfolder.
    fn anchor(&mut self, file: &Path) {
        for (backend, key) in PATHS {
            (self.settings).anchor(backend, key, file.parent().unwrap_or(file));
        }
        self.code = self.code.take().map(|code| file::beside(file, code));
        self.profile.values_mut().for_each(|it| it.anchor(file));
    }

    fn role(&self) -> Role {
        Role {
            image: self.image.clone(),
            env: self.env.clone(),
            secret_env: self.secret_env.clone(),
            resources: self.resources.clone(),
            mounts: self.mounts.clone(),
            ..Role::default()
        }
    }
}

#[test]
fn the_published_schema_is_current() {
    let schema = opweave_schemas::of_file_with_backends::<Layer>("opweave settings");
    opweave_schemas::assert_published("settings.json", schema);
}
