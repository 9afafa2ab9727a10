//! Waiting for what can only be polled.

use std::thread;
use std::time::{Duration, Instant};

use opweave_tensor::{BoxError, Error, Result};
use opweave_transport::Cancel;

/// A sleep would be a large part of a wait that is shorter than this.
const SPIN: Duration = Duration::from_millis(5);
/// However long the wait: the GPU is idle for as long as the host oversleeps.
const SLEEP: Duration = Duration::from_micros(50);

/// Asks until `done` says yes, or either of the two fails.
pub(crate) fn until(
    cancel: Cancel<'_>,
    mut done: impl FnMut() -> Result<bool>,
) -> Result<(), BoxError> {
    let start = Instant::now();
    while !done()? {
        cancel()?;
        match start.elapsed() < SPIN {
            true => thread::yield_now(),
            false => thread::sleep(SLEEP),
        }
    }
    Ok(())
}

/// Ends waits once `timeout` has passed, counted from now.
pub(crate) fn within(timeout: Duration) -> impl Fn() -> Result<(), Error> {
    let start = Instant::now();
    move || {
        if start.elapsed() < timeout {
            return Ok(());
        }
        Err(Error::lost(format!(
            "NCCL did not finish within {timeout:?}"
        )))
    }
}
