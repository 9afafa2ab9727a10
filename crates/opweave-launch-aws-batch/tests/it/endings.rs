//! How jobs end, and how they are found again.

use futures::TryStreamExt;
use opweave_job::{JobSpec, Reason, State, Status};
use opweave_launch::{ErrorKind, LogQuery};
use serde_json::{Value, json};

use crate::stand_in::NO_IMAGE;
use crate::world::{World, assert_has, job, output, script, until, wait, with};

/// The outcome of a job whose last node the service ends, saying `ending`.
async fn doomed(replicas: u32, ending: Value) -> Status {
    let world = World::new();
    let handle = world.launch(job(replicas, "exec sleep 600")).await;
    until(async || handle.poll().await.unwrap().state == State::Running).await;
    let last = world.aws.state().jobs.keys().next_back().unwrap().clone();
    world.aws.state().doomed.insert(last, ending);
    wait(&handle).await
}

#[tokio::test]
async fn each_ending_has_its_own_reason() {
    let oom = "OutOfMemoryError: Container killed due to memory usage";
    let cases = [
        (
            json!({"container": {"exitCode": 137, "reason": oom}}),
            Reason::OutOfMemory,
            oom,
        ),
        (
            json!({"statusReason": "Host EC2 (instance i-1) terminated."}),
            Reason::Preempted,
            "i-1",
        ),
        (
            json!({"statusReason": "Your Spot Task was interrupted."}),
            Reason::Preempted,
            "Spot",
        ),
        (
            json!({"container": {"exitCode": 137}}),
            Reason::Signalled,
            "SIGKILL",
        ),
        (
            json!({"container": {"exitCode": 255}}),
            Reason::Exited,
            "exited with 255",
        ),
        (
            json!({"statusReason": "Something new"}),
            Reason::Lost,
            "Something new",
        ),
    ];
    for (ending, reason, words) in cases {
        for replicas in [1, 3] {
            let status = doomed(replicas, ending.clone()).await;
            assert_eq!(
                (status.reason, status.failed_rank),
                (Some(reason), Some(replicas - 1)),
                "{status}"
            );
            assert_has(&status.message.unwrap(), words);
        }
    }
    let timeout = json!({"statusReason": "Job attempt duration exceeded timeout", "container": {"exitCode": 143}});
    assert_eq!(doomed(1, timeout).await.reason, Some(Reason::TimedOut));
    let by_hand = json!({"statusReason": "from the console", "isTerminated": true, "container": {"exitCode": 143}});
    assert_eq!(doomed(1, by_hand).await.state, State::Cancelled);
}

#[tokio::test]
async fn an_image_that_cannot_be_pulled_never_starts_on_any_node() {
    let world = World::new();
    let bad = |replicas| script(replicas, "true").named("bad").image(NO_IMAGE);
    let jobs = [
        (JobSpec::new(bad(1)), 0),
        (JobSpec::new(bad(2)), 0),
        (job(1, "true").role(bad(1)), 1),
    ];
    for (spec, rank) in jobs {
        let status = world.run(spec.queue("main")).await;
        assert_eq!(
            (status.reason, status.failed_rank),
            (Some(Reason::NeverStarted), Some(rank))
        );
        assert_has(&status.message.unwrap(), "CannotPullContainerError");
    }
}

#[tokio::test]
async fn batch_retries_a_single_node_with_nobody_attached() {
    let world = World::new();
    let spec = job(
        1,
        "echo try $OPWEAVE_ATTEMPT $TORCHELASTIC_RESTART_COUNT; [ $OPWEAVE_ATTEMPT = 3 ]",
    )
    .retries(4);
    let id = world.launchers.detach(spec).await.unwrap();
    until(async || world.aws.state().submitted()[0]["status"] == "SUCCEEDED").await;
    let handle = world.launchers.attach(&id).await.unwrap();
    let status = wait(&handle).await;
    assert_eq!(
        (status.state, status.attempt, world.warnings()),
        (State::Succeeded, 3, String::new())
    );
    assert_eq!(output(&handle).await[&0], "try 1 0\ntry 2 1\ntry 3 2\n");
}

#[tokio::test]
async fn not_knowing_is_no_outcome() {
    let world = World::new();
    let id = world
        .launchers
        .detach(with(job(1, "true"), json!({"lookup_timeout": "1ms"})))
        .await
        .unwrap();
    until(async || world.aws.state().submitted()[0]["status"] == "SUCCEEDED").await;
    let handle = world.launchers.attach(&id).await.unwrap();

    world.aws.state().broken.insert("describejobs");
    assert_eq!(
        handle.poll().await.unwrap_err().kind(),
        ErrorKind::Unavailable
    );
    world.aws.state().broken.clear();
    let jobs = std::mem::take(&mut world.aws.state().jobs);
    assert_has(
        &handle.poll().await.unwrap_err().to_string(),
        "credentials of the account",
    );
    world.aws.state().jobs = jobs;
    assert_eq!(wait(&handle).await.state, State::Succeeded);
}

#[tokio::test]
async fn long_logs_are_whole_through_throttling() {
    let world = World::new();
    world.aws.state().throttle_every = Some(3);
    let handle = world
        .launch(job(2, "seq 1500; sleep 0.3; seq 1501 3000"))
        .await;
    let lines: String = (1..=3000).map(|number| format!("{number}\n")).collect();
    assert_eq!(
        output(&handle).await,
        [(0, lines.clone()), (1, lines.clone())].into()
    );

    let chunks = handle.logs(LogQuery::default().rank(1));
    let bytes = chunks
        .map_ok(|chunk| chunk.bytes)
        .try_concat()
        .await
        .unwrap();
    assert_eq!(String::from_utf8(bytes).unwrap(), lines);

    world.aws.state().denied.insert("getlogevents");
    let error = handle
        .logs(LogQuery::default())
        .try_next()
        .await
        .unwrap_err();
    assert_has(&error.to_string(), "allow the IAM action logs:GetLogEvents");
}

#[tokio::test]
async fn the_output_so_far_of_a_job_that_never_pauses_has_an_end() {
    let world = World::new();
    let handle = world
        .launch(job(1, "while :; do echo busy; sleep 0.001; done"))
        .await;
    let so_far = async || {
        let chunks = handle.logs(LogQuery::default());
        chunks
            .map_ok(|chunk| chunk.bytes)
            .try_concat()
            .await
            .unwrap()
    };
    until(async || so_far().await.starts_with(b"busy\n")).await;
    assert_eq!(
        handle.terminate(None).await.unwrap().state,
        State::Cancelled
    );
}

#[tokio::test]
async fn another_machine_finds_and_lists_a_users_jobs() {
    let world = World::new();
    world.aws.state().add_job("main", "RUNNING", 1);
    world
        .run(with(job(1, "true"), json!({"user": "grace"})))
        .await;
    let removed = world.launch(job(1, "true")).await;
    wait(&removed).await;
    removed.clone().remove().await.unwrap();
    let failed = world
        .run(
            job(2, "echo $RANK; [ $RANK = 0 ] && exec sleep 600; exit 3")
                .named("my job")
                .retries(1),
        )
        .await;

    assert_eq!(
        world.elsewhere().list(Some("aws-batch")).await.unwrap(),
        std::slice::from_ref(&failed)
    );
    let handle = world.elsewhere().attach(&failed.id).await.unwrap();
    let found = wait(&handle).await;
    assert_eq!(
        (found.name.as_str(), found.failed_rank),
        ("my job", Some(1))
    );
    assert_eq!(output(&handle).await[&1], "1\n1\n");
    let error = world.elsewhere().attach(removed.id()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotFound);
}
