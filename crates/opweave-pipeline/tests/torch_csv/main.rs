//! PyTorch loads the files that we write, and trains correctly with them.

#![allow(clippy::unwrap_used)]

use std::process::Command;

use opweave_pipeline::csv::{self, Form};
use opweave_pipeline::{Named, Pipeline};

#[test]
#[ignore = "needs PyTorch"]
fn pytorch_trains_with_every_exported_schedule() {
    let dir = tempfile::tempdir().unwrap();
    let mut expected = Vec::new();
    for &schedule in Named::ALL {
        let plan = opweave_schedule::plan(&Pipeline::new(schedule, 2, 5).graph().unwrap()).unwrap();
        for (form, name) in [
            (Form::ComputeOnly, "compute_only"),
            (Form::ComputeComms, "compute_comms"),
        ] {
            let file = format!("{schedule}.{name}.csv");
            std::fs::write(dir.path().join(&file), csv::write(&plan, form).unwrap()).unwrap();
            expected.push(file);
        }
    }
    let output = Command::new(std::env::var("TEST_PYTHON").unwrap())
        .arg(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/tests/torch_csv/train.py"
        ))
        .arg(dir.path())
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    expected.sort();
    assert_eq!(
        String::from_utf8_lossy(&output.stdout)
            .lines()
            .collect::<Vec<_>>(),
        expected
    );
}
