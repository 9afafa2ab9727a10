//! The `[aws-batch]` table.

use std::collections::BTreeMap;
use std::time::Duration;

use opweave_backend::Result;
use opweave_backend::support::{duration, ulimit};
use opweave_bucket::Address;
use opweave_job::{Settings, Size};
use opweave_select::InstanceType;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use crate::overlay::Overlay;

pub(crate) const BACKEND: &str = "aws-batch";

const MAX_PRIORITY: i32 = 9999;
const MAX_SHARE_ID: usize = 255;
/// Batch allows 50, and opweave sets up to five.
const MAX_TAGS: usize = 45;

#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Options {
    /// Where to look for queues. By default, your AWS region.
    region: Option<String>,
    /// More regions to look in.
    regions: Vec<String>,
    /// The AWS profile for credentials.
    pub(crate) profile: Option<String>,
    /// The share identifier. Fair-share queues need one.
    pub(crate) share_id: Option<String>,
    /// From 0 (default) to 9999, on a fair-share queue.
    #[cfg_attr(test, schemars(range(min = 0, max = MAX_PRIORITY)))]
    pub(crate) priority: Option<i32>,
    /// The workers' IAM role.
    pub(crate) job_role_arn: Option<String>,
    /// The role that pulls the image and reads `secrets`. Fargate needs one.
    pub(crate) execution_role_arn: Option<String>,
    /// Where `code` is uploaded: `s3://BUCKET/FOLDER`, or `https://HOST/BUCKET/FOLDER`.
    #[cfg_attr(test, schemars(with = "Option<String>"))]
    pub(crate) bucket: Option<Address>,
    /// Run privileged containers.
    pub(crate) privileged: bool,
    /// A list of `NAME:SOFT:HARD`.
    #[cfg_attr(test, schemars(with = "Vec<String>"))]
    pub(crate) ulimits: Vec<Ulimit>,
    /// The size of `/dev/shm`. By default, the job's memory.
    #[cfg_attr(test, schemars(with = "Option<opweave_schemas::Size>"))]
    pub(crate) shared_memory: Option<Size>,
    /// Maps variables to ARNs in Secrets Manager or Parameter Store.
    pub(crate) secrets: BTreeMap<String, String>,
    /// Maps names to mount sources.
    pub(crate) volumes: BTreeMap<String, String>,
    /// The job's owner, for `opweave list`. By default, `$USER`.
    pub(crate) user: Option<String>,
    /// More tags on the job.
    pub(crate) tags: BTreeMap<String, String>,
    /// Whether the queue uses Fargate, if you may not describe queues.
    pub(crate) fargate: Option<bool>,
    /// On Fargate, for a subnet without NAT.
    pub(crate) assign_public_ip: bool,
    /// More container properties, in Batch's spelling.
    pub(crate) container: Overlay,
    /// Adds or corrects instance types, written as in a queue file.
    #[cfg_attr(test, schemars(schema_with = "opweave_schemas::instance_types"))]
    pub(crate) instance_types: Vec<InstanceType>,
    /// How long to wait for all nodes to start. By default, 1h.
    start_timeout: Option<Time>,
    /// Fails the job if other nodes run this long after the main node succeeded.
    straggler_timeout: Option<Time>,
    /// The limit for one AWS call. By default, 30s.
    call_timeout: Option<Time>,
    /// The first pause before retrying a call. By default, 100ms.
    retry_delay: Option<Time>,
    /// Between status checks. By default, 2s.
    poll_interval: Option<Time>,
    /// How long a new job may take to appear. By default, 1m.
    lookup_timeout: Option<Time>,
    /// Between log reads. By default, 125ms.
    log_interval: Option<Time>,
    /// How long to wait for the last output. By default, 5s.
    log_delay: Option<Time>,
}

/// How calls to AWS are paced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Timing {
    /// The longest that one try of one call may take.
    pub(crate) call_timeout: Duration,
    /// The first pause before a failed call is made again. It doubles each time.
    pub(crate) retry_delay: Duration,
    /// The pause between two looks at a job.
    pub(crate) poll_interval: Duration,
    /// How long a submitted job may take to show in look-ups.
    pub(crate) lookup_timeout: Duration,
    /// The pause between two reads of logs, over all jobs of a region.
    pub(crate) log_interval: Duration,
    /// How long a job's last lines may take to reach CloudWatch.
    pub(crate) log_delay: Duration,
}

impl Options {
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
        let options: Self = settings.get(BACKEND)?;
        match options.fault() {
            Some((key, message)) => Err(settings.error_at(BACKEND, key, message).into()),
            None => Ok(options),
        }
    }

    /// Where to look for queues. None means the region that the AWS configuration gives.
    pub(crate) fn regions(&self) -> Vec<String> {
        self.region.iter().chain(&self.regions).cloned().collect()
    }

    pub(crate) fn start_timeout(&self) -> Duration {
        or_millis(self.start_timeout, 3_600_000)
    }

    pub(crate) fn straggler_timeout(&self) -> Option<Duration> {
        self.straggler_timeout.map(|time| time.0)
    }

    pub(crate) fn timing(&self) -> Timing {
        Timing {
            call_timeout: or_millis(self.call_timeout, 30_000),
            retry_delay: or_millis(self.retry_delay, 100),
            poll_interval: or_millis(self.poll_interval, 2_000),
            lookup_timeout: or_millis(self.lookup_timeout, 60_000),
            // CloudWatch allows as few as ten reads a second, over the whole account.
            log_interval: or_millis(self.log_interval, 125),
            log_delay: or_millis(self.log_delay, 5_000),
        }
    }

    fn fault(&self) -> Option<(&'static str, String)> {
        if self
            .priority
            .is_some_and(|p| !(0..=MAX_PRIORITY).contains(&p))
        {
            let message = format!("`priority` must be from 0 to {MAX_PRIORITY}");
            return Some(("priority", message));
        }
        if self.share_id.as_deref().is_some_and(|id| !is_share_id(id)) {
            let message = format!("`share_id` must be up to {MAX_SHARE_ID} letters and digits");
            return Some(("share_id", message));
        }
        if self.tags.len() > MAX_TAGS {
            return Some(("tags", format!("`tags` is past the limit of {MAX_TAGS}")));
        }
        if let Some(message) = self.container.fault(&self.volumes) {
            return Some(("container", message));
        }
        let odd = |host: &&InstanceType| host.vcpus == 0 || host.memory_mib == 0;
        let name = &self.instance_types.iter().find(odd)?.name;
        let message = format!("instance type `{name}` needs `vcpus` and `memory_mib`");
        Some(("instance_types", message))
    }
}

fn is_share_id(id: &str) -> bool {
    let stem = id.strip_suffix('*').unwrap_or(id);
    // Batch documents letters and digits, but its own examples use these too.
    let allowed = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
    (1..=MAX_SHARE_ID).contains(&stem.len()) && stem.chars().all(allowed)
}

fn or_millis(time: Option<Time>, default: u64) -> Duration {
    time.map_or(Duration::from_millis(default), |time| time.0)
}

/// A time above 0, written as in a job file.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[cfg_attr(test, schemars(with = "opweave_schemas::Time"))]
struct Time(Duration);

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match duration(deserializer)? {
            Duration::ZERO => Err(D::Error::custom("the time must be more than 0")),
            time => Ok(Self(time)),
        }
    }
}

/// `name:soft:hard`, where -1 is no limit.
#[derive(Clone, Debug, Deserialize, serde::Serialize)]
#[serde(try_from = "String", rename_all = "camelCase")]
pub(crate) struct Ulimit {
    pub(crate) name: String,
    pub(crate) soft_limit: i32,
    pub(crate) hard_limit: i32,
}

impl TryFrom<String> for Ulimit {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (name, soft_limit, hard_limit) = ulimit(&text)?;
        Ok(Self {
            name,
            soft_limit,
            hard_limit,
        })
    }
}

#[test]
fn by_default_a_healthy_node_is_never_cut_short() {
    assert_eq!(Options::default().straggler_timeout(), None);
}

#[test]
fn the_schema_is_published() {
    opweave_schemas::assert_backend_published::<Options>(BACKEND);
}
