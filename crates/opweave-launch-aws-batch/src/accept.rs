//! Refuses what Batch cannot honour, before anything is asked of it.

use std::time::Duration;

use opweave_backend::shell::survives;
use opweave_backend::support::role_fault;
use opweave_backend::{Error, Result};
use opweave_job::{JobSpec, Role};

use crate::node;
use crate::options::Options;
use crate::request::{DEVICES, Storage};

const MAX_NODE_GROUPS: usize = 5;
const MAX_IMAGE_BYTES: usize = 255;
/// More than any instance has, and few enough to list.
const MAX_DEVICES: u32 = 256;
/// From Batch's SIGTERM to its SIGKILL. No request changes it.
pub(crate) const GRACE: Duration = Duration::from_secs(30);

pub(crate) fn check(job: &JobSpec, options: &Options) -> Result<()> {
    let roles = job.roles.len();
    if roles > MAX_NODE_GROUPS {
        return Err(Error::invalid(format_args!(
            "the job has {roles} roles, and AWS Batch's limit is five node groups, one for each role"
        )));
    }
    if job.grace.is_some_and(|grace| grace > GRACE) {
        return Err(Error::invalid(format_args!(
            "`grace` is longer than the {}s that AWS Batch gives a job after SIGTERM",
            GRACE.as_secs()
        )));
    }
    let mut types = job.roles.iter().flat_map(|r| &r.resources.instance_type);
    if let Some(first) = types.next()
        && let Some(other) = types.find(|other| *other != first)
    {
        return Err(Error::invalid(format_args!(
            "the roles ask for {first} and {other}, and AWS Batch runs a job on one `instance_type`"
        )));
    }
    if !options.secrets.is_empty() && options.execution_role_arn.is_none() {
        let error = Error::invalid("`secrets` in [aws-batch] needs `execution_role_arn`");
        return Err(error.with_hint("name a role that may read those secrets"));
    }
    if let Some(name) = (options.secrets.keys()).find(|name| is_reserved(name) || !survives(name)) {
        return Err(Error::invalid(format_args!(
            "`{name}` in `secrets` would not reach the worker: give the variable another name"
        )));
    }
    if options.container.repository_credentials.is_some() && options.execution_role_arn.is_none() {
        let error = Error::invalid("`container.repositoryCredentials` needs `execution_role_arn`");
        return Err(error.with_hint("name a role that may read that secret"));
    }
    if job.code.is_some() && options.bucket.is_none() {
        let error = Error::invalid("on AWS Batch, `code` goes through a bucket");
        return Err(error.with_hint("put `bucket = \"s3://NAME/FOLDER\"` in [aws-batch]"));
    }
    let has_keys = options.secrets.contains_key("AWS_SECRET_ACCESS_KEY");
    if job.code.is_some() && options.job_role_arn.is_none() && !has_keys {
        let error = Error::invalid("`code` needs `job_role_arn` in [aws-batch]");
        return Err(error.with_hint("name a role that is allowed s3:GetObject in the `bucket`"));
    }
    let check = |role| fault_of(role, options).map_or(Ok(()), |it| Err(role_fault(role, it)));
    job.roles.iter().try_for_each(check)
}

fn is_reserved(name: &str) -> bool {
    name.starts_with("AWS_BATCH") || node::is_own(name)
}

fn fault_of(role: &Role, options: &Options) -> Option<Error> {
    let refuse = |why: String| Some(Error::invalid(why));
    let Some(image) = &role.image else {
        return Some(Error::invalid("AWS Batch needs an `image`").with_hint("pass --image"));
    };
    if image.len() > MAX_IMAGE_BYTES {
        return refuse(format!(
            "`image` is longer than AWS Batch's limit of {MAX_IMAGE_BYTES} bytes"
        ));
    }
    let is_stored = |name: &&String| options.secrets.contains_key(*name);
    if let Some(name) = role.secret_env.iter().find(|name| !is_stored(name)) {
        let why = format!(
            "{name} in `secret_env` cannot be sent, since AWS Batch shows a job's environment to anyone who may describe it"
        );
        return Some(Error::invalid(why).with_hint(format_args!(
            "store it in Secrets Manager or Parameter Store, and put `secrets = {{ {name} = \"ARN\" }}` in [aws-batch]"
        )));
    }
    if let Some(name) = role.env.keys().find(is_stored) {
        return refuse(format!("`{name}` is in both `env` and `secrets`"));
    }
    if let Some(name) = role.env.keys().find(|name| is_reserved(name)) {
        return refuse(format!("`{name}` in `env` is a reserved name on AWS Batch"));
    }
    for (device, &count) in &role.resources.devices {
        if !DEVICES.iter().any(|(name, _)| name == device) {
            return refuse(format!(
                "unknown device `{device}` in `devices`: AWS Batch has `neuron` and `efa`"
            ));
        }
        if count > MAX_DEVICES {
            return refuse(format!("`{device}` is past the limit of {MAX_DEVICES}"));
        }
    }
    (role.mounts.iter()).find_map(|mount| Storage::of(mount, options).err())
}
