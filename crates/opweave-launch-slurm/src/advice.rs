//! What to warn of at a launch.

use std::env;

use opweave_job::JobSpec;

use crate::environment::CLUSTER_VARS;
use crate::options::{Options, given};

pub(crate) fn of(job: &JobSpec) -> Vec<String> {
    let options = Options::of(&job.settings).unwrap_or_default();
    let warnings = [ignored_variables(), nvlink(job, &options)];
    warnings.into_iter().flatten().collect()
}

/// Those that would be options of `sbatch` or `srun`.
fn ignored_variables() -> Option<String> {
    // Inside a job, Slurm has set most of these itself.
    let is_inside = env::var_os("SLURM_JOB_ID").is_some();
    let is_option = |name: &String| match name.split_once('_') {
        Some(("SBATCH", _)) => true,
        Some(("SLURM", "TIME_FORMAT")) => false,
        Some(("SLURM" | "SRUN", _)) => !is_inside && !CLUSTER_VARS.contains(&name.as_str()),
        _ => false,
    };
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let mut names = Vec::from_iter(names.filter(is_option));
    names.sort();
    (!names.is_empty()).then(|| {
        format!(
            "these variables are ignored: {}\nhint: give such options in [slurm], as `account`, `qos`, `sbatch` or `srun`",
            names.join(", ")
        )
    })
}

fn nvlink(job: &JobSpec, options: &Options) -> Option<String> {
    let replicas_with = |gpus: fn(u32) -> bool| -> u64 {
        let roles = job.gang().filter(|role| gpus(role.resources.gpus));
        roles.map(|role| u64::from(role.replicas)).sum()
    };
    let on_each = given(&options.sbatch, "ntasks-per-node");
    let is_packed = on_each.map_or(given(&options.sbatch, "nodes").is_some(), |count| {
        count != "1"
    });
    let hides_gpus = options
        .gpu_binding()
        .is_some_and(|it| !it.ends_with("none"))
        && !(options.srun.iter()).any(|option| option.contains("allow-task-sharing"));
    let why = if hides_gpus && on_each != Some("1") && replicas_with(|gpus| gpus > 0) > 1 {
        "binding GPUs to tasks may lock replicas out of each other's GPUs, which rules out NVLink between them and can crash NCCL"
    } else if !is_packed && replicas_with(|gpus| gpus == 1) > 1 {
        "Slurm may put each of these one-GPU replicas on a node of its own, which rules out NVLink"
    } else {
        return None;
    };
    Some(format!(
        "{why}\nhint: give each replica all of a node's GPUs, with `--workers gpus`"
    ))
}

#[cfg(test)]
mod tests {
    use opweave_job::Role;

    use super::*;

    #[test]
    fn only_a_shape_that_may_lack_nvlink_is_warned_of() {
        for (replicas, gpus, sbatch, srun, expected) in [
            (16, 1, "", "", "Slurm"),
            (16, 1, "--ntasks-per-node=1", "", "Slurm"),
            (16, 1, "--ntasks-per-node=8", "", ""),
            (8, 1, "--nodes=1", "", ""),
            (2, 8, "", "", ""),
            (1, 1, "", "--gpu-bind=closest", ""),
            (4, 0, "", "", ""),
            (2, 4, "", "--gpu-bind=closest", "binding"),
            (2, 4, "--tres-bind=gres/gpu:per_task:4", "", "binding"),
            (2, 4, "", "--gpu-bind=none", ""),
        ] {
            let job = JobSpec::new(Role::new(["true"]).replicas(replicas).gpus(gpus));
            let list = |text: &str| text.split_whitespace().map(str::to_owned).collect();
            let options = Options {
                sbatch: list(sbatch),
                srun: list(srun),
                ..Options::default()
            };
            let warning = nvlink(&job, &options).unwrap_or_default();
            let first_word = warning.split(' ').next();
            assert_eq!(first_word, Some(expected), "{replicas} {gpus} {options:?}");
        }
    }
}
