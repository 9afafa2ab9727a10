//! What the engine is asked to create. Secrets, the ids of GPUs and what depends on the image are
//! added at launch.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use bollard::models::{
    ContainerCreateBody, DeviceMapping, DeviceRequest, HostConfig, HostConfigLogConfig, Mount,
    MountType, NetworkCreateRequest,
};
use opweave_backend::support::resolve;
use opweave_backend::{
    Attempt, CODE_VAR, CONTAINER_CODE, Env, Error, MASTER_PORT, OPWEAVE_PORT, RESULT_FILE_VAR,
    Result, meeting_env, workdir_in,
};
use opweave_job::{Replica, Size};
use serde::{Deserialize, Serialize};

use crate::options::{self, Options};
use crate::startup::Startup;
use crate::{container, podman, result_file};

/// What is looked up about the engine before a request is made.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Details {
    pub(crate) memory_bytes: Option<u64>,
    pub(crate) is_podman: bool,
}

/// The size of /dev/shm where neither the replica's nor the host's memory is known.
const FALLBACK_SHM: Size = Size::from_mib(8 << 10);

/// The engine's default driver replaces bytes that are not UTF-8, and `local` by default throws
/// away all but the last 100 MB.
const LOG_DRIVER: &str = "local";
const LOG_OPTIONS: [(&str, &str); 3] = [
    ("max-size", "1000t"),
    ("max-file", "1"),
    ("compress", "false"),
];

/// The network to make, unless the job names one.
pub(crate) fn network(attempt: &Attempt, options: &Options) -> Option<NetworkCreateRequest> {
    options.network.is_none().then(|| NetworkCreateRequest {
        name: container::network_name(attempt.name()),
        labels: Some(container::labels(attempt)),
        ..Default::default()
    })
}

pub(crate) fn container(
    attempt: &Attempt,
    options: &Options,
    replica: &Replica<'_>,
    startup: Startup<'_>,
    secrets: Env,
    gpus: Vec<String>,
) -> Result<ContainerCreateBody> {
    let role = replica.role;
    let mut env = environment(attempt, options, replica);
    let command = startup.command(attempt, replica, &mut env);
    env.extend(secrets);
    let mut labels = container::labels(attempt);
    labels.insert(container::RANK.to_owned(), replica.rank.to_string());
    labels.insert(
        container::WORKERS.to_owned(),
        role.worker_count().to_string(),
    );
    let has_own_name = !options.has_built_in_network();
    Ok(ContainerCreateBody {
        image: role.image.clone(),
        // As an entry point, the command replaces both the image's and its default arguments.
        entrypoint: Some(command),
        working_dir: match attempt.code() {
            Some(_) => Some(
                workdir_in(CONTAINER_CODE.as_ref(), role)
                    .display()
                    .to_string(),
            ),
            None => role.workdir.clone(),
        },
        user: options.user.clone(),
        hostname: has_own_name.then(|| container::name(attempt.name(), replica.rank)),
        env: Some(env.iter().map(|(k, v)| format!("{k}={v}")).collect()),
        labels: Some(labels),
        host_config: Some(host_config(attempt, options, replica, gpus)?),
        ..Default::default()
    })
}

fn environment(attempt: &Attempt, options: &Options, replica: &Replica<'_>) -> Env {
    let rank_0 = if options.has_built_in_network() {
        "127.0.0.1".to_owned()
    } else {
        container::name(attempt.name(), 0)
    };
    let mut env = meeting_env(&rank_0, MASTER_PORT, OPWEAVE_PORT);
    env.insert(RESULT_FILE_VAR.to_owned(), result_file::PATH.to_owned());
    env.extend((attempt.code()).map(|_| (CODE_VAR.to_owned(), CONTAINER_CODE.to_owned())));
    env.extend(attempt.service_env(|it| container::name(attempt.name(), it.rank)));
    env.extend(attempt.rank_env(replica));
    env
}

fn host_config(
    attempt: &Attempt,
    options: &Options,
    replica: &Replica<'_>,
    gpus: Vec<String>,
) -> Result<HostConfig> {
    let resources = &replica.role.resources;
    let bytes = |size: Size| i64::try_from(size.bytes()).unwrap_or(i64::MAX);
    let details: Details = attempt.details().unwrap_or_default();
    let half_of_host = || Some(Size::from_bytes(details.memory_bytes? / 2));
    let shm = options.shm_size.or(resources.memory).or_else(half_of_host);
    let own_network = || container::network_name(attempt.name());
    let mounts = replica
        .role
        .mounts
        .iter()
        .map(|one| mount(one, attempt.origin()));
    let devices = options.devices.iter().map(|path| DeviceMapping {
        path_on_host: Some(path.clone()),
        path_in_container: Some(path.clone()),
        cgroup_permissions: Some("rwm".to_owned()),
    });
    let gpus = (!gpus.is_empty()).then(|| DeviceRequest {
        device_ids: Some(gpus),
        capabilities: Some(vec![vec!["gpu".to_owned()]]),
        ..Default::default()
    });
    let log_options = LOG_OPTIONS.map(|(key, value)| (key.to_owned(), value.to_owned()));
    let mut config = HostConfig {
        // As process 1, the worker would ignore every signal that it has no handler for.
        init: Some(true),
        network_mode: Some(options.network.clone().unwrap_or_else(own_network)),
        nano_cpus: resources.cpus.map(|cpus| (cpus * 1e9).round() as i64),
        memory: resources.memory.map(bytes),
        // This counts memory and swap together, so there is no swap.
        memory_swap: resources.memory.map(bytes),
        shm_size: Some(bytes(shm.unwrap_or(FALLBACK_SHM))),
        mounts: any(mounts.collect::<Result<Vec<_>>>()?),
        devices: any(devices),
        device_requests: any(gpus),
        ulimits: any(options.ulimits.iter().map(|limit| limit.0.clone())),
        privileged: options.privileged.then_some(true),
        log_config: Some(HostConfigLogConfig {
            typ: Some(LOG_DRIVER.to_owned()),
            config: Some(HashMap::from(log_options)),
        }),
        ..Default::default()
    };
    if details.is_podman {
        podman::adapt(&mut config);
    }
    Ok(config)
}

fn any<T>(items: impl IntoIterator<Item = T>) -> Option<Vec<T>> {
    Some(Vec::from_iter(items)).filter(|items| !items.is_empty())
}

pub(crate) fn mount(mount: &opweave_job::Mount, origin: &Path) -> Result<Mount> {
    let (kind, source) = if options::is_name(&mount.source) {
        (MountType::VOLUME, mount.source.clone())
    } else {
        (MountType::BIND, absolute(&mount.source, origin)?)
    };
    Ok(Mount {
        typ: Some(kind),
        source: Some(source),
        target: Some(mount.target.clone()),
        read_only: Some(mount.read_only),
        ..Default::default()
    })
}

fn absolute(source: &str, origin: &Path) -> Result<String> {
    let path: PathBuf = resolve(Path::new(source), origin).components().collect();
    path.into_os_string().into_string().map_err(|path| {
        Error::invalid(format_args!(
            "Docker cannot mount {path:?}, which is not UTF-8"
        ))
    })
}

/// The requests as JSON, for a dry run.
pub(crate) fn render(attempt: &Attempt) -> Result<String> {
    let options = Options::of(&attempt.job().settings)?;
    let (mut containers, image_env) = (Vec::new(), Env::new());
    for replica in attempt.job().replicas() {
        let gpus = vec!["(chosen at launch)".to_owned(); replica.role.resources.gpus as usize];
        let startup = Startup::of(replica.role, &image_env);
        containers.push(serde_json::json!({
            "name": container::name(attempt.name(), replica.rank),
            "create": container(attempt, &options, &replica, startup, Env::new(), gpus)?,
        }));
    }
    let mut requests = serde_json::json!({
        "network": network(attempt, &options),
        "containers": containers,
    });
    requests.sort_all_objects();
    Ok(format!("{requests:#}\n"))
}
