//! Leaving a job, and coming back to it from other processes.

use std::fs;
use std::thread;

use opweave::launch::LocalLauncher;
use opweave::launch::conformance::Suite;
use opweave_testing::{Ran, sorted, until};
use serde_json::json;

use super::user;
use crate::scenarios;

#[test]
fn a_detached_job_can_be_looked_at_followed_waited_for_and_removed() {
    let user = user();
    let id = user.detach(
        "--name train -n 2",
        "echo early $RANK; until [ -e go ]; do sleep 0.05; done; echo late $RANK",
    );
    let mut expected = json!({"id": id, "name": "train", "queue": "local", "attempt": 1, "state": "running",
                              "reason": null, "exit_code": null, "failed_rank": null, "message": null});
    let mut status = user.status("train");
    let silence = status.as_object_mut().unwrap().remove("silent_seconds");
    assert!(silence.unwrap().is_u64() && status["ended"].is_null());
    for key in [
        "backend",
        "backend_id",
        "command",
        "submitted",
        "started",
        "ended",
        "attempts",
    ] {
        expected[key] = status[key].clone();
    }
    assert_eq!(status, expected);
    until("both lines", || {
        sorted(&user.opweave("logs train").stdout) == ["[0] early 0", "[1] early 1"]
    });
    assert!(user.opweave("list").stdout.contains(&id));
    assert_eq!(user.opweave("remove train").code, 1);
    assert_eq!(user.opweave("logs train --rank 2").code, 2);

    thread::scope(|scope| {
        let follower = scope.spawn(|| user.opweave("logs train --follow --rank 1"));
        let waiter = scope.spawn(|| user.opweave(&format!("wait {id}")));
        user.write("go", "");
        assert_eq!(follower.join().unwrap().stdout, "early 1\nlate 1\n");
        assert_eq!(waiter.join().unwrap().code, 0);
    });
    (expected["state"], expected["exit_code"]) = (json!("succeeded"), json!(0));
    assert_eq!(user.opweave("cancel train").code, 0);
    expected["ended"] = user.status("train")["ended"].as_str().unwrap().into();
    assert_eq!(user.jobs(), [expected]);
    assert_eq!(user.opweave("remove train").code, 0);
    assert_eq!(user.opweave("status train").code, 2);
}

#[test]
fn a_detached_job_keeps_its_retries_and_its_timeout() {
    let user = user();
    let retried = user.detach(
        "--retries 1",
        "echo try $OPWEAVE_ATTEMPT; [ $OPWEAVE_ATTEMPT = 2 ]",
    );
    let limited = user.detach("--timeout 300ms", "sleep 600");
    until("both outcomes", || {
        user.status(&retried)["state"] == "succeeded"
            && user.status(&limited)["reason"] == "timed-out"
    });
    assert_eq!(
        user.opweave(&format!("logs {retried}")).stdout,
        "try 1\ntry 2\n"
    );
}

#[tokio::test]
async fn detached_gangs_conform() {
    let scratch = tempfile::tempdir().unwrap();
    scenarios::conforms_with_a_keeper(Suite::new(LocalLauncher::new(), scratch.path())).await;
}

#[test]
fn status_says_how_long_a_job_has_been_silent() {
    let user = user();
    let id = user.detach(
        "",
        "until [ -e go ]; do sleep 0.1; done; while sleep 0.1; do echo; done",
    );
    let silence = || user.status(&id)["silent_seconds"].as_u64().unwrap();
    until("two silent seconds", || silence() >= 2);
    assert!(
        user.opweave(&["status", &id])
            .success()
            .contains("silent for")
    );
    user.write("go", "");
    until("output", || silence() == 0);
}

#[test]
fn cancel_gives_the_grace_period_and_returns_once_the_worker_has_gone() {
    let user = user();
    user.detach(
        "--name job --grace 0",
        "trap 'sleep 1; echo saved; exit 0' TERM; echo ready; sleep 600 & wait",
    );
    until("the worker", || {
        user.opweave("logs job").stdout == "ready\n"
    });
    assert_eq!(user.opweave("cancel job --grace 1h").code, 0);
    assert_eq!(user.opweave("logs job").stdout, "ready\nsaved\n");
    assert_eq!(user.opweave("wait job").code, 130);
}

#[test]
fn another_shell_waits_for_gpus_and_says_why() {
    let user = user();
    let holder = user.detach("-n 2 --gpus 2", "sleep 600");
    let refused = user.run("--gpus 1 --pending-timeout 1s", "true");
    assert_eq!(refused.code, 1);
    assert!(
        refused.stderr.contains(&format!(
            "\nqueued: waiting for 1 of this host's GPUs: 0 free, the rest held by {holder}\n"
        )),
        "{refused:?}"
    );

    let waiting = user.detach("--gpus 1", "echo $CUDA_VISIBLE_DEVICES");
    assert_eq!(user.status(&waiting)["state"], "queued");
    user.opweave(&format!("cancel {holder}"));
    assert_eq!(
        user.opweave(&format!("logs --follow {waiting}")).stdout,
        "0\n"
    );
}

#[test]
fn gpus_are_found_through_nvidia_smi() {
    let user = user();
    user.write_script(
        "bin/nvidia-smi",
        "echo 'GPU 0: A (UUID: GPU-a)'; echo 'GPU 1: A (UUID: GPU-b)'",
    );
    let mut command = user.job("--gpus 2", "echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER");
    command.env_remove("CUDA_VISIBLE_DEVICES");
    assert_eq!(Ran::of(&mut command).stdout, "0,1 PCI_BUS_ID\n");
}

#[test]
fn many_commands_at_once_agree() {
    let user = user();
    thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| {
                let id = user.detach("", "sleep 600");
                thread::scope(|scope| {
                    for words in [
                        "list".to_owned(),
                        format!("cancel {id}"),
                        format!("cancel {id} --grace 0"),
                        format!("status {id}"),
                    ] {
                        let user = &user;
                        scope.spawn(move || assert_eq!(user.opweave(&words).code, 0));
                    }
                });
                assert_eq!(user.status(&id)["state"], "cancelled");
                assert_eq!(user.opweave(&format!("remove {id}")).code, 0);
            });
        }
    });
    assert_eq!(
        fs::read_dir(user.path(".local/state/opweave/jobs"))
            .unwrap()
            .count(),
        0
    );
}

#[test]
fn a_slip_in_a_settings_file_does_not_keep_a_job_from_being_cancelled() {
    let user = user();
    let id = user.detach("", "sleep 600");
    user.write("opweave.toml", "retrys = 1");
    assert_eq!(user.run("", "true").code, 2);
    let ran = user.opweave(&format!("cancel {id}"));
    assert!(
        ran.code == 0 && ran.stderr.starts_with("warning: opweave.toml:1"),
        "{ran:?}"
    );
}
