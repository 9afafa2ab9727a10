//! Partitions as queues.

use std::fs;

use opweave_testing::{IDLE, until, variable};
use serde_json::{Value, json};

use super::{MAIN, user, wrap};
use crate::scenarios;

#[test]
#[ignore = "needs Slurm"]
fn a_wildcard_picks_a_partition_whose_two_nodes_train_to_the_local_losses() {
    let user = user(MAIN);
    let expected = scenarios::local_losses(&user);
    // gpu-small has too few GPUs, and gpu-brief too little time. The nodes share a kernel, so
    // shared memory has to be ruled out.
    let options =
        "--queue gpu-* -n 2 --gpus 2 --timeout 1h --name model --env OPWEAVE_HOST_TRANSPORT=tcp";
    let (train, steps) = (variable("TEST_TRAIN"), scenarios::STEPS);
    let script = format!(
        "echo $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES; exec '{train}' data/text --steps {steps}"
    );
    let ran = user.run(options, &script);
    assert_eq!(scenarios::losses(ran.success()), expected);
    assert!(
        ran.stdout.contains("[0] gpu1 0,1\n") && ran.stdout.contains("[1] gpu2 0,1\n"),
        "{ran:?}"
    );
    assert_eq!(user.status("model")["queue"], "gpu-wide");

    let ran = user.run(
        "--queue gpu-* -n 2 --gpus 1",
        "echo $CUDA_VISIBLE_DEVICES $LOCAL_RANK",
    );
    assert!(
        ran.success()
            .lines()
            .all(|line| line.ends_with("] 0 0") || line.ends_with("] 1 0")),
        "{ran:?}"
    );
    user.run("--queue gpu-* --gpus 3", "true")
        .fails(1, "gpu-wide: a replica needs 3 GPUs");
}

#[test]
#[ignore = "needs Slurm"]
fn a_job_goes_to_the_free_partition_and_leaves_one_where_it_waits() {
    let user = user(MAIN);
    let queue = |id: &str| user.status(id)["queue"].as_str().unwrap().to_owned();
    let fill = || {
        let id = user.detach("--queue lane-* --cpus 16", IDLE);
        user.await_ready(&id, 1);
        id
    };
    let blockers = [fill(), fill()];
    assert_eq!(
        blockers.each_ref().map(|id| queue(id)),
        ["lane-1", "lane-2"]
    );

    // The keeper cannot take the job out of its queue before the test has seen it there. Running
    // jobs are signalled with other options, or by their own script.
    let hold = user.write("hold", "");
    let held = r#"[ "$1$SLURM_JOB_ID" = --quiet ] && for _ in $(seq 300); do
        [ -e "$home/hold" ] || break; sleep 0.2; done; real "$@""#;
    wrap(&user, "scancel", held);
    let id = user.detach(
        "--queue lane-* --cpus 2 --pending-timeout 8s --keep-waiting",
        "echo $SLURM_JOB_PARTITION",
    );
    until("a reason", || {
        user.status(&id)["message"]
            .to_string()
            .contains("Resources")
    });
    assert_eq!(queue(&id), "lane-1");
    let listed = user.opweave(&["queues", "lane-1", "--on", "slurm", "--json"]);
    let listed: Value = serde_json::from_str(listed.success()).unwrap();
    let found = [
        "waiting_jobs",
        "waiting_vcpus",
        "environments/0/used_vcpus",
        "environments/0/max_vcpus",
    ];
    assert_eq!(
        json!(found.map(|key| listed.pointer(&format!("/0/{key}")))),
        json!([1, 2, 16, 16])
    );

    user.opweave(&["cancel", &blockers[1]]).success();
    fs::remove_file(hold).unwrap();
    // The keeper moves it, with no client attached.
    until("the end", || user.status(&id)["state"] == "succeeded");
    assert_eq!(queue(&id), "lane-2");
    assert_eq!(user.logs(&id), "lane-2\n");
}
