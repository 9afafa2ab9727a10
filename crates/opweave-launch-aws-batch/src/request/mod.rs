//! A job as Batch's two requests: a definition that many jobs can share, and a submission.
//!
//! The definition is named after a hash of itself. The command and the environment are overrides
//! in the submission, so a sweep over arguments registers one definition.

mod container;
mod wire;

use std::collections::BTreeMap;
use std::time::Duration;

use opweave_job::JobSpec;
use opweave_launch::backend::{Attempt, Env, MASTER_PORT, OPWEAVE_PORT, TOKEN_VAR, meeting_env};
use opweave_launch::{Error, Result};
use serde::Serialize;
use sha2::{Digest, Sha256};

use self::container::container;
pub(crate) use self::container::{DEVICES, Storage, takes_whole_hosts};
use self::wire::{
    Definition, NodeOverrides, NodeRange, Nodes, Overrides, RangeOverrides, Retries, Submission,
    Timeout, Variable, to_value,
};
use crate::command;
use crate::options::Options;
use crate::place::Site;

pub(crate) const DEFINITION_PREFIX: &str = "opweave-";
pub(crate) const SHORTEST_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) const ID_TAG: &str = "opweave/id";
pub(crate) const NAME_TAG: &str = "opweave/name";
pub(crate) const ATTEMPT_TAG: &str = "opweave/attempt";
pub(crate) const USER_TAG: &str = "opweave/user";
pub(crate) const REMOVED_TAG: &str = "opweave/removed";

const MAX_ATTEMPTS: u32 = 10;
const MAX_TAG_CHARS: usize = 256;
const MAX_DEFINITION_BYTES: usize = 24 * 1024;
/// ECS takes 8,192 bytes of overrides for a container. This leaves room for the node script, the
/// token and Batch's own variables. Five roles' worth also stays within SubmitJob's 30 KiB.
const MAX_OVERRIDE_BYTES: usize = 4096;
/// What differs between two runs of one job, and so is never in a definition.
const PER_RUN: [&str; 2] = ["OPWEAVE_JOB_ID", "OPWEAVE_ATTEMPT"];

#[derive(Serialize)]
pub(crate) struct Request {
    #[serde(rename = "RegisterJobDefinition")]
    pub(crate) definition: Definition,
    #[serde(rename = "SubmitJob")]
    pub(crate) submission: Submission,
}

/// The attempts of a job that Batch restarts itself. A multi-node job is not one: stopping its
/// gang means terminating it, and Batch does not restart that.
pub(crate) fn native_attempts(job: &JobSpec) -> Option<u32> {
    let attempts = job.retries.unwrap_or(0).saturating_add(1);
    (job.world_size() == 1 && attempts <= MAX_ATTEMPTS).then_some(attempts)
}

/// Whom jobs are tagged with and listed for.
pub(crate) fn user(options: &Options) -> Option<String> {
    let user = options.user.clone().or_else(|| std::env::var("USER").ok());
    user.as_deref().map(tag_value)
}

impl Request {
    pub(crate) fn new(attempt: &Attempt) -> Result<Self> {
        let job = attempt.job();
        let options = Options::read(&job.settings)?;
        let mut site: Site = attempt.details().unwrap_or_default();
        site.fargate = site.fargate.or(options.fargate);

        let (mut ranges, mut overrides) = (Vec::new(), Vec::new());
        for (index, role) in job.roles.iter().enumerate() {
            let mut container = container(job, role, &options, &site)?;
            let mut environment = variables(environment(attempt, index, &options));
            if to_value(&environment).to_string().len() > MAX_OVERRIDE_BYTES {
                let per_run = |variable: &Variable| PER_RUN.contains(&variable.name.as_str());
                (environment, container.environment) = environment.into_iter().partition(per_run);
            }
            let target_nodes = format!(
                "{}:{}",
                job.first_rank(index),
                job.first_rank(index + 1) - 1
            );
            overrides.push(RangeOverrides {
                target_nodes: target_nodes.clone(),
                container_overrides: Overrides { environment },
            });
            ranges.push(NodeRange {
                target_nodes,
                container,
            });
        }
        let definition = definition(job, &site, ranges)?;
        let submission = submission(attempt, &options, &site, &definition, overrides);
        Ok(Self {
            definition,
            submission,
        })
    }

    pub(crate) fn to_json(&self) -> String {
        format!("{:#}", to_value(self))
    }

    pub(crate) fn add_token(&mut self, token: &str) {
        let submission = &mut self.submission;
        let nodes = submission.node_overrides.iter_mut();
        let ranges = nodes.flat_map(|nodes| &mut nodes.node_property_overrides);
        let overrides = ranges.map(|range| &mut range.container_overrides);
        for overrides in overrides.chain(&mut submission.container_overrides) {
            overrides.environment.push(Variable {
                name: TOKEN_VAR.to_owned(),
                value: token.to_owned(),
            });
        }
    }
}

fn environment(attempt: &Attempt, index: usize, options: &Options) -> Env {
    let job = attempt.job();
    let mut meeting = meeting_env("127.0.0.1", MASTER_PORT, OPWEAVE_PORT);
    let mut env = match job.replicas().next().filter(|_| job.world_size() == 1) {
        Some(only) => attempt.rank_env(&only),
        None => {
            meeting.retain(|name, _| !name.ends_with("_ADDR"));
            let stay = options.straggler_timeout().as_secs().max(1);
            meeting.extend(command::node_env(job.first_rank(index), stay));
            attempt.role_env(index)
        }
    };
    env.extend(meeting);
    if let Some(role) = job.roles.get(index) {
        command::pack(role, &mut env);
    }
    env
}

fn variables(env: Env) -> Vec<Variable> {
    env.into_iter()
        .map(|(name, value)| Variable { name, value })
        .collect()
}

fn definition(job: &JobSpec, site: &Site, mut ranges: Vec<NodeRange>) -> Result<Definition> {
    let mut definition = Definition {
        job_definition_name: String::new(),
        r#type: "container",
        platform_capabilities: Vec::from_iter((site.fargate == Some(true)).then_some("FARGATE")),
        container_properties: None,
        node_properties: None,
    };
    if job.world_size() == 1 {
        definition.container_properties = ranges.pop().map(|range| range.container);
    } else {
        definition.r#type = "multinode";
        definition.node_properties = Some(Nodes {
            num_nodes: job.world_size().try_into().unwrap_or(i32::MAX),
            main_node: 0,
            node_range_properties: ranges,
        });
    }
    let digest = Sha256::digest(to_value(&definition).to_string());
    let hex = digest.iter().take(16).map(|byte| format!("{byte:02x}"));
    definition.job_definition_name = DEFINITION_PREFIX.to_owned() + &hex.collect::<String>();

    let bytes = to_value(&definition).to_string().len();
    if bytes > MAX_DEFINITION_BYTES {
        let message = format!(
            "the job's definition is {bytes} bytes with its `command` and `env`, and AWS Batch's \
             limit is 24 KiB"
        );
        return Err(Error::invalid(message).with_hint("put long text in the image or on a mount"));
    }
    Ok(definition)
}

fn submission(
    attempt: &Attempt,
    options: &Options,
    site: &Site,
    definition: &Definition,
    mut overrides: Vec<RangeOverrides>,
) -> Submission {
    let job = attempt.job();
    // Batch requires a share on a fair-share queue, and refuses one on any other.
    let share = options
        .share_id
        .clone()
        .filter(|_| site.fair_share != Some(false));
    let single = (job.world_size() == 1).then(|| overrides.pop()).flatten();
    let timeout = job.timeout.map(|limit| {
        let seconds = limit.max(SHORTEST_TIMEOUT).as_secs_f64().ceil();
        Timeout {
            attempt_duration_seconds: seconds as i32,
        }
    });
    let mut tags: BTreeMap<_, _> = options.tags.clone();
    tags.insert(ID_TAG.to_owned(), attempt.id().to_string());
    tags.insert(NAME_TAG.to_owned(), tag_value(job.name_or_default()));
    tags.insert(ATTEMPT_TAG.to_owned(), attempt.number().to_string());
    tags.extend(user(options).map(|user| (USER_TAG.to_owned(), user)));
    Submission {
        job_name: attempt.name().to_owned(),
        job_queue: attempt
            .queue()
            .map(|queue| queue.name.clone())
            .unwrap_or_default(),
        job_definition: definition.job_definition_name.clone(),
        scheduling_priority_override: share.as_ref().map(|_| options.priority.unwrap_or(0)),
        share_identifier: share,
        node_overrides: single.is_none().then_some(NodeOverrides {
            node_property_overrides: overrides,
        }),
        container_overrides: single.map(|range| range.container_overrides),
        retry_strategy: Retries {
            attempts: native_attempts(job).unwrap_or(1).try_into().unwrap_or(1),
        },
        timeout,
        tags,
        // The user's own tags are for billing, which goes by the ECS task.
        propagate_tags: !options.tags.is_empty(),
    }
}

/// As much of `text` as a tag can hold.
fn tag_value(text: &str) -> String {
    let allowed = |c: char| c.is_ascii_alphanumeric() || " +-=._:/@".contains(c);
    let chars = text.chars().map(|c| if allowed(c) { c } else { '_' });
    chars.take(MAX_TAG_CHARS).collect()
}
