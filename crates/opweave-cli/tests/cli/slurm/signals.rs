//! Warnings, time limits and preemption, which all leave a job the time to save.

use std::fs;

use opweave_testing::{IDLE, User, sorted, until};

use super::{MAIN, PLAIN, attached, hurry, job_folder, settings, slurm, squeue, user, wrap};

/// Prints each signal, and ends once the file `go` is there.
const LISTEN: &str = "trap 'echo USR1' USR1; trap 'echo USR2' USR2; echo ready
    until [ -e go ]; do sleep 0.2 & wait; done";

#[test]
#[ignore = "needs Slurm"]
fn usr1_and_usr2_reach_every_worker_however_they_are_sent() {
    for cluster in [MAIN, PLAIN] {
        let user = user(cluster);
        let id = user.detach("-n 2 --workers 2 --timeout 1h", LISTEN);
        user.await_ready(&id, 4);
        let number = squeue(cluster, &id, "%A");
        for how in ["--quiet", "--batch", "--full"] {
            for signal in ["USR1", "USR2"] {
                let counts = || {
                    let logs = user.logs(&id);
                    [0, 1, 2, 3].map(|rank| logs.matches(&format!("[{rank}] {signal}")).count())
                };
                let before = counts();
                slurm(cluster, "scancel", &[how, "--signal", signal, &number]);
                until(&format!("{signal} {how}"), || {
                    counts()
                        .into_iter()
                        .zip(before)
                        .all(|(now, then)| now > then)
                });
            }
        }
        user.write("go", "");
        assert_eq!(user.outcome(&id)["state"], "succeeded");
        // Without cgroups, Slurm also signals each worker itself.
        if cluster == MAIN {
            assert_eq!(user.logs(&id).matches("USR").count(), 4 * 6);
        }
    }
}

#[test]
#[ignore = "needs Slurm"]
fn slurms_warning_comes_before_the_timeout_whatever_the_grace() {
    let user = user(MAIN);
    let script = "trap 'echo warned; exit 0' USR1; while :; do sleep 1 & wait; done";
    // Slurm looks twice a minute, and warns up to one look early. That leaves 15 s to set the trap.
    let ids = ["USR1@75", "B:USR1@75"].map(|signal| {
        settings(&user, &format!("sbatch = ['--signal={signal}']"));
        user.detach("--workers 2 --timeout 2m --grace 10m", script)
    });
    for id in ids {
        assert_eq!(user.outcome(&id)["state"], "succeeded");
        assert_eq!(sorted(&user.logs(&id)), ["[0] warned", "[1] warned"]);
    }
}

#[test]
#[ignore = "needs Slurm"]
fn slurms_time_limit_leaves_room_for_the_grace() {
    let user = user(MAIN);
    let asked = |options: &str| {
        let ran = user.run(&format!("--dry-run {options}"), "true");
        let mut lines = ran.success().lines();
        let time = lines.find_map(|line| line.strip_prefix("#SBATCH --time="));
        (
            time.unwrap().to_owned(),
            ran.stderr.contains("times out after"),
        )
    };
    assert_eq!(asked("--timeout 1m --grace 2m"), ("4".into(), false));
    assert_eq!(
        asked("--timeout 3m --grace 2m --queue gpu-brief"),
        ("5".into(), false)
    );
    assert_eq!(
        asked("--timeout 5m --grace 2m --queue gpu-brief"),
        ("5".into(), true)
    );
    user.run("--timeout 10s --grace 1m --queue brief", "true")
        .fails(1, "shorter `grace`");
    settings(&user, "qos = 'strict'");
    assert_eq!(asked("--timeout 1m"), ("1".into(), true));
    settings(&user, "qos = 'minute'");

    // With no client attached, it is stopped early enough to have all of its grace.
    let script = "trap 'sleep 4; echo saved; exit' TERM; while :; do sleep 1 & wait; done";
    let id = user.detach("--timeout 1m --grace 52s", script);
    until("the end", || {
        ["FAILED", "TIMEOUT", ""].contains(&&*squeue(MAIN, &id, "%T"))
    });
    assert_eq!(user.status(&id)["reason"], "timed-out");
    assert_eq!(user.logs(&id), "saved\n");
}

/// Takes the node of the partition `grace-low` away from the job, and returns when it has gone.
fn preempt(cluster: &str, user: &User, id: &str) {
    user.await_ready(id, 2);
    user.run("--queue grace-high --cpus 16", "true").success();
    until("Slurm to forget", || squeue(cluster, id, "%T").is_empty());
}

fn a_preempted_job_reads_preempted_and_is_retried(cluster: &str) {
    const JOB: &str = "--queue grace-low --cpus 16 --workers 2";
    let user = user(cluster);
    for script in [IDLE, "echo ready; exec sleep 600"] {
        let id = user.detach(JOB, script);
        preempt(cluster, &user, &id);
        assert_eq!(user.status(&id)["reason"], "preempted", "{script}");

        let script = format!("[ $OPWEAVE_ATTEMPT = 2 ] && exit; {script}");
        let id = user.detach(&format!("{JOB} --retries 1"), &script);
        user.await_ready(&id, 2);
        let mut client = attached(&user, user.command(&["wait", &id]));
        user.run("--queue grace-high --cpus 16", "true").success();
        hurry(cluster, &id, "the end", || {
            client.try_wait().unwrap().is_some()
        });
        let said = fs::read_to_string(user.path("said")).unwrap();
        assert!(client.wait().unwrap().success(), "{said}");
        assert!(said.contains("attempt 2: Slurm preempted"), "{said}");
    }

    // Nodes that cannot ask why the workers got SIGTERM do not take it for a success.
    wrap(&user, "scontrol", r#"[ "$2" != job ] && real "$@""#);
    let id = user.detach(JOB, IDLE);
    preempt(cluster, &user, &id);
    assert_eq!(user.status(&id)["state"], "failed");
}

#[test]
#[ignore = "needs Slurm"]
fn preemption_with_grace_time_is_no_success_with_accounting() {
    a_preempted_job_reads_preempted_and_is_retried(MAIN);
}

#[test]
#[ignore = "needs Slurm"]
fn preemption_with_grace_time_is_no_success_without_accounting() {
    a_preempted_job_reads_preempted_and_is_retried(PLAIN);
}

#[test]
#[ignore = "needs Slurm"]
fn a_job_of_the_first_release_is_cancelled_by_its_own_signal() {
    let user = user(PLAIN);
    let folder = job_folder(&user);
    // What that release's script notes, and the signal on which it stops its tasks.
    let script = r#"#!/bin/bash
        trap 'echo stop >cause; echo saved >rank-0.out; echo 0 >end; exit 1' USR2
        echo $SLURM_JOB_ID >started; echo ready >rank-0.out; sleep 600 & wait"#;
    user.write("old", script);
    let swap = r#"{ grep '^#!\|^#SBATCH' "$2"; cat "$home/old"; } | real --parsable"#;
    wrap(&user, "sbatch", swap);
    let id = user.detach("--grace 1h", "true");
    user.await_ready(&id, 1);
    user.opweave(&["cancel", &id]).success();
    assert_eq!(
        fs::read(folder(&id).join("rank-0.out")).unwrap(),
        b"saved\n"
    );
    assert_eq!(user.status(&id)["state"], "cancelled");
}
