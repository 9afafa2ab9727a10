//! Ctrl-C and SIGTERM, which cancel the job instead of ending the command.

use std::fmt::Display;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use opweave::launch;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::failure::{Failure, Result};
use crate::output;

/// Of a command whose job was cancelled.
pub(super) const EXIT_CODE: u8 = 130;

/// A hang-up is not among them: it ends the command, and a cluster's job goes on.
pub(super) struct Interrupts {
    interrupt: Signal,
    terminate: Signal,
}

impl Interrupts {
    pub(super) fn new() -> Result<Self> {
        let listen = |kind| {
            signal(kind)
                .map_err(|cause| Failure::no(format_args!("cannot handle signals: {cause}")))
        };
        Ok(Self {
            interrupt: listen(SignalKind::interrupt())?,
            terminate: listen(SignalKind::terminate())?,
        })
    }

    /// The first interrupt has `stop` cancel `what` with `grace`, and the second has it kill. Returns
    /// if that is refused, or at the third, which leaves `which` to the backend.
    pub(super) async fn stop<T, Stop: Future<Output = launch::Result<T>>>(
        &mut self,
        what: &str,
        which: impl Display,
        grace: Option<Duration>,
        stop: impl Fn(Option<Duration>) -> Stop,
    ) -> Failure {
        let cancelling = format!("cancelling; interrupt again to kill {what} at once");
        let killing = (Some(Duration::ZERO), format!("killing {what}"));
        let mut steps = [(grace, cancelling), killing].into_iter();
        let mut stops = FuturesUnordered::<Stop>::new();
        loop {
            tokio::select! {
                Some(stopped) = stops.next() => {
                    if let Err(refusal) = stopped {
                        return refusal.into();
                    }
                }
                () = self.next() => {
                    let Some((grace, note)) = steps.next() else {
                        let message = format!("{which} may not have stopped yet");
                        let hint = "`opweave cancel` waits until it has";
                        return Failure::new(EXIT_CODE, message).with_hint(hint);
                    };
                    output::note(note);
                    stops.push(stop(grace));
                }
            }
        }
    }

    pub(super) async fn next(&mut self) {
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
        }
    }
}
