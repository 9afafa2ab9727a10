//! The variables that a job's workers inherit, and keeping them for its later launches.
//!
//! Any variable may be a secret. So they are kept as two halves, each of which alone is random
//! bytes: a one-time pad, which only Slurm's copy of the script has, and the rest in the job's folder.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::{env, fmt};

use opweave_backend::{Error, Restarts, Result};
use opweave_job::JobSpec;
use opweave_select::is_pattern;

/// Variables that start so act as options, or describe an allocation that the caller is in.
const OPTION_PREFIXES: [&str; 9] = [
    "SACCT_",
    "SALLOC_",
    "SBATCH_",
    "SCANCEL_",
    "SCONTROL_",
    "SINFO_",
    "SLURM_",
    "SQUEUE_",
    "SRUN_",
];
/// Of those, the ones that say how to reach the cluster. They are always this process's.
pub(crate) const CLUSTER_VARS: [&str; 4] = [
    "SLURM_CLUSTERS",
    "SLURM_CONF",
    "SLURM_CONF_SERVER",
    "SLURM_JWT",
];
/// Starts the last line of the submitted script. The pad follows in hex.
const PAD_LINE: &str = "# Half of the launch's environment: ";

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Environment(pub(crate) Vec<(OsString, OsString)>);

impl Environment {
    /// This process's, less Slurm's own variables.
    pub(crate) fn here() -> Self {
        let is_slurms = |name: &OsStr| {
            let mut prefixes = OPTION_PREFIXES.iter();
            prefixes.any(|start| name.as_bytes().starts_with(start.as_bytes()))
        };
        Self(env::vars_os().filter(|it| !is_slurms(&it.0)).collect())
    }

    /// The same without `job`'s `secret_env`, which each launch reads anew.
    pub(crate) fn without_secrets(mut self, job: &JobSpec) -> Self {
        for secret in job.roles.iter().flat_map(|role| &role.secret_env) {
            self.0.retain(|(name, _)| name != secret.as_str());
        }
        self
    }

    /// The line to end the submitted script with, and the other half.
    pub(crate) fn split(&self) -> Result<(String, Vec<u8>)> {
        let mut bytes = Vec::new();
        for (name, value) in &self.0 {
            bytes.extend([name.as_bytes(), b"\0", value.as_bytes(), b"\0"].concat());
        }
        let mut pad = vec![0; bytes.len()];
        getrandom::fill(&mut pad)
            .map_err(|cause| Error::other(format_args!("cannot draw random bytes: {cause}")))?;
        Ok((
            format!("{PAD_LINE}{}\n", hex::encode(&pad)),
            xor(&bytes, &pad),
        ))
    }

    /// `None` if the two do not belong together.
    pub(crate) fn join(script: &str, half: &[u8]) -> Option<Self> {
        let pad = script
            .lines()
            .rev()
            .find_map(|it| it.strip_prefix(PAD_LINE));
        let pad = hex::decode(pad?).ok()?;
        if pad.len() != half.len() {
            return None;
        }
        let bytes = xor(half, &pad);
        let words = bytes.split(|&byte| byte == 0);
        let words = Vec::from_iter(words.map(OsStr::from_bytes));
        let (pairs, _) = words.as_chunks();
        let pairs = pairs
            .iter()
            .map(|&[name, value]| (name.into(), value.into()));
        Some(Self(pairs.collect()))
    }
}

impl fmt::Debug for Environment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("***")
    }
}

/// Whether a failover may follow, or a restart that Slurm refuses to make.
pub(crate) fn may_launch_again(job: &JobSpec) -> bool {
    let may_move = job.pending_timeout.is_some() && job.queue.as_deref().is_some_and(is_pattern);
    may_move || Restarts::of(job).total() > 0
}

fn xor(bytes: &[u8], pad: &[u8]) -> Vec<u8> {
    bytes
        .iter()
        .zip(pad)
        .map(|(byte, pad)| byte ^ pad)
        .collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_halves_give_every_byte_back(
            pairs in prop::collection::vec([prop::collection::vec(1u8.., 0..9), prop::collection::vec(1u8.., 0..9)], 0..6)
        ) {
            let text = |bytes: &[u8]| OsStr::from_bytes(bytes).to_owned();
            let whole = Environment(pairs.iter().map(|[name, value]| (text(name), text(value))).collect());
            let (line, half) = whole.split()?;
            let script = format!("#!/bin/bash\nexit\n{line}");
            prop_assert_eq!(Environment::join(&script, &half), Some(whole));
            prop_assert_eq!(Environment::join(&script, &[half.as_slice(), b"x"].concat()), None);
            prop_assert_eq!(Environment::join("exit\n", &half), None);
        }
    }
}
