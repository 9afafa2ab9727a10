//! One role as a container.

use opweave_job::{JobSpec, Mount, Role};
use opweave_launch::Result;

use super::wire::{
    Container, Device, Efs, Host, Linux, MountPoint, Network, Requirement, Secret, Volume,
};
use crate::options::{Options, Ulimit};
use crate::place::Site;
use crate::{command, size};

/// Each kind of device, and the path of its files less their number.
pub(crate) const DEVICES: [(&str, &str); 2] =
    [("neuron", "/dev/neuron"), ("efa", "/dev/infiniband/uverbs")];

/// What a mount's `source` stands for.
pub(crate) enum Storage<'a> {
    /// `/path`.
    Host(&'a str),
    /// `fs-0123` or `fs-0123:/path`.
    Efs { id: &'a str, root: Option<&'a str> },
}

impl<'a> Storage<'a> {
    pub(crate) fn of(mount: &'a Mount, options: &'a Options) -> Self {
        let source = options.volumes.get(&mount.source).unwrap_or(&mount.source);
        match source.split_once(':') {
            _ if source.starts_with('/') => Self::Host(source),
            Some((id, root)) => Self::Efs {
                id,
                root: Some(root),
            },
            None => Self::Efs {
                id: source,
                root: None,
            },
        }
    }
}

/// Each node of a multi-node job has an instance to itself, and naming a type asks for one.
pub(crate) fn takes_whole_hosts(job: &JobSpec) -> bool {
    job.world_size() > 1
        || job
            .roles
            .iter()
            .any(|r| r.resources.instance_type.is_some())
}

/// Everything but the environment.
pub(super) fn container(
    job: &JobSpec,
    role: &Role,
    options: &Options,
    site: &Site,
) -> Result<Container> {
    let (multi_node, fargate) = (job.world_size() > 1, site.fargate == Some(true));
    let reserved = match fargate {
        true => size::on_fargate(&role.resources)?,
        false => size::on_ec2(&role.resources, site.host.as_ref(), takes_whole_hosts(job)),
    };
    let requirements = [
        ("VCPU", reserved.vcpus.to_string()),
        ("MEMORY", reserved.memory_mib.to_string()),
        ("GPU", role.resources.gpus.to_string()),
    ];
    let requirements = requirements.into_iter().filter(|(_, value)| value != "0");
    // Docker's 64 MB is too little for PyTorch's data loaders. Only what is used counts as memory.
    let shared_mib = options
        .shared_memory
        .map_or(reserved.memory_mib, |size| size.mib());
    let secrets = options.secrets.iter().map(|(name, arn)| Secret {
        name: name.clone(),
        value_from: arn.clone(),
    });
    let mounts = role.mounts.iter().enumerate();
    let (volumes, mount_points) = mounts.map(|(i, mount)| storage(i, mount, options)).unzip();
    Ok(Container {
        image: role.image.clone().unwrap_or_default(),
        command: command::wrapper(multi_node),
        environment: Vec::new(),
        resource_requirements: requirements
            .map(|(r#type, value)| Requirement { r#type, value })
            .collect(),
        instance_type: instance_type(job, site).filter(|_| multi_node),
        job_role_arn: options.job_role_arn.clone(),
        execution_role_arn: options.execution_role_arn.clone(),
        privileged: options.privileged.then_some(true),
        ulimits: ulimits(role, options),
        secrets: secrets.collect(),
        volumes,
        mount_points,
        linux_parameters: Linux {
            // As process 1, a program without a handler of its own would ignore SIGTERM.
            init_process_enabled: true,
            shared_memory_size: (!fargate).then(|| shared_mib.try_into().unwrap_or(i32::MAX)),
            devices: devices(role),
        },
        network_configuration: (fargate && options.assign_public_ip).then_some(Network {
            assign_public_ip: "ENABLED",
        }),
    })
}

/// The one that was asked for. Batch does not count devices, so a job with some names a type too.
fn instance_type(job: &JobSpec, site: &Site) -> Option<String> {
    let mut resources = job.roles.iter().map(|role| &role.resources);
    let asked = resources.clone().find_map(|r| r.instance_type.clone());
    let has_devices = resources.any(|r| r.devices.values().any(|&count| count > 0));
    asked.or_else(|| Some(site.host.as_ref().filter(|_| has_devices)?.name.clone()))
}

fn devices(role: &Role) -> Vec<Device> {
    let paths = DEVICES.iter().flat_map(|(kind, stem)| {
        let count = role.resources.devices.get(*kind).copied().unwrap_or(0);
        (0..count).map(move |number| format!("{stem}{number}"))
    });
    let device = |path: String| Device {
        host_path: path.clone(),
        container_path: path,
        permissions: ["READ", "WRITE", "MKNOD"],
    };
    paths.map(device).collect()
}

/// EFA pins the memory that it sends from, so it needs `memlock` lifted.
fn ulimits(role: &Role, options: &Options) -> Vec<Ulimit> {
    let mut ulimits = options.ulimits.clone();
    let has_efa = role.resources.devices.get("efa").is_some_and(|&n| n > 0);
    if has_efa && ulimits.iter().all(|limit| limit.name != "memlock") {
        ulimits.push(Ulimit {
            name: "memlock".to_owned(),
            soft_limit: -1,
            hard_limit: -1,
        });
    }
    ulimits
}

fn storage(index: usize, mount: &Mount, options: &Options) -> (Volume, MountPoint) {
    let mut volume = Volume {
        name: format!("mount-{index}"),
        host: None,
        efs_volume_configuration: None,
    };
    match Storage::of(mount, options) {
        Storage::Host(path) => {
            let source_path = path.to_owned();
            volume.host = Some(Host { source_path });
        }
        Storage::Efs { id, root } => {
            volume.efs_volume_configuration = Some(Efs {
                file_system_id: id.to_owned(),
                root_directory: root.map(str::to_owned),
                transit_encryption: "ENABLED",
            });
        }
    }
    let point = MountPoint {
        source_volume: volume.name.clone(),
        container_path: mount.target.clone(),
        read_only: mount.read_only,
    };
    (volume, point)
}
