//! The job that a file and the flags of `run` or `queues` describe.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::builder::PossibleValuesParser;
use opweave::job::{
    Config, JobSpec, MAX_REPLICAS, Mount, Role, Size, Sweep, Workers, parse_duration,
};
use opweave::launch::Launchers;
use opweave::select::Order;

use crate::failure::{Failure, Result};

#[derive(clap::Args)]
pub(crate) struct JobFlags {
    /// How many replicas to run, such as one for each host [default: 1]
    #[arg(short = 'n', long, value_name = "REPLICAS")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_REPLICAS)))]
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
    /// How to rank the queues that match [default: soonest]
    #[arg(long, value_name = "ORDER", value_parser = PossibleValuesParser::new(Order::NAMES))]
    order_by: Option<String>,
    /// An AWS region to look for queues in; may be repeated
    #[arg(long = "region", value_name = "REGION")]
    pub(crate) regions: Vec<String>,
    /// Set a backend's setting, such as slurm.account=lab
    #[arg(long = "set", value_name = "BACKEND.KEY=VALUE")]
    settings: Vec<String>,
    /// Run a job for each value, such as lr=0.1,0.01 or seed=1..5; {KEY} in the command is replaced
    #[arg(long, value_name = "KEY=VALUES", value_parser = parse_sweep)]
    sweep: Vec<(String, Vec<String>)>,
    /// How many jobs of the sweep may be launched at once
    #[arg(long, value_name = "N")]
    max_running: Option<u32>,
    /// Start once this job has succeeded, or all that match this pattern; may be repeated
    #[arg(long, value_name = "JOB")]
    after: Vec<String>,
    /// The job's name [default: the program's]
    #[arg(long)]
    name: Option<String>,
    /// Copy this folder to the workers, which start in their copy
    #[arg(long, value_name = "DIR")]
    code: Option<PathBuf>,
    /// The container image to run in
    #[arg(long)]
    image: Option<String>,
    /// CPUs for each replica
    #[arg(long, value_name = "N", value_parser = parse_cpus)]
    cpus: Option<f64>,
    /// Memory for each replica, such as 16GiB
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// GPUs for each replica
    #[arg(long, value_name = "N")]
    gpus: Option<u32>,
    /// Other devices for each replica, such as neuron=16; may be repeated
    #[arg(long = "device", value_name = "NAME=N", value_parser = parse_device)]
    devices: Vec<(String, u32)>,
    /// The type of host, such as p4d.24xlarge
    #[arg(long, value_name = "NAME")]
    instance_type: Option<String>,
    /// The folder that the command starts in
    #[arg(long, value_name = "FOLDER")]
    workdir: Option<String>,
    /// Mount a folder or a volume
    #[arg(long = "mount", value_name = "SOURCE:TARGET[:ro]")]
    mounts: Vec<Mount>,
    /// Set a variable for the workers
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_variable)]
    env: Vec<(String, String)>,
    /// Pass a variable on to the workers without showing or storing its value
    #[arg(long, value_name = "KEY")]
    secret_env: Vec<String>,
    /// Restarts after a failure [default: 0]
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
    /// Stay in the last queue after --pending-timeout, rather than fail
    #[arg(long)]
    keep_waiting: bool,
    /// How long an attempt may go without any output or any step of an opweave worker
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    stall_timeout: Option<Duration>,
    /// The time from SIGTERM to SIGKILL [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    grace: Option<Duration>,
    /// Use this profile of opweave.toml
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// The program and its arguments; there is no shell
    #[arg(last = true)]
    command: Vec<String>,
}

impl JobFlags {
    /// The settings files, with the profile on top.
    pub(crate) fn config(&self) -> Result<Config> {
        let mut profile = self.profile.as_deref().into_iter();
        Ok(profile.try_fold(Config::load()?, Config::profile)?)
    }

    /// The job in `file`, or an empty one, with the flags on top. It may have no command.
    pub(crate) fn into_job(
        self,
        file: Option<&Path>,
        launchers: &Launchers,
        config: &Config,
    ) -> Result<JobSpec> {
        let mut job = file.map(read).transpose()?.unwrap_or_default();
        let has_queues = |backend| launchers.get(backend).is_ok_and(|it| it.has_queues());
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
            job.roles.push(Role::default());
        }
        if job.gang().count() > 1 && (self.replicas.is_some() || !self.command.is_empty()) {
            return Err(Failure::usage(
                "the job has several roles, so `-n` and a command cannot say which they are for",
            ));
        }
        job.roles.iter_mut().for_each(|role| self.apply_to(role));
        job.on = self.on.or(job.on);
        set_regions(&mut job, &self.regions, config)?;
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
        role.env.retain(|name, _| !self.secret_env.contains(name));
        role.secret_env
            .retain(|name| self.env.iter().all(|(set, _)| set != name));
        role.env.extend(self.env.iter().cloned());
        role.secret_env.extend(self.secret_env.iter().cloned());
        (role.mounts).retain(|old| self.mounts.iter().all(|new| new.target != old.target));
        role.mounts.extend(self.mounts.iter().cloned());
        // A service is another program, with a size of its own.
        if role.service {
            role.image = role.image.take().or(self.image.clone());
            role.workdir = role.workdir.take().or(self.workdir.clone());
            return;
        }
        if !self.command.is_empty() {
            role.command.clone_from(&self.command);
        }
        role.replicas = self.replicas.unwrap_or(role.replicas);
        role.workers = self.workers.unwrap_or(role.workers);
        role.image = self.image.clone().or(role.image.take());
        role.workdir = self.workdir.clone().or(role.workdir.take());
        let resources = &mut role.resources;
        resources.cpus = self.cpus.or(resources.cpus);
        resources.memory = self.memory.or(resources.memory);
        self.gpus.inspect(|&gpus| resources.set_gpus(gpus));
        resources.devices.extend(self.devices.iter().cloned());
        resources.instance_type = self
            .instance_type
            .clone()
            .or(resources.instance_type.take());
    }
}

/// In place of those in the job or in the settings files.
fn set_regions(job: &mut JobSpec, regions: &[String], config: &Config) -> Result {
    let [first, more @ ..] = regions else {
        return Ok(());
    };
    let on = job.on.as_deref().or(config.on());
    if !on.is_some_and(|on| on.split(',').any(|it| it.trim() == "aws-batch")) {
        let on = on.unwrap_or("this machine");
        let hint = match on {
            "kubernetes" => "set `context` or `namespace` in [kubernetes]",
            _ => "--region is for --on aws-batch",
        };
        let failure = Failure::usage(format_args!("there are no regions to look in on {on}"));
        return Err(failure.with_hint(hint));
    }
    job.settings.set("aws-batch", "region", first)?;
    Ok(job.settings.set("aws-batch", "regions", more)?)
}

fn parse_cpus(text: &str) -> std::result::Result<f64, &'static str> {
    let cpus = text.parse().ok();
    let cpus = cpus.filter(|cpus: &f64| cpus.is_finite() && *cpus >= 0.0);
    cpus.ok_or("expected a number, such as 4 or 0.5")
}

fn parse_device(text: &str) -> std::result::Result<(String, u32), &'static str> {
    let pair = text.split_once('=').filter(|(name, _)| !name.is_empty());
    let pair = pair.and_then(|(name, count)| Some((name.to_owned(), count.parse().ok()?)));
    pair.ok_or("expected a name and a count, such as neuron=16")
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
