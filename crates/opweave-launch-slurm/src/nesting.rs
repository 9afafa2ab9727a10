//! Refusing a command that would ask Slurm for what the job already has. A call of `srun` from
//! deeper inside shows only when it is made, and `job.sh` refuses that.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use opweave_backend::support::role_fault;
use opweave_backend::{Attempt, Error, Result};
use opweave_job::Role;

const LAUNCHERS: [&str; 3] = ["salloc", "sbatch", "srun"];
const SHELLS: [&str; 7] = ["bash", "csh", "dash", "ksh", "sh", "tcsh", "zsh"];
/// How much of a script is searched for options.
const HEAD_BYTES: u64 = 64 << 10;

fn program(role: &Role) -> Option<&str> {
    role.command.first()?.rsplit('/').next()
}

pub(crate) fn check_program(role: &Role) -> Result<()> {
    match program(role).filter(|name| LAUNCHERS.contains(name)) {
        Some(name) => Err(Error::invalid(format_args!(
            "the command is `{name}`, but opweave already runs it as the tasks of a Slurm job"
        ))
        .with_hint("give only the program, and its number of copies as `replicas` and `workers`")),
        None => Ok(()),
    }
}

/// Refuses a script for `sbatch`, whose options Slurm would never see.
pub(crate) fn check_scripts(attempt: &Attempt) -> Result<()> {
    for role in &attempt.job().roles {
        let is_shell = program(role).is_some_and(|name| SHELLS.contains(&name));
        let mut words = role.command.iter().skip(is_shell.into());
        let Some(script) = words.find(|word| !word.starts_with('-')) else {
            continue;
        };
        let mut path = attempt.base().to_owned();
        path.extend(role.workdir.iter().chain([script]));
        if has_directives(&path) {
            let error = Error::invalid(format_args!(
                "{script} is a script for `sbatch`, but as a job's command its #SBATCH lines would be ignored"
            ));
            let hint = "move those options to the job, or to `sbatch` in [slurm], and take any `srun` out of the script";
            return Err(role_fault(role, error.with_hint(hint)));
        }
    }
    Ok(())
}

/// Like `sbatch`, this looks only before the first command.
fn has_directives(path: &Path) -> bool {
    let mut head = Vec::new();
    // Opening a pipe would wait for its writer.
    if let Some(Ok(file)) = path.is_file().then(|| File::open(path)) {
        let _ = file.take(HEAD_BYTES).read_to_end(&mut head);
    }
    let head = String::from_utf8_lossy(&head);
    let lines = head.trim_start_matches('\u{feff}').lines();
    let is_comment = |line: &&str| line.trim_start().chars().next().is_none_or(|c| c == '#');
    (lines.take_while(is_comment)).any(|line| line.starts_with("#SBATCH"))
}
