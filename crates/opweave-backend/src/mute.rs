//! Keeps the services' client libraries out of a program's own log, since they log what they send.

use std::sync::LazyLock;

use futures::FutureExt;
use tracing::instrument::WithSubscriber;
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, dispatcher};

/// Unlike `Dispatch::none` it is registered, so the libraries' events stay on for other callers.
static MUTE: LazyLock<Dispatch> = LazyLock::new(|| Dispatch::new(NoSubscriber::new()));

tokio::task_local! {
    static OUTER: Dispatch;
}

/// Runs a client library's `call`, and drops its `tracing` events.
pub fn muted<F: Future>(call: F) -> impl Future<Output = F::Output> {
    match dispatcher::get_default(Dispatch::clone) {
        // Setting any subscriber would end the forwarding of the program's own events to `log`.
        outer if outer.is::<NoSubscriber>() => call.left_future(),
        outer => (OUTER.scope(outer, call.with_subscriber(MUTE.clone()))).right_future(),
    }
}

/// Lets the events of `log` through, from within a [`muted`] call.
pub fn unmuted(log: impl FnOnce()) {
    match OUTER.try_with(Dispatch::clone) {
        Ok(outer) => dispatcher::with_default(&outer, log),
        Err(_) => log(),
    }
}
