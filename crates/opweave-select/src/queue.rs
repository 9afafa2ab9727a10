//! A queue, its environments and their instance types. The fields are the queue file's keys.

use std::collections::BTreeMap;

use crate::pack;

/// A place where jobs wait for hosts: a Batch job queue, a Slurm partition, the local machine.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(deny_unknown_fields))]
#[cfg_attr(all(test, feature = "serde"), derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct JobQueue {
    /// What patterns are matched against.
    #[cfg_attr(feature = "serde", serde(deserialize_with = "crate::file::name"))]
    pub name: String,
    /// The queue's region. Names are unique only within a region.
    #[cfg_attr(feature = "serde", serde(default))]
    pub region: Option<String>,
    /// The queue's backend, when several are ranked together.
    #[cfg_attr(
        feature = "serde",
        serde(default, skip_serializing_if = "Option::is_none")
    )]
    pub backend: Option<String>,
    /// The longest that a job may run in it.
    #[cfg_attr(
        feature = "serde",
        serde(default, skip_serializing_if = "Option::is_none")
    )]
    pub max_seconds: Option<u64>,
    /// Whether it takes new jobs.
    #[cfg_attr(feature = "serde", serde(default = "crate::file::yes"))]
    pub enabled: bool,
    /// Why it is disabled.
    #[cfg_attr(
        feature = "serde",
        serde(default, skip_serializing_if = "Option::is_none")
    )]
    pub disabled_reason: Option<String>,
    /// Among queues that share an environment, the highest is served first.
    #[cfg_attr(feature = "serde", serde(default))]
    pub priority: i64,
    /// How many jobs wait for hosts.
    #[cfg_attr(feature = "serde", serde(default))]
    pub waiting_jobs: u64,
    /// The vCPUs that the waiting jobs ask for.
    #[cfg_attr(feature = "serde", serde(default))]
    pub waiting_vcpus: u64,
    /// Why the first waiting job cannot start.
    #[cfg_attr(
        feature = "serde",
        serde(default, deserialize_with = "crate::file::reason")
    )]
    pub blocked: Option<String>,
    /// Its pools of hosts, in order of preference.
    #[cfg_attr(feature = "serde", serde(default))]
    pub environments: Vec<Environment>,
}

/// A pool of hosts. A job runs within one environment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(deny_unknown_fields))]
#[cfg_attr(all(test, feature = "serde"), derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Environment {
    /// Queues of one region that list the same name share these hosts.
    pub name: String,
    /// Whether it takes new jobs.
    #[cfg_attr(feature = "serde", serde(default = "crate::file::yes"))]
    pub enabled: bool,
    /// Why it is disabled.
    #[cfg_attr(
        feature = "serde",
        serde(default, skip_serializing_if = "Option::is_none")
    )]
    pub disabled_reason: Option<String>,
    /// Whether it runs jobs of more than one replica.
    #[cfg_attr(feature = "serde", serde(default = "crate::file::yes"))]
    pub multi_node: bool,
    /// Whether replicas share hosts. If not, each takes a whole instance.
    #[cfg_attr(
        feature = "serde",
        serde(default, skip_serializing_if = "std::ops::Not::not")
    )]
    pub shared: bool,
    /// The most vCPUs that it runs at once.
    #[cfg_attr(feature = "serde", serde(default))]
    pub max_vcpus: u64,
    /// The vCPUs in use, by every queue that shares it.
    #[cfg_attr(feature = "serde", serde(default))]
    pub used_vcpus: u64,
    /// The GPUs in use, where they are counted apart from the vCPUs.
    #[cfg_attr(
        feature = "serde",
        serde(default, skip_serializing_if = "Option::is_none")
    )]
    pub used_gpus: Option<u64>,
    /// Its types of host. An empty list means unknown.
    #[cfg_attr(feature = "serde", serde(default))]
    pub instance_types: Vec<InstanceType>,
    /// More types or families, of unknown size.
    #[cfg_attr(
        feature = "serde",
        serde(default, skip_serializing_if = "Vec::is_empty")
    )]
    pub unknown_types: Vec<String>,
}

/// A kind of host.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(deny_unknown_fields))]
#[cfg_attr(all(test, feature = "serde"), derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct InstanceType {
    /// Such as `p4d.24xlarge`.
    pub name: String,
    /// The vCPUs of one host.
    #[cfg_attr(feature = "serde", serde(default))]
    pub vcpus: u64,
    /// The memory that jobs can use on one host.
    #[cfg_attr(feature = "serde", serde(default))]
    pub memory_mib: u64,
    /// The GPUs of one host.
    #[cfg_attr(feature = "serde", serde(default))]
    pub gpus: u64,
    /// Other devices of one host, such as `neuron` and `efa`.
    #[cfg_attr(
        feature = "serde",
        serde(default, skip_serializing_if = "BTreeMap::is_empty")
    )]
    pub devices: BTreeMap<String, u64>,
    /// How many such hosts a shared environment has. By default, as many as its `max_vcpus` allows.
    #[cfg_attr(
        feature = "serde",
        serde(default, skip_serializing_if = "Option::is_none")
    )]
    pub hosts: Option<u64>,
}

impl JobQueue {
    /// An enabled, empty queue with no environments yet.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            region: None,
            backend: None,
            max_seconds: None,
            enabled: true,
            disabled_reason: None,
            priority: 0,
            waiting_jobs: 0,
            waiting_vcpus: 0,
            blocked: None,
            environments: Vec::new(),
        }
    }

    /// Sets the region.
    #[must_use]
    pub fn with_region(mut self, region: impl Into<String>) -> Self {
        self.region = Some(region.into());
        self
    }

    /// Sets the longest that a job may run in it.
    #[must_use]
    pub fn with_max_seconds(mut self, seconds: u64) -> Self {
        self.max_seconds = Some(seconds);
        self
    }

    /// What tells it from every other queue.
    pub(crate) fn identity(&self) -> (&str, Option<&str>, Option<&str>) {
        (&self.name, self.region.as_deref(), self.backend.as_deref())
    }

    /// Sets the priority.
    #[must_use]
    pub fn with_priority(mut self, priority: i64) -> Self {
        self.priority = priority;
        self
    }

    /// Sets the backlog.
    #[must_use]
    pub fn with_waiting(mut self, jobs: u64, vcpus: u64) -> Self {
        (self.waiting_jobs, self.waiting_vcpus) = (jobs, vcpus);
        self
    }

    /// Says why the first waiting job cannot be placed.
    #[must_use]
    pub fn with_blocked(mut self, reason: impl Into<String>) -> Self {
        self.blocked = Some(reason.into());
        self
    }

    /// Adds an environment, after those that it has.
    #[must_use]
    pub fn with_environment(mut self, environment: Environment) -> Self {
        self.environments.push(environment);
        self
    }

    /// Marks it as taking no jobs. `reason` is a clause, such as "it is being drained".
    #[must_use]
    pub fn disabled(mut self, reason: impl Into<String>) -> Self {
        (self.enabled, self.disabled_reason) = (false, Some(reason.into()));
        self
    }

    /// (used + waiting vCPUs) ÷ max vCPUs over its environments, and infinite if it has no vCPUs.
    /// An environment that has used a greater share of its GPUs counts with that share.
    pub fn utilization(&self) -> f64 {
        let sum = |of: fn(&Environment) -> u64| -> f64 {
            self.environments.iter().map(|e| of(e) as f64).sum()
        };
        let most = sum(|e| e.max_vcpus);
        if most > 0.0 {
            (sum(Environment::taken_vcpus) + self.waiting_vcpus as f64) / most
        } else {
            f64::INFINITY
        }
    }
}

impl Environment {
    /// An enabled, idle environment that runs multi-node jobs, one replica to an instance.
    pub fn new(name: impl Into<String>, max_vcpus: u64) -> Self {
        Self {
            name: name.into(),
            enabled: true,
            disabled_reason: None,
            multi_node: true,
            shared: false,
            max_vcpus,
            used_vcpus: 0,
            used_gpus: None,
            instance_types: Vec::new(),
            unknown_types: Vec::new(),
        }
    }

    /// Sets the vCPUs in use.
    #[must_use]
    pub fn with_used_vcpus(mut self, used_vcpus: u64) -> Self {
        self.used_vcpus = used_vcpus;
        self
    }

    /// Sets the GPUs in use.
    #[must_use]
    pub fn with_used_gpus(mut self, used_gpus: u64) -> Self {
        self.used_gpus = Some(used_gpus);
        self
    }

    /// Sets whether it runs jobs of more than one replica.
    #[must_use]
    pub fn with_multi_node(mut self, multi_node: bool) -> Self {
        self.multi_node = multi_node;
        self
    }

    /// Sets whether replicas share hosts.
    #[must_use]
    pub fn with_shared(mut self, shared: bool) -> Self {
        self.shared = shared;
        self
    }

    /// Adds a kind of host.
    #[must_use]
    pub fn with_instance_type(mut self, instance_type: InstanceType) -> Self {
        self.instance_types.push(instance_type);
        self
    }

    /// Marks it as taking no jobs. `reason` is a clause, such as "its nodes are down".
    #[must_use]
    pub fn disabled(mut self, reason: impl Into<String>) -> Self {
        (self.enabled, self.disabled_reason) = (false, Some(reason.into()));
        self
    }

    /// The vCPUs not in use.
    pub fn free_vcpus(&self) -> u64 {
        self.max_vcpus.saturating_sub(self.used_vcpus)
    }

    /// The most GPUs that it runs at once.
    pub fn max_gpus(&self) -> u64 {
        let gpus =
            |host: &InstanceType| pack::host_count(host, self.max_vcpus).saturating_mul(host.gpus);
        let types = || self.instance_types.iter();
        let counted = types().filter(|host| host.hosts.is_some()).map(gpus);
        (types().map(gpus)).fold(counted.fold(0, u64::saturating_add), u64::max)
    }

    /// The GPUs not in use. Where they are not counted, those of the hosts that its free vCPUs allow.
    pub fn free_gpus(&self) -> u64 {
        let gpus =
            |host: &InstanceType| (self.free_vcpus() / host.vcpus.max(1)).saturating_mul(host.gpus);
        match self.used_gpus {
            Some(used) => self.max_gpus().saturating_sub(used),
            None => (self.instance_types.iter().map(gpus).max().unwrap_or(0)).min(self.max_gpus()),
        }
    }

    /// The share of it whose GPUs are in use, in vCPUs, where they are counted.
    pub(crate) fn vcpus_of_used_gpus(&self) -> Option<u64> {
        let all = self.max_gpus();
        let share =
            pack::times(self.used_gpus?.min(all), self.max_vcpus).checked_div(all.into())?;
        share.try_into().ok()
    }

    fn taken_vcpus(&self) -> u64 {
        self.used_vcpus.max(self.vcpus_of_used_gpus().unwrap_or(0))
    }

    /// The free vCPUs ÷ the vCPUs of its smallest instance type, and 0 if its types are unknown.
    /// A host whose GPUs are in use is not free.
    pub fn free_hosts(&self) -> f64 {
        let smallest = self.instance_types.iter().map(|t| t.vcpus.max(1)).min();
        let free = self.max_vcpus.saturating_sub(self.taken_vcpus());
        smallest.map_or(0.0, |vcpus| free as f64 / vcpus as f64)
    }
}

impl InstanceType {
    /// A host without GPUs or other devices.
    pub fn new(name: impl Into<String>, vcpus: u64, memory_mib: u64) -> Self {
        Self {
            name: name.into(),
            vcpus,
            memory_mib,
            gpus: 0,
            devices: BTreeMap::new(),
            hosts: None,
        }
    }

    /// Sets the GPUs of one host.
    #[must_use]
    pub fn with_gpus(mut self, gpus: u64) -> Self {
        self.gpus = gpus;
        self
    }

    /// Sets how many of a device one host has.
    #[must_use]
    pub fn with_device(mut self, name: impl Into<String>, count: u64) -> Self {
        self.devices.insert(name.into(), count);
        self
    }

    /// Sets how many such hosts a shared environment has.
    #[must_use]
    pub fn with_hosts(mut self, hosts: u64) -> Self {
        self.hosts = Some(hosts);
        self
    }
}
