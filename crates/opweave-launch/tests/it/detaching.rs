//! Jobs that nobody supervises, and taking them over.

use opweave_job::{Reason, State};
use opweave_launch::ErrorKind;
use tokio::time::{sleep, timeout};

use crate::scripted::{
    RUNNING, Scripted, failed, job, queued, rank_1_failing, seconds, succeeded, throttled,
};

#[tokio::test(start_paused = true)]
async fn detaching_says_what_needs_a_client_and_waiting_supplies_one() {
    let backend = Scripted::new([
        vec![RUNNING, RUNNING, failed(Reason::Preempted)],
        vec![succeeded()],
    ]);
    let id = backend
        .launchers()
        .detach(job().retries(1).timeout(seconds(99)))
        .await
        .unwrap();
    assert!(
        backend
            .warnings()
            .contains("stopping the other replicas when one fails, `timeout`, `retries`")
    );
    sleep(seconds(10)).await;
    assert_eq!(backend.calls(), ["launch attempt 1"]);

    let handle = backend.launchers().attach(&id).await.unwrap();
    assert_eq!(handle.poll().await.unwrap().state, State::Running);
    let other = backend.launchers().attach(&id).await.unwrap();
    let (first, second) = tokio::join!(handle.wait(), other.wait());
    assert_eq!(first, second);
    assert_eq!(first.unwrap().attempt, 2);
    assert_eq!(
        backend.calls(),
        ["launch attempt 1", "finish", "launch attempt 2", "finish"]
    );
}

#[tokio::test(start_paused = true)]
async fn a_failure_from_while_nobody_watched_is_final_and_stays_as_written() {
    let backend = Scripted::new([
        vec![throttled(), failed(Reason::Exited), succeeded()],
        vec![succeeded()],
    ]);
    let id = backend.launchers().detach(job().retries(1)).await.unwrap();
    let status = backend
        .launchers()
        .attach(&id)
        .await
        .unwrap()
        .poll()
        .await
        .unwrap();
    assert_eq!(status.state, State::Failed);
    assert_eq!(
        backend
            .launchers()
            .attach(&id)
            .await
            .unwrap()
            .wait()
            .await
            .unwrap(),
        status
    );
    assert_eq!(backend.calls(), ["launch attempt 1", "finish"]);
}

#[tokio::test(start_paused = true)]
async fn a_look_at_a_detached_gang_that_has_failed_stops_the_rest() {
    let backend = Scripted::new([vec![rank_1_failing()]]);
    let id = backend.launchers().detach(job()).await.unwrap();
    let look = async || {
        backend
            .launchers()
            .attach(&id)
            .await
            .unwrap()
            .poll()
            .await
            .unwrap()
    };
    assert_eq!(
        look().await.message.unwrap(),
        "stopping: rank 1 exited with 3"
    );
    assert_eq!(look().await.failed_rank, Some(1));
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_is_away_fails_a_look_but_not_the_list() {
    let backend = Scripted::new([vec![queued("busy"), throttled()]]);
    let launchers = backend.launchers();
    let handle = launchers
        .attach(&launchers.detach(job()).await.unwrap())
        .await
        .unwrap();
    let known = handle.poll().await.unwrap();
    assert_eq!(
        handle.poll().await.unwrap_err().kind(),
        ErrorKind::Unavailable
    );
    assert_eq!(launchers.list(None).await.unwrap(), [known]);
    assert!(backend.warnings().contains("shown as last seen: throttled"));
}

#[test]
fn a_launcher_that_died_half_way_leaves_a_job_that_is_lost_and_can_be_removed() {
    let runtime = || {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .start_paused(true)
            .build()
            .unwrap()
    };
    let backend = Scripted::new([vec![RUNNING]]);
    backend.world().launch_takes = seconds(3);
    let launchers = backend.launchers();
    assert!(
        runtime()
            .block_on(async { timeout(seconds(1), launchers.launch(job())).await })
            .is_err()
    );
    runtime().block_on(async {
        let handle = launchers.find("train").await.unwrap();
        assert_eq!(handle.poll().await.unwrap().reason, Some(Reason::Lost));
        handle.remove().await.unwrap();
        assert_eq!(launchers.list(None).await.unwrap(), []);
    });
}

#[tokio::test(start_paused = true)]
async fn a_job_from_another_machine_is_found_by_its_id() {
    let backend = Scripted::new([vec![RUNNING]]);
    let id = backend.launchers().detach(job()).await.unwrap();
    let elsewhere = backend
        .launchers()
        .state_dir(backend.dir.path().join("elsewhere"));
    let missing = elsewhere.find("cluster://train-00000").await.unwrap_err();
    assert_eq!(missing.kind(), ErrorKind::NotFound);
    assert_eq!(elsewhere.list(None).await.unwrap(), []);
    let handle = elsewhere.find(&id.to_string()).await.unwrap();
    assert_eq!(
        handle.terminate(None).await.unwrap().state,
        State::Cancelled
    );
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_could_not_reach_the_backend_can_be_made_again() {
    let backend = Scripted::new([vec![RUNNING, succeeded()]]);
    let id = backend.launchers().detach(job()).await.unwrap();
    let handle = backend.launchers().attach(&id).await.unwrap();
    let expired = opweave_launch::Error::new(ErrorKind::Denied, "the login has expired");
    backend.world().attach_errors.push_back(expired.clone());
    assert_eq!(handle.wait().await, Err(expired));
    assert_eq!(handle.wait().await.unwrap().state, State::Succeeded);
}

#[tokio::test(start_paused = true)]
async fn another_machine_gives_no_outcome_while_a_restart_may_come() {
    for (spec, state) in [
        (job().retries(1), State::Queued),
        (job().requeue(1), State::Failed),
        (job(), State::Failed),
    ] {
        let backend = Scripted::new([vec![failed(Reason::Exited)]]);
        let launchers = backend.launchers().without_keeper();
        let id = launchers.detach(spec).await.unwrap();
        let elsewhere = launchers.state_dir(backend.dir.path().join("elsewhere"));
        let handle = elsewhere.attach(&id).await.unwrap();
        assert_eq!(handle.poll().await.unwrap().state, state);
        assert_eq!(handle.terminate(None).await.unwrap().state, State::Failed);
    }
}
