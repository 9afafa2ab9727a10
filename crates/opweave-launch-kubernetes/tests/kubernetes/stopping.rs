//! Workers and their signals, beyond the conformance suite, whose commands are all shells.

use std::time::Duration;

use futures::future::join_all;
use opweave_job::{JobSpec, Reason, Role, State};
use opweave_launch::{ErrorKind, LogQuery, UserSignal};
use serde_json::json;

use crate::world::{
    GATE, IDLE, World, direct, fails, output, reaches, ready, sh, succeeds, variable,
};

/// It needs its child until it has saved, and says so each time that it gets SIGTERM.
const TRAINER: &str = r#"trap 'echo asked; asked=1' TERM
    sh -c 'trap "echo loader stopped; exit" TERM; echo ready; while :; do sleep 1 & wait; done' &
    while [ -z "$asked" ]; do sleep 1 & wait $!; done; sleep 3; echo saved"#;

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_trainer_saves_behind_a_script_that_is_the_containers_own_process() {
    let world = World::new().await;
    let scripts = [
        r#"exec sh -c "$0""#,
        r#"sh -c "$0"; echo went on"#,
        r#"sh -c "$0" & wait"#,
        r#"trap : TERM; sh -c "$0"; true"#,
        r#"trap 'kill $!; wait' TERM; sh -c "$0" & wait"#,
    ];
    let saves = scripts.map(async |script| {
        let mut role = direct(script);
        role.command.push(TRAINER.to_owned());
        let job = JobSpec::new(role).grace(Duration::from_secs(60));
        let job = world.launch_with(job, json!({})).await;
        ready(&job, 1).await;
        assert_eq!(job.terminate(None).await.unwrap().state, State::Cancelled);
        let printed = output(&job, LogQuery::default()).await;
        let printed = printed
            .replace("Terminated\n", "")
            .replace("loader stopped\n", "-");
        assert_eq!(
            printed.trim_end_matches('-'),
            "ready\nasked\nsaved\n",
            "{script}"
        );
    });
    // One that does not end is killed all the same, long before its own grace period is over.
    let stubborn = async {
        let role = direct(r#"sh -c 'trap "" TERM; echo ready; exec sleep 999'; true"#);
        let job = JobSpec::new(role).grace(Duration::from_secs(900));
        let job = world.launch_with(job, json!({})).await;
        ready(&job, 1).await;
        let hurry = async {
            reaches(&job, State::Running, "stopping").await;
            tokio::time::sleep(Duration::from_secs(3)).await;
            job.terminate(Some(Duration::ZERO)).await.unwrap();
        };
        let stops = async { tokio::join!(job.terminate(None), hurry).0.unwrap() };
        let status = tokio::time::timeout(Duration::from_secs(120), stops).await;
        assert_eq!(status.unwrap().state, State::Cancelled);
    };
    tokio::join!(join_all(saves), stubborn);
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_user_signal_takes_a_right_of_its_own() {
    let world = World::new().await;
    let script = "trap 'echo got it; exit 0' USR1; echo ready; sleep 999 & wait";
    let job = world.launch(direct(script)).await;
    ready(&job, 1).await;
    reaches(&job, State::Running, "").await;
    let error = job.signal(UserSignal::Usr1).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Denied, "{error}");
    world.apply(&world.granting(1)).await;
    job.signal(UserSignal::Usr1).await.unwrap();
    assert_eq!(succeeds(&job).await, "ready\ngot it\n");
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn the_first_worker_to_fail_is_named_though_its_pod_ends_last() {
    let world = World::new().await;
    // Rank 2 is stopped once its pod has seen rank 3 fail, and only then does rank 0 fail.
    let script = format!(
        "case $RANK in 0) echo ready; until [ -e /gate/seen ]; do sleep 0.2; done; sleep 1; exit 1;;
            2) trap 'touch /gate/seen; sleep 8; exit' TERM;; 3) {GATE}; exit 5;; esac; {IDLE}"
    );
    let job = JobSpec::new(world.gated(sh(&script).replicas(2).workers(2)));
    let job = world
        .launch_with(job.grace(Duration::from_secs(30)), json!({}))
        .await;
    ready(&job, 4).await;
    world.open_gate();
    fails(&job, Reason::Exited, "rank 3 exited with 5").await;
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn only_several_workers_need_a_shell() {
    let world = World::new().await;
    let bare = |option| Role::new(["/pause", option]).image(variable("TEST_K8S_BARE_IMAGE"));
    let (short, idle) = (
        world.launch(bare("-V")).await,
        world.launch(bare("-P")).await,
    );
    let several = world.launch(bare("-V").workers(2)).await;
    let plain = json!({ "shell": false });
    let detached = world.detach(world.with_secret(bare("-V")), plain).await;

    assert!(succeeds(&short).await.contains("catatonit"));
    reaches(&idle, State::Running, "").await;
    assert_eq!(idle.terminate(None).await.unwrap().state, State::Cancelled);
    let words = "its image has no /bin/sh; several `workers` need one";
    fails(&several, Reason::NeverStarted, words).await;
    let detached = world.launchers.attach(&detached).await.unwrap();
    assert!(succeeds(&detached).await.contains("catatonit"));
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn detaching_is_refused_for_an_image_that_turns_out_to_lack_a_shell() {
    let world = World::new().await;
    let bare = Role::new(["/pause", "-P"]).image(variable("TEST_K8S_BARE_IMAGE"));
    let job = world.here(world.with_secret(bare), json!({}));
    // If the pod is slow to start, the launch returns first.
    let why = match world.launchers.detach(job).await {
        Ok(id) => {
            let job = world.launchers.attach(&id).await.unwrap();
            let status = job.wait().await.unwrap();
            assert_eq!(status.reason, Some(Reason::NeverStarted));
            job.remove().await.unwrap();
            status.to_string()
        }
        Err(error) => error.to_string(),
    };
    assert!(why.contains("no /bin/sh; set `shell = false`"), "{why}");
    assert_eq!(world.kubectl("get jobs,secrets -o name").await, "");
}
