//! What runs on the stand-in, but belongs to the `moto` suite, where there is a Python and a bucket.

#![allow(clippy::unwrap_used, dead_code)]

#[path = "it/images.rs"]
mod images;
#[path = "it/stand_in/mod.rs"]
mod stand_in;
#[path = "it/world.rs"]
mod world;

use std::process::Command;
use std::sync::Arc;

use images::holds_together_alone;
use opweave_job::{JobSpec, State};
use serde_json::{Value, json};
use world::{World, assert_has, job, output, suite, wait, with};

/// What moto's Python prints, with `s3` as a client.
fn python(script: &str) -> String {
    let script = format!("import boto3; s3 = boto3.client('s3')\n{script}");
    let mut command = Command::new(std::env::var("TEST_MOTO_PYTHON").unwrap());
    let ran = command.args(["-c", &script]).output().unwrap();
    assert!(
        ran.status.success(),
        "{}",
        String::from_utf8_lossy(&ran.stderr)
    );
    String::from_utf8(ran.stdout).unwrap()
}

/// Makes a bucket, and gives the keys of `[aws-batch]` that use it.
fn bucket(world: &World, name: &str) -> Value {
    let url = std::env::var("AWS_ENDPOINT_URL").unwrap();
    assert!(url.starts_with("http://127.0.0.1:"));
    python(&format!("s3.create_bucket(Bucket='{name}')"));
    world.aws.state().image_env = vec![
        ("AWS_ACCESS_KEY_ID", "test"),
        ("AWS_SECRET_ACCESS_KEY", "test"),
    ];
    let role = "arn:aws:iam::123456789012:role/worker";
    json!({"bucket": format!("{url}/{name}/team's code"), "job_role_arn": role})
}

fn objects(bucket: &str) -> String {
    python(&format!(
        "for it in s3.list_objects_v2(Bucket='{bucket}').get('Contents', []): print(it['Key'])
for it in s3.list_multipart_uploads(Bucket='{bucket}').get('Uploads', []): print(it['Key'])"
    ))
}

#[tokio::test]
#[ignore = "needs moto"]
async fn the_cases_with_code_conform() {
    let world = Arc::new(World::new());
    let keys = bucket(&world, "conformance");
    for case in ["code_arrives", "restarts_after_a_crash"] {
        let report = suite(&world, keys.clone()).only(case).run().await;
        assert!(report.passed(), "{report}");
    }
    assert_eq!(objects("conformance"), "");
}

#[tokio::test]
#[ignore = "needs moto"]
async fn a_large_archive_is_sent_once_and_goes_with_its_last_job() {
    let world = World::new();
    let (keys, folder) = (bucket(&world, "large"), world.dir.path().join("project"));
    let sum = python(&format!(
        "import hashlib, os; os.mkdir({folder:?}); data = os.urandom(11 << 20)
open({:?}, 'wb').write(data); print(hashlib.sha256(data).hexdigest())",
        folder.join("data")
    ));
    let spec = with(
        job(1, "sha256sum <data | cut -c-64").code(&folder),
        keys.clone(),
    );
    let launch = async |spec: JobSpec| {
        let handle = world.launch(spec).await;
        assert_eq!(wait(&handle).await.state, State::Succeeded);
        assert_eq!(output(&handle).await[&0], sum);
        handle
    };
    let first = launch(spec.clone()).await;
    assert_has(&world.progress(), "uploading the code: 5.0 MiB of 11.0 MiB");
    let before = world.progress().matches("uploading").count();
    let second = launch(spec.clone()).await;
    assert_eq!(world.progress().matches("uploading").count(), before);

    first.remove().await.unwrap();
    assert_has(&objects("large"), "code.tar.gz");
    let elsewhere = world.elsewhere().attach(second.id()).await.unwrap();
    elsewhere.remove().await.unwrap();
    assert_eq!(objects("large"), "");

    world.aws.state().denied.insert("submitjob");
    world.refusal(spec.clone()).await;
    assert_eq!(objects("large"), "");
    let missing = keys["bucket"].as_str().unwrap().replace("large", "missing");
    let refusal = world.refusal(with(spec, json!({"bucket": missing}))).await;
    assert_has(&refusal, "there is no such bucket");
}

#[tokio::test]
#[ignore = "needs moto"]
async fn a_gang_with_code_shares_a_token_that_batch_is_never_sent() {
    let world = World::new();
    let (keys, folder) = (bucket(&world, "token"), world.dir.path().join("project"));
    std::fs::create_dir(&folder).unwrap();
    let spec = job(2, "echo $OPWEAVE_JOB_TOKEN").code(&folder);
    let handle = world.launch(with(spec, keys)).await;
    let tokens = output(&handle).await;
    assert_eq!(wait(&handle).await.state, State::Succeeded);
    assert_eq!((tokens[&0].trim().len(), &tokens[&0]), (32, &tokens[&1]));
    for call in ["registerjobdefinition", "submitjob"] {
        let sent = world.aws.state().calls_to(call).pop().unwrap();
        assert!(!sent.to_string().contains(tokens[&0].trim()), "{sent}");
    }
    handle.remove().await.unwrap();
    assert_eq!(objects("token"), "");
}

/// moto checks no signature, so a server of this test's has botocore do that.
#[test]
#[ignore = "needs moto"]
fn a_node_signs_as_botocore_does_with_the_credentials_of_its_role() {
    let script = include_str!("signature.py");
    let fetch = concat!(env!("CARGO_MANIFEST_DIR"), "/src/node/fetch.py");
    assert_eq!(
        python(&format!("{script}\nfetch_with({fetch:?})")),
        "echo hello\n"
    );
}

/// The image has Python, and neither Perl nor gzip.
#[tokio::test]
#[ignore = "needs python3"]
async fn python_holds_a_gang_together() {
    let world = World::new();
    let python = std::fs::canonicalize(std::env::var("TEST_MOTO_PYTHON").unwrap()).unwrap();
    let bin = images::only_with(&world, &[]);
    std::os::unix::fs::symlink(python, bin.join("python3")).unwrap();
    holds_together_alone(&world).await;
}
