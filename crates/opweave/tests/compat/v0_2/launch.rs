//! Code, workers, services, sweeps and chains, and their records.

#![allow(clippy::unwrap_used, reason = "a test's helpers")]

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use opweave::job::{JobSpec, Reason, Role, State};
use opweave::launch::{JobHandle, Launchers, LogQuery, launchers};
use tempfile::TempDir;

fn sh(script: &str) -> Role {
    Role::new(["sh", "-c", script])
}

fn machine() -> (TempDir, Launchers) {
    let state = TempDir::new().unwrap();
    let launchers = launchers().state_dir(state.path());
    (state, launchers)
}

async fn output(job: &JobHandle, query: LogQuery) -> String {
    let (mut logs, mut bytes) = (job.logs(query.follow()), Vec::new());
    while let Some(chunk) = logs.next().await {
        bytes.extend(chunk.unwrap().bytes);
    }
    String::from_utf8(bytes).unwrap()
}

fn rank(rank: u32) -> LogQuery {
    LogQuery::default().rank(rank)
}

#[tokio::test]
async fn workers_run_beside_a_service_and_again_with_the_same_code() {
    let ((_state, launchers), code) = (machine(), TempDir::new().unwrap());
    let script = code.path().join("train.sh");
    let text = "echo $RANK/$WORLD_SIZE $GROUP_RANK ${OPWEAVE_ROLE_PS_ADDR:+ps}";
    fs::write(&script, text).unwrap();
    let job = JobSpec::new(Role::new(["sh", "train.sh"]).replicas(2).workers(2))
        .role(sh("exec sleep 600").named("ps").service())
        .code(code.path())
        .requeue(1)
        .stall_timeout(Duration::from_secs(600));
    let first = launchers.launch(job).await.unwrap();
    assert_eq!(first.wait().await.unwrap().state, State::Succeeded);

    fs::write(&script, "exit 1").unwrap();
    let second = launchers.rerun(&first).await.unwrap();
    for job in [first, second] {
        assert_eq!(output(&job, rank(3)).await, "3/4 1 ps\n");
        job.wait().await.unwrap();
        job.remove_with_folder().await.unwrap();
    }
}

#[tokio::test]
async fn a_chain_fails_after_a_sweep_with_a_failure() {
    let (_state, launchers) = machine();
    let sweep = JobSpec::new(sh("exit {code}")).named("lr");
    let sweep = sweep.sweep("code", [0, 3]).max_running(1);
    let mut ids = launchers.launch_all(sweep).await.unwrap();
    let last = JobSpec::new(sh("true")).after("lr-*");
    ids.extend(launchers.launch_all(last).await.unwrap());
    let mut reasons = Vec::new();
    for id in &ids {
        let job = launchers.attach(id).await.unwrap();
        reasons.push(job.wait().await.unwrap().reason);
    }
    let expected = [None, Some(Reason::Exited), Some(Reason::NeverStarted)];
    assert_eq!(reasons, expected);
}

#[tokio::test]
async fn a_stored_sweep_opens_whole() {
    let (state, launchers) = machine();
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/compat/v0_2/stored/state/.");
    let mut copy = Command::new("cp");
    let copied = copy.arg("-R").arg(stored).arg(state.path()).status();
    assert!(copied.unwrap().success());

    let job = launchers.find("lr-1").await.unwrap();
    let expected = serde_json::json!({
        "id": "local://lr-1-9gxxn", "name": "lr-1", "queue": "local", "attempt": 2,
        "state": "succeeded", "reason": null, "exit_code": 0, "failed_rank": null, "message": null,
        "backend": "local", "backend_id": null, "command": ["sh", "train.sh", "0.1"],
        "folder": "/srv/state/work/lr-1-9gxxn", "sweep": { "rate": "0.1" },
        "submitted": "2026-12-31T10:13:32.397Z",
        "started": "2026-12-31T10:13:32.536Z",
        "ended": "2026-12-31T10:13:33.753Z",
    });
    let summary = serde_json::json!(job.summary());
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&summary[key], value, "{key}");
    }
    let earlier = job.summary().attempts.into_iter();
    let earlier = Vec::from_iter(earlier.map(|it| (it.attempt, it.exit_code, it.failed_rank)));
    assert_eq!(earlier, [(1, Some(3), Some(1))]);

    let worker = Role::new(["sh", "train.sh", "0.1"]).workers(2);
    let service = Role::new(["sleep", "600"]).named("ps").service();
    let spec = JobSpec::new(worker.env("rate", "0.1")).role(service.env("rate", "0.1"));
    let spec = spec.named("lr-1").on("local").retries(1).requeue(2);
    let spec = (spec.code("/srv/project/../project")).stall_timeout(Duration::from_secs(1800));
    assert_eq!(job.spec(), Some(&spec));
    let first = output(&job, rank(1).attempt(1)).await;
    assert_eq!(first, "rate 0.1, attempt 1\n");

    // Its code is in the stored archive alone.
    let again = launchers.rerun(&job).await.unwrap();
    assert_eq!(again.wait().await.unwrap().state, State::Succeeded);
    let last = output(&again, rank(1).attempt(2)).await;
    assert_eq!(last, "rate 0.1, attempt 2\n");

    let failed = launchers.find("lr-2").await.unwrap();
    assert_eq!(failed.wait().await.unwrap().exit_code, Some(3));
    failed.remove().await.unwrap();
    assert_eq!(launchers.list(None).await.unwrap().len(), 2);
}
