//! Keeps what AWS's SDK sends and receives out of a program's log.

use opweave_backend::calls;
use tracing::{Dispatch, dispatcher};

/// The modules that log whole requests, answers and credentials, all at `trace`.
const TELLTALES: [&str; 5] = [
    "aws_config::credential_process",
    "aws_sigv4::http_request::sign",
    "aws_smithy_runtime::client::orchestrator",
    "aws_smithy_runtime::client::orchestrator::auth",
    "aws_smithy_runtime::client::orchestrator::http",
];

/// [`calls::muted`], for a call of the SDK's.
pub fn muted<F: Future>(call: F) -> impl Future<Output = F::Output> {
    let is_heard = |target: &str| log::log_enabled!(target: target, log::Level::Trace);
    if TELLTALES.into_iter().any(is_heard) {
        // `tracing` hands its events to `log` only until a subscriber has been set, however briefly.
        drop(dispatcher::set_default(&Dispatch::none()));
    }
    calls::muted(call)
}
