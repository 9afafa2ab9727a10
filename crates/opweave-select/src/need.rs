//! What a job asks of a queue.

use std::collections::{BTreeMap, BTreeSet};

use crate::InstanceType;

/// How many replicas a job has, and what each one needs. What is not asked for counts as 0.
///
/// ```
/// use opweave_select::Need;
///
/// let trainers = Need::new(4).with_gpus(8).with_device("efa", 4);
/// let job = trainers.and(Need::new(1).with_cpus(0.5));
/// assert_eq!(job.replicas(), 5);
/// let host = job.smallest_host();
/// assert_eq!((host.gpus, host.vcpus, host.devices["efa"]), (8, 1, 4));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Need {
    pub(crate) roles: Vec<Role>,
    /// How long it may run.
    pub(crate) seconds: u64,
}

/// Replicas that all need the same.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Role {
    pub(crate) replicas: u64,
    /// Only amounts above 0.
    pub(crate) amounts: BTreeMap<Resource, u64>,
    pub(crate) instance_type: Option<String>,
}

/// Scarcest first, which is the order in which a shortage is reported.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Resource {
    Gpus,
    Device(String),
    /// Thousandths, so that ten replicas of 0.1 CPUs add up to exactly one.
    MilliCpus,
    MemoryMib,
}

impl Need {
    /// `replicas` replicas, and at least one, that ask for nothing yet.
    pub fn new(replicas: u64) -> Self {
        let role = Role {
            replicas: replicas.max(1),
            ..Role::default()
        };
        Self {
            roles: vec![role],
            seconds: 0,
        }
    }

    /// Sets each replica's CPUs, to the nearest thousandth.
    #[must_use]
    pub fn with_cpus(self, cpus: f64) -> Self {
        self.with(Resource::MilliCpus, (cpus * 1000.0).round() as u64)
    }

    /// Sets each replica's memory.
    #[must_use]
    pub fn with_memory_mib(self, memory_mib: u64) -> Self {
        self.with(Resource::MemoryMib, memory_mib)
    }

    /// Sets each replica's GPUs.
    #[must_use]
    pub fn with_gpus(self, gpus: u64) -> Self {
        self.with(Resource::Gpus, gpus)
    }

    /// Sets how many of a device, such as `neuron` or `efa`, each replica needs.
    #[must_use]
    pub fn with_device(self, name: impl Into<String>, count: u64) -> Self {
        self.with(Resource::Device(name.into()), count)
    }

    /// Allows only queues in which a job may run for so long.
    #[must_use]
    pub fn with_seconds(mut self, seconds: u64) -> Self {
        self.seconds = seconds;
        self
    }

    /// Allows only hosts of this instance type.
    #[must_use]
    pub fn with_instance_type(mut self, name: impl Into<String>) -> Self {
        let name = name.into();
        for role in &mut self.roles {
            role.instance_type = Some(name.clone());
        }
        self
    }

    /// A job made of both sets of replicas. Where each replica takes a whole instance, one
    /// instance type has to suit them all.
    #[must_use]
    pub fn and(mut self, other: Need) -> Self {
        self.roles.extend(other.roles);
        self.seconds = self.seconds.max(other.seconds);
        self
    }

    /// The number of replicas in all.
    pub fn replicas(&self) -> u64 {
        let counts = self.roles.iter().map(|role| role.replicas);
        counts.fold(0, u64::saturating_add)
    }

    /// The instance types that its replicas ask for.
    pub fn instance_types(&self) -> BTreeSet<&str> {
        let names = self.roles.iter().map(|role| role.instance_type.as_deref());
        names.flatten().collect()
    }

    /// The smallest host, without a name, that is large enough for any one of its replicas.
    pub fn smallest_host(&self) -> InstanceType {
        let mut host = InstanceType::new("", 0, 0);
        for (resource, &amount) in self.roles.iter().flat_map(|role| &role.amounts) {
            let (size, amount) = match resource {
                Resource::Gpus => (&mut host.gpus, amount),
                Resource::Device(name) => (host.devices.entry(name.clone()).or_default(), amount),
                Resource::MilliCpus => (&mut host.vcpus, amount.div_ceil(1000)),
                Resource::MemoryMib => (&mut host.memory_mib, amount),
            };
            *size = amount.max(*size);
        }
        host
    }

    fn with(mut self, resource: Resource, amount: u64) -> Self {
        for role in &mut self.roles {
            match amount {
                0 => role.amounts.remove(&resource),
                _ => role.amounts.insert(resource.clone(), amount),
            };
        }
        self
    }
}

/// One replica that asks for nothing.
impl Default for Need {
    fn default() -> Self {
        Self::new(1)
    }
}

impl Role {
    pub(crate) fn allows(&self, host: &InstanceType) -> bool {
        let name = self.instance_type.as_ref();
        name.is_none_or(|name| *name == host.name)
    }

    /// Whether one replica fits on an empty `host`.
    pub(crate) fn fits(&self, host: &InstanceType) -> bool {
        let mut amounts = self.amounts.iter();
        self.allows(host) && amounts.all(|(resource, &amount)| amount <= resource.on(host))
    }
}

impl Resource {
    /// How much of this `host` has.
    pub(crate) fn on(&self, host: &InstanceType) -> u64 {
        match self {
            Self::Gpus => host.gpus,
            Self::Device(name) => host.devices.get(name).copied().unwrap_or(0),
            Self::MilliCpus => host.vcpus.saturating_mul(1000),
            Self::MemoryMib => host.memory_mib,
        }
    }
}
