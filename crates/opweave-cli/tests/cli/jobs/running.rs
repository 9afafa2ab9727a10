//! `run`: its flags, files and settings, and how it ends.

use std::fs;

use opweave_testing::{Ran, sorted};
use serde_json::Value;

use super::user;

#[test]
fn a_failure_ends_with_the_rank_why_and_its_last_lines() {
    let user = user();
    let ran = user.run(
        "-n 4",
        r"[ $RANK = 2 ] || exec sleep 600; seq 100; printf '\033[31mred\033[0m\n'; exit 3",
    );
    assert_eq!(ran.code, 3);
    let id = user.jobs()[0]["id"].as_str().unwrap().to_owned();
    let last: String = (94..=100).map(|line| format!("  | {line}\n")).collect();
    assert_eq!(
        ran.stderr,
        format!(
            "launched {id}\nerror: {id} failed: rank 2 exited with 3\nthe last output of rank 2:\n{last}  | red\n"
        )
    );
}

#[test]
fn each_ending_has_its_exit_code() {
    let user = user();
    let endings = [
        ("--name a", "true", 0),
        ("--name b", "kill -TERM $$", 143),
        ("--name c --timeout 200ms", "sleep 600", 124),
        ("--name d --retries 2", "exit $OPWEAVE_ATTEMPT", 3),
        ("--name e", "echo 42 diverged > $OPWEAVE_RESULT_FILE", 42),
    ];
    for (flags, script, code) in endings {
        assert_eq!(user.run(flags, script).code, code, "{script}");
        assert_eq!(
            user.opweave(&format!("wait {}", &flags[7..8])).code,
            code,
            "{script}"
        );
    }
}

#[test]
fn bad_input_is_named_and_creates_nothing() {
    let user = user();
    user.write("slip.toml", "[[role]]\ncomand = ['true']");
    user.write("empty.toml", "");
    user.write("train.sh", "#!/bin/sh\necho hello\n");
    user.write(
        "two.yaml",
        "role: [{name: a, command: [a]}, {name: b, command: [b]}]",
    );
    let faults = [
        ("run", 2, "no command to run"),
        (
            "run slip.toml",
            2,
            "slip.toml:2:1: unknown key `comand`\nhint: did you mean `command`?",
        ),
        ("run empty.toml", 2, "empty.toml: the job has no `role`"),
        ("run missing.toml", 2, "missing.toml: cannot be read"),
        ("run train.sh", 2, "a command goes after `--`"),
        ("run -n 2 python train.py", 2, "a command goes after `--`"),
        ("run two.yaml -n 2", 2, "several roles"),
        ("run -n 0 -- true", 2, "0 is not in 1..=100000"),
        ("run --memory 12 -- true", 2, "it needs a unit"),
        ("run --env NAME -- true", 2, "KEY=VALUE"),
        ("run --on locl -- true", 2, "did you mean `local`?"),
        ("run --queue gpu-* -- true", 2, "no backend that has queues"),
        ("run --on local --image busybox -- true", 2, "`image`"),
        (
            "run --secret-env TOKEN -- true",
            2,
            "TOKEN, which is not set",
        ),
        ("run --join -n 2 -- true", 2, "no job to join"),
        ("run --gpus 5 -- true", 1, "GPU"),
        ("run -- no-such-program", 1, "`no-such-program`"),
        ("run --detach -- no-such-program", 1, "`no-such-program`"),
        ("status nobody", 2, "no job `nobody`"),
        (
            "logs local://nobody-00000",
            2,
            "no job local://nobody-00000",
        ),
        ("list --on locl", 2, "did you mean `local`?"),
    ];
    for (words, code, told) in faults {
        let ran = user.opweave(words);
        assert!(
            ran.code == code && ran.stdout.is_empty() && ran.stderr.contains(told),
            "{words}: {ran:?}"
        );
    }
    assert_eq!(
        fs::read_dir(user.path(".local/state/opweave/jobs"))
            .unwrap()
            .count(),
        0
    );
}

#[test]
fn a_job_file_runs_its_roles_and_flags_beat_it() {
    let user = user();
    let role = |name, replicas| {
        format!(
            "[[role]]\nname = '{name}'\nreplicas = {replicas}\nenv = {{ A = 'file', B = 'file' }}\ncommand = ['sh', '-c', 'echo $ROLE_NAME $ROLE_RANK $A $B']\n"
        )
    };
    user.write(
        "job.toml",
        format!(
            "on = 'slurm'\nqueue = 'gpu-*'\n{}{}[slurm]\naccount = 'x'",
            role("server", 1),
            role("trainer", 2)
        ),
    );
    let ran = user.opweave("run job.toml --on local --env B=a=flag");
    assert_eq!(
        sorted(&ran.stdout),
        [
            "[0] server 0 file a=flag",
            "[1] trainer 0 file a=flag",
            "[2] trainer 1 file a=flag"
        ]
    );

    let piped = Ran::of(
        user.command("run - --on local")
            .stdin(fs::File::open(user.path("job.toml")).unwrap()),
    );
    assert_eq!(piped.stdout.lines().count(), 3);
}

#[test]
fn settings_come_from_flags_then_each_file_in_turn() {
    let user = user();
    let dry_run = |flags: &str| {
        let mut command = user.command(&format!("run {flags} --dry-run -- true"));
        command.current_dir(user.path("project"));
        command
    };
    let backend_tried = |flags: &str| {
        let stderr = Ran::of(&mut dry_run(flags)).stderr;
        stderr.split('`').nth(1).unwrap().to_owned()
    };
    user.write(
        "project/.torchxconfig",
        "[cli:run]\nscheduler = torchx-here",
    );
    assert_eq!(backend_tried(""), "torchx-here");
    user.write(".torchxconfig", "[cli:run]\nscheduler = torchx-home");
    assert_eq!(backend_tried(""), "torchx-home");
    user.write("named", "[cli:run]\nscheduler = torchx-named");
    let named = Ran::of(dry_run("").env("TORCHXCONFIG", user.path("named")));
    assert!(named.stderr.contains("`torchx-named`"), "{named:?}");
    user.write(".config/opweave/opweave.toml", "on = 'user'");
    assert_eq!(backend_tried(""), "user");
    user.write("project/opweave.toml", "on = 'project'");
    assert_eq!(backend_tried(""), "project");
    user.write("project/job.toml", "on = 'job'");
    assert_eq!(backend_tried("job.toml"), "job");
    assert_eq!(backend_tried("job.toml --on flag"), "flag");
}

#[test]
fn a_secret_reaches_the_worker_and_nothing_else() {
    let user = user();
    let with_secret = |options| {
        Ran::of(
            user.job(options, r#"test "${#TOKEN}" = 7"#)
                .env("TOKEN", "hunter2"),
        )
    };
    let dry = with_secret("--secret-env TOKEN --dry-run");
    let request: Value = serde_json::from_str(&dry.stdout).unwrap();
    assert_eq!(request["processes"][0]["secret_env"][0], "TOKEN");
    assert!(!dry.stdout.contains("hunter2") && !user.path(".local").exists());

    assert_eq!(with_secret("--secret-env TOKEN").code, 0);
    let search = Ran::of(
        std::process::Command::new("grep")
            .args(["-r", "hunter2"])
            .arg(user.path(".local")),
    );
    assert_eq!(search.code, 1);
}

#[test]
fn joined_workers_take_their_place_in_the_outer_job() {
    let user = user();
    let show = "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $CUDA_VISIBLE_DEVICES";
    let shared = "$MASTER_ADDR $MASTER_PORT $OPWEAVE_PORT $OPWEAVE_JOB_ID $OPWEAVE_JOB_TOKEN";
    let script = format!(
        r#"export OUTER="{shared}"; exec opweave run --join -n 2 -- sh -c '[ "$OUTER" = "{shared}" ] && {show}'"#
    );
    let ran = user.run("-n 2 --gpus 2", &script);
    assert_eq!(
        sorted(&ran.stdout),
        [
            "[0] [0] 0/4 0/2 0,1",
            "[0] [1] 1/4 1/2 0,1",
            "[1] [2] 2/4 0/2 2,3",
            "[1] [3] 3/4 1/2 2,3"
        ]
    );
    assert_eq!(user.jobs().len(), 1);

    let ran = user.run(
        "-n 2",
        "exec opweave run --join -n 2 -- sh -c '[ $RANK = 3 ] && exit 5; sleep 600'",
    );
    assert_eq!(ran.code, 5);
    assert!(
        ran.stderr
            .contains("rank 1 reported 5: in the joined job, rank 3 exited with 5"),
        "{ran:?}"
    );
}
