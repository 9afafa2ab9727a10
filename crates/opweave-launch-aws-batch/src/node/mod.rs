//! The script that each container runs, and the variables that carry a role's command to it.
//!
//! Batch replaces `Ref::name` in a command and refuses an empty word there, and has no field for a
//! working folder. So the user's command travels as quoted shell text in one variable.

mod fit;

use std::time::Duration;

use opweave_backend::shell::{
    carry_variables, compact, compact_python, container_program, export_services, quote, role_vars,
    unset,
};
use opweave_backend::{Attempt, Env, Error, MASTER_PORT, OPWEAVE_PORT, Result, meeting_env};
use opweave_job::Role;

use self::fit::{FETCH_VAR, exports, shortened};
pub(crate) use self::fit::{Start, variables};
use crate::accept::GRACE;
use crate::options::Options;
use crate::restarts;

/// The exit code of a gang's node that was told to stop, and so is not the cause of anything.
pub(crate) const STOPPED: i32 = 213;
/// The exit code of a main node that keeps the job's `timeout` itself.
pub(crate) const TIMED_OUT: i32 = 214;

const COMMAND_VAR: &str = "OPWEAVE_COMMAND";
/// Lets nodes that share an address meet on another port.
const PORT_VAR: &str = "OPWEAVE_NODE_PORT";
/// Ends the lines of a script that only a job with services has room spent on.
const FOR_SERVICES: &str = "# services";
/// What differs between two runs of one job, and so is never in a definition.
const PER_RUN: [&str; 4] = [
    "OPWEAVE_JOB_ID",
    "OPWEAVE_ATTEMPT",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
];

/// How the containers of `role`, which is at `index`, start. `fetch` is for fetch.py.
pub(crate) fn start(
    attempt: &Attempt,
    index: usize,
    role: &Role,
    options: &Options,
    fetch: Option<String>,
) -> Result<Start> {
    let job = attempt.job();
    let mut env = attempt.role_env(index);
    let is_own = |name: &String| !role.env.contains_key(name);
    let fixed = env.extract_if(.., |name, _| {
        is_own(name) && PER_RUN.contains(&name.as_str())
    });
    let mut fixed: Env = fixed.collect();
    let mut own: Env = env.extract_if(.., |name, _| is_own(name)).collect();
    fixed.extend(meeting_env("127.0.0.1", MASTER_PORT, OPWEAVE_PORT));
    own.extend(fixed.extract_if(.., |name, _| name.ends_with("_ADDR")));
    pack(role, attempt.code().is_some(), &mut env)?;
    fixed.extend(fetch.map(|from| (FETCH_VAR.to_owned(), from)));

    let timeout = job.timeout.filter(|_| restarts::has_own_codes(job));
    let with_ending = |ending: String| {
        let parts = [
            role_vars(attempt, index),
            format!(
                "ow_grace={} ow_stopped={STOPPED} ow_timed_out={TIMED_OUT} ow_run_timeout={}",
                seconds(job.grace.or(Some(GRACE))),
                seconds(timeout),
            ),
            container_program(job),
            compact(include_str!("node.sh")),
            restarts::script(attempt).unwrap_or_default(),
            ending,
        ];
        let script = exports(&own)? + &shortened(&parts.join("\n"));
        Start::new(script, &fixed, env.clone())
    };
    let start = match job.replica_count() {
        1 => with_ending(compact(include_str!("alone.sh")))?,
        _ => match with_ending(gang(attempt, options, include_str!("link.pl"))?)? {
            // Most images have Python too, so this is worth more than a refusal.
            start if start.excess() > 0 => with_ending(gang(attempt, options, "")?)?,
            start => start,
        },
    };
    match start.excess() {
        0 => Ok(start),
        excess => {
            let error = Error::invalid(format_args!(
                "`command` and `env` are {excess} bytes too long for AWS Batch, even compressed"
            ));
            Err(error.with_hint("put long text in the image or on a mount, or ship it with `code`"))
        }
    }
}

/// Whether the scripts use this variable themselves.
pub(crate) fn is_own(name: &str) -> bool {
    [COMMAND_VAR, PORT_VAR, FETCH_VAR].contains(&name)
}

fn seconds(time: Option<Duration>) -> String {
    time.map_or_else(String::new, |time| time.as_secs_f64().to_string())
}

fn gang(attempt: &Attempt, options: &Options, perl: &str) -> Result<String> {
    let job = attempt.job();
    let chosen = |script: &str| {
        let lines = script
            .lines()
            .filter_map(|line| match line.strip_suffix(FOR_SERVICES) {
                Some(code) => job.has_services().then_some(code.trim_end()),
                None => Some(line),
            });
        Vec::from_iter(lines).join("\n")
    };
    let first = job.gang_replicas();
    let services = job.has_services().then(|| {
        let exports = export_services(attempt, |node| format!("${{{}}}", node - first + 1));
        let count = job.replica_count() - first;
        format!("ow_gang={first}\now_take_hosts() {{ {exports}; shift {count}; ow_link=$*; }}\n")
    });
    Ok(format!(
        "{}ow_start_timeout={} ow_straggler_timeout={}\now_perl={}\now_python={}\n{}",
        services.unwrap_or_default(),
        options.start_timeout().as_secs().max(1),
        seconds(options.straggler_timeout()),
        quote(&compact(&chosen(perl)))?,
        quote(&compact_python(&chosen(include_str!("link.py"))))?,
        compact(&chosen(include_str!("gang.sh"))),
    ))
}

/// Adds the role's command to `env`, and moves into it the variables that must bypass the container:
/// Batch drops those that are empty, and the script needs the image's `PATH`.
fn pack(role: &Role, has_code: bool, env: &mut Env) -> Result<()> {
    let mut text = unset(role);
    if has_code {
        text += "cd \"$OPWEAVE_CODE\" || exit; ";
    }
    if let Some(folder) = &role.workdir {
        text += &format!("CDPATH= cd -- {} || exit 126; ", quote(folder)?);
    }
    let before = carry_variables(role, env);
    for (name, value) in env.extract_if(.., |name, value| value.is_empty() || name == "PATH") {
        text += &format!("export {name}={}; ", quote(&value)?);
    }
    text += "exec";
    for word in before.iter().chain(&role.command) {
        text += " ";
        text += &quote(word)?;
    }
    env.insert(COMMAND_VAR.to_owned(), text);
    Ok(())
}
