//! Shapes of a job that run, but most likely not as their author meant.

use std::path::Path;

use opweave_job::{JobSpec, Role};

/// Programs and modules that start a process for each GPU themselves.
const LAUNCHERS: [&str; 9] = [
    "torchrun",
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate",
    "deepspeed",
    "mpirun",
    "mpiexec",
    "horovodrun",
    "--join",
];

/// The warnings that hold on every backend.
pub(crate) fn of(job: &JobSpec) -> Vec<String> {
    let of_role = |role: &Role| {
        let warnings = gpus(role).into_iter().chain(inner_run(job, role));
        let warnings = warnings.map(|warning| match job.roles.len() {
            1 => warning,
            _ => format!("role `{}`: {warning}", role.name),
        });
        Vec::from_iter(warnings)
    };
    job.gang().flat_map(of_role).collect()
}

/// The words of the command, those of a script for `sh -c` included, and without their folders.
fn words(role: &Role) -> impl Iterator<Item = &str> + Clone {
    let words = role.command.iter().flat_map(|it| it.split_whitespace());
    words.filter_map(|word| Path::new(word).file_name()?.to_str())
}

fn gpus(role: &Role) -> Option<String> {
    let (gpus, workers) = (role.resources.gpus, role.worker_count());
    match words(role).find(|word| LAUNCHERS.contains(word)) {
        Some(launcher) if workers > 1 && launcher != "--join" => Some(format!(
            "each of a replica's {workers} workers runs `{launcher}`, which starts workers of its \
             own; leave out one of the two"
        )),
        Some(_) => None,
        None if gpus > workers => Some(format!(
            "each replica has {gpus} GPUs but {workers} worker{}, so GPUs are idle unless the \
             program uses several; `--workers gpus` starts one on each",
            if workers == 1 { "" } else { "s" },
        )),
        None if gpus > 0 && workers > gpus => Some(format!(
            "each replica has {workers} workers but only {gpus} GPU{}, and NCCL needs one for \
             each; `--workers gpus` starts that many",
            if gpus == 1 { "" } else { "s" },
        )),
        None => None,
    }
}

fn inner_run(job: &JobSpec, role: &Role) -> Option<String> {
    let mut inner = words(role).skip_while(|word| *word != "opweave").skip(1);
    let runs = inner.find(|word| !word.starts_with('-')) == Some("run");
    let mut flags = inner.take_while(|word| *word != "--");
    (job.world_size() > 1 && runs && !flags.any(|word| word == "--join")).then(|| {
        "the command is `opweave run` without `--join`, so each worker starts a job of its own; \
         for several processes in each replica, use `--workers`"
            .to_owned()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_doubtful_shape_is_warned_of() {
        for (command, gpus, workers, expected) in [
            ("python train.py", 8, 8, None),
            ("python train.py", 0, 4, None),
            ("python train.py", 1, 1, None),
            ("python train.py", 8, 1, Some("8 GPUs but 1 worker,")),
            ("python train.py", 1, 2, Some("2 workers but only 1 GPU,")),
            ("/env/bin/torchrun train.py", 8, 1, None),
            ("python -m torch.distributed.run train.py", 8, 1, None),
            ("torchrun train.py", 8, 8, Some("runs `torchrun`")),
            ("opweave -v run --join -n 8 -- train", 8, 1, None),
            ("opweave run -n 8 -- train", 0, 1, Some("without `--join`")),
            ("opweave ping", 0, 1, None),
        ] {
            let role = Role::new(command.split(' ')).gpus(gpus).workers(workers);
            let found = of(&JobSpec::new(role.replicas(2))).join("\n");
            assert!(
                expected.map_or(found.is_empty(), |text| found.contains(text)),
                "{command}: {found}"
            );
        }
    }
}
