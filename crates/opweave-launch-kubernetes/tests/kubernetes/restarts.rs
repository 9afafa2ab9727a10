//! Gangs that restart with no client, and what one from another machine is told afterwards.

use std::fs;

use opweave_job::{Config, JobId, JobSpec, Mount, Reason, Role, State};
use opweave_launch::JobHandle;
use serde_json::json;

use crate::detached::come_back;
use crate::world::{GATE, World, fails, outcome, sh, until};

/// Notes each attempt, and saves at SIGTERM.
const SAVER: &str = "trap 'echo saved >>/gate/rank$RANK; exit 0' TERM
    echo $OPWEAVE_ATTEMPT >>/gate/rank$RANK";
const WAIT: &str = "while :; do sleep 1 & wait; done";

fn notes(world: &World, rank: u32) -> String {
    let text = fs::read_to_string(world.dir.path().join(format!("rank{rank}")));
    text.unwrap_or_default().replace('\n', " ")
}

async fn evict_in(world: &World, id: &JobId, attempt: &str, rank: u32) {
    let both = async || [0, 1].map(|rank| notes(world, rank));
    until(both, |both| both.iter().all(|it| it.contains(attempt))).await;
    let labels = format!(
        "opweave/job={},batch.kubernetes.io/job-completion-index={rank}",
        id.slug()
    );
    let pods = format!("pods -l {labels} --field-selector=status.phase=Running");
    let found = async || world.get(&pods).await["items"].as_array().unwrap().clone();
    let found = until(found, |pods| pods.len() == 1).await;
    world
        .evict(found[0]["metadata"]["name"].as_str().unwrap())
        .await;
}

async fn from_elsewhere(world: &World, id: &JobId) -> JobHandle {
    come_back(world, id).await;
    attach_elsewhere(world, id).await
}

async fn attach_elsewhere(world: &World, id: &JobId) -> JobHandle {
    let table = format!("[kubernetes]\nkubeconfig = {:?}", world.kubeconfig());
    let settings = opweave_text::Source::from_bytes("opweave.toml", table).unwrap();
    let config = Config::default().then_file(&settings).unwrap();
    let launchers = world.launchers.clone().config(config);
    let launchers = launchers.state_dir(world.dir.path().join("elsewhere"));
    launchers.attach(id).await.unwrap()
}

async fn goes_on_after_a_crash_and_an_eviction(image: impl Fn(Role) -> Role, evicted: u32) {
    let world = World::new().await;
    let script = format!(
        "{SAVER}; case $OPWEAVE_ATTEMPT$RANK in
            11) until [ -s /gate/rank0 ]; do sleep 0.2; done; exit 3 ;;
            3?) exit ;;
        esac; {WAIT}"
    );
    let job = JobSpec::new(image(world.gated(sh(&script).replicas(2))));
    let id = world.detach(job.retries(1).requeue(1), json!({})).await;
    evict_in(&world, &id, "2", evicted).await;
    let status = outcome(&from_elsewhere(&world, &id).await).await;
    assert_eq!(
        (status.state, status.attempt),
        (State::Succeeded, 3),
        "{status}"
    );
    assert_eq!(notes(&world, 0), "1 saved 2 saved 3 ");
    assert_eq!(notes(&world, 1), "1 2 saved 3 ");
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_gang_with_busybox_goes_on_after_a_crash_and_an_eviction() {
    goes_on_after_a_crash_and_an_eviction(|role| role, 1).await;
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_gang_with_python_goes_on_after_a_crash_and_its_leaders_eviction() {
    let hosts = |source, target| {
        let mut mount = Mount::new(source, target);
        mount.read_only = true;
        mount
    };
    // The host's Python, shell and tools take the place of busybox.
    let image = |role: Role| {
        let mounts = [("/usr", "/usr"), ("/usr/lib", "/lib"), ("/usr/bin", "/bin")];
        (mounts.into_iter()).fold(role, |role, (from, to)| role.mount(hosts(from, to)))
    };
    goes_on_after_a_crash_and_an_eviction(image, 0).await;
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn an_eviction_with_no_restart_left_ends_the_gang() {
    let world = World::new().await;
    let job = JobSpec::new(world.gated(sh(&format!("{SAVER}; {WAIT}")).replicas(2)));
    let id = world.detach(job.requeue(1), json!({})).await;
    evict_in(&world, &id, "1", 0).await;
    evict_in(&world, &id, "2", 1).await;
    let status = fails(
        &from_elsewhere(&world, &id).await,
        Reason::Preempted,
        "evicted",
    )
    .await;
    assert_eq!(status.attempt, 2);
    assert_eq!(notes(&world, 0), "1 saved 2 saved ");
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_gang_of_two_roles_restarts_whole_and_stays_cancelled() {
    let world = World::new().await;
    let script = format!(
        "{SAVER}; [ $OPWEAVE_ATTEMPT$RANK != 11 ] || {{ until [ -s /gate/rank0 ]; do sleep 0.2; done; exit 3; }}; {WAIT}"
    );
    let role = world.gated(sh(&script));
    let job = JobSpec::new(role.clone()).role(role.named("other"));
    let id = world.detach(job.retries(3).requeue(3), json!({})).await;
    let both = async || [0, 1].map(|rank| notes(&world, rank));
    until(both, |both| both == &["1 saved 2 ", "1 2 "]).await;
    let job = world.launchers.attach(&id).await.unwrap();
    let status = job.terminate(None).await.unwrap();
    assert_eq!((status.state, status.attempt), (State::Cancelled, 2));
    assert_eq!(both().await, ["1 saved 2 saved ", "1 2 saved "]);
    let live = "get pods -o name --field-selector=status.phase!=Failed,status.phase!=Succeeded";
    until(async || world.kubectl(live).await, String::is_empty).await;
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn another_machine_follows_the_restart_that_a_client_makes() {
    let world = World::new().await;
    let role = world.gated(sh(&format!("{GATE}; [ $OPWEAVE_ATTEMPT = 2 ]")));
    let job = JobSpec::new(role).retries(1);
    let here = world.launch_with(job, json!({})).await;
    let there = attach_elsewhere(&world, here.id()).await;
    world.open_gate();
    let (here, there) = tokio::join!(outcome(&here), outcome(&there));
    assert_eq!((here.state, here.attempt), (State::Succeeded, 2), "{here}");
    assert_eq!((there.state, there.attempt), (here.state, 2), "{there}");
}
