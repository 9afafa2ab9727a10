//! How a container starts its workers, and what stops them in stages.
//!
//! The start-up program needs a shell, which an image of one worker need not have. Without it, the
//! command is the container's own process, and a hook that may fail gives it time to save.

use opweave_backend::shell::{self, FAMILY, compact, compact_python};
use opweave_backend::{
    CONTAINER_CODE, Env, Error, Restarts, Result, TOKEN_VAR, UserSignal, workdir_in,
};
use opweave_job::{JobSpec, Role};

use super::{Group, Manifests};
use crate::marks;
use crate::settings::Table;

const START: &str = include_str!("../pod/start.sh");
const ONCE: &str = include_str!("../pod/once.sh");
const AGAIN: &str = include_str!("../pod/again.sh");
const LINK: &str = include_str!("../pod/peers.py");
const EXEC: &str = include_str!("../pod/exec.sh");

const SHELL: &str = "/bin/sh";

/// With no client to tell them apart, the Job keeps the first pod to end and deletes the rest. A pod
/// whose worker has failed stays for so many seconds, which lets an evicted pod end before the peers
/// that it takes along, and gives the workers beside the failed one time to stop.
const LINGER: &str = "5";

/// Which key cannot do without the start-up program.
fn needs_shell(job: &JobSpec, role: &Role) -> Option<&'static str> {
    shell::needed_for(job, role).or(job.code.as_ref().and(Some("`code` needs")))
}

/// Refuses a role that needs the start-up program, and cannot have it.
pub(super) fn check(job: &JobSpec, role: &Role, table: &Table) -> Result<()> {
    match (needs_shell(job, role), table.shell, odd_secret(role)) {
        (Some(key), Some(false), _) => Err(Error::invalid(format_args!(
            "{key} {SHELL} in the image, but `shell` is false"
        ))),
        (Some(key), _, Some(name)) => Err(Error::invalid(format_args!(
            "{key} a shell, which would not pass `{name}` of `secret_env` on"
        ))),
        _ => Ok(()),
    }
}

/// Whether a detached job's pods can restart it. They all need the same tools for that, and they
/// end together, as a service does not.
pub(crate) fn can_restart(job: &JobSpec, table: &Table) -> bool {
    let image = job.roles.first().map(|role| &role.image);
    let can = |role: &Role| Some(&role.image) == image && odd_secret(role).is_none();
    table.shell != Some(false) && !job.has_services() && job.roles.iter().all(can)
}

/// Whether some role of a detached job has no start-up program. The cluster then goes by its exit
/// code alone, which an evicted worker may give as 0.
pub(crate) fn goes_without_shell(job: &JobSpec, table: &Table) -> bool {
    table.shell == Some(false) || job.roles.iter().any(|role| odd_secret(role).is_some())
}

/// The command that sends `signal` to a container's own process.
pub(crate) fn signal_command(signal: UserSignal) -> Vec<String> {
    let name = signal.to_string().replace("SIG", "");
    script(&[EXEC, &format!("! ow_find_main || kill -s {name} $ow_main")])
}

pub(super) fn pre_stop_command() -> Vec<String> {
    script(&[FAMILY, EXEC, "ow_pre_stop"])
}

fn script(parts: &[&str]) -> Vec<String> {
    vec![SHELL.into(), "-c".into(), compact(&parts.join("\n"))]
}

impl Manifests<'_> {
    pub(super) fn has_start_up_program(&self, role: &Role) -> bool {
        let by_default = self.is_detached || own_shell(role).is_some();
        let is_wanted = self.table.shell.unwrap_or(by_default) && odd_secret(role).is_none();
        is_wanted || needs_shell(self.attempt.job(), role).is_some()
    }

    /// The restarts that the cluster is to make itself, if any.
    pub(super) fn restarts(&self) -> Option<Restarts> {
        let is_alone = self.is_detached && can_restart(self.attempt.job(), &self.table);
        Some(self.attempt.restarts()).filter(|it| is_alone && it.total() > 0)
    }

    /// Whether a role was given the start-up program only in the hope that its image has a shell.
    pub(crate) fn presumes_shell(&self) -> bool {
        self.attempt.job().roles.iter().any(|role| {
            let is_sure =
                needs_shell(self.attempt.job(), role).is_some() || own_shell(role).is_some();
            self.has_start_up_program(role) && self.table.shell.is_none() && !is_sure
        })
    }

    /// A lone replica can make up its own job token, which then needs no Secret.
    pub(super) fn makes_token(&self) -> bool {
        let mut roles = self.attempt.job().roles.iter();
        self.is_detached && !self.has_peers() && roles.all(|it| self.has_start_up_program(it))
    }

    /// The container's command. Variables that a shell would spoil move there from `env`.
    pub(super) fn command(&self, group: &Group<'_>, env: &mut Env) -> Result<Vec<String>> {
        let role = group.first.role;
        if !self.has_start_up_program(role) {
            return Ok(role.command.clone());
        }
        let job = self.attempt.job();
        let workdir = job
            .code
            .as_ref()
            .map(|_| workdir_in(CONTAINER_CODE.as_ref(), role));
        let mut variables = format!(
            "{} ow_first_line='{}' ow_workdir={} ow_program={}",
            shell::role_vars(self.attempt, group.first.role_index),
            marks::FIRST_LINE,
            shell::quote(&workdir.unwrap_or_default().to_string_lossy())?,
            shell::quote(role.command.first().map_or("", String::as_str))?,
        );
        if self.makes_token() {
            variables += &format!(
                "\nread -r {TOKEN_VAR} </proc/sys/kernel/random/uuid || exit\nexport {TOKEN_VAR}"
            );
        }
        let script = [
            variables,
            shell::container_program(job),
            format!("ow_worker() {{ {}exec \"$@\"; }}", shell::unset(role)),
            compact(START),
            self.ending(role)?,
        ]
        .join("\n");
        let mut words = own_shell(role).unwrap_or_else(|| vec![SHELL.to_owned()]);
        words.extend(["-c".into(), script, marks::START_UP_PROGRAM.into()]);
        words.extend(shell::carry_variables(role, env));
        words.extend(role.command.iter().cloned());
        Ok(words)
    }

    /// The part of the script that runs the workers.
    fn ending(&self, role: &Role) -> Result<String> {
        let Some(Restarts { retries, requeue }) = self.restarts() else {
            // A service's failure must show before the gang's success does.
            let lingers = self.is_detached && self.has_peers() && !role.service;
            let linger = if lingers { LINGER } else { "" };
            return Ok(format!("ow_linger={linger}\n{}", compact(ONCE)));
        };
        let (job, name) = (self.attempt.job(), self.attempt.name());
        let timeout = job.timeout.map(|it| it.as_secs_f64().to_string());
        let later = job.replicas().filter(|it| it.role_index > 0);
        let later: String = later
            .map(|it| format!(" {}", self.later_host(&it)))
            .collect();
        Ok(format!(
            "ow_retries={retries} ow_requeue={requeue} ow_timeout={} ow_leader={name}-0.{name}\n\
             ow_others='{later}' ow_next={}\n\
             while [ $((ow_next -= 1)) != 0 ]; do ow_others=\"$ow_others {name}-$ow_next.{name}\"; done\n\
             ow_python={}\n{}",
            timeout.unwrap_or_default(),
            job.first_replica(1),
            shell::quote(&compact_python(LINK))?,
            compact(AGAIN),
        ))
    }
}

/// The POSIX shell that the image must have, since the command names it.
fn own_shell(role: &Role) -> Option<Vec<String>> {
    let program = role.command.first()?;
    match program.as_str() {
        "sh" | "/bin/sh" | "/usr/bin/sh" => Some(vec![program.clone()]),
        "bash" | "/bin/bash" | "/usr/bin/bash" => Some(vec![program.clone(), "--posix".into()]),
        _ => None,
    }
}

/// A secret cannot be carried past the shell in the command, as other variables are.
fn odd_secret(role: &Role) -> Option<&String> {
    role.secret_env.iter().find(|name| !shell::survives(name))
}
