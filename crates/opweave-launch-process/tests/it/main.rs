//! The local launcher, with real processes.

mod conformance;
mod containment;
mod gpus;
mod starting;
mod support;
