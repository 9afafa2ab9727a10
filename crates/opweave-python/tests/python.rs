//! The `python` suite: builds the wheel, and runs pytest against what it installs.

#![cfg(test)]

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// Unoptimised and without the cluster backends, which take many minutes to build.
const BUILD: &str = "--profile dev --no-default-features --features extension,nccl";

#[test]
#[ignore = "needs Python with torch, transformers, maturin and pytest"]
fn the_wheel_passes_its_tests() {
    let scratch = tempfile::tempdir().unwrap();
    let (wheels, site) = (scratch.path().join("wheels"), scratch.path().join("site"));
    run(python("maturin build --locked --compatibility linux")
        .args(BUILD.split(' '))
        .arg("--out")
        .arg(&wheels));
    let wheel = fs::read_dir(&wheels)
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    run(python("pip install --quiet --no-deps --target")
        .arg(&site)
        .arg(&wheel));

    // Side by side, since each half mostly keeps to one core.
    let halves = ["distilgpt2", "not distilgpt2"].map(|half| {
        python("pytest -q -p no:cacheprovider --durations=3 -k")
            .arg(half)
            .env("PYTHONPATH", &site)
            .env("TEST_WHEEL", &wheel)
            .env("MATURIN_PEP517_ARGS", BUILD)
            .spawn()
            .unwrap()
    });
    let outcomes = halves.map(|mut half| half.wait().unwrap());
    assert!(
        outcomes.iter().all(|outcome| outcome.success()),
        "pytest failed"
    );
}

fn python(module_and_arguments: &str) -> Command {
    let python = env::var_os("TEST_PYTEST_PYTHON").expect("run `cargo xtask test --suite python`");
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
