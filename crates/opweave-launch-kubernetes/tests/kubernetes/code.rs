//! Code of several MiB, in ConfigMaps and in a bucket.

use std::path::PathBuf;
use std::process::Command;

use opweave_job::JobSpec;
use serde_json::json;

use crate::world::{World, sh, succeeds, until, variable};

const SUM: &str = "sha256sum <data | cut -c-64";

fn printed_by(program: &str, script: &str) -> String {
    let ran = Command::new(program).args(["-c", script]).output().unwrap();
    assert!(ran.status.success(), "{ran:?}");
    String::from_utf8(ran.stdout).unwrap()
}

/// A folder with so many random MiB, and what [`SUM`] prints there.
fn project(world: &World, mib: u32) -> (PathBuf, String) {
    let folder = world.dir.path().join("project");
    let make = format!("mkdir {folder:?}; cd {folder:?}; head -c {mib}M /dev/urandom >data; {SUM}");
    (folder, printed_by("sh", &make))
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn a_few_mib_need_no_bucket_and_go_with_their_last_job() {
    let world = World::new().await;
    let (folder, sum) = project(&world, 2);
    let job = JobSpec::new(sh(&format!("{SUM}; touch written"))).code(folder);
    let refusal = world.launchers.launch(world.here(job.clone(), json!({})));
    let refusal = refusal.await.unwrap_err().to_string();
    assert!(refusal.contains("patch ConfigMaps"), "{refusal}");

    world.apply(&world.granting(2)).await;
    let first = world.launch_with(job.clone(), json!({})).await;
    let as_nobody = json!({ "pod": { "spec": { "securityContext": { "runAsUser": 65534 } } } });
    let second = world.launch_with(job, as_nobody).await;
    assert_eq!(succeeds(&first).await, sum);
    assert_eq!(succeeds(&second).await, sum);
    let is_upload = |call: &serde_json::Value| {
        call["verb"] == "create" && call["objectRef"]["resource"] == "configmaps"
    };
    assert_eq!(world.calls().into_iter().filter(is_upload).count(), 3);

    first.remove().await.unwrap();
    let parts = async || {
        let all = world.objects().await;
        all.iter().filter(|it| it.starts_with("configmap")).count()
    };
    assert_eq!(parts().await, 3);
    second.remove().await.unwrap();
    until(parts, |&count| count == 0).await;
}

#[tokio::test]
#[ignore = "needs Kubernetes"]
async fn more_goes_through_a_bucket() {
    let world = World::new().await;
    let (folder, sum) = project(&world, 9);
    let job = JobSpec::new(sh(&format!("{SUM}; echo ${{OPWEAVE_CODE_URL-}}"))).code(folder);
    let refusal = world.launchers.launch(world.here(job.clone(), json!({})));
    let refusal = refusal.await.unwrap_err().to_string();
    assert!(
        refusal.contains("9.0 MiB  data") && refusal.contains("bucket"),
        "{refusal}"
    );

    let (url, name) = (variable("AWS_ENDPOINT_URL"), &world.namespace);
    assert!(url.starts_with("http://127.0.0.1:"));
    let s3 = |call: &str| {
        let script = format!("import boto3; print(boto3.client('s3').{call}(Bucket='{name}'))");
        printed_by(&variable("TEST_MOTO_PYTHON"), &script)
    };
    s3("create_bucket");
    // Only the node's own loopback leads to moto.
    let table = json!({ "bucket": format!("s3://{name}/code"), "pod": { "spec": { "hostNetwork": true } } });
    let job = world.launch_with(job, table).await;
    assert_eq!(succeeds(&job).await, sum + "\n");
    assert!(
        !world
            .get("jobs,pods")
            .await
            .to_string()
            .contains("Signature")
    );
    assert!(s3("list_objects_v2").contains("code.tar.gz"));
    job.remove().await.unwrap();
    assert!(s3("list_objects_v2").contains("'KeyCount': 0"));
}
