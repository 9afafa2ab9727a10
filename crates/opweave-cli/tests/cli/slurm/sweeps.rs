//! Sweeps and chains on a cluster.

use std::collections::HashSet;
use std::fs;
use std::time::Instant;

use opweave_testing::{IDLE, until};

use super::{MAIN, PLAIN, slurm, squeue, user, wrap};

#[test]
#[ignore = "needs Slurm"]
fn a_sweep_of_200_makes_a_bounded_number_of_calls_a_second() {
    let user = user(PLAIN);
    for command in ["sbatch", "squeue", "sinfo", "scontrol", "sacct"] {
        wrap(
            &user,
            command,
            &format!(r#"echo {command} >> "$home/calls"; real "$@""#),
        );
    }
    // With a limit, the keeper also watches them all. Held jobs take no node from other tests.
    let options = r#"--detach --name many --queue cp? --sweep n=1..200 --max-running 200 --set slurm.sbatch=["--hold"]"#;
    let began = Instant::now();
    let ran = user.run(options, "true");
    let (calls, seconds) = (
        fs::read_to_string(user.path("calls")).unwrap(),
        began.elapsed().as_secs() + 1,
    );
    let (all, submits) = (
        calls.lines().count() as u64,
        calls.matches("sbatch").count() as u64,
    );
    assert!(
        submits <= 11 * seconds && all - submits <= 4 * seconds,
        "{submits} of {all} in {seconds} s"
    );

    let names = Vec::from_iter(ran.success().lines().map(super::slug)).join(",");
    let numbers = slurm(PLAIN, "squeue", &["-h", "-o", "%A", "--name", &names]);
    assert_eq!(numbers.lines().count(), 200);
    slurm(PLAIN, "scancel", &Vec::from_iter(numbers.lines()));
    user.opweave("wait many-*");
    user.opweave("remove many-*").fails(0, "removed 200 jobs");
}

#[test]
#[ignore = "needs Slurm"]
fn a_detached_sweep_needs_no_keeper() {
    let user = user(MAIN);
    let ran = user.run(
        "--detach --name s --queue cpu --sweep n=1..3",
        "echo {n}; sleep 1",
    );
    assert_eq!(ran.stderr, "");
    let ids = Vec::from_iter(ran.success().lines());
    until("the ends", || {
        ids.iter()
            .all(|id| !["PENDING", "RUNNING", "COMPLETING"].contains(&&*squeue(MAIN, id, "%T")))
    });
    let jobs = user.jobs();
    let numbers =
        HashSet::<_>::from_iter(jobs.iter().map(|job| job["backend_id"].as_str().unwrap()));
    assert_eq!(numbers.len(), 3);
    for (n, job) in (1..).zip(&jobs) {
        assert_eq!(
            user.logs(job["backend_id"].as_str().unwrap()),
            format!("{n}\n")
        );
        // Nobody was there to see it run.
        let [started, ended] = ["started", "ended"]
            .map(|key| humantime::parse_rfc3339(job[key].as_str().unwrap()).unwrap());
        assert!(
            ended.duration_since(started).unwrap().as_millis() >= 900,
            "{job}"
        );
    }
}

#[test]
#[ignore = "needs Slurm"]
fn slurm_itself_holds_a_job_until_the_one_before_has_succeeded_through_its_restarts() {
    let user = user(MAIN);
    let first = "echo ready; until [ -e open ]; do sleep 0.1; done; echo $OPWEAVE_ATTEMPT >> ran; [ $OPWEAVE_ATTEMPT = 2 ]";
    user.detach("--name first --retries 1", first);
    let doomed = user.detach("--name doomed", &format!("trap 'exit 0' TERM; {IDLE}"));
    let after = |earlier: &str| {
        let ran = user.run(&format!("--detach --after {earlier}"), "cat ran");
        let id = ran.success().trim().to_owned();
        assert!(
            ran.stderr.is_empty() && squeue(MAIN, &id, "%E").starts_with("afterok:"),
            "{ran:?}"
        );
        id
    };
    let (second, never) = (after("first"), after("doomed"));
    let ran = user.run("--dry-run --after first", "true");
    assert!(ran.success().contains("--dependency=afterok:"), "{ran:?}");
    // Slurm would misjudge this one after a preemption, so a keeper waits for it.
    let shaky = user.detach(
        r#"--queue cancel-low --requeue 1 --set slurm.sbatch=["--hold"]"#,
        "true",
    );
    let ran = user.run(&format!("--detach --after {shaky}"), "true");
    ran.fails(0, "depend on a keeper process");
    user.await_ready(&doomed, 1);
    user.write("open", "");
    user.opweave("cancel doomed").success();
    assert_eq!(user.outcome(&second)["state"], "succeeded");
    assert_eq!(user.logs(&second), "1\n2\n");
    user.opweave(&["wait", &never])
        .fails(1, &format!("after doomed ({doomed}), which was cancelled"));
}
