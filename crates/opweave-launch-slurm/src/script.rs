//! The batch script: this job's options and commands, then the start-up program and this crate's scripts.

use std::fmt::Write;
use std::path::Path;

use opweave_backend::shell::{self, REPLICA, role_vars, stall_period};
use opweave_backend::{Attempt, Error, Locator, Restarts, Result, workdir_in};
use opweave_job::{Mount, Role};

use crate::allocation::{self, Component};
use crate::folder::{self, Folder};
use crate::options::Options;
use crate::quote::{word, words};
use crate::run::Place;

/// Whatever the site's defaults, the tasks get the environment, and live until they or the batch
/// script decide otherwise. A task itself fails only if the script cannot be told of a failure.
/// Their step holds none of the allocation, so no other step waits for it for ever.
const SRUN: [&str; 5] = [
    "--overlap",
    "--export=ALL",
    "--input=none",
    "--wait=0",
    "--kill-on-bad-exit=1",
];

/// In a heterogeneous job these describe the first part, but `srun` would take them for every part.
const FIRST_PARTS: &str =
    "  unset SLURM_{CPUS,GPUS,TRES}_PER_TASK SLURM_{GPU,TRES}_BIND SLURM_NTASKS_PER_NODE\n";

const OWN: &str = concat!(
    include_str!("task.sh"),
    include_str!("limits.sh"),
    include_str!("services.sh"),
    include_str!("restart.sh"),
    include_str!("job.sh"),
);

pub(crate) fn render(attempt: &Attempt) -> Result<String> {
    let job = attempt.job();
    let options = Options::of(&job.settings)?;
    let folder = Folder::of(attempt, &options);
    let dir = folder_text(folder.path())?;
    let mut own = vec![
        format!("--job-name={}", attempt.name()),
        format!("--chdir={dir}"),
        format!("--output={}/{}", dir.replace('%', "%%"), folder::SLURM_LOG),
        "--export=ALL".to_owned(),
        "--requeue".to_owned(),
        "--open-mode=append".to_owned(),
    ];
    let number = |it: &Locator| Ok(format!(":{}", it.parse::<Place>()?.id));
    let earlier: String = attempt
        .earlier()
        .iter()
        .map(number)
        .collect::<Result<_>>()?;
    if !earlier.is_empty() {
        own.push(format!("--dependency=afterok{earlier}"));
        own.push("--kill-on-invalid-dep=yes".to_owned());
    }
    let partition = attempt.queue().map(|queue| queue.name.as_str());
    let fit = attempt.details().unwrap_or_default();
    let header = allocation::header(job, &options, partition, &fit, &own);

    let step = |component: &Component| {
        let mut own = component.srun_options(&options);
        own.push(format!("--task-epilog={dir}/{}", folder::SCRIPT));
        let extra = own.iter().chain(&options.srun).map(String::as_str);
        let unbind = component.may_share_gpus() && options.gpu_binding().is_none();
        let binding = if unbind { " $(ow_unbind)" } else { "" };
        Ok(words(SRUN.into_iter().chain(extra))? + binding + " \"$@\"")
    };
    let steps: Result<Vec<String>> = Component::all(job).iter().map(step).collect();
    let steps = steps?;
    let unset = if steps.len() > 1 { FIRST_PARTS } else { "" };
    let steps = steps.join(" \\\n    : ");

    let mut roles = String::new();
    for (index, role) in job.roles.iter().enumerate() {
        roles += &role_lines(attempt, &options, index, role, dir)?;
    }
    let timeout = job.timeout.map(|limit| limit.as_secs_f64().to_string());
    let stall = (job.stall_timeout).map(|limit| limit.as_secs_f64().ceil().to_string());
    let Restarts { retries, requeue } = attempt.restarts();
    let bin_dir = options.bin_dir.as_deref().map(text).transpose()?;
    Ok(format!(
        "{header}\n\
         ow_dir={dir}\n\
         ow_bin={bin_dir}\n\
         ow_grace={grace}\n\
         ow_timeout={timeout}\n\
         ow_stall={stall} ow_period={period}\n\
         ow_first={first} ow_retries={retries} ow_requeue={requeue}\n\
         {services}\n\n\
         ow_tasks() {{\n{unset}  exec srun {steps}\n}}\n\n\
         ow_role() {{\n{roles}}}\n\n\
         {REPLICA}\n{OWN}",
        dir = word(dir)?,
        bin_dir = word(bin_dir.unwrap_or_default())?,
        grace = job.grace_or_default().as_secs_f64(),
        timeout = timeout.unwrap_or_default(),
        stall = stall.unwrap_or_default(),
        period = stall_period(job).unwrap_or_default(),
        first = attempt.number(),
        services = service_lines(attempt),
    ))
}

/// What `services.sh` must know. `ow_unheard` has `find` leave out the services' output.
fn service_lines(attempt: &Attempt) -> String {
    let job = attempt.job();
    if !job.has_services() {
        return "ow_gang='' ow_unheard=()".to_owned();
    }
    let ranks = job.world_size()..job.rank_count();
    let unheard = Vec::from_iter(ranks.map(|rank| format!("! -name 'rank-{rank}.*'")));
    format!(
        "ow_gang={} ow_all={} ow_unheard=({})\now_export_hosts() {{ {}; }}",
        job.gang_replicas(),
        job.replica_count(),
        unheard.join(" "),
        shell::export_services(attempt, |task| format!("${{ow_hosts[{task}]}}")),
    )
}

/// The lines that set a task up as a replica of `role`, if it is one.
fn role_lines(
    attempt: &Attempt,
    options: &Options,
    index: usize,
    role: &Role,
    dir: &str,
) -> Result<String> {
    let mut workdir = attempt.origin().to_owned();
    let mut command = Vec::new();
    // Only with this prefix does a variable beat the image's own.
    let mut prefix = "";
    match options.image(role) {
        Some(image) => {
            command = apptainer(attempt, role, image, dir)?;
            prefix = "APPTAINERENV_";
        }
        None => {
            workdir = workdir_in(attempt.base(), role);
            // `env` would take such a program for one more variable.
            if role
                .command
                .first()
                .is_some_and(|program| program.contains('='))
            {
                command = ["nice", "-n", "0", "--"].map(str::to_owned).into();
            }
        }
    }
    command.extend(role.command.iter().cloned());

    let mut env = attempt.role_env(index);
    let mut variables = String::new();
    let rank = (!role.service).then_some("RANK");
    for name in rank.into_iter().chain(["ROLE_RANK", "LOCAL_RANK"]) {
        env.remove(name);
        let _ = write!(variables, " {prefix}{name}=${name}");
    }
    let counts = [
        ("OPWEAVE_ATTEMPT", "$ow_attempt"),
        ("TORCHELASTIC_RESTART_COUNT", "$((ow_attempt - 1))"),
    ];
    for (name, count) in counts.into_iter().filter(|it| !role.env.contains_key(it.0)) {
        env.remove(name);
        let _ = write!(variables, " {prefix}{name}={count}");
    }
    for (name, value) in env {
        let pair = word(&format!("{prefix}{name}={value}"))?;
        let _ = write!(variables, " \\\n        {pair}");
    }
    let gpus = options.gpu_binding().map_or(role.resources.gpus, |_| 0);
    Ok(format!(
        "  if ((PET_NODE_RANK < {end})); then
    {vars} ow_gpus={gpus}
    ow_worker() {{
      {deaf}{unset}cd {workdir} || exit 126
      exec env --{variables} \\
        {command}
    }}
    return
  fi\n",
        end = attempt.job().first_replica(index + 1),
        vars = role_vars(attempt, index),
        // Slurm's own `--signal` goes to every task.
        deaf = if role.service {
            "trap '' USR1 USR2; "
        } else {
            ""
        },
        unset = shell::unset(role),
        workdir = word(text(&workdir)?)?,
        command = words(command)?,
    ))
}

fn apptainer(attempt: &Attempt, role: &Role, image: &str, dir: &str) -> Result<Vec<String>> {
    // Without --no-eval, Apptainer lets a shell expand the variables' values.
    let mut command: Vec<String> = ["apptainer", "exec", "--no-eval"].map(str::to_owned).into();
    command.extend((role.resources.gpus > 0).then(|| "--nv".to_owned()));
    // The job's folder holds the result file.
    let mut own = vec![Mount::new(dir, dir)];
    if attempt.code().is_some() {
        let copy = text(attempt.base())?;
        own.push(Mount::new(copy, copy));
        command.push(format!(
            "--pwd={}",
            text(&workdir_in(attempt.base(), role))?
        ));
    } else {
        command.extend(role.workdir.iter().map(|folder| format!("--pwd={folder}")));
    }
    for mount in own.iter().chain(&role.mounts) {
        let source = attempt.origin().join(&mount.source);
        let field = |key: &str, path: &str| format!("\"{key}={}\"", path.replace('"', "\"\""));
        let (source, target) = (field("src", text(&source)?), field("dst", &mount.target));
        let mode = if mount.read_only { ",ro" } else { "" };
        command.push(format!("--mount=type=bind,{source},{target}{mode}"));
    }
    let is_place =
        image.starts_with(['/', '.']) || image.ends_with(".sif") || image.contains("://");
    let scheme = if is_place { "" } else { "docker://" };
    command.extend(["--".to_owned(), format!("{scheme}{image}")]);
    Ok(command)
}

fn text(path: &Path) -> Result<&str> {
    path.to_str().ok_or_else(|| {
        Error::invalid(format_args!(
            "{} is not UTF-8, so a script cannot name it",
            path.display()
        ))
    })
}

fn folder_text(path: &Path) -> Result<&str> {
    let dir = text(path)?;
    // A backslash changes how Slurm reads the whole name of an output file.
    if dir.contains(|c: char| c == '\\' || c.is_control()) {
        let error = Error::invalid(format_args!("Slurm cannot write its log in {dir:?}"));
        return Err(error.with_hint("in [slurm], set `job_dir` to a folder with a plainer name"));
    }
    Ok(dir)
}
