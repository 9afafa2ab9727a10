//! Restarts that Batch makes with no client, and what one that comes later is told.

use opweave_job::{JobSpec, Reason, State, Status};
use serde_json::json;

use crate::world::{World, job, until, wait};

/// Launches `job` with no keeper, runs `meanwhile`, and looks only once Batch has ended it.
async fn unattended(world: &World, job: JobSpec, meanwhile: impl AsyncFnOnce(&str)) -> Status {
    let launchers = world.launchers.clone().without_keeper();
    let id = launchers.detach(job).await.unwrap();
    let last = || world.aws.state().submitted().pop().unwrap();
    meanwhile(last()["jobId"].as_str().unwrap()).await;
    until(async || ["SUCCEEDED", "FAILED"].contains(&last()["status"].as_str().unwrap())).await;
    assert!(last()["isTerminated"].is_null());
    wait(&world.elsewhere().attach(&id).await.unwrap()).await
}

#[tokio::test]
async fn a_gang_goes_on_from_its_checkpoint_after_a_crash_on_any_node() {
    for requeue in [0, 1] {
        let world = World::new();
        let saved = world.dir.path().join("saved").display().to_string();
        let script = format!(
            "echo $OPWEAVE_ATTEMPT >>{saved}$RANK; [ $OPWEAVE_ATTEMPT = 3 ] && exit
            [ $RANK = $((2 - OPWEAVE_ATTEMPT)) ] || exec sleep 600
            until [ $(cat {saved}? | wc -l) = $((2 * OPWEAVE_ATTEMPT)) ]; do sleep 0.1; done; exit 4"
        );
        let spec = job(2, &script).retries(2).requeue(requeue);
        let status = unattended(&world, spec, async |_| {}).await;
        assert_eq!(
            (status.state, status.attempt),
            (State::Succeeded, 3),
            "{status}"
        );
        assert_eq!(std::fs::read_to_string(saved + "1").unwrap(), "1\n2\n3\n");
        assert_eq!(world.aws.state().submitted().len(), 1);
    }
}

#[tokio::test]
async fn requeue_covers_a_lost_host_and_no_crash() {
    for (replicas, node) in [(1, ""), (2, "#0"), (2, "#1")] {
        let world = World::new();
        let began = world.dir.path().join("began");
        let script = format!(
            "[ $OPWEAVE_ATTEMPT$RANK = 20 ] && exit 9; touch {}; exec sleep 600",
            began.display()
        );
        let take_host = async |id: &str| {
            until(async || began.exists()).await;
            let ending = json!({"statusReason": "Host EC2 (instance i-0abc) terminated."});
            world
                .aws
                .state()
                .doomed
                .insert(format!("{id}{node}"), ending);
        };
        let status = unattended(&world, job(replicas, &script).requeue(3), take_host).await;
        let found = (status.reason, status.exit_code, status.attempt);
        assert_eq!(
            found,
            (Some(Reason::Exited), Some(9), 2),
            "{node}: {status}"
        );
    }
}

#[tokio::test]
async fn another_machine_waits_for_the_restart_that_batch_leaves_to_the_supervisor() {
    let world = World::new();
    let gate = world.dir.path().join("gate");
    let script = format!(
        "until [ -e {} ]; do sleep 0.1; done; [ $OPWEAVE_ATTEMPT = 11 ]",
        gate.display()
    );
    let here = world.launch(job(1, &script).retries(10)).await;
    let there = world.elsewhere().attach(here.id()).await.unwrap();
    std::fs::write(gate, "").unwrap();

    let (here, there) = tokio::join!(wait(&here), wait(&there));
    assert_eq!(world.aws.state().submitted().len(), 2);
    assert_eq!((here.state, here.attempt), (State::Succeeded, 11), "{here}");
    assert_eq!((there.state, there.attempt), (here.state, 11), "{there}");
}
