//! Leaving a job, and coming back to it from other processes.

use std::fs;
use std::thread;

use serde_json::json;

use crate::shell::{Shell, eventually, finish, sorted};

#[test]
fn a_detached_job_can_be_looked_at_followed_waited_for_and_removed() {
    let shell = Shell::new();
    let id = shell.detach(
        "--name train -n 2",
        "echo early $RANK; until [ -e go ]; do sleep 0.05; done; echo late $RANK",
    );
    let mut expected = json!({"id": id, "name": "train", "queue": "local", "attempt": 1, "state": "running",
                              "reason": null, "exit_code": null, "failed_rank": null, "message": null});
    assert_eq!(shell.status("train"), expected);
    eventually(|| sorted(&shell.opweave("logs train").stdout) == ["[0] early 0", "[1] early 1"]);
    assert!(shell.opweave("list").stdout.contains(&id));
    assert_eq!(shell.opweave("remove train").code, 1);
    assert_eq!(shell.opweave("logs train --rank 2").code, 2);

    thread::scope(|scope| {
        let follower = scope.spawn(|| shell.opweave("logs train --follow --rank 1"));
        let waiter = scope.spawn(|| shell.opweave(&format!("wait {id}")));
        shell.write("project/go", "");
        assert_eq!(follower.join().unwrap().stdout, "early 1\nlate 1\n");
        assert_eq!(waiter.join().unwrap().code, 0);
    });
    (expected["state"], expected["exit_code"]) = (json!("succeeded"), json!(0));
    assert_eq!(shell.opweave("cancel train").code, 0);
    assert_eq!(shell.jobs(), [expected]);
    assert_eq!(shell.opweave("remove train").code, 0);
    assert_eq!(shell.opweave("status train").code, 2);
}

#[test]
fn a_detached_job_keeps_its_retries_and_its_timeout() {
    let shell = Shell::new();
    let retried = shell.detach(
        "--retries 1",
        "echo try $OPWEAVE_ATTEMPT; [ $OPWEAVE_ATTEMPT = 2 ]",
    );
    let limited = shell.detach("--timeout 300ms", "sleep 600");
    eventually(|| {
        shell.status(&retried)["state"] == "succeeded"
            && shell.status(&limited)["reason"] == "timed-out"
    });
    assert_eq!(
        shell.opweave(&format!("logs {retried}")).stdout,
        "try 1\ntry 2\n"
    );
}

#[test]
fn cancel_gives_the_grace_period_and_returns_once_the_worker_has_gone() {
    let shell = Shell::new();
    shell.detach(
        "--name job --grace 0",
        "trap 'sleep 1; echo saved; exit 0' TERM; echo ready; sleep 600 & wait",
    );
    eventually(|| shell.opweave("logs job").stdout == "ready\n");
    assert_eq!(shell.opweave("cancel job --grace 1h").code, 0);
    assert_eq!(shell.opweave("logs job").stdout, "ready\nsaved\n");
    assert_eq!(shell.opweave("wait job").code, 130);
}

#[test]
fn another_shell_waits_for_gpus_and_says_why() {
    let shell = Shell::new();
    let holder = shell.detach("-n 2 --gpus 2", "sleep 600");
    let refused = shell.run("--gpus 1 --pending-timeout 1s", "true");
    assert_eq!(refused.code, 1);
    assert!(
        refused.stderr.contains(&format!(
            "\nqueued: waiting for 1 of this host's GPUs: 0 free, the rest held by {holder}\n"
        )),
        "{refused:?}"
    );

    let waiting = shell.detach("--gpus 1", "echo $CUDA_VISIBLE_DEVICES");
    assert_eq!(shell.status(&waiting)["state"], "queued");
    shell.opweave(&format!("cancel {holder}"));
    assert_eq!(
        shell.opweave(&format!("logs --follow {waiting}")).stdout,
        "0\n"
    );
}

#[test]
fn gpus_are_found_through_nvidia_smi() {
    let shell = Shell::new();
    shell.write(
        "bin/nvidia-smi",
        "#!/bin/sh\necho 'GPU 0: A (UUID: GPU-a)'; echo 'GPU 1: A (UUID: GPU-b)'",
    );
    // A copy made by another process, since a file that this one has open for writing cannot be run.
    finish(
        std::process::Command::new("install")
            .args(["-D", "bin/nvidia-smi", "tools/nvidia-smi"])
            .current_dir(shell.path("")),
    );
    let mut command = shell.command(
        "run --gpus 2",
        Some("echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER"),
    );
    command.env_remove("CUDA_VISIBLE_DEVICES").env(
        "PATH",
        format!("{}:/usr/bin:/bin", shell.path("tools").display()),
    );
    assert_eq!(finish(&mut command).stdout, "0,1 PCI_BUS_ID\n");
}

#[test]
fn many_commands_at_once_agree() {
    let shell = Shell::new();
    thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| {
                let id = shell.detach("", "sleep 600");
                thread::scope(|scope| {
                    for words in [
                        "list".to_owned(),
                        format!("cancel {id}"),
                        format!("cancel {id} --grace 0"),
                        format!("status {id}"),
                    ] {
                        let shell = &shell;
                        scope.spawn(move || assert_eq!(shell.opweave(&words).code, 0));
                    }
                });
                assert_eq!(shell.status(&id)["state"], "cancelled");
                assert_eq!(shell.opweave(&format!("remove {id}")).code, 0);
            });
        }
    });
    assert_eq!(
        fs::read_dir(shell.path(".local/state/opweave/jobs"))
            .unwrap()
            .count(),
        0
    );
}

#[test]
fn a_slip_in_a_settings_file_does_not_keep_a_job_from_being_cancelled() {
    let shell = Shell::new();
    let id = shell.detach("", "sleep 600");
    shell.write("project/opweave.toml", "retrys = 1");
    assert_eq!(shell.run("", "true").code, 2);
    let ran = shell.opweave(&format!("cancel {id}"));
    assert!(
        ran.code == 0 && ran.stderr.starts_with("warning: opweave.toml:1"),
        "{ran:?}"
    );
}
