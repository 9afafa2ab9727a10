//! The `queues` command.

mod table;

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::builder::PossibleValuesParser;
use opweave::job::{JobSpec, MAX_REPLICAS, Role, Size, parse_duration};
use opweave::launch::{self, need};
use opweave::select::{JobQueue, Order, Selection, choose};
use opweave::text::Source;

use crate::failure::{Failure, Result};
use crate::jobs::{config, set_regions};
use crate::output::{self, progress};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Show which queues could run a job, best first, and why the others could not
    Queues(Args),
}

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A queue's name, or a pattern with * and ? [default: the job's, or else *]
    pattern: Option<String>,
    /// The job, as a file that `run` takes; flags beat it
    #[arg(long, value_name = "FILE")]
    job: Option<PathBuf>,
    /// Take the defaults in [profile.NAME] of opweave.toml
    #[arg(long, value_name = "NAME", conflicts_with = "from")]
    profile: Option<String>,
    /// The backend to ask, or several with commas [default: the one in the settings files, or else local]
    #[arg(long, value_name = "BACKEND")]
    on: Option<String>,
    /// Read the queues from a file that --json wrote (- is stdin)
    #[arg(long, value_name = "FILE", conflicts_with = "on")]
    from: Option<PathBuf>,
    /// Look in this region; may be repeated
    #[arg(long = "region", value_name = "REGION")]
    regions: Vec<String>,
    /// How many replicas the job has [default: 1]
    #[arg(short = 'n', long)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_REPLICAS)))]
    replicas: Option<u32>,
    /// The CPUs of one replica
    #[arg(long, value_name = "N", value_parser = cpus)]
    cpus: Option<f64>,
    /// The memory of one replica, such as 16GiB
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// The GPUs of one replica
    #[arg(long, value_name = "N")]
    gpus: Option<u32>,
    /// Other devices of one replica, such as neuron=16; may be repeated
    #[arg(long = "device", value_name = "NAME=N", value_parser = device)]
    devices: Vec<(String, u32)>,
    /// Only hosts of this instance type
    #[arg(long, value_name = "NAME")]
    instance_type: Option<String>,
    /// How long the job may run, such as 12h
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// What comes first [default: soonest]
    #[arg(long, value_name = "ORDER", value_parser = PossibleValuesParser::new(Order::NAMES))]
    order_by: Option<String>,
    /// Print the queues that fit as JSON, in the form that --from reads
    #[arg(long)]
    json: bool,
}

impl Command {
    pub(crate) fn run(self) -> Result {
        let Self::Queues(args) = self;
        let mut job = args.job()?;
        let selection = match &args.from {
            Some(file) => {
                let pattern = args.pattern.as_deref().or(job.queue.as_deref());
                choose(
                    args.read(file)?,
                    pattern.unwrap_or("*"),
                    &need(&job),
                    order(&job)?,
                )
            }
            None => args.discover(&mut job)?,
        };
        for warning in selection.warnings() {
            output::warn(output::one_line(warning));
        }
        if args.json {
            let json = serde_json::to_string_pretty(selection.kept());
            output::exact(json.map_err(Failure::no)? + "\n")?;
        } else if !selection.kept().is_empty() {
            output::line(table::of(&selection))?;
            if let all @ [first, _, ..] = selection.kept() {
                let (name, why) = (output::one_line(&first.name), order(&job)?.why_first(all));
                output::line(format_args!("\n{name} is first: {why}"))?;
            }
        }
        selection.into_result().map(drop).map_err(|none| {
            let failure = Failure::no(none.message());
            none.hint().into_iter().fold(failure, Failure::with_hint)
        })
    }
}

impl Args {
    fn job(&self) -> Result<JobSpec> {
        let file = self.job.as_ref().map(JobSpec::read);
        let mut job = file.transpose()?.unwrap_or_default();
        if job.roles.is_empty() {
            job.roles.push(Role::default());
        }
        if job.roles.len() > 1 && self.replicas.is_some() {
            return Err(Failure::usage(
                "the job has several roles, so `-n` cannot say which it is for",
            ));
        }
        for role in &mut job.roles {
            role.replicas = self.replicas.unwrap_or(role.replicas);
            let resources = &mut role.resources;
            resources.cpus = self.cpus.or(resources.cpus);
            resources.memory = self.memory.or(resources.memory);
            self.gpus.inspect(|&gpus| resources.set_gpus(gpus));
            resources.devices.extend(self.devices.iter().cloned());
            resources.instance_type =
                (self.instance_type.clone()).or(resources.instance_type.take());
        }
        set_regions(&mut job, &self.regions)?;
        job.on = self.on.clone().or(job.on);
        job.timeout = self.timeout.or(job.timeout);
        job.order_by = self.order_by.clone().or(job.order_by);
        Ok(job)
    }

    fn read(&self, file: &Path) -> Result<Vec<JobQueue>> {
        let source = Source::read(file).map_err(Failure::usage)?;
        let mut queues: Vec<JobQueue> = source.parse().map_err(Failure::usage)?;
        if !self.regions.is_empty() {
            queues.retain(|queue| queue.region.iter().any(|r| self.regions.contains(r)));
        }
        Ok(queues)
    }

    /// Also fills in the job as the settings files say.
    fn discover(&self, job: &mut JobSpec) -> Result<Selection> {
        let config = config(self.profile.as_deref())?;
        config.apply(job);
        let launchers = launch::launchers()
            .config(config)
            .on_notice(progress::on_notice);
        let pattern = self
            .pattern
            .as_deref()
            .or(self.job.is_none().then_some("*"));
        crate::block_on(async { Ok(launchers.rank(job.clone(), pattern).await?) })
    }
}

fn order(job: &JobSpec) -> Result<Order> {
    let name = job.order_by.as_deref().unwrap_or("soonest");
    let order = Order::from_name(name, &need(job));
    order.ok_or_else(|| Failure::usage(format_args!("unknown `order_by` {name:?}")))
}

fn cpus(text: &str) -> std::result::Result<f64, &'static str> {
    let cpus = text.parse().ok();
    let cpus = cpus.filter(|cpus: &f64| cpus.is_finite() && *cpus >= 0.0);
    cpus.ok_or("expected a number, such as 4 or 0.5")
}

fn device(text: &str) -> std::result::Result<(String, u32), &'static str> {
    let pair = text.split_once('=').filter(|(name, _)| !name.is_empty());
    let pair = pair.and_then(|(name, count)| Some((name.to_owned(), count.parse().ok()?)));
    pair.ok_or("expected a name and a count, such as neuron=16")
}
