//! What every backend asks of a job.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::time::Duration;

use crate::{Error, JobSpec, Role, units};

/// The most replicas that a job may have, over all its roles.
pub const MAX_REPLICAS: u32 = 100_000;

/// The most roles that a job may have.
pub const MAX_ROLES: usize = 1_000;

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
    pub fn check_backends(&self, backends: &[&str]) -> Result<(), Error> {
        self.settings.check_backends(backends)?;
        let Some(unknown) = self.on.as_deref().filter(|on| !backends.contains(on)) else {
            return Ok(());
        };
        let hint = match opweave_text::closest(unknown, backends.iter().copied()) {
            Some(meant) => format!("did you mean `{meant}`?"),
            None => format!("the backends are {}", backends.join(", ")),
        };
        let message = format!("unknown backend `{unknown}`\nhint: {hint}");
        Err(match self.settings.origin_of(unknown) {
            Some(source) => source.error_at(unknown, message).into(),
            None => Error::new(message),
        })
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

/// What is wrong, and a word that stands on the faulty line of a file.
pub(crate) struct Fault {
    pub(crate) word: String,
    /// The name of the role that the line belongs to, if any.
    pub(crate) within: String,
    pub(crate) message: String,
}

fn require(holds: bool, word: &str, message: impl Display) -> Result<(), Fault> {
    if holds {
        return Ok(());
    }
    Err(Fault {
        word: word.to_owned(),
        within: String::new(),
        message: message.to_string(),
    })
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
    require(
        job.world_size() <= MAX_REPLICAS,
        "replicas",
        format_args!("the job has more `replicas` than the limit of {MAX_REPLICAS}"),
    )?;
    let mut names = BTreeSet::new();
    for role in &job.roles {
        check_name("name", &role.name)?;
        let name = &role.name;
        require(
            names.insert(name),
            name,
            format_args!("two roles are called `{name}`; give each its own `name`"),
        )?;
        check_role(role).map_err(|fault| Fault {
            message: format!("role `{name}`: {}", fault.message),
            within: name.clone(),
            ..fault
        })?;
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

    for name in role.env.keys().chain(&role.secret_env) {
        // Only the name is quoted: what follows an `=` may be a secret.
        let shown = name.split('=').next().unwrap_or_default().escape_debug();
        let valid = !name.is_empty() && !name.contains(|c: char| c == '=' || c.is_control());
        require(
            valid,
            name,
            format_args!(
                "the name of variable `{shown}` is empty, or holds `=` or a control character"
            ),
        )?;
        require(
            !RESERVED.contains(&name.as_str()),
            name,
            format_args!("`{name}` is set by opweave, and cannot be in `env` or `secret_env`"),
        )?;
    }
    for (name, value) in &role.env {
        require(
            !value.contains('\0'),
            name,
            format_args!("`{name}` in `env` holds a NUL"),
        )?;
        require(
            !role.secret_env.contains(name),
            name,
            format_args!("`{name}` is in both `env` and `secret_env`"),
        )?;
    }

    let resources = &role.resources;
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
        .try_for_each(|name| check_name("devices", name))?;

    let mut targets = BTreeSet::new();
    for mount in &role.mounts {
        let target = &mount.target;
        check_path("source", &mount.source)?;
        check_path("target", target)?;
        require(
            target.starts_with('/'),
            target,
            format_args!("the mount `target` `{target}` is not an absolute path"),
        )?;
        require(
            targets.insert(target.trim_end_matches('/')),
            target,
            format_args!("two `mounts` have the target `{target}`"),
        )?;
    }
    Ok(())
}

fn check_path(key: &str, path: &str) -> Result<(), Fault> {
    require(!path.is_empty(), key, format_args!("`{key}` is empty"))?;
    require(
        !path.contains('\0'),
        key,
        format_args!("`{key}` holds a NUL"),
    )
}
