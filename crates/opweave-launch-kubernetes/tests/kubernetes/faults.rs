//! What goes wrong on a real kubelet, with a client attached.

use std::pin::pin;
use std::time::Duration;

use futures::TryStreamExt;
use opweave_job::{JobSpec, Reason, Role, Size, State};
use opweave_launch::LogQuery;
use serde_json::json;

use crate::world::{
    GATE, IDLE, World, direct, fails, output, reaches, ready, running, sh, succeeds, variable,
};

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn out_of_memory_eviction_and_a_crash_are_three_reasons() {
    let world = World::new().await;
    let hog = sh("a=x; while :; do a=$a$a; done").memory(Size::from_mib(32));
    let hog = world.launch(hog).await;
    let crash = world.launch(direct("exit 137")).await;
    let saver = format!("trap 'echo saved; exit 0' TERM; {IDLE}");
    let evicted = world.launch(direct(&saver).replicas(2)).await;
    ready(&evicted, 2).await;
    let pod = world.pod_of(evicted.id().slug(), 1).await;
    world.evict(&pod).await;

    let status = fails(&hog, Reason::OutOfMemory, "a limit of 32Mi").await;
    assert_eq!((status.failed_rank, status.exit_code), (Some(0), Some(137)));
    let status = fails(&crash, Reason::Signalled, "rank 0").await;
    assert_eq!(status.exit_code, Some(137));
    fails(&evicted, Reason::Preempted, "rank 1 was evicted").await;
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn the_first_to_exit_is_named_and_not_the_peer_that_it_took_along() {
    let world = World::new().await;
    // Rank 0 fails on losing its connection, mostly in the same second as rank 2. `nc` hangs up
    // before its shell exits, so without the pauses a busy machine could swap the two.
    let script = format!(
        "case $RANK in
            0) echo ready; mkfifo /tmp/open; nc -l -p 7000 <>/tmp/open; echo lost rank 2; sleep 0.4; exit 1;;
            1) exec sleep 999;;
            2) {GATE}; until (sleep 1; echo the real fault >&2; sleep 0.4) | nc $MASTER_ADDR 7000; do :; done; exit 3;;
        esac"
    );
    let job = world.launch(world.gated(direct(&script).replicas(3))).await;
    // Followed as `opweave run` does, since the cluster may delete a peer before the client can
    // keep it from that.
    let log = job.logs(LogQuery::default().rank(0).follow());
    let mut log = pin!(log.map_ok(|chunk| chunk.bytes));
    let first = log.try_next().await.unwrap().unwrap();
    running(&world, job.id(), 3).await;
    world.open_gate();

    let failure = fails(&job, Reason::Exited, "rank 2 exited with 3");
    let (status, rest) = tokio::join!(failure, log.try_concat());
    assert_eq!(status.process_exit_code(), Some(3));
    assert_eq!([first, rest.unwrap()].concat(), b"ready\nlost rank 2\n");
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_deleted_pod_ends_the_job_and_is_not_replaced() {
    let world = World::new().await;
    let script = format!("[ $OPWEAVE_ATTEMPT = 2 ] && exit 0; {IDLE}");
    let job = world.launch(sh(&script).replicas(2)).await;
    let again = JobSpec::new(sh(&script).replicas(2)).retries(1);
    let again = world.launch_with(again, json!({})).await;
    for job in [&job, &again] {
        ready(job, 2).await;
        let pod = world.pod_of(job.id().slug(), 1).await;
        let words = format!("delete pod {pod} --wait=false");
        world.kubectl(&words).await;
    }

    let status = fails(&job, Reason::Lost, "the pod of rank 1 was deleted").await;
    assert_eq!(status.failed_rank, Some(1));
    let selector = format!("pods -l opweave/job={}", job.id().slug());
    for pod in world.get(&selector).await["items"].as_array().unwrap() {
        let state = &pod["status"]["containerStatuses"][0]["state"];
        // At a deadline, the kubelet may report the pod's end ahead of its container's.
        let has_ended = state["terminated"].is_object() || pod["status"]["phase"] == "Failed";
        assert!(has_ended, "{pod}");
    }
    succeeds(&again).await;
    assert_eq!(again.poll().await.unwrap().attempt, 2);
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn an_image_that_cannot_be_had_fails_with_no_pending_timeout() {
    let world = World::new().await;
    let image = variable("TEST_K8S_UNPULLABLE_IMAGE");
    let with_image = |image: &str| JobSpec::new(Role::new(["true"]).image(image).replicas(2));
    let cases = [
        (
            &*image,
            json!({ "error_timeout": "3s" }),
            "connection refused",
        ),
        (
            &*image,
            json!({ "pull_policy": "never" }),
            "ErrImageNeverPull",
        ),
        ("127.0.0.1:1/UPPER", json!({}), "InvalidImageName"),
    ];
    let mut jobs = Vec::new();
    for (image, table, words) in cases {
        jobs.push((world.launch_with(with_image(image), table).await, words));
    }
    for (job, words) in jobs {
        let status = fails(&job, Reason::NeverStarted, words).await;
        assert_eq!(status.process_exit_code(), Some(1));
    }
    assert_eq!(world.objects().await, [""; 0]);
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_gpu_that_does_not_exist_is_waited_for_until_the_limit() {
    const WHY: &str = "Insufficient nvidia.com/gpu";
    let world = World::new().await;
    let role = Role::new(["true"]).gpus(1);
    let waiting = world.launch(role.clone()).await;
    reaches(&waiting, State::Queued, WHY).await;

    let limited = JobSpec::new(role).pending_timeout(Duration::from_secs(10));
    let limited = world.launch_with(limited, json!({})).await;
    fails(&limited, Reason::NeverStarted, WHY).await;
    let status = waiting.terminate(None).await.unwrap();
    assert_eq!(status.state, State::Cancelled);
    waiting.remove().await.unwrap();
    assert_eq!(world.objects().await, [""; 0]);
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_pod_that_can_never_start_says_why() {
    let world = World::new().await;
    let plain = || Role::new(["true"]);
    let mounting = |source| plain().mount(opweave_job::Mount::new(source, "/data"));
    let init =
        json!({ "name": "fetch", "image": variable("TEST_K8S_IMAGE"), "command": ["false"] });
    let cases = [
        (
            plain(),
            json!({ "service_account": "nobody" }),
            "\"nobody\" not found",
        ),
        (
            plain(),
            json!({ "priority_class": "none" }),
            "no PriorityClass",
        ),
        (
            mounting("data"),
            json!({ "error_timeout": 2 }),
            "\"data\" not found",
        ),
        (
            mounting("/no/such"),
            json!({ "error_timeout": 2 }),
            "/no/such is not a directory",
        ),
        (
            plain(),
            json!({ "pod": { "spec": { "initContainers": [init] } } }),
            "fetch exited with 1",
        ),
    ];
    // Until it exists, its lack is the first thing that a new namespace holds against a pod.
    succeeds(&world.launch(plain()).await).await;
    let mut jobs = Vec::new();
    for (role, table, words) in cases {
        jobs.push((world.launch_with(JobSpec::new(role), table).await, words));
    }
    for (job, words) in jobs {
        fails(&job, Reason::NeverStarted, words).await;
    }
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_gang_that_a_quota_has_split_says_so_and_stays_cancelled() {
    let world = World::new().await;
    let quota =
        "{apiVersion: v1, kind: ResourceQuota, metadata: {name: few}, spec: {hard: {pods: 1}}}";
    world.apply(quota).await;
    let job = world.launch(sh(IDLE).replicas(2)).await;
    reaches(&job, State::Queued, "exceeded quota: few").await;
    ready(&job, 1).await;

    assert_eq!(job.terminate(None).await.unwrap().state, State::Cancelled);
    assert!(output(&job, LogQuery::default()).await.contains("ready\n"));
    let status = &world.get(&format!("job {}", job.id().slug())).await["status"];
    assert_eq!(status["active"], json!(null), "{status}");
    assert!(status["conditions"].is_array(), "it may go on: {status}");
}
