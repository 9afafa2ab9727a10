//! A job as Batch's two requests: a definition that many jobs can share, and a submission.
//!
//! The definition is named after a hash of itself. The command and the environment are overrides
//! in the submission, so a sweep over arguments registers one definition.
//!
//! They are plain JSON, since the SDK's types cannot be printed for a dry run.

mod container;
mod mounts;

use std::collections::BTreeMap;
use std::time::Duration;

use opweave_backend::support::{pruned, role_fault};
use opweave_backend::{Attempt, Error, Relaunch, Result, TOKEN_VAR};
use opweave_bucket::Claim;
use opweave_job::JobSpec;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use self::container::container;
pub(crate) use self::container::{DEVICES, takes_whole_hosts};
pub(crate) use self::mounts::Storage;
use crate::accept::GRACE;
use crate::node::{self, Start, variables};
use crate::options::Options;
use crate::place::Site;
use crate::{ranks, restarts};

pub(crate) const DEFINITION_PREFIX: &str = "opweave-";
pub(crate) const SHORTEST_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) const ID_TAG: &str = "opweave/id";
pub(crate) const NAME_TAG: &str = "opweave/name";
pub(crate) const ATTEMPT_TAG: &str = "opweave/attempt";
pub(crate) const USER_TAG: &str = "opweave/user";
pub(crate) const REMOVED_TAG: &str = "opweave/removed";
/// Holds the job's [`Claim`], so that any machine can give that up.
pub(crate) const CLAIM_PARAMETER: &str = "opweaveCode";
/// Holds its [`Relaunch`], so that any machine can follow it to its next launch.
pub(crate) const RELAUNCH_PARAMETER: &str = "opweaveRelaunch";

const MAX_TAG_CHARS: usize = 256;
const MAX_DEFINITION_BYTES: usize = 24 * 1024;
const MAX_SUBMISSION_BYTES: usize = 30 * 1024;

pub(crate) struct Request {
    pub(crate) definition_name: String,
    pub(crate) definition: Value,
    pub(crate) submission: Value,
    /// By name, each role's script, where that goes beside the job's code.
    pub(crate) scripts: Vec<(String, String)>,
}

/// The job's claim on its archive, if it brings its code.
pub(crate) fn claim(attempt: &Attempt, options: &Options) -> Option<Claim> {
    Claim::of(options.bucket.as_ref()?, attempt)
}

/// Whom jobs are tagged with and listed for.
pub(crate) fn user(options: &Options) -> Option<String> {
    let user = options.user.clone().or_else(|| std::env::var("USER").ok());
    user.as_deref().map(tag_value)
}

impl Request {
    /// A dry run has no `token`, and has not looked up the URL and the region of the `archive`.
    pub(crate) fn new(
        attempt: &Attempt,
        token: Option<&str>,
        archive: Option<(String, String)>,
    ) -> Result<Self> {
        let job = attempt.job();
        let options = Options::read(&job.settings)?;
        let mut site: Site = attempt.details().unwrap_or_default();
        site.fargate = site.fargate.or(options.fargate);

        let (mut ranges, mut overrides, mut scripts) = (Vec::new(), Vec::new(), Vec::new());
        let claim = claim(attempt, &options);
        for (index, role) in job.roles.iter().enumerate() {
            let mut container = container(job, role, &options, &site)?;
            let name = format!("{}.{index}.sh", attempt.name());
            let fetch = claim.as_ref().map(|claim| {
                let shown = || {
                    (
                        format!("{}{}/", claim.bucket, claim.digest),
                        "REGION".into(),
                    )
                };
                let (url, region) = archive.clone().unwrap_or_else(shown);
                format!("{url} {region} {}", claim.own(&name))
            });
            let start = node::start(attempt, index, role, &options, fetch);
            let Start {
                command,
                mut env,
                script,
            } = start.map_err(|error| role_fault(role, error))?;
            container["command"] = command;
            // Whoever may describe the job reads its variables, but not its script in the bucket.
            match token {
                Some(token) if claim.is_some() => {
                    scripts.push((name, format!("export {TOKEN_VAR}={token}\n{script}")));
                }
                Some(token) if job.replica_count() > 1 => {
                    env.insert(TOKEN_VAR.to_owned(), token.to_owned());
                }
                _ => {}
            }
            let nodes = format!(
                "{}:{}",
                job.first_replica(index),
                job.first_replica(index + 1) - 1
            );
            let own = json!({ "environment": variables(&env) });
            overrides.push(json!({ "targetNodes": nodes, "containerOverrides": own }));
            ranges.push(json!({ "targetNodes": nodes, "container": container }));
        }
        let (definition_name, definition) = definition(job, &site, &ranges)?;
        let submission = submission(attempt, &options, &site, &definition_name, &overrides);
        check_size("submission", &submission, MAX_SUBMISSION_BYTES)?;
        Ok(Self {
            definition_name,
            definition,
            submission,
            scripts,
        })
    }

    pub(crate) fn to_json(&self) -> String {
        let both =
            json!({ "RegisterJobDefinition": self.definition, "SubmitJob": self.submission });
        format!("{both:#}")
    }
}

/// `request` as it is sent. Fargate refuses some keys even if they are empty.
fn finished(request: Value) -> Value {
    let mut request = pruned(request);
    // Whichever kind of map serde_json was built with, a definition's hash is the same.
    request.sort_all_objects();
    request
}

/// Also gives its name.
fn definition(job: &JobSpec, site: &Site, ranges: &[Value]) -> Result<(String, Value)> {
    let single = ranges.first().filter(|_| job.replica_count() == 1);
    let nodes =
        json!({ "numNodes": job.replica_count(), "mainNode": 0, "nodeRangeProperties": ranges });
    let mut definition = finished(json!({
        "jobDefinitionName": "",
        "type": if single.is_some() { "container" } else { "multinode" },
        "platformCapabilities": (site.fargate == Some(true)).then_some(["FARGATE"]),
        "containerProperties": single.map(|range| &range["container"]),
        "nodeProperties": single.is_none().then_some(nodes),
    }));
    let digest = Sha256::digest(definition.to_string());
    let hex = digest.iter().take(16).map(|byte| format!("{byte:02x}"));
    let name = DEFINITION_PREFIX.to_owned() + &hex.collect::<String>();
    definition["jobDefinitionName"] = json!(name);

    check_size("definition", &definition, MAX_DEFINITION_BYTES)?;
    Ok((name, definition))
}

fn check_size(what: &str, request: &Value, limit: usize) -> Result<()> {
    let (bytes, kib) = (request.to_string().len(), limit / 1024);
    if bytes > limit {
        let error = Error::invalid(format_args!(
            "the job's {what} is {bytes} bytes, and AWS Batch's limit is {kib} KiB"
        ));
        return Err(error.with_hint("put long text in the image or on a mount, or use fewer roles"));
    }
    Ok(())
}

fn submission(
    attempt: &Attempt,
    options: &Options,
    site: &Site,
    definition: &str,
    overrides: &[Value],
) -> Value {
    let job = attempt.job();
    // Batch requires a share on a fair-share queue, and refuses one on any other.
    let share = options
        .share_id
        .clone()
        .filter(|_| site.fair_share != Some(false));
    let single = overrides.first().filter(|_| job.replica_count() == 1);
    let seconds = |limit: Duration| limit.max(SHORTEST_TIMEOUT).as_secs_f64().ceil() as i32;
    // Batch's clock runs while a gang's nodes start, and it restarts no job that has timed out. So
    // there the script keeps the time, and this is a last resort.
    let timeout = job.timeout.map(|limit| match restarts::has_own_codes(job) {
        false => limit,
        true => limit + options.start_timeout() + GRACE,
    });
    let mut tags: BTreeMap<_, _> = options.tags.clone();
    tags.insert(ID_TAG.to_owned(), attempt.id().to_string());
    tags.insert(NAME_TAG.to_owned(), tag_value(job.name_or_default()));
    tags.insert(ATTEMPT_TAG.to_owned(), attempt.number().to_string());
    tags.extend(user(options).map(|user| (USER_TAG.to_owned(), user)));
    finished(json!({
        "jobName": attempt.name(),
        "jobQueue": attempt.queue().map(|queue| &queue.name),
        "jobDefinition": definition,
        "schedulingPriorityOverride": share.as_ref().map(|_| options.priority.unwrap_or(0)),
        "shareIdentifier": share,
        "nodeOverrides": { "nodePropertyOverrides": single.is_none().then_some(overrides) },
        "containerOverrides": single.map(|range| &range["containerOverrides"]),
        "retryStrategy": restarts::strategy(attempt),
        "timeout": { "attemptDurationSeconds": timeout.map(seconds) },
        "parameters": {
            ranks::PARAMETER: ranks::describe(job),
            ranks::SERVICES_PARAMETER: job.has_services().then(|| job.gang_replicas().to_string()),
            RELAUNCH_PARAMETER: Relaunch::of(attempt).map(|it| json!(it).to_string()),
            CLAIM_PARAMETER: claim(attempt, options).map(|claim| json!(claim).to_string()),
        },
        "tags": tags,
        // The user's own tags are for billing, which goes by the ECS task.
        "propagateTags": !options.tags.is_empty(),
    }))
}

/// As much of `text` as a tag can hold.
fn tag_value(text: &str) -> String {
    let allowed = |c: char| c.is_ascii_alphanumeric() || " +-=._:/@".contains(c);
    let chars = text.chars().map(|c| if allowed(c) { c } else { '_' });
    chars.take(MAX_TAG_CHARS).collect()
}
