//! What the cluster does by itself, and what a client that comes back makes of it.

use std::time::Duration;

use opweave_job::{JobId, JobSpec, Reason, Role, State};
use opweave_launch::{JobHandle, LogQuery};
use serde_json::{Value, json};

use crate::world::{IDLE, World, fails, output, sh, until};

async fn detach(world: &World, job: JobSpec, table: Value) -> JobId {
    let job = world.here(job, table);
    world.launchers.detach(job).await.unwrap()
}

async fn running(world: &World, id: &JobId, pods: usize) {
    let job = format!("job {}", id.slug());
    let ready = async || world.get(&job).await["status"]["ready"].clone();
    until(ready, |ready| ready == pods).await;
}

/// Attaches only once the Job has failed, and its deleted pods are gone.
async fn come_back(world: &World, id: &JobId) -> JobHandle {
    let all = format!("jobs,pods -l opweave/job={}", id.slug());
    let is_settled = |item: &Value| {
        let mut conditions = item["status"]["conditions"]
            .as_array()
            .into_iter()
            .flatten();
        let failed = conditions.any(|condition| condition["type"] == "Failed");
        (failed || item["kind"] == "Pod") && item["metadata"]["deletionTimestamp"].is_null()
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
    let slow = detach(&world, slow, json!({})).await;
    let script = format!("if [ $RANK = 2 ]; then echo last words; exit 3; fi; {IDLE}");
    let gang = detach(&world, JobSpec::new(sh(&script).replicas(3)), json!({})).await;

    let slow = come_back(&world, &slow).await;
    fails(&slow, Reason::TimedOut, "its timeout of 3s").await;
    let gang = come_back(&world, &gang).await;
    fails(&gang, Reason::Exited, "rank 2 exited with 3").await;
    let printed = output(&gang, LogQuery::default().rank(2)).await;
    assert_eq!(printed, "last words\n");
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_pod_that_went_unseen_is_named_though_its_worker_exited_with_0() {
    let world = World::new().await;
    let script = format!("trap 'exit 0' TERM; {IDLE}");
    let id = detach(&world, JobSpec::new(sh(&script).replicas(3)), json!({})).await;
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

    let id = detach(&world, with_device(sh(IDLE)), json!({})).await;
    running(&world, &id, 1).await;
    let urgent = json!({ "priority_class": "urgent" });
    detach(&world, with_device(sh("true")), urgent).await;
    let job = come_back(&world, &id).await;
    fails(&job, Reason::Preempted, "rank 0 was evicted: Preempted by").await;
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn deleting_the_first_job_by_hand_takes_everything_along() {
    let world = World::new().await;
    let job = JobSpec::new(sh(IDLE)).role(sh(IDLE).named("other").replicas(2));
    let id = detach(&world, job, json!({})).await;
    running(&world, &id, 1).await;
    let job = world.launchers.attach(&id).await.unwrap();
    assert_ne!(job.poll().await.unwrap().state, State::Failed);

    world.kubectl(&format!("delete job {}", id.slug())).await;
    until(async || world.objects().await, Vec::is_empty).await;
    fails(&job, Reason::Lost, "its Job was deleted").await;
    job.remove().await.unwrap();
}
