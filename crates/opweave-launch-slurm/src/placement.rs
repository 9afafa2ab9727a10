//! Fitting a job to a partition, or ruling that out, before anything is submitted. By default, Slurm
//! accepts a job that is too large or too long for its partition, and lets it wait for ever.

use std::fmt::Display;
use std::time::Duration;

use humantime::format_duration;
use opweave_backend::{Env, Error, ErrorKind, Placement, Result, need};
use opweave_job::JobSpec;
use opweave_select::{JobQueue, Order, choose, is_pattern};

use crate::allocation::{self, Component, Fit};
use crate::commands::Commands;
use crate::options::{Options, given};
use crate::partitions::{self, Rules};
use crate::time_limit::{self, from_minutes};

/// A job, and the partition that it is tried in.
#[derive(Clone, Copy)]
struct Trial<'a> {
    commands: &'a Commands,
    job: &'a JobSpec,
    options: &'a Options,
    partition: &'a str,
}

pub(crate) async fn place(
    commands: &Commands,
    job: &JobSpec,
    options: &Options,
    partition: Option<&str>,
) -> Result<Placement> {
    let default = match partition {
        Some(_) => None,
        None => partitions::default(commands).await?,
    };
    let Some(partition) = partition.or(default.as_deref()) else {
        return Ok(Placement::default());
    };
    let trial = Trial {
        commands,
        job,
        options,
        partition,
    };
    let mut rules = Rules::default();
    if job.timeout.is_some() || job.roles.iter().any(|it| it.resources.memory.is_some()) {
        rules = partitions::rules(commands, partition).await?;
    }
    let mut fit = Fit {
        is_exclusive: rules.is_exclusive,
        ..Fit::default()
    };
    if let Some(queue) = partitions::at_full_strength(commands, partition).await? {
        trial.check_size(queue, &mut fit).await?;
    }
    let warning = trial.fit_time(rules.time_limit, &mut fit).await?;
    // For the selectors' choice, any doubt is a reason to take the next.
    if trial.is_chosen()
        && let Some(why) = trial.objection(&fit).await?
    {
        return Err(trial.refusal(why));
    }
    let mut placement = Placement::default().queue(partition).details(&fit);
    placement.warnings.extend(warning);
    Ok(placement)
}

impl Trial<'_> {
    fn is_chosen(self) -> bool {
        self.job.queue.as_deref().is_some_and(is_pattern)
    }

    fn refusal(self, why: impl Display) -> Error {
        let message = format!("{} does not take the job: {why}", self.partition);
        Error::new(ErrorKind::NoQueue, message)
    }

    /// Asks for time for `grace` too, as far as Slurm allows. Warns if that is not all of it.
    async fn fit_time(self, limit: Option<Duration>, fit: &mut Fit) -> Result<Option<String>> {
        let Some((timeout, mut minutes)) = self.job.timeout.zip(time_limit::with_grace(self.job))
        else {
            return Ok(None);
        };
        let least = time_limit::minutes(timeout);
        if let Some(limit) = limit.map(time_limit::minutes).filter(|&it| least <= it) {
            minutes = minutes.min(limit);
        }
        if given(&self.options.sbatch, "time").is_some() {
            return Ok(None);
        }
        // The limit of an account or a QOS is often just what people give as `timeout`.
        let objection_to = async |minutes| {
            let mut fit = fit.clone();
            fit.minutes = Some(minutes);
            let objection = self.objection(&fit).await?;
            Ok::<_, Error>(objection.map(|why| why.message().to_owned()))
        };
        if minutes > least
            && let Some(why) = objection_to(minutes).await?
            && objection_to(least).await? != Some(why)
        {
            minutes = least;
        }
        fit.minutes = Some(minutes);

        let grace = self.job.grace_or_default();
        if from_minutes(minutes) <= grace {
            let grace = format_duration(grace);
            let why = format!("the {minutes} min that it allows do not hold a `grace` of {grace}");
            return Err(self.refusal(why).with_hint("set a shorter `grace`"));
        }
        Ok(time_limit::warning(self.job, minutes))
    }

    /// Refuses only a partition that is certainly too small. Its nodes may be down for a while, and
    /// a site may send a job on to another partition.
    async fn check_size(self, queue: JobQueue, fit: &mut Fit) -> Result<()> {
        let shapes = (queue.environments.iter()).flat_map(|pool| &pool.instance_types);
        let sizes = shapes.clone().map(|it| [it.vcpus, it.memory_mib, it.gpus]);
        fit.nodes = sizes.collect();
        let nodes: u64 = shapes.filter_map(|shape| shape.hosts).sum();
        let parts = Component::all(self.job).len() as u64;
        if nodes < parts {
            let why =
                format!("its roles' resources differ, so it needs {parts} nodes, not {nodes}");
            let hint = "roles with the same resources can share a node";
            return Err(self.refusal(why).with_hint(hint));
        }
        let mut job = self.job.clone();
        for role in &mut job.roles {
            role.resources.cpus = Some(role.resources.cpus.map_or(1.0, f64::ceil));
        }
        let selection = choose(vec![queue], self.partition, &need(&job), Order::Name);
        let mut fit = fit.clone();
        fit.minutes = job.timeout.map(time_limit::minutes);
        match selection.into_result() {
            Err(misfit) if self.objection(&fit).await?.is_some() => Err(misfit.into()),
            _ => Ok(()),
        }
    }

    /// Why Slurm would not run the job. Only it knows all the limits of the account and the QOS.
    async fn objection(self, fit: &Fit) -> Result<Option<Error>> {
        let partition = self.job.queue.as_ref().map(|_| self.partition);
        let script = allocation::header(self.job, self.options, partition, fit, &[]) + "true\n";
        let no_secrets = Env::new();
        let answer = (self.commands).run_with("sbatch", &["--test-only"], &no_secrets, &script);
        match answer.await {
            Err(error) if error.kind() == ErrorKind::Unavailable => Err(error),
            answer => Ok(answer.err()),
        }
    }
}
