//! Batch's times.

use std::time::{Duration, UNIX_EPOCH};

/// The time as Batch gives it: milliseconds since 1970.
pub(crate) fn now_millis() -> i64 {
    let elapsed = UNIX_EPOCH.elapsed().unwrap_or_default();
    i64::try_from(elapsed.as_millis()).unwrap_or(i64::MAX)
}

/// How long ago such a time was.
pub(crate) fn since(millis: i64) -> Duration {
    let elapsed = now_millis().saturating_sub(millis);
    Duration::from_millis(elapsed.try_into().unwrap_or(0))
}

/// The time that is so many milliseconds after 1970.
pub(crate) fn time_of(millis: i64) -> std::time::SystemTime {
    std::time::UNIX_EPOCH + Duration::from_millis(millis.try_into().unwrap_or(0))
}
