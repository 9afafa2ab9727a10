//! Kueue's kinds of object on the real API server. The test stands in for Kueue's controller.

mod stand_in;

use std::time::Duration;

use opweave_backend::{Listing, QueueQuery};
use opweave_job::{JobSpec, Reason, Role, State};
use opweave_launch::{ErrorKind, JobHandle, LogQuery, Result};
use serde_json::{Value, json};

use self::stand_in::{
    SLICE_SIZE, install, object, queue, queue_with, quota, suspend, webhooks, workload,
};
use crate::world::{IDLE, World, fails, output, reaches, ready, sh, until};

async fn listing(world: &World) -> Result<Listing> {
    let mut query = QueueQuery::new("*");
    query.settings = world.here(JobSpec::default(), json!({})).settings;
    world.launchers.queues("kubernetes", query).await
}

async fn launch(world: &World, job: JobSpec, queue: &str) -> JobHandle {
    world.launch_with(job.queue(queue), json!({})).await
}

/// The queue that a dry run puts `role` in.
async fn chosen(world: &World, role: Role, pattern: &str) -> Result<String> {
    let job = world.here(JobSpec::new(role).queue(pattern), json!({}));
    let list: Value = serde_json::from_str(&world.launchers.dry_run(job).await?).unwrap();
    let labels = &list["items"][0]["metadata"]["labels"];
    Ok(labels["kueue.x-k8s.io/queue-name"].as_str().unwrap().into())
}

/// One test, since Kueue's kinds belong to the whole cluster.
#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_pattern_picks_a_local_queue_where_kueue_is_installed() {
    let world = World::new().await;
    let queued = |role, pattern| world.here(JobSpec::new(role).queue(pattern), json!({}));
    world.kubectl("delete crd -l stand-in=kueue").await;
    for pattern in ["gpu-*", "gpu-a"] {
        let error = world.launchers.launch(queued(sh("true"), pattern)).await;
        let error = error.unwrap_err().to_string();
        assert!(error.contains("Kueue is not installed"), "{error}");
    }

    install(&world, "v1beta2").await;
    let denied = |it: &Result<Listing>| it.as_ref().is_err_and(|e| e.kind() == ErrorKind::Denied);
    let _ = until(async || listing(&world).await, denied).await;
    let objects = [
        queue("gpu-a", 8, 8),
        queue("gpu-b", 8, 2),
        queue("gpu-c", 2, 0),
        queue("other", 64, 0),
        queue_with("gpu-closed", 64, 0, json!({})),
        queue_with(
            "gpu-theirs",
            64,
            0,
            json!({ "namespaceSelector": { "matchLabels": { "team": "b" } } }),
        ),
        queue_with(
            "pooled",
            0,
            0,
            json!({ "namespaceSelector": {}, "cohortName": "all" }),
        ),
        object(
            "Cohort",
            json!({ "name": "all" }),
            json!({ "resourceGroups": quota(16) }),
            json!({}),
        ),
        object(
            "ResourceFlavor",
            json!({ "name": "h100" }),
            json!({ "nodeLabels": { "node.kubernetes.io/instance-type": "p5" } }),
            json!({}),
        ),
        queue("far-a", 8, 0),
        queue("far-b", 8, 8),
        webhooks(&world),
        world.granting(3),
    ];
    world.apply(&objects.join("\n---\n")).await;
    let blind = until(async || listing(&world).await, Result::is_ok).await;
    assert!(blind.unwrap().warnings[0].contains("quotas are unknown"));
    world.apply(&world.granting(4)).await;
    let sees_all = |it: &Result<Listing>| it.as_ref().is_ok_and(|it| it.warnings.is_empty());
    let _ = until(async || listing(&world).await, sees_all).await;

    // gpu-a has no GPU free, gpu-c too few for ever, and the two largest are not for this namespace.
    let job = world.launchers.launch(queued(sh(IDLE).gpus(4), "gpu-*"));
    let job = job.await.unwrap();
    let status = reaches(&job, State::Queued, "yet to admit it from gpu-b").await;
    assert_eq!(status.queue.as_deref(), Some("gpu-b"));
    let name = format!("job {}", job.id().slug());
    let labels = &world.get(&name).await["metadata"]["labels"];
    assert_eq!(labels["kueue.x-k8s.io/queue-name"], "gpu-b");
    let condition = json!({ "type": "QuotaReserved", "status": "False", "message": "insufficient unused quota" });
    workload(&world, job.id().slug(), true, condition).await;
    reaches(&job, State::Queued, "in gpu-b: insufficient unused quota").await;
    // Kueue lets go of a workload whose Job has finished.
    assert_eq!(job.terminate(None).await.unwrap().state, State::Cancelled);
    let completed = async || world.get(&name).await["status"]["completionTime"].clone();
    until(completed, Value::is_string).await;
    assert_eq!(output(&job, LogQuery::default()).await, "");
    assert!(
        !world.warnings().contains("is gone"),
        "{}",
        world.warnings()
    );

    // The last of the policies to be made shows when they are in force.
    the_default_queue_is_a_queue(&world).await;
    tokio::join!(
        flavors_and_cohorts_are_read(&world),
        a_multikueue_queue_is_refused(&world),
        a_job_that_may_not_be_emptied_is_deleted(&world),
        a_deactivated_workload_ends_its_attempt(&world),
        a_gang_that_cannot_start_again_was_preempted(&world),
    );

    for (role, pattern, words) in [
        (sh("true").gpus(9), "gpu-*", "gpu-b"),
        (sh("true"), "gpu", "hint: it has far-a, far-b, gpu-a"),
    ] {
        let error = world.launchers.launch(queued(role, pattern)).await;
        let error = error.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NoQueue, "{error}");
        assert!(error.to_string().contains(words), "{error}");
    }

    // A job looks for its next queue where it began, whatever the current context is by then.
    let restless = queued(sh("true"), "gpu-*").pending_timeout(Duration::from_secs(1));
    let id = world.launchers.detach(restless).await.unwrap();
    let before = std::fs::read_to_string(world.kubeconfig()).unwrap();
    let mut config: Value = serde_json::from_str(&before).unwrap();
    let other = json!({ "cluster": "test", "user": "user", "namespace": "default" });
    config["contexts"] = json!([config["contexts"][0], { "name": "other", "context": other }]);
    config["current-context"] = json!("other");
    std::fs::write(world.kubeconfig(), config.to_string()).unwrap();
    let job = world.launchers.attach(&id).await.unwrap();
    fails(&job, Reason::NeverStarted, "every matching queue is busy").await;
    std::fs::write(world.kubeconfig(), before).unwrap();

    // Admitted, preempted and admitted again, by an older Kueue.
    install(&world, "v1beta1").await;
    let job = world
        .launchers
        .launch(queued(sh(IDLE).replicas(2), "other"));
    let job = job.await.unwrap();
    let suspend = async |on| suspend(&world, job.id().slug(), on).await;
    let pods = format!("get pods -o name -l opweave/job={}", job.id().slug());
    let meddle = async {
        for _ in 0..2 {
            reaches(&job, State::Queued, "yet to admit").await;
            until(async || world.kubectl(&pods).await, String::is_empty).await;
            suspend(false).await;
            reaches(&job, State::Running, "").await;
            ready(&job, 2).await;
            suspend(true).await;
        }
        job.terminate(None).await.unwrap().state
    };
    let (state, printed) = tokio::join!(meddle, output(&job, LogQuery::default().follow()));
    assert_eq!(state, State::Cancelled);
    assert_eq!(printed, "ready\n".repeat(4));
    // A reader that comes later is told what it has missed.
    output(&job, LogQuery::default()).await;
    let told = |it: &String| it.contains("from before the job went back to its queue");
    until(async || world.warnings(), told).await;
}

async fn the_default_queue_is_a_queue(world: &World) {
    let roles = world.here(
        JobSpec::new(sh("true")).role(sh("true").named("b")),
        json!({}),
    );
    let warnings = async || {
        world.launchers.dry_run(roles.clone()).await.unwrap();
        world.warnings()
    };
    until(warnings, |it| it.contains("Kueue may admit only some")).await;
}

async fn flavors_and_cohorts_are_read(world: &World) {
    let on = |instance_type: &str| {
        let mut role = sh("true").gpus(4);
        role.resources.instance_type = Some(instance_type.to_owned());
        role.resources.devices.insert("efa".to_owned(), 32);
        role
    };
    assert_eq!(chosen(world, on("p5"), "gpu-*").await.unwrap(), "gpu-b");
    let error = chosen(world, on("g6"), "gpu-*").await.unwrap_err();
    assert!(error.to_string().contains("no instance type g6"), "{error}");
    assert!(chosen(world, sh("true").gpus(16), "pool*").await.is_ok());
    assert!(chosen(world, sh("true").gpus(17), "pool*").await.is_err());
}

async fn a_multikueue_queue_is_refused(world: &World) {
    let role = || sh("true").gpus(1);
    assert_eq!(chosen(world, role(), "far-*").await.unwrap(), "far-b");
    let error = chosen(world, role(), "far-a").await.unwrap_err();
    assert!(error.to_string().contains("MultiKueue"), "{error}");
}

async fn a_job_that_may_not_be_emptied_is_deleted(world: &World) {
    let table = json!({ "annotations": { SLICE_SIZE: "2" } });
    let job = JobSpec::new(sh(IDLE).replicas(2)).queue("other");
    let job = world.launch_with(job, table).await;
    let status = tokio::time::timeout(Duration::from_secs(60), job.terminate(None)).await;
    assert_eq!(status.unwrap().unwrap().state, State::Cancelled);
    let left = format!(
        "get jobs,secrets -o name -l opweave/job={}",
        job.id().slug()
    );
    assert_eq!(world.kubectl(&left).await, "");
}

async fn a_deactivated_workload_ends_its_attempt(world: &World) {
    let deactivate = async |name: &str, reason: &str| {
        let condition =
            json!({ "type": "Evicted", "status": "True", "reason": reason, "message": reason });
        workload(world, name, false, condition).await;
    };
    let job = launch(world, JobSpec::new(sh("true").gpus(4)), "gpu-*").await;
    deactivate(job.id().slug(), "DeactivatedDueToAdmissionCheck").await;
    reaches(&job, State::Queued, "yet to admit it from gpu-a").await;
    let second = format!("{}-2", job.id().slug());
    deactivate(&second, "DeactivatedDueToMaximumExecutionTimeExceeded").await;
    fails(&job, Reason::TimedOut, "Kueue's time limit").await;

    let job = launch(world, JobSpec::new(sh("true").gpus(4)), "gpu-*").await;
    deactivate(job.id().slug(), "Deactivated").await;
    let status = fails(&job, Reason::NeverStarted, "was turned away by Kueue").await;
    assert_eq!(status.queue.as_deref(), Some("gpu-b"));
}

async fn a_gang_that_cannot_start_again_was_preempted(world: &World) {
    let roles = JobSpec::new(sh(IDLE)).role(sh(IDLE).named("b"));
    let roles = launch(world, roles, "other").await;
    let second = format!("{}-r1", roles.id().slug());
    let script = format!("[ $RANK = 0 ] && exit; {IDLE}");
    let half_done = launch(world, JobSpec::new(sh(&script).replicas(2)), "other").await;
    for name in [roles.id().slug(), &second, half_done.id().slug()] {
        suspend(world, name, false).await;
    }

    ready(&roles, 2).await;
    suspend(world, &second, true).await;
    let name = format!("job {}", half_done.id().slug());
    let done = async || world.get(&name).await["status"]["completedIndexes"].clone();
    until(done, |done| done == "0").await;
    suspend(world, half_done.id().slug(), true).await;
    fails(&roles, Reason::Preempted, "since it has several roles").await;
    fails(&half_done, Reason::Preempted, "since rank 0 had ended").await;
}
