//! How often, and how far apart, a call is tried.

use std::error::Error;

use aws_sdk_batch::config::interceptors::FinalizerInterceptorContextRef;
use aws_sdk_batch::config::retry::{RetryConfig, RetryPartition, TokenBucket};
use aws_sdk_batch::config::{ConfigBag, Intercept, RuntimeComponents};
use opweave_backend::calls::{Backoff, backoff, unmuted};

use crate::options::Timing;

/// The longest pause between tries, in units of the first.
const MAX_BACKOFF: u32 = 50;

/// A throttled call has certainly reached a working service, so it is worth more patience.
pub(crate) fn most_tries(is_throttled: bool) -> u32 {
    if is_throttled { 13 } else { 6 }
}

pub(crate) fn pauses(timing: Timing) -> Backoff {
    let pauses = backoff(timing.retry_delay, timing.retry_delay * MAX_BACKOFF);
    pauses.without_max_times().with_jitter()
}

/// The SDK's usual quota of retries would run out in one long spell of throttling.
pub(crate) fn no_quota() -> RetryPartition {
    RetryPartition::custom("opweave")
        .token_bucket(TokenBucket::unlimited())
        .build()
}

/// Logs each failed try of the SDK's, and says how many it may make.
#[derive(Debug)]
pub(crate) struct Tries(pub(crate) Timing);

impl Intercept for Tries {
    fn name(&self) -> &'static str {
        "Tries"
    }

    fn read_after_attempt(
        &self,
        context: &FinalizerInterceptorContextRef<'_>,
        _: &RuntimeComponents,
        settings: &mut ConfigBag,
    ) -> Result<(), Box<dyn Error + Send + Sync>> {
        let status = context.response().map(|response| response.status());
        unmuted(|| match status {
            Some(status) if status.is_success() => {}
            Some(status) => tracing::debug!("AWS: one try of a call got HTTP {status}"),
            None => tracing::debug!("AWS: one try of a call got no answer"),
        });
        // Of the client's errors, the SDK repeats only throttling.
        let tries = most_tries(status.is_some_and(|status| status.is_client_error()));
        let retries = RetryConfig::standard()
            .with_max_attempts(tries)
            .with_initial_backoff(self.0.retry_delay)
            .with_max_backoff(self.0.retry_delay * MAX_BACKOFF);
        settings.interceptor_state().store_put(retries);
        Ok(())
    }
}
