//! The `[aws-batch]` table.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use opweave_job::{Settings, Size, parse_duration};
use opweave_launch::Result;
use opweave_select::InstanceType;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

pub(crate) const BACKEND: &str = "aws-batch";

const MAX_PRIORITY: i32 = 9999;
const MAX_SHARE_ID: usize = 255;
/// Batch allows 50, and opweave sets up to five.
const MAX_TAGS: usize = 45;

/// `docs/aws-batch.md` describes each key.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Options {
    region: Option<String>,
    regions: Vec<String>,
    pub(crate) profile: Option<String>,
    pub(crate) share_id: Option<String>,
    pub(crate) priority: Option<i32>,
    pub(crate) job_role_arn: Option<String>,
    pub(crate) execution_role_arn: Option<String>,
    pub(crate) privileged: bool,
    pub(crate) ulimits: Vec<Ulimit>,
    pub(crate) shared_memory: Option<Size>,
    pub(crate) secrets: BTreeMap<String, String>,
    pub(crate) volumes: BTreeMap<String, String>,
    pub(crate) user: Option<String>,
    pub(crate) tags: BTreeMap<String, String>,
    pub(crate) fargate: Option<bool>,
    pub(crate) assign_public_ip: bool,
    pub(crate) instance_types: Vec<InstanceType>,
    straggler_timeout: Option<Time>,
    call_timeout: Option<Time>,
    retry_delay: Option<Time>,
    poll_interval: Option<Time>,
    lookup_timeout: Option<Time>,
    log_interval: Option<Time>,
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

    /// How long the main node stays for the others once rank 0 has succeeded.
    pub(crate) fn straggler_timeout(&self) -> Duration {
        or_millis(self.straggler_timeout, 30 * 60_000)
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
struct Time(Duration);

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = serde_json::Value::deserialize(deserializer)?;
        let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
        match parse_duration(&text).map_err(D::Error::custom)? {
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
        let parts: Vec<_> = text.split(':').map(str::trim).collect();
        if let [name, soft, hard] = parts[..]
            && let (Ok(soft_limit), Ok(hard_limit)) = (i32::from_str(soft), i32::from_str(hard))
            && !name.is_empty()
        {
            return Ok(Self {
                name: name.to_owned(),
                soft_limit,
                hard_limit,
            });
        }
        Err(format!(
            "`{text}` is not name:soft:hard, such as memlock:-1:-1"
        ))
    }
}
