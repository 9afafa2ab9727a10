//! What every backend asks of a job.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::time::Duration;

use opweave_text::{Place, closest, quoted};

use crate::origin::Origin;
use crate::{Error, JobSpec, Mount, Resources, Role, units};

/// The most replicas that a job may have, over all its roles. A later release may allow more.
pub const MAX_REPLICAS: u32 = 100_000;

/// The most roles that a job may have.
const MAX_ROLES: usize = 1_000;

const MAX_NAME_BYTES: usize = 1_024;

/// The variables that tell a worker its place in the job.
const RESERVED: &[&str] = &[
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "ROLE_NAME",
    "ROLE_RANK",
    "MASTER_ADDR",
    "MASTER_PORT",
    "PET_NNODES",
    "PET_NODE_RANK",
    "PET_MASTER_ADDR",
    "PET_MASTER_PORT",
    "OPWEAVE_JOB_ID",
    "OPWEAVE_ATTEMPT",
    "OPWEAVE_PORT",
    "OPWEAVE_JOB_TOKEN",
    "OPWEAVE_RESULT_FILE",
];

impl JobSpec {
    /// Refuses an `on`, or a table, that names none of `backends`.
    #[doc(hidden)]
    pub fn check_backends(&self, backends: &[&str]) -> Result<(), Error> {
        self.settings.check_backends(backends)?;
        let Some(unknown) = self.on.as_deref().filter(|on| !backends.contains(on)) else {
            return Ok(());
        };
        let hint = match closest(unknown, backends.iter().copied()) {
            Some(meant) => format!("did you mean `{meant}`?"),
            None => format!("the backends are {}", backends.join(", ")),
        };
        let message = format!("unknown backend {}\nhint: {hint}", quoted(unknown));
        // A flag may have replaced the file's.
        let written = self.settings.on.as_ref().filter(|(on, _)| on == unknown);
        let origin = written.map(|(_, origin)| origin);
        Err(Origin::error(origin, &Place::of("on"), message))
    }

    /// Refuses a job that no backend could run, naming the field.
    pub fn validate(&self) -> Result<(), Error> {
        check_values(self).map_err(|fault| Error::new(fault.message))?;
        if self.roles.is_empty() {
            return Err(Error::new("the job has no `role` with a `command`"));
        }
        match self.roles.iter().find(|role| role.command.is_empty()) {
            Some(role) => Err(Error::new(format_args!(
                "role `{}`: `command` is empty or missing",
                role.name
            ))),
            None => Ok(()),
        }
    }
}

/// What is wrong, and where it would stand in a file.
pub(crate) struct Fault {
    pub(crate) place: Place,
    pub(crate) message: String,
}

impl Fault {
    fn within(mut self, outer: Place) -> Self {
        self.place = outer.join(self.place);
        self
    }
}

fn require(holds: bool, key: &str, message: impl Display) -> Result<(), Fault> {
    if holds {
        return Ok(());
    }
    let (place, message) = (Place::of(key), message.to_string());
    Err(Fault { place, message })
}

/// Checks what the job says, but not what it leaves out.
pub(crate) fn check_values(job: &JobSpec) -> Result<(), Fault> {
    for (key, text) in [("name", &job.name), ("on", &job.on), ("queue", &job.queue)] {
        text.iter().try_for_each(|text| check_name(key, text))?;
    }
    let limits = [
        ("timeout", job.timeout),
        ("pending_timeout", job.pending_timeout),
    ];
    for (key, limit) in limits {
        require(
            limit != Some(Duration::ZERO),
            key,
            format_args!("`{key}` is 0; leave it out for no limit"),
        )?;
    }
    for (key, time) in limits.into_iter().chain([("grace", job.grace)]) {
        require(
            time.is_none_or(units::is_in_range),
            key,
            format_args!("`{key}` is past the limit of 100 years"),
        )?;
    }
    require(
        job.roles.len() <= MAX_ROLES,
        "role",
        format_args!("the job has more roles than the limit of {MAX_ROLES}"),
    )?;
    let (mut names, mut replicas) = (BTreeSet::new(), 0u32);
    for (index, role) in job.roles.iter().enumerate() {
        let name = &role.name;
        replicas = replicas.saturating_add(role.replicas);
        let mut check = || {
            require(
                replicas <= MAX_REPLICAS,
                "replicas",
                format_args!("the job has more `replicas` than the limit of {MAX_REPLICAS}"),
            )?;
            check_name("name", name)?;
            require(
                names.insert(name),
                "name",
                format_args!("two roles are called `{name}`; give each its own `name`"),
            )?;
            check_role(role).map_err(|fault| Fault {
                message: format!("role `{name}`: {}", fault.message),
                ..fault
            })
        };
        check().map_err(|fault| fault.within(Place::of("role").item(index)))?;
    }
    Ok(())
}

fn check_name(key: &str, text: &str) -> Result<(), Fault> {
    require(
        !text.trim().is_empty(),
        key,
        format_args!("`{key}` is empty"),
    )?;
    require(
        text.len() <= MAX_NAME_BYTES,
        key,
        format_args!("`{key}` is longer than the limit of {MAX_NAME_BYTES} bytes"),
    )?;
    require(
        !text.contains(char::is_control),
        key,
        format_args!("`{key}` holds a control character"),
    )
}

fn check_role(role: &Role) -> Result<(), Fault> {
    require(
        role.replicas > 0,
        "replicas",
        "`replicas` must be at least 1",
    )?;
    require(
        role.command
            .first()
            .is_none_or(|program| !program.is_empty()),
        "command",
        "the program in `command` is empty",
    )?;
    require(
        !role.command.iter().any(|word| word.contains('\0')),
        "command",
        "`command` holds a NUL, which no program can be given",
    )?;
    if let Some(image) = &role.image {
        check_name("image", image)?;
        require(
            !image.contains(char::is_whitespace),
            "image",
            "`image` holds a space",
        )?;
    }
    role.workdir
        .iter()
        .try_for_each(|folder| check_path("workdir", folder))?;
    check_variables(role)?;
    check_resources(&role.resources).map_err(|fault| fault.within(Place::of("resources")))?;
    let mut targets = BTreeSet::new();
    for (index, mount) in role.mounts.iter().enumerate() {
        check_mount(mount, &mut targets)
            .map_err(|fault| fault.within(Place::of("mounts").item(index)))?;
    }
    Ok(())
}

fn check_variables(role: &Role) -> Result<(), Fault> {
    for (name, value) in &role.env {
        let fault = variable_fault(name).or_else(|| {
            (value.contains('\0')).then(|| format!("{} in `env` holds a NUL", quoted(name)))
        });
        if let Some(message) = fault {
            let place = Place::of("env").key(name);
            return Err(Fault { place, message });
        }
    }
    for (index, name) in role.secret_env.iter().enumerate() {
        let fault = variable_fault(name).or_else(|| {
            (role.env.contains_key(name))
                .then(|| format!("{} is in both `env` and `secret_env`", quoted(name)))
        });
        if let Some(message) = fault {
            let place = Place::of("secret_env").item(index);
            return Err(Fault { place, message });
        }
    }
    Ok(())
}

fn variable_fault(name: &str) -> Option<String> {
    if name.is_empty() || name.contains(|c: char| c == '=' || c.is_control()) {
        // What follows an `=` may be a secret.
        let shown = quoted(name.split('=').next().unwrap_or_default());
        return Some(format!(
            "the name of variable {shown} is empty, or holds `=` or a control character"
        ));
    }
    (RESERVED.contains(&name))
        .then(|| format!("`{name}` is set by opweave, and cannot be in `env` or `secret_env`"))
}

fn check_resources(resources: &Resources) -> Result<(), Fault> {
    require(
        resources
            .cpus
            .is_none_or(|cpus| cpus.is_finite() && cpus > 0.0),
        "cpus",
        "`cpus` must be more than 0",
    )?;
    require(
        resources.memory.is_none_or(|memory| memory.bytes() > 0),
        "memory",
        "`memory` must be more than 0",
    )?;
    resources
        .instance_type
        .iter()
        .try_for_each(|name| check_name("instance_type", name))?;
    resources
        .devices
        .keys()
        .try_for_each(|name| check_name("devices", name))
}

fn check_mount<'a>(mount: &'a Mount, targets: &mut BTreeSet<&'a str>) -> Result<(), Fault> {
    let target = &mount.target;
    check_path("source", &mount.source)?;
    check_path("target", target)?;
    require(
        target.starts_with('/'),
        "target",
        format_args!(
            "the mount `target` {} is not an absolute path",
            quoted(target)
        ),
    )?;
    require(
        targets.insert(target.trim_end_matches('/')),
        "target",
        format_args!("two `mounts` have the target {}", quoted(target)),
    )
}

fn check_path(key: &str, path: &str) -> Result<(), Fault> {
    require(!path.is_empty(), key, format_args!("`{key}` is empty"))?;
    require(
        !path.contains('\0'),
        key,
        format_args!("`{key}` holds a NUL"),
    )
}
