//! A cluster that is slow, gives odd answers or takes nodes away, and how often it is asked.
//! Scripts in the user's `bin` stand between opweave and the real commands.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use futures::TryStreamExt;
use futures::future::try_join_all;
use opweave::job::{JobSpec, Role, State};
use opweave::launch::{LogChunk, LogQuery};
use opweave_testing::{IDLE, Ran, Signal, User, signal, until};

use super::{MAIN, PLAIN, await_accounted, slurm, squeue, user, wrap};

const TIMED_OUT: &str = "echo 'error: Socket timed out on send/recv operation' >&2; exit 1";

fn lines(user: &User, file: &str) -> Vec<String> {
    let text = fs::read_to_string(user.path(file)).unwrap_or_default();
    text.lines().map(str::to_owned).collect()
}

#[test]
#[ignore = "needs Slurm"]
fn odd_answers_never_end_a_job() {
    let user = user(PLAIN);
    let answers = format!(
        r#"echo >> "$home/calls"
        case $(wc -l < "$home/calls") in
          1) real "$@" | sed 's/|[A-Z]*|cpu|.*|/|PENDING|||(null)|/' ;;
          2) {TIMED_OUT} ;;
          3) echo 'CLUSTER: plain'; real "$@" | sed 's/|[A-Z]*|cpu|/|HIBERNATING|cpu|/' ;;
          4) kill -9 $$ ;;
          5) echo 'squeue: error: something new' >&2; exit 1 ;;
          *) real "$@" ;;
        esac"#
    );
    wrap(&user, "squeue", &answers);
    // The job can end only after the odd answers.
    let script = "until [ $(cat calls | wc -l) -gt 5 ]; do sleep 0.2; done; echo done";
    assert_eq!(user.run("", script).success(), "done\n");
}

#[test]
#[ignore = "needs Slurm"]
fn a_submission_whose_answer_is_lost_is_found_and_not_repeated() {
    let user = user(PLAIN);
    wrap(
        &user,
        "sbatch",
        &format!(r#"real "$@" >> "$home/submitted"; {TIMED_OUT}"#),
    );
    // Slurm soon forgets a job that has ended, so this one lasts until it has been looked for.
    let look = r#"real "$@" || exit; [ ! -s "$home/submitted" ] || touch "$home/looked""#;
    wrap(&user, "squeue", look);
    let script = "until [ -e looked ]; do sleep 0.2; done; echo $SLURM_JOB_ID";
    let ran = user.run("", script);
    assert_eq!(lines(&user, "submitted"), [ran.success().trim()]);

    wrap(&user, "sbatch", TIMED_OUT);
    user.run("--name unheard", "true")
        .fails(1, "scancel --name=unheard-");
    assert_eq!(user.jobs().len(), 1);
}

#[test]
#[ignore = "needs Slurm"]
fn a_client_that_is_stopped_while_submitting_loses_no_job() {
    let user = user(PLAIN);
    // The hold waits for the test's signal, and the pause gives the client time to act on it.
    let slow = r#"real "$@" > "$home/number"; touch "$home/hold"; echo >> "$home/calls"
        while [ -e "$home/hold" ]; do sleep 0.2; done; sleep 3; cat "$home/number""#;
    wrap(&user, "sbatch", slow);
    let answer = || fs::remove_file(user.path("hold")).unwrap();
    let is_live = || {
        let live = slurm(PLAIN, "squeue", &["-h", "-o", "%A"]);
        live.lines()
            .any(|number| lines(&user, "number") == [number])
    };

    let mut client = user.job("", IDLE).spawn().unwrap();
    until("the submission", || lines(&user, "calls").len() == 1);
    signal(client.id(), Signal::INT);
    answer();
    assert_eq!(client.wait().unwrap().code(), Some(130));
    assert!(!is_live() && user.jobs().is_empty());

    let mut client = user.job("--name halfway", IDLE).spawn().unwrap();
    until("the submission", || lines(&user, "calls").len() == 2);
    client.kill().unwrap();
    client.wait().unwrap();
    answer();
    until("the job to run", || {
        user.status("halfway")["state"] == "running"
    });
    assert!(is_live());
    user.opweave(&["cancel", "halfway"]).success();
    assert!(!is_live());
}

#[test]
#[ignore = "needs Slurm"]
fn preemption_and_a_failed_node_are_told_apart() {
    let user = user(MAIN);
    let victim = || {
        let id = user.detach("--queue spare-low --cpus 16", IDLE);
        user.await_ready(&id, 1);
        id
    };
    let id = victim();
    user.detach("--queue spare-high --cpus 16", "true");
    assert_eq!(user.outcome(&id)["reason"], "preempted");

    let id = victim();
    slurm(
        MAIN,
        "scontrol",
        &["update", "nodename=spare", "state=down", "reason=test"],
    );
    let status = user.outcome(&id);
    // The node may have come back by itself.
    let _ = Command::new("scontrol")
        .args(["update", "nodename=spare", "state=resume"])
        .output();
    assert_eq!(status["reason"], "lost");
    assert!(
        status["message"].to_string().contains("nodes failed"),
        "{status}"
    );
}

#[test]
#[ignore = "needs Slurm"]
fn a_task_that_is_killed_whole_is_named() {
    let script = format!("[ $RANK = 2 ] && sleep 1 && kill -9 $SLURM_TASK_PID; {IDLE}");
    user(MAIN)
        .run("-n 3 --workers 2", &script)
        .fails(137, "rank 2 was killed by signal 9");
}

#[test]
#[ignore = "needs Slurm"]
fn jobs_are_found_when_the_accounting_limits_its_searches_or_is_down() {
    let user = user(MAIN);
    let (past, live) = (user.detach("", "true"), user.detach("", IDLE));
    until("Slurm to forget", || squeue(MAIN, &past, "%T").is_empty());
    await_accounted(&past, "COMPLETED");
    let elsewhere = |state: &str, words: &[&str]| {
        Ran::of(
            user.command(words)
                .env("OPWEAVE_STATE_DIR", user.path(state)),
        )
    };
    // MaxQueryTimeRange does not hold for root.
    let as_nobody =
        r#"[ $(id -u) = 0 ] && exec setpriv --reuid=nobody sh -s -- "$@" <"$0"; real "$@""#;
    wrap(&user, "sacct", as_nobody);
    let listed = elsewhere("a", &["list", "--on", "slurm"]);
    assert!(listed.success().contains(&past), "{listed:?}");
    assert!(listed.stderr.contains("the last 7 days"), "{listed:?}");
    elsewhere("a", &["wait", &past]).success();

    wrap(
        &user,
        "sacct",
        "echo 'sacct: error: Connection refused' >&2; exit 1",
    );
    let listed = elsewhere("b", &["list", "--on", "slurm"]);
    assert!(listed.success().contains(&live), "{listed:?}");
    assert!(listed.stderr.contains("left out"), "{listed:?}");
    elsewhere("b", &["status", &live]).success();
    elsewhere("b", &["status", &past]).fails(1, "Connection refused");
}

#[test]
#[ignore = "needs Slurm"]
fn a_job_that_a_federation_moves_ends_when_it_does() {
    const ORIGIN: &str = "TEST_SLURM_ORIGIN";
    let user = user(ORIGIN);
    // The two clusters race for a job, so both are filled and the sibling is freed again.
    let script = format!("echo $SLURM_CLUSTER_NAME; {IDLE}");
    let blockers = [(); 2].map(|()| user.detach("--cpus 16 --grace 0", &script));
    blockers.iter().for_each(|id| user.await_ready(id, 1));
    for blocker in blockers {
        if user.logs(&blocker).contains("sibling") {
            user.opweave(&format!("cancel {blocker}")).success();
        }
    }
    let ran = user.run("--name moved --cpus 16", "echo $SLURM_CLUSTER_NAME; exit 3");
    ran.fails(3, "rank 0 exited with 3");
    assert_eq!(ran.stdout, "sibling\n");
    let id = user.status("moved")["id"].as_str().unwrap().to_owned();
    let at_origin = [
        "-h",
        "--all",
        "--local",
        "--states=all",
        "-o",
        "%T",
        "--name",
        super::slug(&id),
    ];
    assert_eq!(slurm(ORIGIN, "squeue", &at_origin), "REVOKED");
}

#[tokio::test]
#[ignore = "needs Slurm"]
async fn fifty_jobs_share_their_calls() {
    let user = user(PLAIN);
    for command in ["sbatch", "squeue", "scancel", "sacct", "sinfo", "scontrol"] {
        wrap(
            &user,
            command,
            &format!(r#"echo {command} >> "$home/calls"; real "$@""#),
        );
    }
    let launchers = opweave::launch::launchers().state_dir(user.path("library"));
    let mut job = JobSpec::new(Role::new(["echo", "done"]))
        .on("slurm")
        .queue("cpu");
    job.settings
        .set("slurm", "bin_dir", user.path("bin"))
        .unwrap();
    job.settings.set("slurm", "sbatch", ["--hold"]).unwrap();
    let jobs = try_join_all((0..50).map(|_| launchers.launch(job.clone())))
        .await
        .unwrap();

    let (before, began) = (lines(&user, "calls").len(), Instant::now());
    let follow = LogQuery::default().follow();
    let logs = try_join_all(
        jobs.iter()
            .map(|job| job.logs(follow).try_collect::<Vec<LogChunk>>()),
    );
    let release = async {
        tokio::time::sleep(Duration::from_secs(3)).await;
        let names: Vec<&str> = jobs.iter().map(|job| job.id().slug()).collect();
        let numbers = slurm(
            PLAIN,
            "squeue",
            &["-h", "-o", "%A", "--name", &names.join(",")],
        );
        slurm(PLAIN, "scontrol", &["release", &numbers.replace('\n', ",")]);
    };
    let (logs, ends, ()) = tokio::join!(
        logs,
        try_join_all(jobs.iter().map(|job| job.wait())),
        release
    );
    let (calls, took) = (lines(&user, "calls").len() - before, began.elapsed());
    println!("{calls} calls in {took:.1?}");

    assert!(
        ends.unwrap()
            .iter()
            .all(|status| status.state == State::Succeeded)
    );
    assert!(
        logs.unwrap()
            .iter()
            .all(|chunks| chunks.len() == 1 && chunks[0].bytes == b"done\n")
    );
    assert!(calls > 0 && calls as f64 <= 2.0 * took.as_secs_f64() + 2.0);
}
