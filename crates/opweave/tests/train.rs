//! The training example, run as a user would run it.

#![allow(clippy::unwrap_used)]

use std::process::{Command, Output};

/// `cargo test` builds the examples beside the tests, unless it is told to build only one test.
fn train(text: &str, args: &[&str]) -> Output {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("README.md"), text).unwrap();
    let example = std::env::current_exe()
        .unwrap()
        .with_file_name("../examples/train");
    let mut command = Command::new(example);
    command
        .args(args)
        .current_dir(&dir)
        .env("OPWEAVE_STATE_DIR", dir.path().join("state"));
    command
        .env_remove("RANK")
        .output()
        .expect("the example is built")
}

fn losses_and_sample(output: Output) -> (Vec<f64>, String) {
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let stdout = String::from_utf8(output.stdout).unwrap();
    let (steps, sample) = stdout.split_once("sample:\n").unwrap();
    let loss = |(index, line): (usize, &str)| {
        let loss = line
            .strip_prefix(&format!("step {} loss ", index + 1))
            .unwrap();
        assert_eq!(loss.split_once('.').unwrap().1.len(), 6, "{line}");
        loss.parse().unwrap()
    };
    (
        steps.lines().enumerate().map(loss).collect(),
        sample.to_owned(),
    )
}

#[test]
fn the_loss_falls_and_does_not_depend_on_the_split() {
    let text = "It takes a job from its queue to its last tensor, naïvely or not. 模型\n";
    let on = |ranks| losses_and_sample(train(text, &["--ranks", ranks, "--steps", "8"]));
    let (alone, sample) = on("1");
    assert!(alone.len() == 8 && alone[7] < 0.9 * alone[0], "{alone:?}");
    assert!(
        sample.chars().count() > 100 && sample.chars().all(|c| text.contains(c)),
        "{sample}"
    );
    for ranks in ["2", "4"] {
        let (split, _) = on(ranks);
        assert_eq!(split.len(), 8);
        assert!(
            alone.iter().zip(&split).all(|(a, b)| (a - b).abs() < 1e-4),
            "{alone:?} {split:?}"
        );
    }
}

#[test]
fn a_text_that_cannot_be_learnt_is_named() {
    for (args, cause) in [
        (&["absent.txt"][..], "cannot read absent.txt"),
        (&[], "README.md is empty"),
    ] {
        let output = train("", args);
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(cause)
        );
    }
}
