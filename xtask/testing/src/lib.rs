//! What the tests share: a [`User`] who types `opweave` commands, what they [`Ran`] to, and a
//! [`Logger`].

#![allow(
    clippy::unwrap_used,
    clippy::panic,
    reason = "this is how a test fails"
)]

mod logger;
mod process;
mod ran;
mod user;

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

pub use rustix::process::Signal;

pub use crate::logger::Logger;
pub use crate::process::{Process, is_alive, proc_field, signal, started};
pub use crate::ran::Ran;
pub use crate::user::{User, Words};

/// A script that ends with 0 on SIGTERM, and otherwise never.
pub const IDLE: &str = "trap 'exit 0' TERM; echo ready $RANK; while :; do sleep 1 & wait; done";

/// Waits until something holds. Only a hang runs out of time, however loaded the machine.
#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        let waited = began.elapsed();
        assert!(waited.as_secs() < 180, "timed out waiting for {what}");
        // Quick for what is quick, and light on a server for what is not.
        thread::sleep((waited / 2).clamp(Duration::from_millis(5), Duration::from_millis(250)));
    }
}

/// A variable that a suite's server has set.
pub fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("{name} is not set: use `cargo xtask test --suite`"))
}

/// What another program prints, trimmed. It has to succeed.
#[track_caller]
pub fn tool(program: &str, words: impl Words) -> String {
    let ran = Ran::of(Command::new(program).args(words.words()));
    ran.success().trim().to_owned()
}

/// A path as text.
pub fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

/// The lines of `text`, sorted, since replicas write when they like.
pub fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<&str> = text.lines().collect();
    lines.sort_unstable();
    lines
}
