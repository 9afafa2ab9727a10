//! AWS Batch through the real SDK, against moto with the queues of `xtask/servers/moto_seed.py`.

use opweave_testing::{User, variable};
use serde_json::Value;

use crate::scenarios;

fn user() -> User {
    let url = variable("AWS_ENDPOINT_URL");
    assert!(url.starts_with("http://127.0.0.1:"));
    crate::user()
        .env("AWS_ENDPOINT_URL", url)
        .env("AWS_REGION", "us-east-1")
        .env("AWS_DEFAULT_REGION", "us-east-1")
        .env("PYTHON", variable("TEST_MOTO_PYTHON"))
}

/// Launches a job, and asks moto through another client which queues hold it.
fn lands_in(user: &User, arguments: &str) -> Value {
    const ASK: &str = r#"
import boto3, json, sys
region, name = sys.argv[1].split("/")[2:]
batch = boto3.client("batch", region_name=region)
queues = [queue["jobQueueName"] for queue in batch.describe_job_queues()["jobQueues"]]
named = [{"name": "JOB_NAME", "values": [name]}]
print(json.dumps([q for q in queues for _ in batch.list_jobs(jobQueue=q, filters=named)["jobSummaryList"]]))
"#;
    let script = format!(
        r#"id=$(opweave run --detach {arguments}) && opweave wait $id >&2 && "$PYTHON" ask.py $id"#
    );
    user.write("ask.py", ASK);
    user.shell(&script).json()
}

#[test]
#[ignore = "needs moto"]
fn a_wildcard_picks_the_queue_and_the_job_lands_there() {
    let user = user();
    let cases = [
        (
            "'pt_r2p-gpu_cluster-*' -n 6 --gpus 8",
            "pt_r2p-gpu_cluster-us-east-1b",
        ),
        ("'pt_r2p-*' --gpus 1", "pt_r2p-gpu_cluster-us-east-1c"),
        ("'*' -n 9 --gpus 8", "pt_core-gpu_cluster-us-east-1a"),
        (
            "'pt_r2p-cpu*' --memory 200GiB",
            "pt_r2p-cpu_cluster-us-east-1b",
        ),
        (
            "pt_core-cpu_cluster-us-east-1a",
            "pt_core-cpu_cluster-us-east-1a",
        ),
    ];
    for (arguments, queue) in cases {
        let arguments = format!("--on aws-batch --image trainer --queue {arguments} -- train");
        assert_eq!(lands_in(&user, &arguments), Value::from([queue]));
    }
}

#[test]
#[ignore = "needs moto"]
fn an_impossible_job_is_refused_with_a_reason_for_each_queue() {
    let run = "opweave run --on aws-batch --image trainer --queue '*' -n 17 --gpus 8 -- train";
    user().shell(run).fails(
        1,
        "error: no queue can run this job
  pt_core-cpu_cluster-us-east-1a: a replica needs 8 GPUs, and the most is 0 (m5.large)
  pt_core-gpu_cluster-us-east-1a: 17 × p4d.24xlarge is 1632 vCPUs, and the limit is 1536
  pt_r2p-cpu_cluster-us-east-1a: a replica needs 8 GPUs, and the most is 0 (c5.4xlarge)
  pt_r2p-cpu_cluster-us-east-1b: a replica needs 8 GPUs, and the most is 0 (c6i.large)
  pt_r2p-gpu_cluster-us-east-1a: 17 × p4d.24xlarge is 1632 vCPUs, and the limit is 384
  pt_r2p-gpu_cluster-us-east-1b: 17 × p4d.24xlarge is 1632 vCPUs, and the limit is 768
  pt_r2p-gpu_cluster-us-east-1c: 17 × g5.48xlarge is 3264 vCPUs, and the limit is 256
  pt_r2p-trainium_cluster-us-east-1a: a replica needs 8 GPUs, and the most is 0 (trn1.32xlarge)
  pt_r2p-trainium_cluster-us-east-1c: a replica needs 8 GPUs, and the most is 0 (trn1.2xlarge)
",
    );
}

/// One test ranks that region's queue, and another sends it a job.
static EU_WEST: std::sync::Mutex<()> = std::sync::Mutex::new(());

#[test]
#[ignore = "needs moto"]
fn queues_are_listed_across_regions() {
    let _alone = EU_WEST.lock();
    let list = "opweave queues '*trainium*' --on aws-batch --region us-east-1 --region eu-west-1 --device neuron=16 --json";
    let ran = user().shell(list);
    let expected =
        ["eu-west-1a", "us-east-1a"].map(|zone| format!("pt_r2p-trainium_cluster-{zone}"));
    assert_eq!(ran.names(), expected);
    // moto's desiredvCpus is 128 there, but no job is running.
    assert_eq!(ran.json()[0]["environments"][0]["used_vcpus"], 0);
    assert!(
        ran.stderr
            .contains("so usage is added up from the running jobs")
    );
}

#[test]
#[ignore = "needs moto"]
fn a_torchxconfig_and_a_job_file_are_enough() {
    let _alone = EU_WEST.lock();
    let user = user();
    user.write(
        ".torchxconfig",
        "[cli:run]\nscheduler = aws_batch\n[aws_batch]\njob_queue = pt_r2p-*\n",
    );
    user.write(
        "job.toml",
        "name = 'far away'\n[[role]]\nimage = 'trainer'\ncommand = ['train']\nreplicas = 2\n\
         resources = { devices = { neuron = 16, efa = 8 } }\n[aws-batch]\nregion = 'eu-west-1'\n",
    );
    assert_eq!(
        lands_in(&user, "job.toml"),
        Value::from(["pt_r2p-trainium_cluster-eu-west-1a"])
    );

    // The id alone finds the job, from another home and another default region.
    let id = user.status("far away")["id"].clone();
    let status = self::user().status(id.as_str().unwrap());
    assert_eq!(status["state"], "succeeded");
}

#[test]
#[ignore = "needs moto"]
fn a_profile_made_by_aws_login_is_used() {
    // The session has not expired, so nothing is asked for a new one.
    const SESSION: &str = r#"{"clientId": "dummy", "dpopKey": "dummy", "refreshToken": "dummy",
        "accessToken": {"accessKeyId": "dummy", "secretAccessKey": "dummy", "sessionToken": "dummy",
                        "accountId": "123456789012", "expiresAt": "2999-01-01T00:00:00Z"}}"#;
    let user = user();
    user.write(
        "config",
        "[default]\nlogin_session = arn:aws:iam::123456789012:user/ada\n",
    );
    user.write("session", SESSION);
    let ran = user.shell(
        r#"unset AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY
        export AWS_CONFIG_FILE=$PWD/config AWS_LOGIN_CACHE_DIRECTORY=$PWD
        mv session "$(printf arn:aws:iam::123456789012:user/ada | sha256sum | cut -c-64).json"
        opweave queues 'pt_core-cpu*' --on aws-batch --json"#,
    );
    assert_eq!(ran.names(), ["pt_core-cpu_cluster-us-east-1a"]);
}

#[test]
#[ignore = "needs moto"]
fn the_log_holds_no_secret() {
    // Batch is never sent `secret_env` or a lone node's token, so the secrets are the user's keys.
    let keys = ["dummy-key-id", "dummy-secret-key", "dummy-session-token"];
    let user = user()
        .env("OPWEAVE_LOG", "trace")
        .env("AWS_ACCESS_KEY_ID", keys[0])
        .env("AWS_SECRET_ACCESS_KEY", keys[1])
        .env("AWS_SESSION_TOKEN", keys[2]);
    let ran = user.shell(
        r#"queue=pt_core-cpu_cluster-us-east-1a
        id=$(opweave run --detach --on aws-batch --image trainer --queue $queue -- train) &&
        opweave wait $id"#,
    );
    scenarios::assert_log_hides(&ran.stderr, &keys);
    ran.success();
}
