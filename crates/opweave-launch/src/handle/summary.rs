//! All that a record tells its user.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use opweave_job::Status;
use opweave_store::Record;
use serde::{Serialize, Serializer};

/// A job's status and its history. As JSON, it is what `opweave status --json` prints.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// Where it stands.
    #[serde(flatten)]
    pub status: Status,
    /// The backend of its last launch, which need not be the one in its id.
    pub backend: String,
    /// What that backend's own tools call it, such as Slurm's job id.
    pub backend_id: Option<String>,
    /// That of its first role, unless it was launched from another machine.
    pub command: Option<Vec<String>>,
    /// When it was submitted, likewise.
    #[serde(serialize_with = "rfc3339")]
    pub submitted: Option<SystemTime>,
    /// When it first ran.
    #[serde(serialize_with = "rfc3339")]
    pub started: Option<SystemTime>,
    /// When it ended, unless nobody saw that and its backend does not say.
    #[serde(serialize_with = "rfc3339")]
    pub ended: Option<SystemTime>,
    /// How each earlier attempt ended, oldest first.
    pub attempts: Vec<Status>,
    /// The keys of its sweep, and their values in this job.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub sweep: BTreeMap<String, String>,
}

impl Summary {
    pub(crate) fn of(record: &Record) -> Self {
        let job = record.job.as_ref();
        let seen_running = record.launches.iter().find_map(|it| it.running);
        Self {
            backend: record.backend().to_owned(),
            backend_id: record.launches.last().and_then(|it| it.backend_id.clone()),
            command: job.and_then(|job| Some(job.roles.first()?.command.clone())),
            submitted: job.map(|_| record.created),
            started: record.started.or(seen_running),
            ended: record.ended.filter(|_| record.status.state.is_final()),
            attempts: record.attempts.iter().map(|it| it.status.clone()).collect(),
            sweep: record.values.iter().cloned().collect(),
            status: record.status.clone(),
        }
    }

    /// From its start to its end, or until now.
    pub fn duration(&self) -> Option<Duration> {
        let now = (!self.status.state.is_final()).then(SystemTime::now);
        Some(
            self.ended
                .or(now)?
                .duration_since(self.started?)
                .unwrap_or_default(),
        )
    }
}

/// Of a job of which nothing else is known.
impl From<Status> for Summary {
    fn from(status: Status) -> Self {
        Self::of(&Record::new(status, None))
    }
}

fn rfc3339<S: Serializer>(time: &Option<SystemTime>, output: S) -> Result<S::Ok, S::Error> {
    use std::fmt::Write;
    // A backend's clock may say anything, and humantime has no words for some of that.
    let spelt = time
        .filter(|it| *it >= SystemTime::UNIX_EPOCH)
        .and_then(|time| {
            let mut text = String::new();
            write!(text, "{}", humantime::format_rfc3339_millis(time)).ok()?;
            Some(text)
        });
    spelt.serialize(output)
}
