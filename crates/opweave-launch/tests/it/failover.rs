//! Picking a queue, and moving on from it.

use opweave_backend::{Outcome, Progress};
use opweave_job::{Config, Reason, State};
use opweave_launch::ErrorKind;
use opweave_text::Source;
use tokio::time::sleep;

use crate::scripted::{Scripted, failed, job, queue, queued, seconds, succeeded};

#[tokio::test(start_paused = true)]
async fn a_waiting_job_moves_to_the_next_queue_once_the_first_copy_is_gone() {
    let backend = Scripted::new([
        vec![queued("no capacity")],
        vec![Ok(Progress::Running), succeeded()],
    ]);
    backend.world().queues = vec![
        queue("gpu-a", 4, 9),
        queue("gpu-b", 0, 0),
        queue("gpu-c", 4, 1),
        queue("cpu", 0, 0),
    ];
    backend.world().stop_takes = seconds(8);
    let handle = backend
        .launchers()
        .launch(job().queue("gpu-*").pending_timeout(seconds(60)))
        .await
        .unwrap();
    sleep(seconds(65)).await;
    assert_eq!(
        backend.calls(),
        ["queues gpu-*", "launch attempt 1 in gpu-b", "terminate 10"]
    );

    let status = handle.wait().await.unwrap();
    assert_eq!(
        (status.state, status.queue.as_deref(), status.attempt),
        (State::Succeeded, Some("gpu-c"), 1)
    );
    assert_eq!(
        backend.calls()[3..],
        [
            "finish",
            "remove",
            "queues gpu-*",
            "launch attempt 1 in gpu-c",
            "finish"
        ]
    );
    assert_eq!(
        backend.warnings(),
        "moving from gpu-b to gpu-c: the job did not start within its pending_timeout of 1m: no capacity"
    );
}

#[tokio::test(start_paused = true)]
async fn with_every_queue_tried_the_job_never_started_and_quotes_the_backend() {
    let backend = Scripted::new([
        vec![queued("first")],
        vec![queued("INSUFFICIENT_CAPACITY")],
        vec![succeeded()],
    ]);
    backend.world().queues = vec![
        queue("gpu", 0, 0).with_region("east"),
        queue("gpu", 4, 1).with_region("west"),
    ];
    let spec = job().queue("gp?").pending_timeout(seconds(5)).retries(3);
    let status = backend
        .launchers()
        .launch(spec)
        .await
        .unwrap()
        .wait()
        .await
        .unwrap();
    assert_eq!(
        (status.reason, status.process_exit_code()),
        (Some(Reason::NeverStarted), Some(1))
    );
    assert_eq!(status.id.scope(), Some("east"));
    assert!(status.message.unwrap().contains("INSUFFICIENT_CAPACITY"));
    let launches: Vec<String> = backend
        .calls()
        .into_iter()
        .filter(|call| call.starts_with("launch"))
        .collect();
    assert_eq!(
        launches,
        [
            "launch attempt 1 in gpu@east",
            "launch attempt 1 in gpu@west"
        ]
    );
    assert!(backend.world().attempts.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_job_that_succeeds_while_it_is_being_moved_does_not_run_twice() {
    let backend = Scripted::new([vec![queued("")], vec![succeeded()]]);
    backend.world().queues = vec![queue("a", 0, 0), queue("b", 0, 0)];
    backend.world().stops_as = Some(Outcome::Succeeded);
    let handle = backend
        .launchers()
        .launch(job().queue("*").pending_timeout(seconds(5)))
        .await
        .unwrap();
    assert_eq!(handle.wait().await.unwrap().queue.as_deref(), Some("a"));
    assert_eq!(backend.world().scripts.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_retry_may_use_every_queue_again() {
    let backend = Scripted::new([
        vec![queued("")],
        vec![failed(Reason::Preempted)],
        vec![succeeded()],
    ]);
    backend.world().queues = vec![queue("a", 0, 0), queue("b", 4, 1)];
    let spec = job().queue("*").pending_timeout(seconds(5)).retries(1);
    let status = backend
        .launchers()
        .launch(spec)
        .await
        .unwrap()
        .wait()
        .await
        .unwrap();
    assert_eq!(
        (status.state, status.queue.as_deref(), status.attempt),
        (State::Succeeded, Some("a"), 2)
    );
}

#[tokio::test(start_paused = true)]
async fn a_plain_name_is_neither_listed_nor_left() {
    let backend = Scripted::new([vec![queued("busy")], vec![succeeded()]]);
    let handle = backend
        .launchers()
        .launch(job().queue("gpu-a").pending_timeout(seconds(5)))
        .await
        .unwrap();
    let status = handle.wait().await.unwrap();
    assert_eq!(
        status.message.unwrap(),
        "did not start within its pending_timeout of 5s: busy"
    );
    assert_eq!(
        backend.calls(),
        [
            "launch attempt 1 in gpu-a",
            "terminate 10",
            "finish",
            "remove"
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn a_queue_that_the_backend_rules_out_is_passed_over() {
    let backend = Scripted::new([]);
    backend.world().queues = vec![queue("a-closed", 0, 0), queue("b", 4, 1)];
    assert_eq!(
        backend.launchers().dry_run(job().queue("*")).await.unwrap(),
        "attempt 1 in b"
    );
    assert_eq!(backend.warnings(), "a-closed is closed");
}

#[tokio::test(start_paused = true)]
async fn a_job_that_fits_no_queue_is_refused_with_a_reason_for_each() {
    let backend = Scripted::new([vec![succeeded()]]);
    backend.world().queues = vec![
        queue("small", 0, 0),
        queue("shut", 0, 0).disabled("it is being drained"),
    ];
    let mut spec = job().queue("s*");
    spec.roles[0].resources.gpus = 8;
    let error = backend.launchers().launch(spec).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NoQueue);
    assert!(
        ["small", "GPU", "being drained"]
            .iter()
            .all(|word| error.to_string().contains(word)),
        "{error}"
    );
    assert_eq!(backend.calls(), ["queues s*"]);
}

#[tokio::test(start_paused = true)]
async fn a_job_that_is_put_back_in_its_queue_waits_on_the_pending_timeout_again() {
    let backend = Scripted::new([vec![Ok(Progress::Running), queued("preempted")]]);
    let spec = job().timeout(seconds(10)).pending_timeout(seconds(60));
    let handle = backend.launchers().launch(spec).await.unwrap();
    sleep(seconds(55)).await;
    assert_eq!(handle.poll().await.unwrap().state, State::Queued);
    let status = handle.wait().await.unwrap();
    assert_eq!(status.reason, Some(Reason::NeverStarted), "{status}");
}

#[tokio::test(start_paused = true)]
async fn a_job_may_stay_in_the_last_queue() {
    for last in ["b", "b-closed"] {
        let mut late = vec![queued("busy"); 60];
        late.push(succeeded());
        let backend = Scripted::new([vec![queued("busy")], late]);
        backend.world().queues = vec![queue("a", 4, 0), queue(last, 4, 1)];
        let spec = job().queue("*").pending_timeout(seconds(5)).keep_waiting();
        let handle = backend.launchers().launch(spec).await.unwrap();
        assert_eq!(handle.wait().await.unwrap().state, State::Succeeded);
        assert_eq!(backend.world().attempts.len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_job_crosses_backends_under_one_id_but_stays_where_it_has_run() {
    let near = Scripted::new([vec![queued("busy")]]);
    let mut far = Scripted::new([
        vec![Ok(Progress::Running), failed(Reason::Exited)],
        vec![succeeded()],
    ]);
    far.name = "far-cluster";
    near.world().queues = vec![queue("gpu", 0, 0)];
    far.world().queues = vec![queue("gpu", 4, 1)];
    let launchers = near
        .launchers()
        .register(far.clone())
        .absent("gone", "none");
    let spec = job().on("gone,far-cluster,cluster").queue("gpu");
    let handle = launchers
        .launch(spec.pending_timeout(seconds(5)).retries(1))
        .await
        .unwrap();
    let status = handle.wait().await.unwrap();
    assert_eq!(
        (status.state, status.attempt, status.id.backend()),
        (State::Succeeded, 2, "cluster")
    );
    assert!(near.warnings().contains("gone is ruled out: "));
    launchers
        .attach(&status.id)
        .await
        .unwrap()
        .remove()
        .await
        .unwrap();
    assert!(near.world().attempts.is_empty() && far.world().attempts.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_job_without_its_command_is_ranked_as_it_is_launched() {
    let near = Scripted::new([vec![succeeded()]]);
    let mut far = Scripted::new([]);
    far.name = "far-cluster";
    near.world().queues = vec![queue("busy", 4, 1), queue("closed", 0, 0)];
    far.world().queues = vec![queue("idle", 0, 0)];
    let launchers = near.launchers().register(far);
    let mut spec = job().on("far-cluster,cluster").queue("*");
    spec.roles[0].image = Some("far-cluster".into());

    let mut size = spec.clone();
    size.roles[0].command.clear();
    let ranked = launchers.rank(&mut size, None).await.unwrap();
    assert_eq!(
        Vec::from_iter(ranked.kept().iter().map(|it| &it.name)),
        ["busy"]
    );
    assert!(near.warnings().contains("far-cluster says no"));
    let status = launchers.launch(spec).await.unwrap().wait().await.unwrap();
    assert_eq!(status.queue.unwrap(), "busy");
}

#[tokio::test(start_paused = true)]
async fn a_ranking_says_where_a_launch_would_not_go_by_it() {
    let backend = Scripted::new([]);
    backend.world().queues = vec![queue("a", 4, 1), queue("b", 0, 0)];
    let file = Source::from_bytes("opweave.toml", b"queue = 'a*'").unwrap();
    let with_queue = backend
        .launchers()
        .config(Config::default().then_file(&file).unwrap());
    for (launchers, has_command, first, warning) in [
        (&with_queue, true, "a", ""),
        (
            &with_queue,
            false,
            "b",
            "a launch would keep to the settings' queue, `a*`",
        ),
        (
            &backend.launchers(),
            true,
            "b",
            "the job names no queue, so a launch would leave the choice to cluster",
        ),
    ] {
        let mut spec = job();
        spec.roles[0].command.retain(|_| has_command);
        let ranked = launchers.rank(&mut spec, None).await.unwrap();
        assert_eq!(
            (ranked.kept()[0].name.as_str(), backend.warnings().as_str()),
            (first, warning)
        );
        backend.world().warnings.clear();
    }
}

#[tokio::test(start_paused = true)]
async fn the_members_of_a_sweep_count_against_each_other() {
    let backend = Scripted::new(vec![vec![succeeded()]; 8]);
    backend.world().queues = vec![queue("a", 0, 0), queue("b", 0, 0)];
    let launchers = backend.launchers();
    let ids = launchers
        .launch_all(job().queue("*").sweep("n", 1..=8))
        .await
        .unwrap();
    let ended = launchers.wait_all(&ids).await.unwrap();
    let queues = Vec::from_iter(ended.iter().map(|it| it.queue.as_deref().unwrap()));
    assert_eq!(queues.concat(), "aabbabab");
    assert_eq!(
        backend
            .calls()
            .iter()
            .filter(|it| it.starts_with("queues"))
            .count(),
        2
    );
}
