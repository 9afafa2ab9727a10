//! Sweeps, jobs that come after others, and commands on several jobs.

use std::fs;
use std::process::Stdio;

use opweave_testing::{IDLE, User, is_alive, proc_field, signal, sorted, until};
use rustix::process::Signal;

use super::user;

fn read(user: &User, name: &str) -> String {
    fs::read_to_string(user.path(name)).unwrap_or_default()
}

fn states(user: &User) -> Vec<String> {
    let jobs = user.jobs().into_iter();
    jobs.map(|job| job["state"].as_str().unwrap().to_owned())
        .collect()
}

#[test]
fn a_sweep_runs_each_combination_and_its_failures_can_be_run_again() {
    let user = user();
    user.write("code/note", "as launched");
    let script =
        "echo {lr} $seed ${seed} {other} `cat note` >> ~/ran; [ $lr = 0.10 ] || [ -e ~/mended ]";
    let ran = user.run(
        "--name try --code code --sweep lr=0.10,3e-4 --sweep seed=1..2",
        script,
    );
    ran.fails(1, "2 succeeded, 2 failed\nhint: ")
        .fails(1, "rerun --failed 'try-*'");
    let rows = Vec::from_iter(ran.stdout.lines());
    assert!(
        rows.len() == 5 && rows[3].contains("try-3  lr=3e-4 seed=1  local  failed"),
        "{ran:?}"
    );
    let expected = ["0.10 1 1", "0.10 2 2", "3e-4 1 1", "3e-4 2 2"]
        .map(|it| format!("{it} {{other}} as launched"));
    assert_eq!(sorted(&read(&user, "ran")), expected);

    user.shell("rm -r ran code; touch mended").success();
    user.opweave("rerun --failed try-*").success();
    assert_eq!(sorted(&read(&user, "ran")), expected[2..]);
    user.opweave("wait try-*").success();
    user.opweave("rerun --failed try-*")
        .fails(0, "none of those jobs has failed");
    let failed = user.opweave("list try-? --state failed,cancelled --json");
    assert_eq!(failed.names(), ["try-3", "try-4"]);
    user.opweave("remove try-* --folder")
        .fails(0, "removed 6 jobs");
    assert_eq!(
        user.shell("find .local/state/opweave -type f").success(),
        ""
    );
}

#[test]
fn a_file_describes_a_sweep_and_a_slip_in_it_creates_nothing() {
    let user = user();
    let job = "[[role]]\ncommand = ['echo', '{z}{a}']\n[sweep]\nz = [1, 'x']\na = '1..3'\n";
    user.write("job.toml", job);
    let ran = user.opweave("run job.toml --dry-run");
    ran.fails(0, "the first of the sweep's 6 jobs");
    assert_eq!(ran.json()["processes"][0]["command"][1], "11");
    for (flags, saying) in [
        ("--sweep RANK=1,2", "`RANK` is set by opweave"),
        ("--sweep a-b=1", "only letters, digits"),
        ("--sweep b=1..9999", "more combinations than the limit"),
        ("--sweep b=1 --sweep b=2", "given twice"),
        ("--max-running 0", "at least 1"),
        ("--after nobody", "there is no job `nobody`"),
    ] {
        user.opweave(&format!("run job.toml {flags}"))
            .fails(2, saying);
    }
    user.opweave("run job.toml --gpus 99").fails(1, "99 GPUs");
    assert_eq!(user.jobs().len(), 0);
}

#[test]
fn only_so_many_run_and_a_pattern_removes_none_that_has_not_ended() {
    let user = user();
    let ran = user.run("--detach --name s --sweep n=1..6 --max-running 2", IDLE);
    assert_eq!(ran.success().lines().count(), 6);
    assert_eq!(
        states(&user),
        ["running", "running", "queued", "queued", "queued", "queued"]
    );
    user.opweave("cancel s-3 s-1").success();
    user.await_ready("s-4", 1);
    user.opweave("remove s-1 s-2").fails(1, "is still running");
    user.opweave("remove s-*")
        .fails(0, "removed 2 jobs, and left 4");
    assert_eq!(states(&user), ["running", "running", "queued", "queued"]);
    user.opweave("cancel s-*").fails(0, "cancelled 4 jobs");
    assert!(user.status("s-5")["started"].is_null());
    user.opweave("wait s-*").fails(130, "4 cancelled");
    user.opweave("wait t-*")
        .fails(2, "no job's name matches `t-*`");
}

#[test]
fn a_signal_to_run_reaches_the_members_that_are_running() {
    let user = user();
    let script = "[ $n = 3 ] && exit; trap 'echo $n >> got; exit' USR1; echo $n >> ready; while :; do sleep 0.05; done";
    let mut client = user.job("--name s --sweep n=1..3 --max-running 2", script);
    let mut client = client
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    until("two that listen", || {
        read(&user, "ready").lines().count() == 2
            && states(&user) == ["running", "running", "queued"]
    });
    signal(client.id(), Signal::USR1);
    until("both to hear it", || {
        read(&user, "got").lines().count() == 2
    });
    assert_eq!(sorted(&read(&user, "got")), ["1", "2"]);
    client.wait().unwrap();
}

#[test]
fn killing_the_client_or_the_keeper_runs_no_member_twice_and_leaves_every_status_true() {
    for victim in ["client", "keeper", "interrupt"] {
        let user = user();
        let script = "echo $n >> ran; [ $n -le 10 ] && exit; echo $$ $PPID >> idle; exec sleep 999";
        let mut client = user.job("--name s --sweep n=1..40 --max-running 3", script);
        let mut client = client
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        until("three that stay", || {
            read(&user, "idle").lines().count() == 3 && states(&user)[10..13] == ["running"; 3]
        });
        let idle = read(&user, "idle");
        let (workers, guards): (Vec<_>, Vec<_>) =
            idle.lines().map(|it| it.split_once(' ').unwrap()).unzip();
        let keepers = Vec::from_iter(
            guards
                .iter()
                .map(|guard| proc_field(guard, "PPid").unwrap()),
        );
        assert!(keepers.iter().all(|it| *it == keepers[0]));
        match victim {
            "client" => signal(client.id(), Signal::KILL),
            "keeper" => signal(&keepers[0], Signal::KILL),
            _ => signal(client.id(), Signal::INT),
        }
        assert_ne!(user.opweave("wait s-*").code, 0);
        assert!(!client.wait().unwrap().success());

        let ran = read(&user, "ran");
        let mut ran = Vec::from_iter(ran.lines().map(|it| it.parse::<u32>().unwrap()));
        ran.sort_unstable();
        assert_eq!(ran, Vec::from_iter(1..=13), "{victim}");
        assert!(!workers.into_iter().any(is_alive), "{victim}");
        for (n, job) in (1..).zip(user.jobs()) {
            let end = job["reason"].as_str().or(job["state"].as_str()).unwrap();
            let expected = match (n, victim) {
                (..=10, _) => "succeeded",
                (..=13, "keeper") => "lost",
                (_, "keeper") => "never-started",
                _ => "cancelled",
            };
            assert_eq!(
                (end, job["started"].is_string()),
                (expected, n <= 13),
                "{victim} {job}"
            );
        }
        user.shell("rm -r .local/state/opweave/jobs").success();
    }
}

#[test]
fn a_job_starts_after_others_have_succeeded_or_names_the_one_that_has_not() {
    let user = user();
    let gated = "until [ -e open ]; do sleep 0.05; done; echo $OPWEAVE_ATTEMPT$n >> ran; [ $OPWEAVE_ATTEMPT = 2 ]";
    user.run("--detach --name a --sweep n=x,y --retries 1", gated)
        .success();
    let bad = user.detach(
        "--name bad",
        "until [ -e open ]; do sleep 0.05; done; [ -e mended ]",
    );
    user.detach("--name b --after a-*", "wc -l < ran");
    user.detach("--name c --after b --after bad", "echo c");
    user.detach("--name d --after c", "echo d");
    let unwanted = user.detach("--after b", "touch never");
    assert_eq!(user.status("b")["message"], "waits for 2 jobs to succeed");
    user.run("--after bad --dry-run", "true")
        .fails(0, &format!("would launch it once {bad} has succeeded"));
    user.opweave(&["cancel", &unwanted]).success();
    user.write("open", "");

    assert_eq!(user.opweave("logs b --follow").success(), "4\n");
    user.opweave("wait c")
        .fails(1, &format!("after bad ({bad}), which failed"));
    assert_eq!(user.outcome("d")["reason"], "never-started");
    user.run("--after bad --dry-run", "true")
        .fails(0, "it would never start: it was to start after bad");
    assert_eq!(user.run("--after b", "echo now").success(), "now\n");
    assert!(!user.path("never").exists());

    // The chain is run again as a chain.
    user.write("mended", "");
    let ran = user.opweave("rerun bad c d");
    ran.fails(0, "3 succeeded");
}
