//! Reading a job and its settings, in the ways that several backends need.

use std::path::{Path, PathBuf};
use std::time::Duration;

use opweave_job::{JobSpec, Role, Settings, parse_duration};
use serde::{Deserialize, Deserializer, de};
use serde_json::Value;

use crate::{Error, Result};

/// `error`, said of one of a role's keys.
pub fn role_fault(role: &Role, error: Error) -> Error {
    error.context(format_args!("role `{}`", role.name))
}

/// `error`, placed at the line of `key` in `backend`'s table.
pub fn setting_fault(settings: &Settings, backend: &str, key: &str, error: &Error) -> Error {
    let placed = Error::from(settings.error_at(backend, key, error.message()));
    placed.with_hints(error.hint())
}

/// The GPUs of all the job's replicas together.
pub fn gpus_wanted(job: &JobSpec) -> usize {
    let of_role =
        |role: &Role| (role.replicas as usize).saturating_mul(role.resources.gpus as usize);
    job.roles.iter().map(of_role).fold(0, usize::saturating_add)
}

/// The warning for a backend on which `job`'s replicas may share a host, and then cannot reach each
/// other's GPUs directly. `is_split` says of a role's GPUs whether they are only a part of a host's.
pub fn nvlink_advice(job: &JobSpec, is_split: impl Fn(u32) -> bool) -> Option<String> {
    let roles = job.gang().filter(|role| role.resources.gpus > 0);
    let split = roles.filter(|role| is_split(role.resources.gpus));
    let replicas = split.fold(0, |sum: u32, role| sum.saturating_add(role.replicas));
    (replicas > 1).then(|| {
        "replicas on one host cannot use NVLink between them; for that, give one replica all of \
         a host's GPUs, with `--workers gpus`"
            .to_owned()
    })
}

/// `path` from the home folder if it starts with `~`, and otherwise from `base`.
pub fn resolve(path: &Path, base: &Path) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => base.join(path),
    }
}

/// Reads a time in a backend's table, which is written as in a job file.
pub fn duration<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    let value = Value::deserialize(input)?;
    let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
    parse_duration(&text).map_err(de::Error::custom)
}

/// Takes `NAME:SOFT:HARD` apart, where -1 is no limit.
pub fn ulimit<N: std::str::FromStr>(text: &str) -> Result<(String, N, N), String> {
    let parts: Vec<_> = text.split(':').map(str::trim).collect();
    if let [name, soft, hard] = parts[..]
        && let (Ok(soft), Ok(hard)) = (soft.parse(), hard.parse())
        && !name.is_empty()
    {
        return Ok((name.to_owned(), soft, hard));
    }
    Err(format!(
        "`{text}` is not NAME:SOFT:HARD, such as memlock:-1:-1"
    ))
}

/// A request without the fields that are null or empty.
pub fn pruned(value: Value) -> Value {
    let is_set = |value: &Value| match value {
        Value::Null => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        _ => true,
    };
    match value {
        Value::Array(items) => items.into_iter().map(pruned).collect(),
        Value::Object(fields) => {
            let fields = fields.into_iter().map(|(key, value)| (key, pruned(value)));
            fields.filter(|(_, value)| is_set(value)).collect()
        }
        other => other,
    }
}
