//! The launcher against a strict stand-in for AWS, through the real SDK.

#![allow(clippy::unwrap_used)]

mod conformance;
mod discovery;
mod endings;
mod gangs;
mod images;
mod logging;
mod overlay;
mod requests;
mod restarts;
mod scenarios;
mod stand_in;
mod workers;
mod world;
