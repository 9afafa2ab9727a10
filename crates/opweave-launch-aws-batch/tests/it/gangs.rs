//! The node script, which makes a gang of nodes that Batch leaves to themselves.

use std::time::Duration;

use opweave_job::{JobSpec, Reason, State};
use serde_json::json;

use crate::images::{holds_together_alone, only_with};
use crate::world::{World, assert_has, job, output, script, until, wait, with};

#[tokio::test]
async fn perl_holds_a_gang_together() {
    let world = World::new();
    only_with(&world, &["perl"]);
    holds_together_alone(&world).await;
}

#[tokio::test]
async fn with_neither_the_client_watches_and_a_cut_short_node_is_no_success() {
    let world = World::new();
    only_with(&world, &[]);
    let status = world
        .run(job(3, "[ $RANK != 2 ] || exit 3; exec sleep 600"))
        .await;
    assert_eq!((status.failed_rank, status.exit_code), (Some(2), Some(3)));

    let status = world.run(job(2, "[ $RANK = 0 ] || exec sleep 600")).await;
    assert_eq!((status.state, status.failed_rank), (State::Failed, Some(1)));
    assert_has(
        &status.message.unwrap(),
        "stopped rank 1 before it had finished",
    );
}

#[tokio::test]
async fn the_main_node_stays_only_for_the_straggler_timeout() {
    let world = World::new();
    let spec = with(
        job(2, "[ $RANK = 0 ] || exec sleep 600"),
        json!({"straggler_timeout": 1}),
    );
    let status = world.run(spec).await;
    assert_eq!(
        (status.reason, status.failed_rank),
        (Some(Reason::Signalled), Some(1))
    );
    assert_has(&status.message.unwrap(), "`straggler_timeout`");
}

#[tokio::test]
async fn ranks_are_numbered_through_the_roles() {
    let world = World::new();
    let text = "echo $ROLE_NAME $ROLE_RANK $RANK/$WORLD_SIZE $PET_NODE_RANK $MASTER_ADDR";
    let spec = JobSpec::new(script(1, text).named("head"))
        .role(script(2, text))
        .queue("main");
    let printed: String = output(&world.launch(spec).await)
        .await
        .into_values()
        .collect();
    assert_eq!(
        printed,
        "head 0 0/3 0 127.0.0.1\nworker 0 1/3 1 127.0.0.1\nworker 1 2/3 2 127.0.0.1\n"
    );
}

#[tokio::test]
async fn sigterm_reaches_every_worker_and_it_may_finish_saving() {
    let world = World::new();
    let ready = world.dir.path().join("ready");
    let text = format!(
        "trap 'sleep 0.3; echo saved; exit 0' TERM; : >{}$RANK; sleep 600 & wait",
        ready.display()
    );
    let handle = world.launch(job(2, &text)).await;
    until(async || {
        [0, 1]
            .iter()
            .all(|rank| ready.with_file_name(format!("ready{rank}")).exists())
    })
    .await;
    let status = handle
        .terminate(Some(Duration::from_secs(30)))
        .await
        .unwrap();
    assert_eq!(status.state, State::Cancelled);
    assert_eq!(
        output(&handle).await.into_values().collect::<String>(),
        "saved\nsaved\n"
    );
    let seen_elsewhere = wait(&world.elsewhere().attach(handle.id()).await.unwrap()).await;
    assert_eq!(seen_elsewhere.state, State::Cancelled);
}

#[tokio::test]
async fn a_gang_is_retried_whole() {
    let world = World::new();
    let status = world
        .run(job(2, "[ $RANK$OPWEAVE_ATTEMPT != 11 ]").retries(1))
        .await;
    assert_eq!((status.state, status.attempt), (State::Succeeded, 2));
    let aws = world.aws.state();
    assert_eq!((aws.submitted().len(), aws.overlaps), (2, 0));
}
