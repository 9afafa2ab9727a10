//! What a job asks Slurm for, as options of `sbatch` and `srun`.

use opweave_job::{JobSpec, Role};

use crate::options::Options;
use crate::quote;

/// Consecutive replicas that all need the same. Several make a heterogeneous job.
#[derive(Debug)]
pub(crate) struct Component {
    tasks: u32,
    shape: Shape,
}

#[derive(Debug, PartialEq, Eq)]
struct Shape {
    cpus: Option<u64>,
    mib_per_cpu: Option<u64>,
    gpus: u32,
}

impl Shape {
    fn of(role: &Role) -> Self {
        let resources = &role.resources;
        let asked = resources.cpus.map(|cpus| (cpus.ceil() as u64).max(1));
        Self {
            // Slurm counts memory by node or by CPU. Only the latter follows the tasks, wherever
            // they are put, and it needs the CPUs to be known.
            cpus: asked.or(resources.memory.map(|_| 1)),
            mib_per_cpu: (resources.memory).map(|size| size.mib().div_ceil(asked.unwrap_or(1))),
            gpus: resources.gpus,
        }
    }
}

impl Component {
    pub(crate) fn all(job: &JobSpec) -> Vec<Self> {
        let mut components: Vec<Self> = Vec::new();
        for role in &job.roles {
            let (tasks, shape) = (role.replicas, Shape::of(role));
            match components.last_mut() {
                Some(last) if last.shape == shape => last.tasks = last.tasks.saturating_add(tasks),
                _ => components.push(Self { tasks, shape }),
            }
        }
        components
    }

    /// What both commands are told, since `srun` inherits these only in some versions.
    pub(crate) fn task_options(&self) -> Vec<String> {
        let Shape { cpus, gpus, .. } = self.shape;
        let mut options = vec![format!("--ntasks={}", self.tasks)];
        options.extend(cpus.map(|cpus| format!("--cpus-per-task={cpus}")));
        options.extend((gpus > 0).then(|| format!("--gpus-per-task={gpus}")));
        options
    }
}

/// The start of a batch script. `own` are options for every component.
pub(crate) fn header(
    job: &JobSpec,
    options: &Options,
    partition: Option<&str>,
    own: &[String],
) -> String {
    let minutes = job
        .timeout
        .map(|limit| limit.as_millis().div_ceil(60_000).max(1).to_string());
    let named = [
        ("partition", partition),
        ("account", options.account.as_deref()),
        ("qos", options.qos.as_deref()),
        ("constraint", options.constraint.as_deref()),
        ("time", minutes.as_deref()),
    ];
    let directives = |component: &Component| {
        let mut all = own.to_vec();
        all.extend(
            named
                .iter()
                .filter_map(|&(name, value)| Some(format!("--{name}={}", value?))),
        );
        all.extend(component.task_options());
        all.extend(
            component
                .shape
                .mib_per_cpu
                .map(|mib| format!("--mem-per-cpu={mib}M")),
        );
        all.extend(options.sbatch.iter().cloned());
        all.iter().map(|option| quote::directive(option)).collect()
    };
    let components: Vec<String> = Component::all(job).iter().map(directives).collect();
    format!("#!/bin/bash\n{}", components.join("#SBATCH hetjob\n"))
}
