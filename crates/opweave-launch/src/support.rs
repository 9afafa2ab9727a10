//! What the built-in backends share beyond [`backend`](crate::backend). It is no part of the API,
//! and may change in any release.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::{StreamExt, stream};
use opweave_job::{JobSpec, Role, parse_duration};
use serde::{Deserialize, Deserializer, de};

use crate::backend::Launch;
use crate::{Error, ErrorKind, Result};

/// Locks a mutex whose contents a panic cannot leave half changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Makes all of `calls`, so many at once and whichever fail, and then gives the first error.
pub async fn call_all(at_once: usize, calls: Vec<impl Future<Output = Result<()>>>) -> Result<()> {
    let answers = stream::iter(calls).buffer_unordered(at_once);
    answers.collect::<Vec<_>>().await.into_iter().collect()
}

/// The refusal of one of a role's keys.
pub fn role_fault(role: &Role, why: impl Display) -> Error {
    Error::invalid(format_args!("role `{}`: {why}", role.name))
}

/// The GPUs of all the job's replicas together.
pub fn gpus_wanted(job: &JobSpec) -> usize {
    let of_role =
        |role: &Role| (role.replicas as usize).saturating_mul(role.resources.gpus as usize);
    job.roles.iter().map(of_role).fold(0, usize::saturating_add)
}

/// Whether the job with this id, on any backend, is known to have ended. It looks as
/// `opweave status` does, and so clears up after a job whose supervisor was killed.
pub async fn has_ended(launch: &Launch, id: String) -> bool {
    let look = async { launch.launchers.attach(&id.parse()?).await?.poll().await };
    match look.await {
        Ok(status) => status.state.is_final(),
        Err(error) => error.kind() == ErrorKind::NotFound,
    }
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
    let value = serde_json::Value::deserialize(input)?;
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
