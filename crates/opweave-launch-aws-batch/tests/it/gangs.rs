//! The node script, which makes a gang of nodes that Batch leaves to themselves.

use std::time::Duration;

use opweave_job::{JobSpec, Reason, State};
use serde_json::json;

use crate::images::{holds_together_alone, only_with};
use crate::world::{World, assert_has, job, output, script, until, wait, with};

#[tokio::test]
async fn perl_holds_a_gang_together() {
    let world = World::new();
    only_with(&world, &["base64", "gzip", "perl"]);
    holds_together_alone(&world).await;
}

#[tokio::test]
async fn no_worker_starts_in_an_image_that_cannot_hold_a_gang_together() {
    for (programs, lack) in [
        (
            &["base64", "gzip"][..],
            "needs perl or python3 in the image",
        ),
        (&["perl"], "needs gzip and base64, or python3"),
    ] {
        let world = World::new();
        only_with(&world, programs);
        let handle = world.launch(job(2, "echo started")).await;
        assert_eq!(wait(&handle).await.exit_code, Some(127));
        let printed: String = output(&handle).await.into_values().collect();
        assert_has(&printed, lack);
        assert!(!printed.contains("started"));
    }
}

#[tokio::test]
async fn nccl_and_gloo_keep_off_the_link_local_interface() {
    let world = World::new();
    let interfaces = async || {
        let handle = world
            .launch(job(2, "echo $NCCL_SOCKET_IFNAME $GLOO_SOCKET_IFNAME"))
            .await;
        let printed = output(&handle).await;
        assert_eq!(printed[&0], printed[&1]);
        let (nccl, gloo) = printed[&0].trim().split_once(' ').unwrap();
        // NCCL takes the first interface that starts with one of the names, or after `^` with none.
        let names = nccl.trim_start_matches('^').split(',');
        let is_named = |it: &str| names.clone().any(|name| it.starts_with(name));
        let mut all = ["lo", "ecs-eth0", "eth0", "eth1"].into_iter();
        let chosen = all.find(|it| is_named(it) != nccl.starts_with('^'));
        format!("{} {gloo}", chosen.unwrap())
    };
    assert_eq!(interfaces().await, "eth0 eth0");
    world.aws.state().image_env = vec![("NCCL_SOCKET_IFNAME", "^docker0,lo")];
    assert_eq!(interfaces().await, "eth0 eth0");
    world.aws.state().image_env = vec![
        ("NCCL_SOCKET_IFNAME", "eth1"),
        ("GLOO_SOCKET_IFNAME", "eth1"),
    ];
    assert_eq!(interfaces().await, "eth1 eth1");
}

#[tokio::test]
async fn workers_and_their_timeout_start_once_every_node_has() {
    let world = World::new();
    world.aws.state().slow_pull = Duration::from_secs(4);
    let spec = job(2, "date +%s%3N; exec sleep 600").timeout(Duration::from_secs(2));
    let id = world.launchers.detach(spec).await.unwrap();
    until(async || world.aws.state().unfinished(&id.to_string()).is_empty()).await;
    let handle = world.launchers.attach(&id).await.unwrap();
    assert_eq!(wait(&handle).await.reason, Some(Reason::TimedOut));
    let began: u64 = output(&handle).await[&0].trim().parse().unwrap();

    let aws = world.aws.state();
    let last_node = aws.jobs.values().next_back().unwrap();
    // The stand-in notes a start just after making it.
    assert!(began + 2000 > last_node["startedAt"].as_u64().unwrap());
    let limit = &aws.calls_to("submitjob")[0]["timeout"]["attemptDurationSeconds"];
    assert_eq!((limit, world.warnings()), (&json!(3632), String::new()));
}

#[tokio::test]
async fn the_main_node_gives_up_on_nodes_that_never_reach_it() {
    let world = World::new();
    world.aws.state().slow_pull = Duration::from_secs(600);
    let spec = with(job(2, "echo started"), json!({"start_timeout": 1}));
    let handle = world.launch(spec).await;
    assert_eq!(wait(&handle).await.state, State::Failed);
    let printed = output(&handle).await.remove(&0).unwrap();
    assert_has(&printed, "within start_timeout");
    assert!(!printed.contains("started"));
}

#[tokio::test]
async fn a_worker_may_exit_with_a_code_that_the_script_uses() {
    let world = World::new();
    for code in [213, 214] {
        let text = format!("[ $RANK = 0 ] || exec sleep 600; printf last; exit {code}");
        let handle = world.launch(job(2, &text)).await;
        let status = wait(&handle).await;
        assert_eq!(
            (status.reason, status.exit_code),
            (Some(Reason::Exited), Some(code))
        );
        assert_eq!(output(&handle).await[&0], "last\n");
    }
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
    assert_eq!((aws.submitted().len(), aws.overlaps), (1, 0));
}
