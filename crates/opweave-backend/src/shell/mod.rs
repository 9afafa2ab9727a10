//! For a backend that starts its workers from a shell script.
//!
//! The start-up program is a set of functions for any POSIX shell, in three layers. The top of each
//! file says how to use it.
//!
//! The scripts substitute commands with backquotes. If a signal comes just as bash 5.2 parses a
//! `$(...)`, it loses the trap and drops the command that it was running. Each `return` has a status,
//! since under a trap a bare one gives that of the command before the trap.

mod report;

use opweave_job::{JobSpec, Role};

pub use self::report::Report;
use crate::env::hidden_from;
use crate::{Attempt, Env, Error, Result};

/// Stops workers and their descendants in stages.
pub const FAMILY: &str = include_str!("family.sh");

/// Runs the workers of one replica. It includes [`FAMILY`].
pub const REPLICA: &str = concat!(include_str!("family.sh"), include_str!("replica.sh"));

/// Follows [`REPLICA`] in a container. It leaves a [`Report`], and with several workers, a log for
/// [`Logs::add_replica`](crate::Logs::add_replica).
pub const CONTAINER: &str = include_str!("container.sh");

/// What a shell sets for itself, whatever it was given.
const SHELL_VARS: &str = "_ BASH BASHOPTS EUID IFS LINENO OLDPWD OPTIND PPID PS1 PS2 PS4 PWD RANDOM SECONDS SHELLOPTS SHLVL UID";

/// `text` as one word of any POSIX shell.
pub fn quote(text: &str) -> Result<String> {
    let word = shlex::try_quote(text)
        .map_err(|cause| Error::invalid(format_args!("a script cannot hold {text:?}: {cause}")))?;
    Ok(word.into_owned())
}

/// `script` without its comments, indents and empty lines.
pub fn compact(script: &str) -> String {
    let lines = script.lines().map(str::trim_start);
    let code = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
    code.collect::<Vec<_>>().join("\n")
}

/// A Python `program` without its comments and empty lines.
pub fn compact_python(program: &str) -> String {
    let code = program
        .lines()
        .filter(|line| !line.is_empty() && !line.trim_start().starts_with('#'));
    code.collect::<Vec<_>>().join("\n")
}

/// The seconds between two looks for the progress of a job that has a `stall_timeout`.
pub fn stall_period(job: &JobSpec) -> Option<u64> {
    Some((job.stall_timeout?.as_secs() / 4).clamp(1, 60))
}

/// [`REPLICA`] and [`CONTAINER`] made [compact], with what else `job` needs in a container.
pub fn container_program(job: &JobSpec) -> String {
    let watch = |period| format!("ow_period={period}\n{}", include_str!("watch.sh"));
    let watch = stall_period(job).map(watch).unwrap_or_default();
    compact(&[REPLICA, CONTAINER, &watch].join("\n"))
}

/// The key of `job` or `role` that cannot do without the start-up program, and so without a shell.
pub fn needed_for(job: &JobSpec, role: &Role) -> Option<&'static str> {
    let workers = (role.worker_count() > 1).then_some("several `workers` need");
    workers.or(job.stall_timeout.and(Some("`stall_timeout` needs")))
}

/// Whether every shell hands a variable of this name on as it came.
pub fn survives(name: &str) -> bool {
    name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        && !name.starts_with(|c: char| c.is_ascii_digit())
        && !name.starts_with("ow_")
        && !SHELL_VARS.split(' ').any(|own| own == name)
}

/// One line that sets what [`REPLICA`] must know of a role.
pub fn role_vars(attempt: &Attempt, role_index: usize) -> String {
    let job = attempt.job();
    let role = job.roles.get(role_index);
    let workers = role.map_or(1, Role::worker_count);
    // Otherwise each worker's maths library starts a thread for every core.
    let cpus = role.and_then(|role| role.resources.cpus).unwrap_or(1.0);
    let threads = (workers > 1).then(|| (cpus as u32 / workers).max(1).to_string());
    format!(
        "ow_workers={workers} ow_first_replica={} ow_first_rank={} ow_grace={} ow_threads={} ow_index_vars='{}'",
        job.first_replica(role_index),
        job.first_rank(role_index),
        job.grace_or_default().as_secs_f64(),
        threads.unwrap_or_default(),
        attempt.index_vars(role_index).join(" "),
    )
}

/// What `ow_worker` begins with, to keep a service out of the gang. Empty for any other role.
pub fn unset(role: &Role) -> String {
    match Vec::from_iter(hidden_from(role)).join(" ") {
        names if names.is_empty() => names,
        names => format!("unset {names}; "),
    }
}

/// A command that exports [`Attempt::service_env`]. `address` gives what expands to the address of
/// the replica of this index.
pub fn export_services(attempt: &Attempt, address: impl Fn(u32) -> String) -> String {
    let env = attempt.service_env(|replica| address(replica.index));
    let pairs = env
        .iter()
        .map(|(name, value)| format!(" {name}=\"{value}\""));
    format!("export{}", String::from_iter(pairs))
}

/// The words to put before a command so that it gets the variables of `env` that would not
/// [survive](survives) a shell. Those are taken out of `env`.
pub fn carry_variables(role: &Role, env: &mut Env) -> Vec<String> {
    let odd = env.extract_if(.., |name, _| !survives(name));
    let mut words: Vec<_> = odd.map(|(name, value)| format!("{name}={value}")).collect();
    if !words.is_empty() {
        words.splice(..0, ["env", "--"].map(str::to_owned));
        // `env` would take such a program for one more variable.
        if role.command.first().is_some_and(|it| it.contains('=')) {
            words.extend(["nice", "-n", "0", "--"].map(str::to_owned));
        }
    }
    words
}

/// The command of a container that runs one replica of a role, in an image that has `/bin/sh`.
///
/// `env` is the container's, and must hold `PET_NODE_RANK` by the time that it starts. Variables
/// that would not [survive](survives) the shell move into the command, so add secrets afterwards.
pub fn container_command(attempt: &Attempt, role_index: usize, env: &mut Env) -> Vec<String> {
    let role = attempt.job().roles.get(role_index);
    let carried = role.map_or_else(Vec::new, |role| carry_variables(role, env));
    // The worker's PATH need not hold the script's tools, of which `env` is one.
    let find_env = match carried.first() {
        Some(_) => r#"shift; set -- "$(command -v env || echo env)" "$@"; "#,
        None => "",
    };
    let script = format!(
        "ow_path=$PATH PATH=/usr/bin:/bin:$PATH\n{}\n{}\n\
         ow_worker() {{ {}{find_env}PATH=$ow_path; exec \"$@\"; }}\n\
         ow_failed() {{ ow_note; }}\now_contain \"$@\"\nexit $ow_exit",
        role_vars(attempt, role_index),
        container_program(attempt.job()),
        role.map(unset).unwrap_or_default(),
    );
    let mut words = vec!["/bin/sh".into(), "-c".into(), script, "opweave".into()];
    words.extend(carried);
    words.extend(role.iter().flat_map(|role| role.command.clone()));
    words
}
