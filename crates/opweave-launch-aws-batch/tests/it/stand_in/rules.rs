//! What Batch refuses.

use serde_json::Value;

use super::http::{Answer, require};
use super::{items, node_range, text};

pub(super) fn definition(body: &Value) -> Answer<()> {
    require(
        body.to_string().len() <= 24 * 1024,
        "a definition is at most 24 KiB",
    )?;
    name(&body["jobDefinitionName"])?;
    let fargate = body["platformCapabilities"][0] == "FARGATE";
    if body["type"] == "container" {
        let single = &body["containerProperties"];
        require(
            single["instanceType"].is_null(),
            "instanceType is for multi-node jobs",
        )?;
        return container(single, fargate);
    }
    require(
        body["type"] == "multinode" && !fargate,
        "Fargate runs no multi-node jobs",
    )?;
    let ranges = items(&body["nodeProperties"]["nodeRangeProperties"]);
    require(
        (1..=5).contains(&ranges.len()),
        "from 1 to 5 node groups are allowed",
    )?;
    let count = body["nodeProperties"]["numNodes"].as_u64().unwrap() as usize;
    let covered = ranges
        .iter()
        .flat_map(|range| node_range(&range["targetNodes"]));
    require(
        count <= 1000 && covered.eq(0..count),
        "the ranges must cover every node",
    )?;
    ranges.iter().try_for_each(|range| {
        let alike = range["container"]["instanceType"] == ranges[0]["container"]["instanceType"];
        require(alike, "all node groups use one instance type")?;
        container(&range["container"], false)
    })
}

pub(super) fn submission(
    body: &Value,
    definition: &Value,
    queue: &Value,
    kind: &str,
) -> Answer<()> {
    require(
        body.to_string().len() <= 30 * 1024,
        "a job is at most 30 KiB",
    )?;
    name(&body["jobName"])?;
    tags(&body["tags"])?;
    require(queue["state"] == "ENABLED", "the queue is disabled")?;
    let fair_share = queue["schedulingPolicyArn"].is_string();
    let share = [
        &body["shareIdentifier"],
        &body["schedulingPriorityOverride"],
    ];
    let as_required = share.iter().all(|field| field.is_null() != fair_share);
    require(
        as_required,
        "a share and a priority go with a fair-share queue, and only there",
    )?;
    let fargate = definition["platformCapabilities"][0] == "FARGATE";
    require(
        fargate == kind.starts_with("FARGATE"),
        "the queue is for another platform",
    )?;
    let multi_node = definition["type"] == "multinode";
    require(
        !multi_node || kind == "EC2",
        "multi-node jobs need on-demand EC2",
    )?;
    let wrong = if multi_node {
        "containerOverrides"
    } else {
        "nodeOverrides"
    };
    require(
        body[wrong].is_null(),
        "those overrides are for the other type of job",
    )?;
    let attempts = body["retryStrategy"]["attempts"].as_u64().unwrap_or(1);
    require(
        (1..=10).contains(&attempts),
        "from 1 to 10 attempts are allowed",
    )?;
    require(
        items(&body["retryStrategy"]["evaluateOnExit"]).len() <= 5,
        "up to 5 conditions are allowed",
    )?;
    let seconds = body["timeout"]["attemptDurationSeconds"].as_u64();
    require(
        seconds.is_none_or(|s| s >= 60),
        "a timeout is at least 60 seconds",
    )?;
    let ranges = items(&body["nodeOverrides"]["nodePropertyOverrides"]).iter();
    let mut overrides = ranges.chain([body]).map(|part| &part["containerOverrides"]);
    overrides.try_for_each(environment)
}

pub(super) fn tags(tags: &Value) -> Answer<()> {
    let allowed = |c: char| c.is_alphanumeric() || " +-=._:/@".contains(c);
    let valid = |text: &str, most| text.len() <= most && text.chars().all(allowed);
    let tags = tags.as_object().unwrap();
    let all_valid = tags
        .iter()
        .all(|(key, value)| valid(key, 128) && valid(text(value), 256));
    require(tags.len() <= 50 && all_valid, "the tags are not valid")
}

pub(super) fn resource(container: &Value, kind: &str) -> Option<f64> {
    let mut requirements = items(&container["resourceRequirements"]).iter();
    text(&requirements.find(|r| r["type"] == kind)?["value"])
        .parse()
        .ok()
}

fn name(name: &Value) -> Answer<()> {
    let name = text(name);
    let valid = name.len() <= 128
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    require(valid, "the name is not valid")
}

fn environment(part: &Value) -> Answer<()> {
    let mut names = items(&part["environment"]).iter().map(|v| text(&v["name"]));
    require(
        !names.any(|name| name.starts_with("AWS_BATCH")),
        "AWS_BATCH is reserved",
    )
}

fn container(container: &Value, fargate: bool) -> Answer<()> {
    require(
        (1..=255).contains(&text(&container["image"]).len()),
        "the image is not valid",
    )?;
    for word in items(&container["command"]).iter().map(text) {
        require(!word.is_empty(), "Command cannot be empty")?;
        require(!word.contains("Ref::"), "Unable to substitute value")?;
    }
    environment(container)?;
    let vcpus = resource(container, "VCPU").unwrap_or(0.0);
    let memory = resource(container, "MEMORY").unwrap_or(0.0);
    require(memory >= 4.0, "MEMORY is required, and at least 4")?;
    let has_role = container["executionRoleArn"].is_string();
    require(
        has_role || container["secrets"].is_null(),
        "secrets need an execution role",
    )?;
    let volumes = items(&container["volumes"]);
    for point in items(&container["mountPoints"]) {
        let known = volumes.iter().any(|v| v["name"] == point["sourceVolume"]);
        require(known, "a mount point names no volume")?;
    }
    for efs in volumes
        .iter()
        .filter_map(|v| v.get("efsVolumeConfiguration"))
    {
        require(
            text(&efs["fileSystemId"]).starts_with("fs-"),
            "no such file system",
        )?;
    }
    if !fargate {
        let fields = [
            "networkConfiguration",
            "ephemeralStorage",
            "runtimePlatform",
            "fargatePlatformConfiguration",
        ];
        require(
            fields.iter().all(|field| container[field].is_null()),
            "only for Fargate",
        )?;
        return require(
            vcpus >= 1.0 && vcpus.fract() == 0.0,
            "VCPU is a whole number",
        );
    }
    let linux = &container["linuxParameters"];
    let unsupported = [
        &linux["sharedMemorySize"],
        &linux["devices"],
        &container["ulimits"],
        &container["privileged"],
    ];
    require(
        unsupported.iter().all(|field| field.is_null()),
        "not for Fargate",
    )?;
    let exists = [0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0].contains(&vcpus)
        && (1.875..=8.0).contains(&(memory / 1024.0 / vcpus))
        && (memory == 512.0 || memory % 1024.0 == 0.0);
    require(
        exists && resource(container, "GPU").is_none(),
        "no such Fargate size",
    )?;
    require(has_role, "Fargate needs an execution role")
}
