//! The named schedules and the CSV, through the public API.

#![allow(clippy::unwrap_used)]

mod csv;
mod named;
mod split;
