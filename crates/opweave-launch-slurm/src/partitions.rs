//! Partitions as queues.
//!
//! A node counts as used by the larger of two shares: that of its CPUs and that of its memory. GPUs
//! are counted by themselves. Nodes that are down or draining are left out. Jobs that are held, or
//! wait for a dependency, a start time or a limit, are no part of the backlog.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use opweave_backend::{Listing, Result};
use opweave_select::{Environment, InstanceType, JobQueue};

use crate::commands::Commands;

const NODES: [&str; 3] = [
    "--noheader",
    "--Node",
    "--Format=PartitionName:|,Available:|,PriorityTier:|,NodeList:|,CPUsState:|,Memory:|,AllocMem:|,Gres:|,GresUsed:|,Time:",
];
const WAITING: [&str; 4] = [
    "--noheader",
    "--array",
    "--states=PENDING",
    "--Format=Partition:|,NumCPUs:|,Reason:",
];

/// Jobs that wait for a reason that starts so are not in anybody's way.
const NOT_IN_LINE: [&str; 7] = [
    "Assoc",
    "BeginTime",
    "Dependency",
    "JobArray",
    "JobHeld",
    "Partition",
    "QOS",
];

pub(crate) async fn list(commands: &Commands) -> Result<Listing> {
    let (nodes, waiting) = tokio::join!(
        commands.run("sinfo", &NODES),
        commands.run("squeue", &WAITING)
    );
    let mut listing = Listing::new(queues(&nodes?));
    match waiting {
        Ok(waiting) => add_backlog(&mut listing.queues, &waiting),
        Err(error) => listing
            .warnings
            .push(format!("the waiting jobs are not counted: {error}")),
    }
    Ok(listing)
}

/// The partition of a job that names none.
pub(crate) async fn default(commands: &Commands) -> Result<Option<String>> {
    let names = commands
        .run("sinfo", &["--noheader", "--format=%P"])
        .await?;
    let mut marked = names
        .lines()
        .filter_map(|name| name.trim().strip_suffix('*'));
    Ok(marked.next().map(str::to_owned))
}

/// `partition` as it would be with all of its nodes up, if there is one of that name.
pub(crate) async fn at_full_strength(
    commands: &Commands,
    partition: &str,
) -> Result<Option<JobQueue>> {
    let listing = commands
        .run("sinfo", &[&NODES[..], &["--partition", partition]].concat())
        .await?;
    let rows = listing
        .lines()
        .filter_map(Row::parse)
        .filter(|row| row.partition == partition);
    let rows: Vec<_> = rows
        .map(|row| Row {
            is_usable: true,
            ..row
        })
        .collect();
    let queue = JobQueue::new(partition).with_environment(environment(partition, &rows));
    Ok((!rows.is_empty()).then_some(queue))
}

/// What a partition does to every job.
#[derive(Debug, Default)]
pub(crate) struct Rules {
    pub(crate) time_limit: Option<Duration>,
    /// Whether jobs get whole nodes.
    pub(crate) is_exclusive: bool,
}

pub(crate) async fn rules(commands: &Commands, partition: &str) -> Result<Rules> {
    let args = ["--noheader", "--format=%l|%h", "--partition", partition];
    let listing = commands.run("sinfo", &args).await?;
    let last = listing.lines().next_back();
    let (time, sharing) = last.and_then(|it| it.split_once('|')).unwrap_or_default();
    Ok(Rules {
        time_limit: parse_time(time),
        is_exclusive: sharing.trim() == "EXCLUSIVE",
    })
}

/// From `[[DAYS-]HOURS:]MINUTES:SECONDS`.
pub(crate) fn parse_time(text: &str) -> Option<Duration> {
    let parts = text.trim().rsplit([':', '-']).zip([1, 60, 3_600, 86_400]);
    let seconds = parts.map(|(part, unit)| Some(u64::from(part.parse::<u32>().ok()?) * unit));
    seconds.sum::<Option<u64>>().map(Duration::from_secs)
}

/// One node, as a member of one partition.
struct Row<'a> {
    partition: &'a str,
    availability: &'a str,
    priority: i64,
    node: &'a str,
    /// False for a node that is down or draining.
    is_usable: bool,
    /// CPUs, MiB and GPUs.
    size: [u64; 3],
    used: [u64; 3],
    time_limit: Option<Duration>,
}

impl<'a> Row<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let fields: Vec<&str> = line.split('|').map(str::trim).collect();
        let [
            partition,
            availability,
            priority,
            node,
            cpus,
            mib,
            used_mib,
            gres,
            used_gres,
            time_limit,
        ] = fields[..]
        else {
            return None;
        };
        let cpus: Vec<u64> = cpus
            .split('/')
            .map(str::parse)
            .collect::<Result<_, _>>()
            .ok()?;
        let [allocated, _idle, other, total] = cpus[..] else {
            return None;
        };
        Some(Self {
            partition,
            availability,
            priority: priority.parse().unwrap_or(0),
            node,
            is_usable: other == 0 && total > 0,
            size: [total, mib.trim_end_matches('+').parse().ok()?, gpus(gres)],
            used: [allocated, used_mib.parse().unwrap_or(0), gpus(used_gres)],
            time_limit: parse_time(time_limit),
        })
    }

    /// A node whose memory is taken is busy, however idle its CPUs are.
    fn used_cpus(&self) -> u64 {
        let ([cpus, mib, _], [used, used_mib, _]) = (self.size, self.used);
        let by_memory = used_mib.saturating_mul(cpus).checked_div(mib);
        used.max(by_memory.unwrap_or(0)).min(cpus)
    }

    /// No job can have the GPUs of a node that has nothing else left.
    fn used_gpus(&self) -> u64 {
        let [cpus, _, gpus] = self.size;
        if self.used_cpus() < cpus {
            self.used[2].min(gpus)
        } else {
            gpus
        }
    }
}

/// The GPUs in a list such as `gpu:a100:4(S:0,1),gpu:2,mps:400`.
fn gpus(gres: &str) -> u64 {
    let outside_brackets: String = gres.split(['(', ')']).step_by(2).collect();
    let entries = outside_brackets
        .split(',')
        .filter_map(|entry| entry.strip_prefix("gpu:"));
    let counts = entries.filter_map(|entry| entry.rsplit(':').next()?.parse().ok());
    counts.fold(0, u64::saturating_add)
}

pub(crate) fn queues(listing: &str) -> Vec<JobQueue> {
    let mut partitions = BTreeMap::<_, Vec<Row<'_>>>::new();
    for row in listing.lines().filter_map(Row::parse) {
        partitions.entry(row.partition).or_default().push(row);
    }
    // Partitions of the same nodes share an environment, and so each other's backlog.
    let mut pools = BTreeMap::new();
    let queue = |(name, rows): (&str, Vec<Row<'_>>)| {
        let nodes: BTreeSet<String> = rows.iter().map(|row| row.node.to_owned()).collect();
        let pool = pools.entry(nodes).or_insert_with(|| name.to_owned());
        let mut queue = JobQueue::new(name).with_environment(environment(pool, &rows));
        queue.max_seconds = rows.first().and_then(|row| Some(row.time_limit?.as_secs()));
        match rows.first() {
            Some(row) if row.availability == "up" => queue.with_priority(row.priority),
            Some(row) => queue.disabled(format!("the partition's state is `{}`", row.availability)),
            None => queue,
        }
    };
    partitions.into_iter().map(queue).collect()
}

fn environment(name: &str, rows: &[Row<'_>]) -> Environment {
    let mut shapes = BTreeMap::new();
    let (mut cpus, mut used, mut used_gpus) = (0u64, 0u64, 0u64);
    for row in rows.iter().filter(|row| row.is_usable) {
        *shapes.entry(row.size).or_insert(0) += 1;
        cpus = cpus.saturating_add(row.size[0]);
        used = used.saturating_add(row.used_cpus());
        used_gpus = used_gpus.saturating_add(row.used_gpus());
    }
    let mut environment = Environment::new(name, cpus)
        .with_shared(true)
        .with_used_vcpus(used);
    if shapes.is_empty() {
        return environment.disabled("its nodes are down or drained");
    }
    for ([cpus, mib, gpus], hosts) in shapes {
        let with_gpus = if gpus > 0 {
            format!("-{gpus}gpu")
        } else {
            String::new()
        };
        let shape = InstanceType::new(format!("{cpus}cpu-{mib}mib{with_gpus}"), cpus, mib);
        environment = environment.with_instance_type(shape.with_gpus(gpus).with_hosts(hosts));
    }
    environment.used_gpus = (environment.max_gpus() > 0).then_some(used_gpus);
    environment
}

pub(crate) fn add_backlog(queues: &mut [JobQueue], waiting: &str) {
    for line in waiting.lines() {
        let fields: Vec<&str> = line.splitn(3, '|').collect();
        let [partitions, cpus, reason] = fields[..] else {
            continue;
        };
        if NOT_IN_LINE.iter().any(|start| reason.starts_with(start)) {
            continue;
        }
        let is_named = |queue: &&mut JobQueue| partitions.split(',').any(|name| name == queue.name);
        for queue in queues.iter_mut().filter(is_named) {
            queue.waiting_jobs += 1;
            queue.waiting_vcpus = queue
                .waiting_vcpus
                .saturating_add(cpus.parse().unwrap_or(1));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLUSTER: &str = "\
        gpu|up|5|g1|2/62/0/64|512000|8000|gpu:a100:4(S:0,1),gpu:4,mps:400|gpu:a100:4(IDX:0-3),gpu:(null):3(IDX:4,5,6)|2:00:00
        gpu|up|5|g2|0/0/64/64|512000|0|gpu:8|gpu:0|2:00:00
        spot|down|1|g1|2/62/0/64|512000|8000|gpu:8|gpu:8|infinite
        spot|down|1|g2|0/0/64/64|512000|0|gpu:8|gpu:0|infinite
        old|up|1|c1|0/0/8/8|1000|0|(null)|(null)|infinite";

    #[test]
    fn only_working_nodes_count() {
        let [gpu, old, spot] = &queues(CLUSTER)[..] else {
            panic!()
        };
        let pool = &gpu.environments[0];
        assert_eq!(
            (gpu.priority, gpu.max_seconds, spot.max_seconds),
            (5, Some(7_200), None)
        );
        assert_eq!(
            (pool.max_vcpus, pool.used_vcpus, pool.free_gpus()),
            (64, 2, 1)
        );
        let shape = &pool.instance_types[0];
        assert_eq!((shape.gpus, shape.hosts), (8, Some(1)));
        assert!(!old.environments[0].enabled && !spot.enabled);
        assert_eq!(spot.environments[0].name, pool.name);
    }

    #[test]
    fn time_limits_are_read_in_each_form() {
        let seconds = ["5:00", "2:00:00", "1-00:30:00", "infinite", ""]
            .map(|text| parse_time(text).map(|time| time.as_secs()));
        assert_eq!(seconds, [Some(300), Some(7_200), Some(88_200), None, None]);
    }

    #[test]
    fn held_jobs_are_not_in_the_way() {
        let mut queues = queues(CLUSTER);
        add_backlog(
            &mut queues,
            "gpu,spot|8|Priority\ngpu|4|Resources\ngpu|99|JobHeldUser\n",
        );
        let backlogs = queues
            .iter()
            .map(|queue| (queue.waiting_jobs, queue.waiting_vcpus));
        assert_eq!(backlogs.collect::<Vec<_>>(), [(2, 12), (0, 0), (1, 8)]);
    }
}
