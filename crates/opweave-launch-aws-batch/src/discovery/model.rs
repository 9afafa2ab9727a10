//! Turns Batch's descriptions into the selectors' queues, as yet without their load.

use std::collections::{BTreeMap, BTreeSet};

use aws_sdk_batch::types::{
    CeState, CeStatus, ComputeEnvironmentDetail, CrType, JobQueueDetail, JobQueueType, JqState,
    JqStatus, OrchestrationType,
};
use opweave_select::{Environment, JobQueue};

use crate::api::{Answer, Api, name_in};
use crate::options::Options;
use crate::{instance_types, size};

/// Compute environments by name. One that is missing could not be described.
#[derive(Default)]
pub(crate) struct Environments(BTreeMap<String, ComputeEnvironmentDetail>);

impl Environments {
    /// Those that serve any of `queues`.
    pub(crate) async fn describe(api: &Api, queues: &[&JobQueueDetail]) -> Answer<Self> {
        let names: BTreeSet<_> = queues.iter().flat_map(|q| environment_names(q)).collect();
        let names: Vec<_> = names.into_iter().map(str::to_owned).collect();
        let found = api.describe_environments(&names).await?.into_iter();
        let by_name = found.filter_map(|e| Some((e.compute_environment_name.clone()?, e)));
        Ok(Self(by_name.collect()))
    }

    pub(crate) fn max_vcpus(&self, name: &str) -> u64 {
        let most = |detail: &ComputeEnvironmentDetail| {
            let managed = detail.compute_resources().and_then(|r| r.maxv_cpus());
            managed.or(detail.unmanagedv_cpus())
        };
        count(self.0.get(name).and_then(most))
    }

    /// The size that Batch is scaling it to, idle hosts included.
    pub(crate) fn desired_vcpus(&self, name: &str) -> u64 {
        let resources = self.0.get(name).and_then(|e| e.compute_resources());
        count(resources.and_then(|resources| resources.desiredv_cpus()))
    }

    /// Whether `queue` runs on Fargate, if that can be told.
    pub(crate) fn is_fargate(&self, queue: &JobQueueDetail) -> Option<bool> {
        let mut described = environment_names(queue).into_iter();
        let first = described.find_map(|name| self.0.get(name)).map(is_fargate);
        first.or(queue
            .job_queue_type()
            .map(|t| *t == JobQueueType::EcsFargate))
    }
}

/// In the order in which Batch tries them.
pub(crate) fn environment_names(queue: &JobQueueDetail) -> Vec<&str> {
    let mut orders: Vec<_> = queue.compute_environment_order().iter().collect();
    orders.sort_by_key(|order| order.order());
    let arns = orders.into_iter().filter_map(|o| o.compute_environment());
    arns.map(name_in).collect()
}

pub(crate) fn queue(
    region: &str,
    detail: &JobQueueDetail,
    environments: &Environments,
    options: &Options,
) -> JobQueue {
    let mut queue = JobQueue::new(detail.job_queue_name().unwrap_or_default())
        .with_region(region)
        .with_priority(detail.priority().unwrap_or(0).into());
    for name in environment_names(detail) {
        let blank = Environment::new(name, environments.max_vcpus(name));
        queue = queue.with_environment(match environments.0.get(name) {
            Some(detail) => environment(blank, detail, options),
            None => blank,
        });
    }
    let reason = match (detail.job_queue_type(), detail.status()) {
        (Some(kind), _) if !matches!(kind, JobQueueType::Ecs | JobQueueType::EcsFargate) => {
            format!("its type is {kind}, and opweave submits to ECS and Fargate queues")
        }
        _ if detail.state() == Some(&JqState::Disabled) => "the queue is disabled".to_owned(),
        (_, None | Some(JqStatus::Valid | JqStatus::Updating)) => return queue,
        (_, Some(status)) => unhealthy("queue", status.as_str(), detail.status_reason()),
    };
    queue.disabled(reason)
}

fn environment(
    mut environment: Environment,
    detail: &ComputeEnvironmentDetail,
    options: &Options,
) -> Environment {
    let resources = detail.compute_resources();
    let kind = resources.and_then(|resources| resources.r#type());
    // Not Spot, Fargate or an unmanaged environment.
    environment.multi_node = kind == Some(&CrType::Ec2);
    if is_fargate(detail) {
        environment.shared = true;
        environment.instance_types = vec![size::fargate_host(environment.max_vcpus)];
    } else if let Some(resources) = resources {
        (environment.instance_types, environment.unknown_types) =
            instance_types::resolve(resources.instance_types(), &options.instance_types);
    }
    let reason = match detail.status() {
        _ if detail.container_orchestration_type() == Some(&OrchestrationType::Eks) => {
            "it runs on EKS, which `--on kubernetes` reaches directly".to_owned()
        }
        _ if kind == Some(&CrType::EcsManagedInstances) => {
            "it has ECS managed instances, which take another kind of job".to_owned()
        }
        _ if detail.state() == Some(&CeState::Disabled) => "the environment is disabled".to_owned(),
        None | Some(CeStatus::Valid | CeStatus::Updating) => return environment,
        Some(status) => unhealthy("environment", status.as_str(), detail.status_reason()),
    };
    environment.disabled(reason)
}

fn is_fargate(detail: &ComputeEnvironmentDetail) -> bool {
    let kind = detail.compute_resources().and_then(|r| r.r#type());
    matches!(kind, Some(CrType::Fargate | CrType::FargateSpot))
}

fn unhealthy(what: &str, status: &str, reason: Option<&str>) -> String {
    match reason {
        Some(reason) => format!("the {what} is {status}: {reason}"),
        None => format!("the {what} is {status}"),
    }
}

fn count(number: Option<i32>) -> u64 {
    number.and_then(|n| n.try_into().ok()).unwrap_or(0)
}
