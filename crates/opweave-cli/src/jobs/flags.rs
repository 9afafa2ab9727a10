//! The job that `run`'s file and flags describe.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::builder::PossibleValuesParser;
use opweave::job::{JobSpec, Mount, Role, Size, Sweep, Workers, parse_duration};
use opweave::select::Order;

use crate::failure::{Failure, Result};

#[derive(clap::Args)]
pub(super) struct JobFlags {
    /// A job file in TOML, JSON or YAML; flags beat it
    #[arg(value_name = "JOB.toml")]
    file: Option<PathBuf>,
    /// How many replicas to run, such as one for each host [default: 1]
    #[arg(short = 'n', long, value_name = "REPLICAS")]
    replicas: Option<u32>,
    /// How many copies of the command each replica runs; `gpus` is one for each GPU [default: 1]
    #[arg(long, value_name = "N|gpus")]
    workers: Option<Workers>,
    /// local, docker, kubernetes, aws-batch or slurm, or several with commas [default: docker with an image, else local]
    #[arg(long, value_name = "BACKEND")]
    on: Option<String>,
    /// A queue's name, or a pattern with * and ?
    #[arg(long, value_name = "PATTERN")]
    queue: Option<String>,
    /// What puts a queue first among those that match [default: soonest]
    #[arg(long, value_name = "ORDER", value_parser = PossibleValuesParser::new(Order::NAMES))]
    order_by: Option<String>,
    /// Look for queues in this AWS region; may be repeated
    #[arg(long = "region", value_name = "REGION")]
    regions: Vec<String>,
    /// Set a key of a backend's table, such as slurm.account=lab
    #[arg(long = "set", value_name = "BACKEND.KEY=VALUE")]
    settings: Vec<String>,
    /// Run a job for each value, such as lr=0.1,0.01 or seed=1..5; {KEY} stands for it in the command
    #[arg(long, value_name = "KEY=VALUES", value_parser = parse_sweep)]
    sweep: Vec<(String, Vec<String>)>,
    /// The most jobs of the sweep at once
    #[arg(long, value_name = "N")]
    max_running: Option<u32>,
    /// Start once this job has succeeded, or all that match this pattern; may be repeated
    #[arg(long, value_name = "JOB")]
    after: Vec<String>,
    /// The job's name [default: the program's]
    #[arg(long)]
    name: Option<String>,
    /// Ship this folder as it is now; the workers start in their copy
    #[arg(long, value_name = "DIR")]
    code: Option<PathBuf>,
    /// The container image to run in
    #[arg(long)]
    image: Option<String>,
    /// CPUs for each replica
    #[arg(long, value_name = "N")]
    cpus: Option<f64>,
    /// Memory for each replica, such as 16GiB
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// GPUs for each replica
    #[arg(long, value_name = "N")]
    gpus: Option<u32>,
    /// The kind of host, by the backend's name for it
    #[arg(long, value_name = "NAME")]
    instance_type: Option<String>,
    /// The folder that the command starts in
    #[arg(long, value_name = "FOLDER")]
    workdir: Option<String>,
    /// Let the workers see a folder or a volume
    #[arg(long = "mount", value_name = "SOURCE:TARGET[:ro]")]
    mounts: Vec<Mount>,
    /// Set a variable for the workers
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_variable)]
    env: Vec<(String, String)>,
    /// Pass a variable on to the workers without showing or storing its value
    #[arg(long, value_name = "KEY")]
    secret_env: Vec<String>,
    /// Whole-job restarts after the first attempt [default: 0]
    #[arg(long, value_name = "N")]
    retries: Option<u32>,
    /// Restarts after a preemption, a lost host or a time limit, beside --retries [default: 0]
    #[arg(long, value_name = "N")]
    requeue: Option<u32>,
    /// How long an attempt may run, such as 12h
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// How long an attempt may wait in one queue
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pending_timeout: Option<Duration>,
    /// Stay in the last queue that is left to try, past --pending-timeout
    #[arg(long)]
    keep_waiting: bool,
    /// How long an attempt may go without any output or any step of an opweave worker
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    stall_timeout: Option<Duration>,
    /// The time from SIGTERM to SIGKILL [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    grace: Option<Duration>,
    /// The program and its arguments; there is no shell
    #[arg(last = true)]
    command: Vec<String>,
}

impl JobFlags {
    /// `has_queues` says which backends a file's queue means anything on.
    pub(super) fn into_job(self, has_queues: impl Fn(&str) -> bool) -> Result<JobSpec> {
        let mut job = match &self.file {
            Some(file) => read(file)?,
            None if self.command.is_empty() => {
                return Err(Failure::usage("there is no command to run")
                    .with_hint("give a job file, or a command after `--`"));
            }
            None => JobSpec::default(),
        };
        // One file serves every backend: its queue is for the backend that it names itself.
        if job.on.is_some()
            && job.on != self.on
            && self
                .on
                .as_deref()
                .is_some_and(|on| !on.contains(',') && !has_queues(on))
        {
            job.queue = None;
        }
        if job.roles.is_empty() {
            if let Some(file) = self.file.as_ref().filter(|_| self.command.is_empty()) {
                return Err(Failure::usage(format_args!(
                    "{}: the job has no `role` with a `command`",
                    file.display()
                )));
            }
            job.roles.push(Role::default());
        }
        if job.roles.len() > 1 && (self.replicas.is_some() || !self.command.is_empty()) {
            return Err(Failure::usage(
                "the job has several roles, so `-n` and a command cannot say which they are for",
            ));
        }
        job.roles.iter_mut().for_each(|role| self.apply_to(role));
        set_regions(&mut job, &self.regions)?;
        (self.settings.iter()).try_for_each(|setting| job.settings.assign(setting))?;
        for (index, (key, values)) in self.sweep.iter().enumerate() {
            if self.sweep[..index].iter().any(|(before, _)| before == key) {
                let failure = Failure::usage(format_args!("--sweep is given twice for `{key}`"));
                return Err(failure.with_hint("put commas between its values"));
            }
            job.sweep.set(key, values);
        }
        job.after.extend(self.after);
        job.max_running = self.max_running.or(job.max_running);
        job.order_by = self.order_by.or(job.order_by);
        job.keep_waiting = self.keep_waiting.then_some(true).or(job.keep_waiting);
        job.name = self.name.or(job.name);
        job.on = self.on.or(job.on);
        job.queue = self.queue.or(job.queue);
        job.retries = self.retries.or(job.retries);
        job.requeue = self.requeue.or(job.requeue);
        job.code = self.code.or(job.code);
        job.stall_timeout = self.stall_timeout.or(job.stall_timeout);
        job.timeout = self.timeout.or(job.timeout);
        job.pending_timeout = self.pending_timeout.or(job.pending_timeout);
        job.grace = self.grace.or(job.grace);
        Ok(job)
    }

    fn apply_to(&self, role: &mut Role) {
        if !self.command.is_empty() {
            role.command.clone_from(&self.command);
        }
        role.replicas = self.replicas.unwrap_or(role.replicas);
        role.workers = self.workers.unwrap_or(role.workers);
        role.image = self.image.clone().or(role.image.take());
        role.workdir = self.workdir.clone().or(role.workdir.take());
        role.env.retain(|name, _| !self.secret_env.contains(name));
        role.secret_env
            .retain(|name| self.env.iter().all(|(set, _)| set != name));
        role.env.extend(self.env.iter().cloned());
        role.secret_env.extend(self.secret_env.iter().cloned());
        (role.mounts).retain(|old| self.mounts.iter().all(|new| new.target != old.target));
        role.mounts.extend(self.mounts.iter().cloned());
        let resources = &mut role.resources;
        resources.cpus = self.cpus.or(resources.cpus);
        resources.memory = self.memory.or(resources.memory);
        self.gpus.inspect(|&gpus| resources.set_gpus(gpus));
        resources.instance_type = self
            .instance_type
            .clone()
            .or(resources.instance_type.take());
    }
}

/// In place of those in the job or in the settings files.
pub(crate) fn set_regions(job: &mut JobSpec, regions: &[String]) -> Result {
    if let [first, more @ ..] = regions {
        job.settings.set("aws-batch", "region", first)?;
        job.settings.set("aws-batch", "regions", more)?;
    }
    Ok(())
}

fn parse_sweep(text: &str) -> std::result::Result<(String, Vec<String>), String> {
    let (key, values) = text.split_once('=').ok_or("write KEY=A,B or KEY=1..5")?;
    let values = Sweep::parse_values(values).map_err(|error| error.to_string())?;
    Ok((key.to_owned(), values))
}

fn read(file: &Path) -> Result<JobSpec> {
    JobSpec::read(file).map_err(|error| {
        let ending = file.extension().unwrap_or_default().to_ascii_lowercase();
        let is_job_file = ["toml", "json", "yaml", "yml"]
            .iter()
            .any(|known| ending == *known);
        if is_job_file || file == Path::new("-") || error.hint().is_some() {
            return error.into();
        }
        Failure::usage(error).with_hint("this was read as a job file; a command goes after `--`")
    })
}

fn parse_variable(text: &str) -> std::result::Result<(String, String), &'static str> {
    let (name, value) = text
        .split_once('=')
        .ok_or("write KEY=VALUE, or use --secret-env to pass a variable on")?;
    Ok((name.to_owned(), value.to_owned()))
}
