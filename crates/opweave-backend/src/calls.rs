//! Calls to a service: each is logged with its duration and outcome, and so is each retry.

use std::fmt::Display;
use std::time::Duration;

pub use backon::ExponentialBuilder as Backoff;
use backon::{BackoffBuilder, Retryable};
use futures::{FutureExt, StreamExt, stream};
use tokio::time::Instant;
use tracing::{debug, trace};

pub use crate::mute::{muted, unmuted};
use crate::secrets::hide_current;
use crate::{Error, ErrorKind, Result};

/// How many times a call is made for a caller who is waiting for its answer.
pub const TRIES: usize = 4;

const USUAL: Backoff = backoff(Duration::from_millis(250), Duration::from_secs(30));

/// Pauses that double from `first` up to `longest`, for [`TRIES`] tries.
pub const fn backoff(first: Duration, longest: Duration) -> Backoff {
    let pauses = Backoff::new().with_min_delay(first).with_max_delay(longest);
    pauses.with_max_times(TRIES - 1)
}

/// The pause after so many failures in a row, for a caller who never gives up.
pub fn pause_after(failures: usize) -> Duration {
    let pauses = USUAL.with_max_times(failures).build();
    pauses.last().unwrap_or_default()
}

/// Logs `call` under the name `what`, which must hold no secret. Its error may.
pub fn traced<T, E: Display>(
    what: &str,
    call: impl Future<Output = Result<T, E>>,
) -> impl Future<Output = Result<T, E>> {
    // At this level a call that never returns shows too.
    trace!("{what}: begun");
    let began = Instant::now();
    call.inspect(move |outcome| match (outcome, began.elapsed()) {
        (Ok(_), took) => debug!("{what}: ok in {took:.1?}"),
        (Err(error), took) => debug!("{what}: failed in {took:.1?}: {}", hide_current(error)),
    })
}

/// Makes a call again, a few times, while the backend is unavailable.
pub async fn retry<T, F: Future<Output = Result<T>>>(call: impl FnMut() -> F) -> Result<T> {
    let may_pass = |error: &Error| error.kind() == ErrorKind::Unavailable;
    retry_when(USUAL, may_pass, call).await
}

/// Makes a call again after each of `pauses`, while `may_pass` holds of its error.
pub async fn retry_when<T, E: Display, F: Future<Output = Result<T, E>>>(
    pauses: Backoff,
    may_pass: impl FnMut(&E) -> bool,
    call: impl FnMut() -> F,
) -> Result<T, E> {
    let log = |error: &E, pause| log_retry(error, pause);
    call.retry(pauses).when(may_pass).notify(log).await
}

/// Logs that a call which failed with `error` is made again after `pause`.
pub fn log_retry(error: impl Display, pause: Duration) {
    debug!("retrying in {pause:.1?}: {}", hide_current(error));
}

/// Makes all of `calls`, so many at once and whichever fail, and then gives the first error.
pub async fn call_all(at_once: usize, calls: Vec<impl Future<Output = Result<()>>>) -> Result<()> {
    let answers = stream::iter(calls).buffer_unordered(at_once);
    answers.collect::<Vec<_>>().await.into_iter().collect()
}
