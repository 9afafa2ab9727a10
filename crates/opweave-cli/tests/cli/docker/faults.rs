//! An engine that is slow, drops connections or fails, and how often it is asked.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use opweave::job::{JobSpec, Role, State};
use opweave_testing::{IDLE, Ran, Signal, signal, until};

use super::proxy::{Answer, Proxy};
use super::{container, docker, image, keepers};

fn has_open(process: u32, file: &Path) -> bool {
    let all = fs::read_dir(format!("/proc/{process}/fd")).unwrap();
    all.flatten()
        .any(|one| fs::read_link(one.path()).is_ok_and(|target| target == file))
}

#[test]
#[ignore = "needs a Docker engine"]
fn ctrl_c_while_creating_removes_what_was_created() {
    let is_told = Arc::new(AtomicBool::new(false));
    let switch = Arc::clone(&is_told);
    let proxy = Proxy::new(move |request| {
        if request.line.contains("/containers/create") {
            until("the keeper to be told", || is_told.load(SeqCst));
        }
        Answer::Pass
    });
    let user = proxy.user();
    let name = format!("hasty{}", std::process::id());
    let mut client = user
        .job(&format!("-n 2 --name {name}"), IDLE)
        .spawn()
        .unwrap();
    until("creating to begin", || {
        !proxy.seen("/containers/create").is_empty()
    });
    // The client tells its keeper by closing the keeper's input.
    let orders = fs::read_link(format!("/proc/{}/fd/0", keepers(&user)[0])).unwrap();
    assert!(has_open(client.id(), &orders));
    signal(client.id(), Signal::INT);
    until("the client to give up", || !has_open(client.id(), &orders));
    switch.store(true, SeqCst);
    assert_eq!(client.wait().unwrap().code(), Some(130));

    let filter = format!("--filter=label=opweave.name={name}");
    assert_eq!(docker(&["ps", "--all", "--quiet", &filter]), "");
    assert_eq!(docker(&["network", "ls", "--quiet", &filter]), "");
    assert!(!proxy.seen("DELETE /containers").is_empty());
    assert!(proxy.seen("/start").is_empty() && user.jobs().is_empty());
}

#[test]
#[ignore = "needs a Docker engine"]
fn a_log_stream_that_breaks_gives_each_line_once() {
    let cuts = AtomicU32::new(0);
    let proxy = Proxy::new(move |request| match request.line.contains("follow=true") {
        // In the middle of about line 50, and then a little later.
        true if cuts.load(SeqCst) < 2 => {
            Answer::Cut(2_700 + 999 * u64::from(cuts.fetch_add(1, SeqCst)))
        }
        _ => Answer::Pass,
    });
    let user = proxy.user();
    let id = user.detach("", &format!("seq 100; {IDLE}"));
    let mut follower = user.command(&["logs", "--follow", &id]);
    let follower = std::thread::spawn(move || Ran::of(&mut follower));
    until("the third stream", || proxy.seen("follow=true").len() >= 3);
    until("the last line", || user.logs(&id).contains("ready"));
    user.opweave(&["cancel", &id]).success();
    let lines: String = (1..=100).map(|line| format!("{line}\n")).collect();
    assert_eq!(follower.join().unwrap().stdout, lines + "ready 0\n");
}

#[test]
#[ignore = "needs a Docker engine"]
fn a_job_outlasts_an_engine_that_cannot_be_reached() {
    let is_down = Arc::new(AtomicBool::new(false));
    let switch = Arc::clone(&is_down);
    let proxy = Proxy::new(move |_| {
        if is_down.load(SeqCst) {
            Answer::Cut(0)
        } else {
            Answer::Pass
        }
    });
    let user = proxy.user();
    let id = user.detach("", IDLE);
    user.await_ready(&id, 1);
    until("the job to run", || user.status(&id)["state"] == "running");

    switch.store(true, SeqCst);
    let before = proxy.seen("/containers/json").len();
    docker(&["stop", "-t", "180", &container(&id, 0)]);
    until("failed calls", || {
        proxy.seen("/containers/json").len() >= before + 3
    });
    assert_eq!(user.status(&id)["state"], "running");
    switch.store(false, SeqCst);
    assert_eq!(user.outcome(&id)["state"], "succeeded");
}

#[test]
#[ignore = "needs a Docker engine"]
fn a_list_outlasts_containers_that_go_meanwhile_in_podmans_words() {
    let owner = super::user();
    let id = owner.detach("", "true");
    owner.outcome(&id);
    let has_listed = AtomicBool::new(false);
    let proxy = Proxy::new(move |request| {
        let is_listing = request.line.contains("/containers/json");
        if is_listing && !has_listed.swap(true, SeqCst) {
            Answer::Refuse(
                500,
                "container 36 is not valid: container has already been removed",
            )
        } else if !is_listing && request.line.contains("/json") {
            Answer::Refuse(
                500,
                "container 36 does not exist in database: no such container",
            )
        } else {
            Answer::Pass
        }
    });
    let listed = proxy.user().opweave("list --on docker --json");
    assert!(listed.success().contains(&id), "{listed:?}");
    assert!(proxy.seen("/json").len() > proxy.seen("/containers/json").len());
}

#[tokio::test]
#[ignore = "needs a Docker engine"]
async fn fifty_jobs_share_their_calls() {
    let proxy = Proxy::new(|_| Answer::Pass);
    let state = tempfile::tempdir().unwrap();
    let launchers = opweave::launch::launchers().state_dir(state.path());
    let mut job = JobSpec::new(Role::new(["sleep", "600"]).image(image()));
    job.settings.set("docker", "host", proxy.host()).unwrap();
    // The engine has room for fewer networks.
    job.settings.set("docker", "network", "none").unwrap();
    let mut jobs = Vec::new();
    for _ in 0..5 {
        jobs.extend(
            try_join_all((0..10).map(|_| launchers.launch(job.clone())))
                .await
                .unwrap(),
        );
    }

    let (before, began) = (proxy.seen("").len(), Instant::now());
    tokio::time::sleep(Duration::from_secs(5)).await;
    // A stall of this process can take up all of that time.
    while proxy.seen("").len() == before && began.elapsed().as_secs() < 180 {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    let (calls, took) = (proxy.seen("").len() - before, began.elapsed());
    println!("{calls} calls in {took:.1?}");
    let ends = try_join_all(jobs.iter().map(|job| job.terminate(None)))
        .await
        .unwrap();
    try_join_all(jobs.into_iter().map(|job| job.remove()))
        .await
        .unwrap();

    assert!(ends.iter().all(|status| status.state == State::Cancelled));
    assert!(calls > 0 && calls as f64 <= 10.0 * took.as_secs_f64() + 1.0);
    assert_eq!(proxy.seen("/events").len(), 1);
}
