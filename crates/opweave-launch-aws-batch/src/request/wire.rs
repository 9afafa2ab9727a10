//! The parts of Batch's requests that opweave fills in. They serialise as Batch spells them, for
//! the dry run, and convert to the SDK's types, which cannot be serialised.

use std::collections::BTreeMap;

use aws_sdk_batch::operation::register_job_definition::builders::RegisterJobDefinitionFluentBuilder;
use aws_sdk_batch::operation::submit_job::builders::SubmitJobFluentBuilder;
use aws_sdk_batch::{Client, types as sdk};
use serde::Serialize;

use crate::options::Ulimit;

/// Declares structs whose fields serialise in camel case.
macro_rules! wire {
    ($(struct $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Debug, Serialize)]
        #[serde(rename_all = "camelCase")]
        pub(crate) struct $name { $(pub(crate) $field: $type),* }
    )*};
}

wire! {
    struct Definition {
        job_definition_name: String,
        r#type: &'static str,
        platform_capabilities: Vec<&'static str>,
        container_properties: Option<Container>,
        node_properties: Option<Nodes>,
    }
    struct Nodes { num_nodes: i32, main_node: i32, node_range_properties: Vec<NodeRange> }
    struct NodeRange { target_nodes: String, container: Container }
    struct Container {
        image: String,
        command: Vec<String>,
        environment: Vec<Variable>,
        resource_requirements: Vec<Requirement>,
        instance_type: Option<String>,
        job_role_arn: Option<String>,
        execution_role_arn: Option<String>,
        privileged: Option<bool>,
        ulimits: Vec<Ulimit>,
        secrets: Vec<Secret>,
        volumes: Vec<Volume>,
        mount_points: Vec<MountPoint>,
        linux_parameters: Linux,
        network_configuration: Option<Network>,
    }
    struct Variable { name: String, value: String }
    struct Requirement { r#type: &'static str, value: String }
    struct Secret { name: String, value_from: String }
    struct Volume { name: String, host: Option<Host>, efs_volume_configuration: Option<Efs> }
    struct Host { source_path: String }
    struct Efs { file_system_id: String, root_directory: Option<String>, transit_encryption: &'static str }
    struct MountPoint { source_volume: String, container_path: String, read_only: bool }
    struct Linux { init_process_enabled: bool, shared_memory_size: Option<i32>, devices: Vec<Device> }
    struct Device { host_path: String, container_path: String, permissions: [&'static str; 3] }
    struct Network { assign_public_ip: &'static str }

    struct Submission {
        job_name: String,
        job_queue: String,
        job_definition: String,
        share_identifier: Option<String>,
        scheduling_priority_override: Option<i32>,
        container_overrides: Option<Overrides>,
        node_overrides: Option<NodeOverrides>,
        retry_strategy: Retries,
        timeout: Option<Timeout>,
        tags: BTreeMap<String, String>,
        propagate_tags: bool,
    }
    struct Overrides { environment: Vec<Variable> }
    struct NodeOverrides { node_property_overrides: Vec<RangeOverrides> }
    struct RangeOverrides { target_nodes: String, container_overrides: Overrides }
    struct Retries { attempts: i32 }
    struct Timeout { attempt_duration_seconds: i32 }
}

impl Definition {
    pub(crate) fn into_sdk(self, client: &Client) -> RegisterJobDefinitionFluentBuilder {
        let nodes = self.node_properties.map(|nodes| {
            let ranges = list(nodes.node_range_properties, |range| {
                let builder = sdk::NodeRangeProperty::builder().target_nodes(range.target_nodes);
                builder.container(range.container.into_sdk()).build()
            });
            sdk::NodeProperties::builder()
                .num_nodes(nodes.num_nodes)
                .main_node(nodes.main_node)
                .set_node_range_properties(ranges)
                .build()
        });
        (client.register_job_definition())
            .job_definition_name(self.job_definition_name)
            .r#type(self.r#type.into())
            .set_platform_capabilities(list(self.platform_capabilities, Into::into))
            .set_container_properties(self.container_properties.map(Container::into_sdk))
            .set_node_properties(nodes)
    }
}

impl Submission {
    pub(crate) fn into_sdk(self, client: &Client) -> SubmitJobFluentBuilder {
        let nodes = self.node_overrides.map(|nodes| {
            let ranges = list(nodes.node_property_overrides, |range| {
                sdk::NodePropertyOverride::builder()
                    .target_nodes(range.target_nodes)
                    .container_overrides(range.container_overrides.into_sdk())
                    .build()
            });
            sdk::NodeOverrides::builder()
                .set_node_property_overrides(ranges)
                .build()
        });
        let retries = sdk::RetryStrategy::builder().attempts(self.retry_strategy.attempts);
        let seconds = self.timeout.map(|timeout| timeout.attempt_duration_seconds);
        let timeout = seconds.map(|s| {
            sdk::JobTimeout::builder()
                .attempt_duration_seconds(s)
                .build()
        });
        (client.submit_job())
            .job_name(self.job_name)
            .job_queue(self.job_queue)
            .job_definition(self.job_definition)
            .set_share_identifier(self.share_identifier)
            .set_scheduling_priority_override(self.scheduling_priority_override)
            .set_container_overrides(self.container_overrides.map(Overrides::into_sdk))
            .set_node_overrides(nodes)
            .retry_strategy(retries.build())
            .set_timeout(timeout)
            .set_tags(Some(self.tags.into_iter().collect()))
            .propagate_tags(self.propagate_tags)
    }
}

impl Container {
    fn into_sdk(self) -> sdk::ContainerProperties {
        let requirements = list(self.resource_requirements, |r| {
            sdk::ResourceRequirement::builder()
                .r#type(r.r#type.into())
                .value(r.value)
                .build()
        });
        let ulimits = list(self.ulimits, |u| {
            let builder = sdk::Ulimit::builder().name(u.name);
            builder
                .soft_limit(u.soft_limit)
                .hard_limit(u.hard_limit)
                .build()
        });
        let secrets = list(self.secrets, |s| {
            sdk::Secret::builder()
                .name(s.name)
                .value_from(s.value_from)
                .build()
        });
        let mount_points = list(self.mount_points, |m| {
            let builder = sdk::MountPoint::builder().source_volume(m.source_volume);
            builder
                .container_path(m.container_path)
                .read_only(m.read_only)
                .build()
        });
        let network = self.network_configuration.map(|network| {
            let builder = sdk::NetworkConfiguration::builder();
            builder
                .assign_public_ip(network.assign_public_ip.into())
                .build()
        });
        sdk::ContainerProperties::builder()
            .image(self.image)
            .set_command(Some(self.command))
            .set_environment(list(self.environment, Variable::into_sdk))
            .set_resource_requirements(requirements)
            .set_instance_type(self.instance_type)
            .set_job_role_arn(self.job_role_arn)
            .set_execution_role_arn(self.execution_role_arn)
            .set_privileged(self.privileged)
            .set_ulimits(ulimits)
            .set_secrets(secrets)
            .set_volumes(list(self.volumes, Volume::into_sdk))
            .set_mount_points(mount_points)
            .linux_parameters(self.linux_parameters.into_sdk())
            .set_network_configuration(network)
            .build()
    }
}

impl Linux {
    fn into_sdk(self) -> sdk::LinuxParameters {
        let devices = list(self.devices, |device| {
            sdk::Device::builder()
                .host_path(device.host_path)
                .container_path(device.container_path)
                .set_permissions(list(device.permissions.into(), Into::into))
                .build()
        });
        sdk::LinuxParameters::builder()
            .init_process_enabled(self.init_process_enabled)
            .set_shared_memory_size(self.shared_memory_size)
            .set_devices(devices)
            .build()
    }
}

impl Volume {
    fn into_sdk(self) -> sdk::Volume {
        let host = self
            .host
            .map(|h| sdk::Host::builder().source_path(h.source_path).build());
        let efs = self.efs_volume_configuration.map(|efs| {
            sdk::EfsVolumeConfiguration::builder()
                .file_system_id(efs.file_system_id)
                .set_root_directory(efs.root_directory)
                .transit_encryption(efs.transit_encryption.into())
                .build()
        });
        let builder = sdk::Volume::builder().name(self.name).set_host(host);
        builder.set_efs_volume_configuration(efs).build()
    }
}

impl Overrides {
    fn into_sdk(self) -> sdk::ContainerOverrides {
        let environment = list(self.environment, Variable::into_sdk);
        sdk::ContainerOverrides::builder()
            .set_environment(environment)
            .build()
    }
}

impl Variable {
    fn into_sdk(self) -> sdk::KeyValuePair {
        sdk::KeyValuePair::builder()
            .name(self.name)
            .value(self.value)
            .build()
    }
}

/// An empty list is left out: Fargate refuses some keys even then.
fn list<T, U>(items: Vec<T>, convert: impl FnMut(T) -> U) -> Option<Vec<U>> {
    (!items.is_empty()).then(|| items.into_iter().map(convert).collect())
}

/// `part` as it is sent, which is without nulls and empty lists.
pub(crate) fn to_value(part: &impl Serialize) -> serde_json::Value {
    use serde_json::Value;
    fn prune(value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(prune),
            Value::Object(fields) => {
                fields.retain(|_, field| !field.is_null() && *field != Value::Array(Vec::new()));
                fields.values_mut().for_each(prune);
                // Whichever kind of map serde_json was built with, a definition's hash is the same.
                fields.sort_keys();
            }
            _ => {}
        }
    }
    let mut value = serde_json::to_value(part).unwrap_or_default();
    prune(&mut value);
    value
}
