//! One pattern over real Slurm, Kueue's objects on a real API server, and moto.

use opweave_testing::{User, until, variable};
use serde_json::{Value, json};

const RUN: &str = "--on slurm,kubernetes,aws-batch --queue *gpu*";
const IMAGE: &str = "--image trainer --set slurm.container=none";

/// Somebody with all three, where Kueue has a queue with one flavor of 64 GPUs.
fn user() -> User {
    let url = variable("AWS_ENDPOINT_URL");
    assert!(url.starts_with("http://127.0.0.1:"));
    let user = (crate::user().with_tools(&variable("TEST_SLURM_MAIN")))
        .env("SLURM_CONF", variable("SLURM_CONF"))
        .env("KUBECONFIG", variable("KUBECONFIG"))
        .env("KUBECTL", variable("TEST_KUBECTL"))
        .env("AWS_ENDPOINT_URL", url)
        .env("AWS_REGION", "us-east-1");
    let kind = |(kind, scope): (&str, &str)| {
        let plural = format!("{}s", kind.to_lowercase());
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
               "metadata": {"name": format!("{plural}.kueue.x-k8s.io"), "labels": {"stand-in": "kueue"}},
               "spec": {"group": "kueue.x-k8s.io", "scope": scope, "names": {"kind": kind, "plural": plural},
                        "versions": [{"name": "v1beta2", "served": true, "storage": true, "schema": schema}]}})
    };
    let object = |kind, spec| json!({"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": kind, "metadata": {"name": "team-gpu"}, "spec": spec});
    let quotas = [("cpu", "512"), ("memory", "4Ti"), ("nvidia.com/gpu", "64")]
        .map(|(name, most)| json!({"name": name, "nominalQuota": most}));
    let pool = json!({"namespaceSelector": {}, "resourceGroups": [{"flavors": [{"name": "h100", "resources": quotas}]}]});
    let list =
        |items: [Value; 2]| json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string();
    user.write(
        "kinds.json",
        list([("LocalQueue", "Namespaced"), ("ClusterQueue", "Cluster")].map(kind)),
    );
    user.write(
        "queues.json",
        list([
            object("ClusterQueue", pool),
            object("LocalQueue", json!({"clusterQueue": "team-gpu"})),
        ]),
    );
    user.shell("$KUBECTL apply -f kinds.json").success();
    // `wait` fails on a kind that has no conditions yet, and discovery learns of it later still.
    let add =
        "$KUBECTL wait -f kinds.json --for condition=Established && $KUBECTL apply -f queues.json";
    until("Kueue's kinds", || user.shell(add).code == 0);
    user
}

#[test]
#[ignore = "needs Slurm, Kubernetes and moto"]
fn one_pattern_ranks_every_cluster_and_run_agrees_with_queues() {
    let user = user();
    let table = user.opweave(&format!("queues {RUN} {IMAGE} --gpus 2 --timeout 1:00:00"));
    for part in [
        "BACKEND",
        "64 of 64",
        "4 of 4",
        "5m00s",
        "is 60 min, and the limit is 5",
        "us-east-1",
        "is first: it has room now",
    ] {
        assert!(table.success().contains(part), "{part}: {}", table.stdout);
    }

    for (size, backend, queue) in [
        ("--gpus 2 --timeout 1h", "slurm", "gpu-small"),
        ("--gpus 16", "kubernetes", "team-gpu"),
        (
            "-n 9 --gpus 8",
            "aws-batch",
            "pt_core-gpu_cluster-us-east-1a",
        ),
    ] {
        let ranked = user
            .opweave(&format!("queues {RUN} {IMAGE} {size} --json"))
            .json();
        assert_eq!(
            [&ranked[0]["backend"], &ranked[0]["name"]],
            [backend, queue]
        );
        let id = user.detach(&format!("{RUN} {IMAGE} {size}"), "true");
        let status = user.status(&id);
        assert!(id.starts_with(backend), "{id}");
        assert_eq!([&status["backend"], &status["queue"]], [backend, queue]);
        assert_eq!(
            user.status(status["backend_id"].as_str().unwrap())["id"],
            id
        );
    }

    // Without an image only Slurm can honour the job, and with no way to Slurm nobody can.
    let ranked = user
        .opweave(&format!("queues {RUN} --gpus 1 --json"))
        .json();
    assert!((ranked.as_array().unwrap().iter()).all(|it| it["backend"] == "slurm"));
    let ran = user.run(&format!("{RUN} --gpus 1"), "echo $SLURM_JOB_PARTITION");
    assert!(ran.success().starts_with("gpu-"), "{ran:?}");
    assert!(ran.stderr.contains("kubernetes is ruled out: "), "{ran:?}");
    user.run(&format!("{RUN} --set slurm.bin_dir=/nowhere"), "true")
        .fails(1, "*gpu* on slurm: cannot run");
}
