//! Nothing outlives the job.

use std::time::{Duration, Instant};

use opweave_job::{JobSpec, Reason, State};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::{Machine, all_output, first_line, is_alive, processes_of, sh};

/// Starts a child that ignores SIGTERM, and an orphan in a session of its own with no environment,
/// and prints their ids.
const ESCAPEES: &str = r#"
    deaf=$(sh -c 'trap "" TERM; echo $$; exec sleep 600 > /dev/null' &)
    gone=$(setsid env -i /bin/sh -c 'trap "" TERM; echo $$; exec sleep 600 > /dev/null' &)
    echo $deaf $gone"#;

#[tokio::test]
async fn a_job_is_cancelled_and_its_gpus_free_only_when_its_last_process_is_gone() {
    let machine = Machine::new();
    let job = machine
        .launch(sh(&format!("{ESCAPEES}; exec sleep 600")).gpus(4))
        .await;
    let pids = first_line(&job, 0).await;
    assert_eq!(pids.split(' ').filter(|pid| is_alive(pid)).count(), 2);
    let check = format!("for pid in {pids}; do test ! -e /proc/$pid || exit 1; done");
    let next = machine.launch(sh(&check).gpus(1)).await;

    let (grace, began) = (Duration::from_secs(1), Instant::now());
    assert_eq!(
        job.terminate(Some(grace)).await.unwrap().state,
        State::Cancelled
    );
    assert!(began.elapsed() >= grace);
    assert!(!pids.split(' ').any(is_alive));
    assert_eq!(next.wait().await.unwrap().state, State::Succeeded);
}

#[tokio::test]
async fn what_a_successful_worker_leaves_behind_is_stopped() {
    let machine = Machine::new();
    let spec = JobSpec::new(sh(ESCAPEES)).grace(Duration::from_millis(200));
    let job = machine.launchers.launch(spec).await.unwrap();
    assert_eq!(job.wait().await.unwrap().state, State::Succeeded);
    let pids = first_line(&job, 0).await;
    assert_eq!(pids.split(' ').count(), 2);
    assert!(!pids.split(' ').any(is_alive));
}

#[tokio::test]
async fn a_child_of_a_wrapper_script_gets_the_grace_period_too() {
    let machine = Machine::new();
    let child =
        "trap 'sleep 1 && echo saved; exit' TERM; echo ready; while :; do sleep 1 & wait; done";
    let job = machine
        .launch(sh(r#"setsid sh -c "$CHILD"; true"#).env("CHILD", child))
        .await;
    first_line(&job, 0).await;
    job.terminate(Some(Duration::from_secs(600))).await.unwrap();
    assert_eq!(all_output(&job).await, "ready\nsaved\n");
}

#[tokio::test]
async fn a_suspended_worker_is_woken_to_take_its_signal() {
    let machine = Machine::new();
    let job = machine
        .launch(sh("trap 'exit 0' TERM; echo $$; kill -STOP $$; sleep 600"))
        .await;
    let stat = format!("/proc/{}/stat", first_line(&job, 0).await);
    while !std::fs::read_to_string(&stat).unwrap().contains(") T ") {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    let stopped = tokio::time::timeout(
        Duration::from_secs(60),
        job.terminate(Some(Duration::from_secs(600))),
    );
    assert_eq!(stopped.await.unwrap().unwrap().state, State::Cancelled);
}

#[tokio::test]
async fn killing_the_guard_loses_the_job_and_leaves_nothing() {
    let machine = Machine::new();
    let job = machine
        .launch(sh("setsid sleep 600 & echo $PPID; wait"))
        .await;
    let guard = first_line(&job, 0).await.parse().unwrap();
    kill_process(Pid::from_raw(guard).unwrap(), Signal::KILL).unwrap();
    assert_eq!(job.wait().await.unwrap().reason, Some(Reason::Lost));
    assert_eq!(processes_of(job.id()), [""; 0]);
}

#[test]
fn workers_end_with_the_runtime_that_supervises_them() {
    let runtime = || {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
    };
    let machine = Machine::new();
    let (id, pids) = runtime().block_on(async {
        let job = machine
            .launch(sh(&format!("{ESCAPEES} $$; exec sleep 600")).gpus(4))
            .await;
        (job.id().clone(), first_line(&job, 0).await)
    });
    runtime().block_on(async {
        let status = machine
            .launchers
            .attach(&id)
            .await
            .unwrap()
            .wait()
            .await
            .unwrap();
        assert_eq!(
            (status.state, status.reason),
            (State::Failed, Some(Reason::Lost))
        );
        assert!(!pids.split(' ').any(is_alive));
        let next = machine.launch(sh("true").gpus(4)).await;
        assert_eq!(next.wait().await.unwrap().state, State::Succeeded);
    });
}

#[tokio::test]
async fn the_first_to_fail_is_named_even_if_the_guard_is_slow_to_look() {
    let machine = Machine::new();
    let job = machine
        .launch(sh("echo $PPID $$; exec sleep 600").replicas(3))
        .await;
    let signal = |pid: &str, signal| {
        kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), signal).unwrap()
    };
    let lines = [first_line(&job, 2).await, first_line(&job, 0).await];
    let (guard, _) = lines[0].split_once(' ').unwrap();
    signal(guard, Signal::STOP);
    for line in &lines {
        let (_, worker) = line.split_once(' ').unwrap();
        signal(worker, Signal::KILL);
        while is_alive(worker) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }
    signal(guard, Signal::CONT);
    assert_eq!(job.wait().await.unwrap().failed_rank, Some(2));
}
