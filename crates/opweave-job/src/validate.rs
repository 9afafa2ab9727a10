//! What every backend asks of a job.

use std::collections::BTreeSet;
use std::time::Duration;

use opweave_text::{Fault, quoted};

use crate::origin::Origin;
use crate::units::MAX_DURATION;
use crate::{Error, JobSpec, Mount, Resources, Role, Workers};

/// The most replicas, and the most workers, that a job may have over all its roles. A later release may allow more.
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
        let Some(unknown) = self
            .backends()
            .into_iter()
            .find(|on| !backends.contains(on))
        else {
            return Ok(());
        };
        let fault = Fault::new(format_args!("unknown backend {}", quoted(unknown)))
            .with_hint(format_args!("the backends are {}", backends.join(", ")))
            .suggest(unknown, backends.iter().copied());
        // A flag may have replaced the file's.
        let written = self
            .settings
            .on
            .as_ref()
            .filter(|(on, _)| Some(on) == self.on.as_ref());
        let origin = written.map(|(_, origin)| origin);
        Err(Origin::error(origin, fault.under("on")))
    }

    /// Refuses a job that no backend could run, naming the field.
    pub fn validate(&self) -> Result<(), Error> {
        check_values(self).map_err(Error)?;
        if self.roles.is_empty() {
            return Err(Error::new("the job has no `role` with a `command`"));
        }
        if self.gang().next().is_none() {
            let error = Error::new("every role is a `service`, so nothing would end the job");
            return Err(error.with_hint("leave `service` out of the role that does the work"));
        }
        for role in &self.roles {
            let fault = match role.worker_count() {
                _ if role.command.is_empty() => "`command` is empty or missing",
                _ if self.code.is_some() && role.workdir.as_deref().is_some_and(climbs) => {
                    "a relative `workdir` is inside the `code`, so it cannot hold `..`"
                }
                0 => "`workers` is one for each GPU, but it has no `gpus`",
                _ => continue,
            };
            return Err(Error::new(format_args!("role `{}`: {fault}", role.name)));
        }
        Ok(())
    }
}

fn climbs(path: &str) -> bool {
    !path.starts_with('/') && path.split('/').any(|part| part == "..")
}

/// Returns a fault at `key` unless the condition holds.
macro_rules! require {
    ($holds:expr, $key:expr, $message:literal) => {
        if !$holds {
            return Err(Fault::new(format_args!($message)).under($key));
        }
    };
}

/// Checks what the job says, but not what it leaves out.
pub(crate) fn check_values(job: &JobSpec) -> Result<(), Fault> {
    for (key, text) in [("name", &job.name), ("on", &job.on), ("queue", &job.queue)] {
        text.iter().try_for_each(|text| check_name(key, text))?;
    }
    (job.after.iter()).try_for_each(|name| check_name("after", name))?;
    let is_zero = job.max_running == Some(0);
    require!(!is_zero, "max_running", "`max_running` must be at least 1");
    job.sweep
        .check(&job.roles)
        .map_err(|fault| fault.under("sweep"))?;
    for key in job.sweep.keys() {
        let is_secret = (job.roles.iter()).any(|role| role.secret_env.iter().any(|it| it == key));
        let objection = is_secret.then_some("is in both `sweep` and `secret_env`");
        check_variable(key, objection).map_err(|fault| fault.under(key).under("sweep"))?;
    }
    let limits = [
        ("timeout", job.timeout),
        ("pending_timeout", job.pending_timeout),
        ("stall_timeout", job.stall_timeout),
    ];
    for (key, limit) in limits {
        let is_zero = limit == Some(Duration::ZERO);
        require!(!is_zero, key, "`{key}` is 0; leave it out for no limit");
    }
    for (key, time) in limits.into_iter().chain([("grace", job.grace)]) {
        let in_range = time.is_none_or(|time| time <= MAX_DURATION);
        require!(in_range, key, "`{key}` is past the limit of 100 years");
    }
    if let Some(code) = &job.code {
        require!(code.to_str().is_some(), "code", "`code` is not UTF-8");
        check_path("code", &code.to_string_lossy())?;
    }
    require!(
        job.roles.len() <= MAX_ROLES,
        "role",
        "the job has more roles than the limit of {MAX_ROLES}"
    );
    let (mut names, mut replicas, mut workers) = (BTreeSet::new(), 0u32, 0u32);
    for (index, role) in job.roles.iter().enumerate() {
        let name = &role.name;
        replicas = replicas.saturating_add(role.replicas);
        workers = workers.saturating_add(role.replicas.saturating_mul(role.worker_count()));
        let mut check = || {
            require!(
                replicas <= MAX_REPLICAS,
                "replicas",
                "the job has more `replicas` than the limit of {MAX_REPLICAS}"
            );
            require!(
                workers <= MAX_REPLICAS,
                "workers",
                "the job has more `workers` than the limit of {MAX_REPLICAS}"
            );
            check_name("name", name)?;
            require!(
                names.insert(name),
                "name",
                "two roles are called `{name}`; give each its own `name`"
            );
            check_role(role).map_err(|fault| fault.after(format_args!("role `{name}`: ")))
        };
        check().map_err(|fault| fault.in_item("role", index))?;
    }
    crate::service::check(&job.roles)
}

fn check_name(key: &str, text: &str) -> Result<(), Fault> {
    require!(!text.trim().is_empty(), key, "`{key}` is empty");
    require!(
        text.len() <= MAX_NAME_BYTES,
        key,
        "`{key}` is longer than the limit of {MAX_NAME_BYTES} bytes"
    );
    let has_control = text.contains(char::is_control);
    require!(!has_control, key, "`{key}` holds a control character");
    Ok(())
}

fn check_role(role: &Role) -> Result<(), Fault> {
    require!(
        role.replicas > 0,
        "replicas",
        "`replicas` must be at least 1"
    );
    let is_idle = role.workers == Workers::Count(0);
    require!(!is_idle, "workers", "`workers` must be at least 1");
    let is_blank = role.command.first().is_some_and(String::is_empty);
    require!(!is_blank, "command", "the program in `command` is empty");
    require!(
        !role.command.iter().any(|word| word.contains('\0')),
        "command",
        "`command` holds a NUL, which no program can be given"
    );
    if let Some(image) = &role.image {
        check_name("image", image)?;
        let has_space = image.contains(char::is_whitespace);
        require!(!has_space, "image", "`image` holds a space");
    }
    if let Some(folder) = &role.workdir {
        check_path("workdir", folder)?;
    }
    for (name, value) in &role.env {
        let holds_nul = value.contains('\0').then_some("in `env` holds a NUL");
        check_variable(name, holds_nul).map_err(|fault| fault.under(name).under("env"))?;
    }
    for (index, name) in role.secret_env.iter().enumerate() {
        let twice = (role.env.contains_key(name)).then_some("is in both `env` and `secret_env`");
        check_variable(name, twice).map_err(|fault| fault.in_item("secret_env", index))?;
    }
    check_resources(&role.resources).map_err(|fault| fault.under("resources"))?;
    let mut targets = BTreeSet::new();
    for (index, mount) in role.mounts.iter().enumerate() {
        check_mount(mount, &mut targets).map_err(|fault| fault.in_item("mounts", index))?;
    }
    Ok(())
}

/// `objection` is what the caller has against the variable, even if its name is allowed.
fn check_variable(name: &str, objection: Option<&str>) -> Result<(), Fault> {
    // What follows an `=` may be a secret.
    let shown = || quoted(name.split('=').next().unwrap_or_default());
    let message = if name.is_empty() || name.contains(|c: char| c == '=' || c.is_control()) {
        format!(
            "the name of variable {} is empty, or holds `=` or a control character",
            shown()
        )
    } else if RESERVED.contains(&name) {
        format!("`{name}` is set by opweave, and cannot be in `env` or `secret_env`")
    } else if let Some(objection) = objection {
        format!("{} {objection}", shown())
    } else {
        return Ok(());
    };
    Err(Fault::new(message))
}

fn check_resources(resources: &Resources) -> Result<(), Fault> {
    let has_cpus = (resources.cpus).is_none_or(|cpus| cpus.is_finite() && cpus > 0.0);
    require!(has_cpus, "cpus", "`cpus` must be more than 0");
    let has_memory = resources.memory.is_none_or(|memory| memory.bytes() > 0);
    require!(has_memory, "memory", "`memory` must be more than 0");
    if let Some(name) = &resources.instance_type {
        check_name("instance_type", name)?;
    }
    (resources.devices.keys()).try_for_each(|name| check_name("devices", name))
}

fn check_mount<'a>(mount: &'a Mount, targets: &mut BTreeSet<&'a str>) -> Result<(), Fault> {
    check_path("source", &mount.source)?;
    check_path("target", &mount.target)?;
    let target = quoted(&mount.target);
    require!(
        mount.target.starts_with('/'),
        "target",
        "the mount `target` {target} is not an absolute path"
    );
    let is_new = targets.insert(mount.target.trim_end_matches('/'));
    require!(is_new, "target", "two `mounts` have the target {target}");
    Ok(())
}

fn check_path(key: &str, path: &str) -> Result<(), Fault> {
    require!(!path.is_empty(), key, "`{key}` is empty");
    require!(!path.contains('\0'), key, "`{key}` holds a NUL");
    Ok(())
}
