//! Scripts written against each release's command line.
//!
//! They have to keep passing as they are: add a script for a new release, and edit no old one.

use std::path::Path;
use std::process::{Command, Stdio};

#[test]
fn release_0_1() {
    run(include_str!("v0_1.sh"));
}

#[test]
fn release_0_2() {
    run(include_str!("v0_2.sh"));
}

#[allow(clippy::unwrap_used, reason = "a test's helper")]
fn run(script: &str) {
    let home = tempfile::tempdir().unwrap();
    let bin = Path::new(env!("CARGO_BIN_EXE_opweave")).parent().unwrap();
    let output = Command::new("bash")
        .args(["--norc", "-c", script])
        .env_clear()
        .env("HOME", home.path())
        .env("PATH", format!("{}:/usr/bin:/bin", bin.display()))
        .current_dir(home.path())
        .stdin(Stdio::null())
        .output()
        .unwrap();
    let trace = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{trace}");
}
