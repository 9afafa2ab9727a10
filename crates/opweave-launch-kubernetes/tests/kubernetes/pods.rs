//! What a job and its table make of the pod, as its worker sees it.

use std::time::Duration;

use futures::StreamExt;
use opweave_job::{JobSpec, Mount, Role, Size, State};
use opweave_launch::LogQuery;
use serde_json::json;

use crate::world::{GATE, IDLE, World, direct, output, ready, sh, succeeds, until, variable};

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn limits_volumes_and_settings_reach_the_pod() {
    let world = World::new().await;
    let (namespace, disk) = (&world.namespace, world.dir.path().join("disk"));
    std::fs::create_dir_all(disk.join("in")).unwrap();
    std::fs::write(disk.join("in/text"), "from the claim\n").unwrap();
    let storage = "accessModes: [ReadWriteOnce], storageClassName: ''";
    world.apply(&format!(
        "{{apiVersion: v1, kind: PersistentVolume, metadata: {{name: {namespace}}}, spec: {{{storage}, \
           capacity: {{storage: 1Mi}}, hostPath: {{path: {disk:?}}}, claimRef: {{name: data, namespace: {namespace}}}}}}}\n---\n\
         {{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {{name: data}}, spec: {{{storage}, \
           volumeName: {namespace}, resources: {{requests: {{storage: 1Mi}}}}}}}}"
    )).await;

    let script = "cat /in/text /node/text; touch /in/x 2>&1; echo result >/out/text
        cat /sys/fs/cgroup/memory/memory.limit_in_bytes /sys/fs/cgroup/cpu/cpu.cfs_quota_us
        df -k /dev/shm | awk 'NR == 2 { print $2 }'; id -g; echo $ADDED";
    let role = (sh(script).cpus(0.25).memory(Size::from_mib(200)))
        .mount(Mount::new("data/in", "/in").read_only())
        .mount(Mount::new("data", "/out"))
        .mount(Mount::new(disk.join("in").to_str().unwrap(), "/node"));
    let worker =
        json!({ "name": "worker", "env": [{ "name": "ADDED", "value": "by the overlay" }] });
    let table = json!({
        "service_account": "user",
        "pull_secrets": ["login"],
        "labels": { "team": "speech" },
        "pod": { "spec": { "securityContext": { "runAsUser": 0, "runAsGroup": 7 }, "containers": [worker] } },
    });
    let job = world.launch_with(JobSpec::new(role), table).await;

    let expected = "from the claim\nfrom the claim\ntouch: /in/x: Read-only file system\n\
        209715200\n25000\n204800\n7\nby the overlay\n";
    assert_eq!(succeeds(&job).await, expected);
    let written = std::fs::read_to_string(disk.join("text")).unwrap();
    assert_eq!(written, "result\n");
    let pod = &world.get("pods -l team=speech").await["items"][0]["spec"];
    assert_eq!(pod["serviceAccountName"], "user");
    assert_eq!(pod["imagePullSecrets"], json!([{ "name": "login" }]));
    assert_eq!(world.kubectl("get secrets -o name").await, "");
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_sidecar_neither_decides_nor_outlives_the_job() {
    let world = World::new().await;
    let image = variable("TEST_K8S_IMAGE");
    let sidecar = json!({ "name": "proxy", "image": image, "command": ["sleep", "999"] });
    let table = json!({ "pod": { "spec": { "containers": [sidecar] } } });
    let job = world
        .launch_with(JobSpec::new(sh("echo done")), table)
        .await;
    assert_eq!(succeeds(&job).await, "done\n");

    let pod = async || world.get("pods").await["items"][0]["status"]["phase"].clone();
    until(pod, |phase| phase != "Running").await;
    // As a machine without the record reads it.
    let backend = world.launchers.get("kubernetes").unwrap();
    let listed = backend.list(&job.spec().unwrap().settings).await.unwrap();
    assert_eq!(listed[0].state, State::Succeeded, "{}", listed[0]);
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_longer_grace_than_the_jobs_own_is_given_and_its_output_kept() {
    let world = World::new().await;
    let script = format!("trap 'sleep 4; echo saved; exit 0' TERM; {IDLE}");
    let job = JobSpec::new(sh(&script).replicas(2)).grace(Duration::from_secs(1));
    let job = world.launch_with(job, json!({})).await;
    ready(&job, 2).await;
    let status = job.terminate(Some(Duration::from_secs(60))).await.unwrap();
    assert_eq!(status.state, State::Cancelled);

    until(
        async || world.kubectl("get pods -o name").await,
        String::is_empty,
    )
    .await;
    let printed = output(&job, LogQuery::default()).await;
    // A shell remarks on a command that a signal has ended.
    let printed = printed.replace("Terminated\n", "");
    assert_eq!(printed, "ready\nsaved\nready\nsaved\n");
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn output_need_not_be_text_or_lines() {
    let world = World::new().await;
    let script = r"printf 'a\377\000\r \n\n'; head -c 3000000 /dev/zero | tr '\000' z";
    let job = world.launch(sh(script)).await;
    let chunks: Vec<_> = job.logs(LogQuery::default().follow()).collect().await;
    let chunks: Vec<_> = chunks.into_iter().map(|it| it.unwrap().bytes).collect();
    assert!(chunks.iter().all(|chunk| chunk.len() <= 1 << 16));
    assert!(chunks.concat() == [b"a\xff\0\r \n\n".to_vec(), vec![b'z'; 3_000_000]].concat());
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_log_that_the_node_has_rotated_is_said_to_lack_its_start() {
    let world = World::new().await;
    // Few and long lines, since each costs the node far more than its bytes do.
    let script = format!(
        "{GATE}; yes $(printf %04000d 0) | head -c 11000000; while :; do echo 0; sleep 1; done"
    );
    let job = JobSpec::new(world.gated(sh(&script))).role(world.gated(direct(&script).named("b")));
    let job = world.launch_with(job, json!({})).await;
    ready(&job, 2).await;
    assert_eq!(world.warnings(), "");
    world.open_gate();

    for rank in [0, 1] {
        let pod = world
            .get(&format!(
                "pods -l job-name={}{}",
                job.id().slug(),
                ["", "-r1"][rank]
            ))
            .await;
        let pod = pod["items"][0]["metadata"]["name"].as_str().unwrap();
        let start = async || world.kubectl(&format!("logs {pod} --limit-bytes 99")).await;
        until(start, |start| start.starts_with('0')).await;
    }
    assert!(!output(&job, LogQuery::default()).await.contains("ready"));
    assert!(
        world
            .warnings()
            .starts_with("a part of the output of ranks 0, 1 is gone"),
        "{}",
        world.warnings()
    );
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn rdma_may_lock_memory_wherever_the_namespace_allows_that() {
    let world = World::new().await;
    let locks_memory = async |device: &str| {
        let mut role = Role::new(["true"]);
        role.resources.devices.insert(device.to_owned(), 1);
        let job = world.here(JobSpec::new(role), json!({}));
        world
            .launchers
            .dry_run(job)
            .await
            .unwrap()
            .contains("IPC_LOCK")
    };
    assert!(locks_memory("efa").await && locks_memory("rdma/hca_shared").await);
    assert!(!locks_memory("neuron").await);
    let label = "pod-security.kubernetes.io/enforce=baseline";
    world
        .kubectl(&format!("label namespace {} {label}", world.namespace))
        .await;
    until(async || locks_memory("efa").await, |locks| !locks).await;
    assert!(world.warnings().contains("forbids IPC_LOCK"));
}
