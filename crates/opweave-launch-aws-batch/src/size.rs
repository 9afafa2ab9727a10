//! The vCPUs and memory to ask for. Batch insists on both, and a job may give neither.
//!
//! What a job leaves out is in proportion to the rest: 4 of an instance's 8 GPUs bring half of its
//! vCPUs, and 7/8 of half its memory. Where the instance types are unknown, it is 1 vCPU and 2 GiB.

use opweave_backend::{Error, ErrorKind, Result};
use opweave_job::{Resources, Size};
use opweave_select::InstanceType;

/// For a job that asks for no memory, on hosts of unknown size.
const BLIND_MEMORY_MIB: u64 = 2048;
const LEAST_MEMORY_MIB: u64 = 4;
/// A host's usable memory is an estimate, and a request above the true figure would wait for ever.
/// So memory that nobody asked for stays this far below it.
const MEMORY_MARGIN: f64 = 0.875;

/// Fargate's sizes: vCPUs, then the least memory, the most, and the step, in MiB.
const FARGATE: [(f64, u64, u64, u64); 10] = [
    (0.25, 512, 512, 512),
    (0.25, 1024, 2048, 1024),
    (0.5, 1024, 4096, 1024),
    (1.0, 2048, 8192, 1024),
    (2.0, 4096, 16_384, 1024),
    (4.0, 8192, 30_720, 1024),
    (8.0, 16_384, 61_440, 4096),
    (16.0, 32_768, 122_880, 8192),
    (32.0, 61_440, 122_880, 61_440),
    (32.0, 249_856, 249_856, 1),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Reserved {
    pub(crate) vcpus: f64,
    pub(crate) memory_mib: u64,
}

/// What the job leaves out is in proportion to what it asks for: half of `host`'s GPUs come with
/// half of its vCPUs and memory. A replica that has the host to itself gets all of it.
pub(crate) fn on_ec2(asked: &Resources, host: Option<&InstanceType>, whole: bool) -> Reserved {
    // Batch does not count Neuron devices, so taking all the vCPUs keeps other jobs from them.
    let alone_on = host.filter(|_| has_neuron(asked));
    let cpus = alone_on.map(|host| host.vcpus as f64).or(asked.cpus);
    let memory = asked.memory.map(Size::mib);
    let default = host.map(|host| {
        let of = |part: f64, all: u64| part / all.max(1) as f64;
        let devices = asked
            .devices
            .iter()
            .map(|(name, &count)| of(count.into(), host.devices.get(name).copied().unwrap_or(0)));
        let shares = [
            of(cpus.unwrap_or(1.0).ceil(), host.vcpus),
            of(memory.unwrap_or(0) as f64, host.memory_mib),
            of(asked.gpus.into(), host.gpus),
            f64::from(u8::from(whole)),
        ];
        let share = devices.chain(shares).fold(0.0, f64::max).min(1.0);
        let memory = share * host.memory_mib as f64 * MEMORY_MARGIN;
        ((share * host.vcpus as f64).floor(), memory as u64)
    });
    let (vcpus, memory_mib) = default.unwrap_or((1.0, BLIND_MEMORY_MIB));
    Reserved {
        vcpus: cpus.unwrap_or(vcpus).ceil().max(1.0),
        memory_mib: memory.unwrap_or(memory_mib).max(LEAST_MEMORY_MIB),
    }
}

pub(crate) fn has_neuron(asked: &Resources) -> bool {
    asked.devices.get("neuron").is_some_and(|&count| count > 0)
}

/// The smallest of Fargate's fixed sizes that is large enough, by default one vCPU.
pub(crate) fn on_fargate(asked: &Resources) -> Result<Reserved> {
    let (cpus, memory) = (asked.cpus.unwrap_or(1.0), asked.memory.map_or(0, Size::mib));
    let large_enough = FARGATE
        .iter()
        .find(|size| size.0 >= cpus && size.2 >= memory);
    let size = large_enough.map(|&(vcpus, least, _, step)| Reserved {
        vcpus,
        memory_mib: memory.next_multiple_of(step).max(least),
    });
    size.ok_or_else(|| {
        Error::new(
            ErrorKind::NoQueue,
            "Fargate has no size as large as the job",
        )
    })
}

/// The largest task that a Fargate environment with this limit can run.
pub(crate) fn fargate_host(max_vcpus: u64) -> InstanceType {
    let allowed = FARGATE.iter().rfind(|size| size.0 <= max_vcpus as f64);
    let (vcpus, memory_mib) = allowed.map_or((0, 0), |size| (size.0 as u64, size.2));
    InstanceType::new("fargate", vcpus, memory_mib)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn asked(cpus: Option<f64>, memory_mib: Option<u64>, gpus: u32) -> Resources {
        let mut asked = Resources::default();
        (asked.cpus, asked.memory, asked.gpus) = (cpus, memory_mib.map(Size::from_mib), gpus);
        asked
    }

    #[test]
    fn what_is_left_out_is_in_proportion() {
        let host = InstanceType::new("host", 96, 9600).with_gpus(8);
        let size = |asked, host, whole| {
            let reserved = on_ec2(&asked, host, whole);
            (reserved.vcpus, reserved.memory_mib)
        };
        assert_eq!(size(asked(None, None, 4), Some(&host), false), (48.0, 4200));
        assert_eq!(size(asked(None, None, 0), Some(&host), false), (1.0, 87));
        assert_eq!(size(asked(None, None, 1), Some(&host), true), (96.0, 8400));
        assert_eq!(
            size(asked(Some(1.5), Some(1), 8), Some(&host), true),
            (2.0, 4)
        );
        assert_eq!(size(asked(None, None, 8), None, true), (1.0, 2048));
    }

    #[test]
    fn fargate_rounds_up_to_a_size_that_exists() {
        let size = |cpus, memory| {
            let reserved = on_fargate(&asked(Some(cpus), Some(memory), 0)).ok()?;
            Some((reserved.vcpus, reserved.memory_mib))
        };
        assert_eq!(size(0.1, 1), Some((0.25, 512)));
        assert_eq!(size(0.25, 1500), Some((0.25, 2048)));
        assert_eq!(size(1.0, 9000), Some((2.0, 9216)));
        assert_eq!(size(5.0, 17_000), Some((8.0, 20_480)));
        assert_eq!(size(17.0, 70_000), Some((32.0, 122_880)));
        assert_eq!(size(1.0, 130_000), Some((32.0, 249_856)));
        assert_eq!(size(33.0, 1), None);
    }
}
