//! What the cluster does by itself, and what a client that comes back makes of it.

use std::time::Duration;

use opweave_job::{JobId, JobSpec, Reason, Role, State};
use opweave_launch::{JobHandle, LogQuery};
use serde_json::{Value, json};

use crate::world::{
    GATE, IDLE, World, direct, fails, output, running, sh, succeeds, until, variable,
};

/// Attaches only once the Job has ended, and its deleted pods are gone.
pub(crate) async fn come_back(world: &World, id: &JobId) -> JobHandle {
    let all = format!("jobs,pods -l opweave/job={}", id.slug());
    let is_settled = |item: &Value| {
        let mut conditions = item["status"]["conditions"]
            .as_array()
            .into_iter()
            .flatten();
        let ended = conditions.any(|it| it["type"] == "Failed" || it["type"] == "Complete");
        (ended || item["kind"] == "Pod") && item["metadata"]["deletionTimestamp"].is_null()
    };
    let items = async || world.get(&all).await["items"].as_array().unwrap().clone();
    until(items, |items| items.iter().all(is_settled)).await;
    world.launchers.attach(id).await.unwrap()
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn the_time_limit_and_the_gang_stop_need_no_client() {
    let world = World::new().await;
    let slow = JobSpec::new(sh(IDLE).replicas(2)).timeout(Duration::from_secs(3));
    let slow = world.detach(slow, json!({})).await;
    let script = format!("if [ $RANK = 2 ]; then {GATE}; echo last words; exit 3; fi; {IDLE}");
    let gang = JobSpec::new(world.gated(sh(&script).replicas(3)));
    let gang = world.detach(gang, json!({})).await;
    running(&world, &gang, 3).await;
    world.open_gate();

    let slow = come_back(&world, &slow).await;
    fails(&slow, Reason::TimedOut, "its timeout of 3s").await;
    let gang = come_back(&world, &gang).await;
    fails(&gang, Reason::Exited, "rank 2 exited with 3").await;
    assert_eq!(
        output(&gang, LogQuery::default()).await,
        "ready\nlast words\n"
    );
    assert!(
        world
            .warnings()
            .contains("the output of ranks 0, 1 is gone"),
        "{}",
        world.warnings()
    );
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_pod_that_went_unseen_is_named_though_its_worker_exited_with_0() {
    let world = World::new().await;
    let script = format!("trap 'exit 0' TERM; {IDLE}");
    let id = world
        .detach(JobSpec::new(direct(&script).replicas(3)), json!({}))
        .await;
    running(&world, &id, 3).await;
    let pod = world.pod_of(id.slug(), 1).await;
    world.kubectl(&format!("delete pod {pod}")).await;
    let job = come_back(&world, &id).await;
    fails(&job, Reason::Lost, "the pod of rank 1 was deleted").await;
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn preemption_by_the_scheduler_is_told_afterwards() {
    let world = World::new().await;
    let device = format!("example.com/{}", world.namespace);
    let capacity = json!({ "status": { "capacity": { &device: "1" } } });
    world
        .patch("node node1 --subresource status", capacity)
        .await;
    let class = "{apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: urgent}, value: 9}";
    world.apply(class).await;
    let with_device = |mut role: Role| {
        role.resources.devices.insert(device.clone(), 1);
        JobSpec::new(role)
    };

    let id = world.detach(with_device(sh(IDLE)), json!({})).await;
    running(&world, &id, 1).await;
    let urgent = json!({ "priority_class": "urgent" });
    world.detach(with_device(sh("true")), urgent).await;
    let job = come_back(&world, &id).await;
    fails(&job, Reason::Preempted, "rank 0 was evicted: Preempted by").await;
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn deleting_the_first_job_by_hand_takes_everything_along() {
    let world = World::new().await;
    let job = JobSpec::new(sh(IDLE)).role(sh(IDLE).named("other").replicas(2));
    let id = world.detach(job, json!({})).await;
    running(&world, &id, 1).await;
    let job = world.launchers.attach(&id).await.unwrap();
    assert_ne!(job.poll().await.unwrap().state, State::Failed);

    world.kubectl(&format!("delete job {}", id.slug())).await;
    until(async || world.objects().await, Vec::is_empty).await;
    fails(&job, Reason::Lost, "its Job was deleted").await;
    job.remove().await.unwrap();
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_drained_pod_was_preempted_though_its_peer_failed_before_it_had_saved() {
    let world = World::new().await;
    let script = format!(
        "[ $RANK = 1 ] || {{ {GATE}; exit 1; }}; trap 'touch /gate/open; sleep 1; exit 0' TERM; {IDLE}"
    );
    let job = JobSpec::new(world.gated(direct(&script).replicas(2)));
    let id = world.detach(job, json!({})).await;
    let pod = async || {
        world
            .kubectl("logs -l batch.kubernetes.io/job-completion-index=1")
            .await
    };
    running(&world, &id, 2).await;
    until(pod, |log| log.contains("ready")).await;
    world.evict(&world.pod_of(id.slug(), 1).await).await;
    let job = come_back(&world, &id).await;
    fails(&job, Reason::Preempted, "rank 1 was evicted").await;
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn the_cluster_goes_by_result_files() {
    let world = World::new().await;
    let gang = |first: &str, second: &str| {
        let script = format!("{GATE}; if [ $RANK = 0 ]; then {first}; else {second}; fi");
        JobSpec::new(world.gated(direct(&script).replicas(2)))
    };
    let excused = gang("echo 0 >$OPWEAVE_RESULT_FILE; exit 5", "sleep 8");
    let blamed = gang("echo 7 no data >$OPWEAVE_RESULT_FILE", IDLE);
    let missing = JobSpec::new(Role::new(["no-such-program"]));
    let (excused, blamed, missing) = tokio::join!(
        world.detach(excused, json!({})),
        world.detach(blamed, json!({})),
        world.detach(missing, json!({})),
    );
    world.open_gate();

    succeeds(&come_back(&world, &excused).await).await;
    let blamed = come_back(&world, &blamed).await;
    fails(&blamed, Reason::Exited, "rank 0 reported 7: no data").await;
    let missing = come_back(&world, &missing).await;
    fails(&missing, Reason::NeverStarted, "no-such-program").await;
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn no_secret_stays_behind() {
    let world = World::new().await;
    let secrets = async || world.kubectl("get secrets -o name").await;
    let script = format!("{GATE}; echo $TEST_K8S_IMAGE ${{OPWEAVE_JOB_TOKEN:+token}}");
    let role = world.gated(direct(&script));
    let gang = world.with_secret(role.clone().replicas(2));
    let detach = async || world.detach(gang.clone(), json!({})).await;
    let mut gang = detach().await;
    // A busy node may start the pods too late for the launch, and there is no keeper here.
    for _ in 0..3 {
        if !secrets().await.is_empty() {
            let late = world.launchers.attach(&gang).await.unwrap();
            late.terminate(Some(std::time::Duration::ZERO))
                .await
                .unwrap();
            late.remove().await.unwrap();
            gang = detach().await;
        }
    }
    assert_eq!(secrets().await, "");

    // A lone replica makes its own token, so it may wait for a node as long as it likes.
    let table = json!({ "node_selector": { &world.namespace: "here" } });
    let lone = world
        .detach(JobSpec::new(role.clone()), table.clone())
        .await;
    assert_eq!(secrets().await, "");

    world
        .kubectl(&format!("label node node1 {}=here", world.namespace))
        .await;
    world.open_gate();
    let printed = succeeds(&come_back(&world, &gang).await).await;
    assert_eq!(
        printed,
        format!("ready\n{} token\n", variable("TEST_K8S_IMAGE")).repeat(2)
    );
    assert_eq!(
        succeeds(&come_back(&world, &lone).await).await,
        "ready\ntoken\n"
    );

    // Nor does a client that is killed while its job runs.
    let attached = world
        .launch_with(world.with_secret(sh(IDLE)), json!({}))
        .await;
    until(secrets, String::is_empty).await;
    assert!(!attached.poll().await.unwrap().state.is_final());
}
