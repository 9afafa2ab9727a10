//! The `python` suite: builds the wheel, and runs pytest against what it installs.

#![cfg(test)]

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

/// Unoptimised and without the cluster backends, which take many minutes to build.
const BUILD: &str = "--profile dev --no-default-features --features extension,nccl";

/// The variables that name a Python with the newest PyTorch that is supported, and with the oldest.
const NEWEST: &str = "TEST_PYTEST_PYTHON";
const OLDEST: &str = "TEST_OLDEST_PYTHON";
/// The tests of all that uses PyTorch's private names, and of the bundle for a machine with a GPU.
const ON_THE_OLDEST: [&str; 6] = [
    "splitting",
    "replay",
    "compile",
    "loop",
    "copies",
    "gpu_bundle",
];

#[test]
#[ignore = "needs Python with torch, transformers, maturin and pytest"]
fn the_wheel_passes_its_tests() {
    let scratch = tempfile::tempdir().unwrap();
    let (wheels, site) = (scratch.path().join("wheels"), scratch.path().join("site"));
    run(
        python(NEWEST, "maturin build --locked --compatibility linux")
            .args(BUILD.split(' '))
            .arg("--out")
            .arg(&wheels),
    );
    let wheel = fs::read_dir(&wheels)
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    run(python(NEWEST, "pip install --quiet --no-deps --target")
        .arg(&site)
        .arg(&wheel));

    let pytest = |interpreter, which: &str| {
        let mut command = python(interpreter, "pytest -q -p no:cacheprovider --durations=3");
        command
            .args(which.split(';'))
            .env("PYTHONPATH", &site)
            .env("TEST_WHEEL", &wheel)
            .env("MATURIN_PEP517_ARGS", BUILD);
        move || command.status().unwrap().success()
    };
    let files = ON_THE_OLDEST.map(|name| format!("crates/opweave-python/tests/test_{name}.py"));
    let (mut pretrained, mut oldest, mut rest) = (
        pytest(NEWEST, "-k;distilgpt2"),
        pytest(OLDEST, &files.join(";")),
        pytest(NEWEST, "-k;not distilgpt2 and not gpu_bundle"),
    );
    // Side by side, since each half mostly keeps to one core.
    let passed = thread::scope(|scope| {
        let half = scope.spawn(|| pretrained() & oldest());
        rest() & half.join().unwrap()
    });
    assert!(passed, "pytest failed");
}

fn python(interpreter: &str, module_and_arguments: &str) -> Command {
    let python = env::var_os(interpreter).expect("run `cargo xtask test --suite python`");
    let python = PathBuf::from(python);
    let mut command = Command::new(&python);
    command
        .arg("-m")
        .args(module_and_arguments.split(' '))
        .current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."))
        .env("PYO3_PYTHON", &python)
        // Apart from the workspace's, because one test builds a copy of the sources.
        .env(
            "CARGO_TARGET_DIR",
            Path::new(env!("CARGO_TARGET_TMPDIR")).join("wheel"),
        );
    command
}

fn run(command: &mut Command) {
    assert!(command.status().unwrap().success(), "{command:?}");
}
