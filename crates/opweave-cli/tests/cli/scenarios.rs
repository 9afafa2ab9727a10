//! What should happen in the same way on each backend.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use opweave::launch::conformance::Suite;
use opweave_testing::{IDLE, Ran, Signal, User, signal, started, text, tool, until, variable};

/// `left` gives what the backend still has of a job.
pub(crate) fn a_detached_job_is_managed_from_later_processes(
    user: &User,
    left: impl Fn(&str) -> String,
) {
    let id = user.detach("-n 2 --name night-shift", IDLE);
    user.await_ready(&id, 2);
    until("the job to run", || {
        user.status("night-shift")["state"] == "running"
    });
    assert_eq!(user.logs(&id), "[0] ready 0\n[1] ready 1\n");
    assert_eq!(
        user.opweave(&["logs", &id, "--rank", "1"]).success(),
        "ready 1\n"
    );
    assert_ne!(left(&id), "");
    assert_ne!(user.opweave(&["remove", &id]).code, 0);

    // Somebody with no record of it.
    let mut listing = user.command(&["list", "--on", id.split(':').next().unwrap()]);
    let listing = Ran::of(listing.env("OPWEAVE_STATE_DIR", user.path("elsewhere")));
    let row = listing.success().lines().find(|row| row.contains(&id));
    assert!(
        row.is_some_and(|row| row.contains("running")),
        "{listing:?}"
    );

    user.opweave(&["cancel", &id]).success();
    assert_eq!(user.status(&id)["state"], "cancelled");
    assert_eq!(user.opweave(&["wait", &id]).code, 130);
    assert_eq!(user.logs(&id), "[0] ready 0\n[1] ready 1\n");
    user.opweave(&["remove", &id]).success();
    assert_eq!(left(&id), "");
    assert!(user.jobs().is_empty());
}

pub(crate) fn the_first_failure_of_four_is_named(user: &User) {
    let script = format!("[ $RANK = 2 ] && {{ echo no data >&2; exit 1; }}; {IDLE}");
    let ran = user.run("-n 4 --name gang", &script);
    ran.fails(1, "rank 2 exited with 1");
    assert!(ran.stderr.contains("no data"), "{ran:?}");
    assert_eq!(user.status("gang")["failed_rank"], 2);
}

/// `mark` is a number of seconds that no other test sleeps for.
pub(crate) fn cancel_leaves_no_stubborn_child(user: &User, mark: &str) {
    let running = || {
        let found = Command::new("pgrep")
            .args(["-cxf", &format!("sleep {mark}")])
            .output();
        String::from_utf8(found.unwrap().stdout)
            .unwrap()
            .trim()
            .to_owned()
    };
    let script = format!("trap '' TERM; sleep {mark} & setsid sleep {mark} & echo ready; wait");
    let id = user.detach("", &script);
    user.await_ready(&id, 1);
    until("both children", || running() == "2");
    let began = Instant::now();
    user.opweave(&["cancel", &id, "--grace", "3s"]).success();
    assert!(began.elapsed() >= Duration::from_secs(3));
    assert_eq!(running(), "0");
    assert_eq!(user.status(&id)["state"], "cancelled");
}

pub(crate) fn ctrl_c_gives_one_sigterm_and_time_to_save(user: &User) {
    // Longer than the test clusters' KillWait.
    let script = "trap 'echo term; go=1' TERM; echo ready; until [ $go ]; do sleep 1 & wait; done; sleep 4; echo saved";
    let mut client = started(&mut user.job("--name saver --grace 10m", script), 1);
    signal(client.id(), Signal::INT);
    assert_eq!(client.wait().unwrap().code(), Some(130));
    assert_eq!(user.logs("saver"), "ready\nterm\nsaved\n");
}

pub(crate) fn closing_the_output_leaves_the_job_running(user: &User) {
    let mut job = user.job("--name paged", "while sleep 0.2; do echo line; done");
    let job = job.stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut client = job.spawn().unwrap();
    let mut output = client.stdout.take().unwrap();
    output.read_exact(&mut [0]).unwrap();
    drop(output);
    let ended = client.wait_with_output().unwrap();
    let said = String::from_utf8(ended.stderr).unwrap();
    assert_eq!(ended.status.code(), Some(141), "{said}");
    assert!(said.contains("goes on"), "{said}");
    let lines = user.logs("paged").len();
    until("more output", || user.logs("paged").len() > lines + 50);
    assert_eq!(user.status("paged")["state"], "running");
    user.opweave("cancel paged").success();
}

pub(crate) fn running_out_of_memory_is_named(user: &User) {
    let script = format!("[ $RANK = 1 ] && exec tail /dev/zero; {IDLE}");
    let ran = user.run("-n 2 --name greedy --memory 64MiB", &script);
    ran.fails(137, "rank 1 ran out of memory");
    assert_eq!(user.status("greedy")["reason"], "out-of-memory");
}

pub(crate) const STEPS: &str = "12";

/// Writes the text to learn from, and returns the losses of two local processes.
pub(crate) fn local_losses(user: &User) -> Vec<String> {
    let file = user.write(
        "data/text",
        "the quick brown fox jumps over the lazy dog. ".repeat(200),
    );
    let train = variable("TEST_TRAIN");
    let ran = user.opweave(&[
        "run",
        "--on",
        "local",
        "-n",
        "2",
        "--",
        &train,
        text(&file),
        "--steps",
        STEPS,
    ]);
    let losses = losses(ran.success());
    assert!(losses.len() >= 2 && losses[0] != losses[1], "{ran:?}");
    losses
}

pub(crate) fn losses(output: &str) -> Vec<String> {
    let steps = output.lines().filter(|line| line.starts_with("[1] step"));
    steps
        .filter_map(|line| Some(line.split_once("loss")?.1.trim().to_owned()))
        .collect()
}

pub(crate) fn a_job_without_a_record_is_known_and_removed_whole(user: &User) {
    let script = "[ $OPWEAVE_ATTEMPT = 2 ]";
    user.run("--name twice --retries 1 --grace 7s", script)
        .success();
    let status = user.status("twice");
    let id = status["id"].as_str().unwrap();
    let elsewhere = |args: &[&str]| {
        let mut command = user.command(args);
        let ran = Ran::of(command.env("OPWEAVE_STATE_DIR", user.path("elsewhere")));
        ran.success().to_owned()
    };
    let found: serde_json::Value =
        serde_json::from_str(&elsewhere(&["status", id, "--json"])).unwrap();
    for key in ["name", "attempt", "state"] {
        assert_eq!(found[key], status[key], "{key}");
    }
    let backend = id.split(':').next().unwrap();
    let record = format!("elsewhere/jobs/{}/record.json", id.replace("://", "_"));
    let record: serde_json::Value =
        serde_json::from_slice(&std::fs::read(user.path(&record)).unwrap()).unwrap();
    assert_eq!(record["grace"]["secs"], 7);
    elsewhere(&["remove", id]);
    assert!(!elsewhere(&["list", "--on", backend]).contains(id));
}

pub(crate) fn the_log_holds_no_secret(user: User) {
    const SECRET: &str = "correct-horse-battery-staple";
    let user = user.env("OPWEAVE_LOG", "trace").env("PASSWORD", SECRET);
    let options = "--name private --secret-env PASSWORD --retries 1";
    let ran = user.run(
        options,
        "echo $PASSWORD $OPWEAVE_JOB_TOKEN; [ $OPWEAVE_ATTEMPT = 2 ]",
    );
    let secrets: Vec<&str> = ran.success().split_whitespace().collect();
    assert_eq!((secrets.len(), secrets[0]), (4, SECRET));
    assert_log_hides(&ran.stderr, &secrets);
    for command in ["status", "logs", "remove"] {
        let ran = user.opweave(&[command, "private"]);
        ran.success();
        assert_log_hides(&ran.stderr, &secrets);
    }
}

/// There are events, all are opweave's own, and none has a secret as text, bytes or base64.
#[track_caller]
pub(crate) fn assert_log_hides(log: &str, secrets: &[&str]) {
    let levels = ["Z TRACE ", "Z DEBUG ", "Z  INFO ", "Z  WARN ", "Z ERROR "];
    let events = Vec::from_iter(levels.iter().flat_map(|level| log.split(level).skip(1)));
    let is_ours = |event: &&str| {
        // The target is the first word after any spans.
        let mut words = event.lines().next().unwrap().split(' ');
        words.any(|word| word.starts_with("opweave") && word.ends_with(':'))
    };
    assert!(!events.is_empty() && events.iter().all(is_ours), "{log}");
    for secret in secrets {
        let base64 = tool("sh", &["-c", r#"printf %s "$0" | base64 -w0"#, secret]);
        let bytes = format!("{:?}", secret.as_bytes());
        for form in [secret, base64.as_str(), bytes.trim_matches(['[', ']'])] {
            assert!(!log.contains(form), "{form} is in:\n{log}");
        }
    }
}

/// The process ids of the user's keepers.
pub(crate) fn keepers(user: &User) -> Vec<u32> {
    let own = format!("HOME={}\0", user.home().display());
    let holds = |process: u32, file: &str, text: &str| {
        let bytes = std::fs::read(format!("/proc/{process}/{file}")).unwrap_or_default();
        String::from_utf8_lossy(&bytes).contains(text)
    };
    let processes = std::fs::read_dir("/proc").unwrap();
    let processes = processes.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    processes
        .filter(|&process| {
            holds(process, "cmdline", "\0keeper\0") && holds(process, "environ", &own)
        })
        .collect()
}

/// `train` is the training example, as a worker finds it.
pub(crate) fn a_stopped_rank_is_named_and_the_job_restarts(user: &User, train: &str) {
    user.write(
        "project/text",
        "the quick brown fox jumps over the lazy dog. ".repeat(9),
    );
    // Until the stop, which is past the limit, only its steps show that it gets on.
    let script = format!(
        "[ $OPWEAVE_ATTEMPT = 2 ] && exit
        [ $RANK = 0 ] || (sleep 10; kill -STOP $$) &
        exec {train} text --steps 1000000 >/dev/null"
    );
    let options = "-n 2 --code project --stall-timeout 6s --grace 1s --retries 1";
    let ran = user.run(options, &script);
    ran.fails(
        0,
        "stall_timeout of 6s: rank 0 waits for rank 1, which does not respond",
    );
}

/// The conformance suite's cases of detached jobs, for a backend that leaves them to a keeper.
pub(crate) async fn conforms_with_a_keeper(suite: Suite) {
    let suite = suite.keeper([crate::OPWEAVE, "keeper"]);
    let report = suite.only("a_detached_gang").run().await;
    assert!(
        report.passed() && !report.to_string().contains("skipped"),
        "{report}"
    );
}
