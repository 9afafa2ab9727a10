//! A line to the API server that is slow, breaks, or is refused something.

use std::sync::Mutex;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use opweave_job::{JobSpec, Role, State};
use opweave_launch::{ErrorKind, LogQuery};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;

use crate::world::{IDLE, World, outcome, reaches, ready, sh, succeeds, until};

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_connection_dropped_in_mid_run_loses_nothing() {
    let world = World::new().await;
    // Line 51 is half written when the connection drops, and the job ends while it is down again.
    let script = "wait_for() { until [ -e /tmp/$1 ]; do sleep 0.2; done; }
        seq 50; printf 5; wait_for more; echo 1; seq 52 75; wait_for rest; seq 76 100";
    let job = world.launch(sh(script)).await;
    let heard = Mutex::new(String::new());
    let follow = job
        .logs(LogQuery::default().follow())
        .try_for_each(|chunk| {
            *heard.lock().unwrap() += str::from_utf8(&chunk.bytes).unwrap();
            async { Ok(()) }
        });
    let hears = async |words: &str| {
        let look = async || heard.lock().unwrap().clone();
        until(look, |text| text.contains(words)).await;
    };
    let meddle = async {
        hears("\n50\n").await;
        reaches(&job, State::Running, "").await;
        let pod = world.pod_of(job.id().slug(), 0).await;
        world.relay.set_down(true);
        world
            .kubectl(&format!("exec {pod} -- touch /tmp/more"))
            .await;
        sleep(Duration::from_secs(1)).await;
        assert!(!heard.lock().unwrap().contains("\n51\n"));
        world.relay.set_down(false);

        hears("\n75\n").await;
        world.relay.set_down(true);
        world
            .kubectl(&format!("exec {pod} -- touch /tmp/rest"))
            .await;
        let phase = async || world.get(&format!("pod {pod}")).await["status"]["phase"].clone();
        until(phase, |phase| phase == "Succeeded").await;
        assert_eq!(job.poll().await.unwrap().state, State::Running);
        world.relay.set_down(false);
        outcome(&job).await
    };
    let states = job.changes().map(|status| status.unwrap().state);
    let (followed, status, states) = tokio::join!(follow, meddle, states.collect::<Vec<_>>());

    followed.unwrap();
    let lines: String = (1..=100).map(|line| format!("{line}\n")).collect();
    assert_eq!(*heard.lock().unwrap(), lines);
    assert_eq!(status.state, State::Succeeded);
    assert!(states.ends_with(&[State::Running, State::Succeeded]));
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_lost_answer_makes_one_job() {
    let world = World::new().await;
    world.relay.lose_next_answer();
    let job = world.launch(sh("echo $RANK").replicas(2)).await;
    assert!(world.relay.has_lost_answer());
    assert_eq!(succeeds(&job).await, "0\n1\n");
    assert_eq!(world.kubectl("get jobs -o name").await.lines().count(), 1);
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_slow_launch_that_is_cancelled_leaves_nothing() {
    let world = World::new().await;
    let job = JobSpec::new(sh(IDLE).replicas(2)).role(sh(IDLE).named("other"));
    let half_way = async {
        // One request for each look, so that the launch cannot finish between two looks.
        let look = async || {
            world.relay.set_holding(true);
            world.kubectl("get jobs -o name").await
        };
        until(look, |names| !names.is_empty()).await;
        world.relay.set_holding(false);
    };
    let job = world.here(job, json!({}));
    world.relay.set_holding(true);
    match world.launchers.launch_until(job, half_way).await {
        Err(error) => assert_eq!(error.kind(), ErrorKind::Cancelled, "{error}"),
        Ok(job) => panic!("{} was launched", job.id()),
    }
    assert_eq!(world.objects().await, [""; 0]);
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_refused_launch_says_why_and_leaves_nothing() {
    let world = World::new().await;
    let refused = async |table, kind, words: &str| {
        let job = world.here(JobSpec::new(Role::new(["true"]).replicas(2)), table);
        let error = world.launchers.launch(job).await.unwrap_err();
        assert_eq!(error.kind(), kind, "{error}");
        assert!(error.to_string().contains(words), "{error}");
        assert_eq!(world.objects().await, [""; 0], "after {error}");
    };
    let misspelt = json!({ "pod": { "spec": { "hostIpc": true } } });
    refused(
        misspelt,
        ErrorKind::Invalid,
        "unknown field \"spec.template.spec.hostIpc",
    )
    .await;
    let elsewhere = json!({ "namespace": "default" });
    refused(
        elsewhere,
        ErrorKind::Denied,
        "cannot list resource \"jobs\"",
    )
    .await;
    refused(
        json!({ "context": "tset" }),
        ErrorKind::Invalid,
        "hint: it has test",
    )
    .await;

    // By then the Job and the Service exist.
    let quota =
        "{apiVersion: v1, kind: ResourceQuota, metadata: {name: none}, spec: {hard: {secrets: 0}}}";
    world.apply(quota).await;
    let used = async || world.get("quota none").await["status"]["used"].clone();
    until(used, |used| used.is_object()).await;
    refused(
        json!({}),
        ErrorKind::NeverStarted,
        "cannot create the Secret",
    )
    .await;

    world.relay.set_down(true);
    refused(
        json!({}),
        ErrorKind::Unavailable,
        "cannot reach Kubernetes at 127.0.0.1",
    )
    .await;
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_job_outlasts_its_login_and_a_change_of_context() {
    let world = World::new().await;
    let script = format!("[ $OPWEAVE_ATTEMPT = 2 ] && exit 0; {IDLE}");
    let job = world
        .launch_with(JobSpec::new(sh(&script)).retries(1), json!({}))
        .await;
    ready(&job, 1).await;

    // An account of the same name keeps the rights, but not the tokens.
    world.kubectl("delete serviceaccount user").await;
    world.kubectl("create serviceaccount user").await;
    let refused = async || {
        job.logs(LogQuery::default())
            .any(async |it| it.is_err())
            .await
    };
    until(refused, |&refused| refused).await;
    let text = std::fs::read_to_string(world.kubeconfig()).unwrap();
    let mut config: Value = serde_json::from_str(&text).unwrap();
    config["users"][0]["user"]["token"] = json!(world.kubectl("create token user").await.trim());
    let other = json!({ "cluster": "test", "user": "user", "namespace": "default" });
    config["contexts"] = json!([config["contexts"][0], { "name": "other", "context": other }]);
    config["current-context"] = json!("other");
    std::fs::write(world.kubeconfig(), config.to_string()).unwrap();

    world.kubectl("delete pods --all --wait=false").await;
    succeeds(&job).await;
    assert_eq!(job.poll().await.unwrap().attempt, 2);
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn one_launcher_serves_one_runtime_after_another() {
    let world = World::new().await;
    for _ in 0..2 {
        let (launchers, job) = (
            world.launchers.clone(),
            world.here(JobSpec::new(sh("true")), json!({})),
        );
        let run = move || launchers.run(job, std::io::sink(), std::io::sink());
        let status = tokio::task::spawn_blocking(run).await.unwrap();
        assert_eq!(status.unwrap().state, State::Succeeded);
    }
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn the_kubeconfigs_socks_proxy_is_used() {
    let world = World::new().await;
    let (proxy, port) = (
        TcpListener::bind("127.0.0.1:0").await.unwrap(),
        world.relay.port,
    );
    let text = std::fs::read_to_string(world.kubeconfig()).unwrap();
    let mut config: Value = serde_json::from_str(&text).unwrap();
    let cluster = &mut config["clusters"][0]["cluster"];
    cluster["proxy-url"] = json!(format!("socks5://{}", proxy.local_addr().unwrap()));
    // Only the proxy knows where the server really is.
    cluster["server"] = json!("https://127.0.0.1:1");
    std::fs::write(world.kubeconfig(), config.to_string()).unwrap();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = proxy.accept().await {
            tokio::spawn(async move {
                for (asked, answer) in [(3, &[5, 0][..]), (10, &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])] {
                    client.read_exact(&mut vec![0; asked]).await?;
                    client.write_all(answer).await?;
                }
                let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
                copy_bidirectional(&mut client, &mut server).await
            });
        }
    });
    assert_eq!(succeeds(&world.launch(sh("echo ran")).await).await, "ran\n");
}
