//! `run`: its flags, files and settings, and how it ends.

use std::fs;

use serde_json::Value;

use crate::shell::{Shell, finish, sorted};

#[test]
fn a_failure_ends_with_the_rank_why_and_its_last_lines() {
    let shell = Shell::new();
    let ran = shell.run(
        "-n 4",
        r"[ $RANK = 2 ] || exec sleep 600; seq 100; printf '\033[31mred\033[0m\n'; exit 3",
    );
    assert_eq!(ran.code, 3);
    let id = shell.jobs()[0]["id"].as_str().unwrap().to_owned();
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
    let shell = Shell::new();
    let endings = [
        ("--name a", "true", 0),
        ("--name b", "kill -TERM $$", 143),
        ("--name c --timeout 200ms", "sleep 600", 124),
        ("--name d --retries 2", "exit $OPWEAVE_ATTEMPT", 3),
        ("--name e", "echo 42 diverged > $OPWEAVE_RESULT_FILE", 42),
    ];
    for (flags, script, code) in endings {
        assert_eq!(shell.run(flags, script).code, code, "{script}");
        assert_eq!(
            shell.opweave(&format!("wait {}", &flags[7..8])).code,
            code,
            "{script}"
        );
    }
}

#[test]
fn bad_input_is_named_and_creates_nothing() {
    let shell = Shell::new();
    shell.write("project/slip.toml", "[[role]]\ncomand = ['true']");
    shell.write("project/empty.toml", "");
    shell.write("project/train.sh", "#!/bin/sh\necho hello\n");
    shell.write(
        "project/two.yaml",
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
        ("run two.yaml -n 2", 2, "several roles"),
        ("run -n 0 -- true", 2, "`replicas` must be at least 1"),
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
        let ran = shell.opweave(words);
        assert!(
            ran.code == code && ran.stdout.is_empty() && ran.stderr.contains(told),
            "{words}: {ran:?}"
        );
    }
    assert_eq!(
        fs::read_dir(shell.path(".local/state/opweave/jobs"))
            .unwrap()
            .count(),
        0
    );
}

#[test]
fn a_job_file_runs_its_roles_and_flags_beat_it() {
    let shell = Shell::new();
    let role = |name, replicas| {
        format!(
            "[[role]]\nname = '{name}'\nreplicas = {replicas}\nenv = {{ A = 'file', B = 'file' }}\ncommand = ['sh', '-c', 'echo $ROLE_NAME $ROLE_RANK $A $B']\n"
        )
    };
    shell.write(
        "project/job.toml",
        &format!(
            "on = 'slurm'\nqueue = 'gpu-*'\n{}{}[slurm]\naccount = 'x'",
            role("server", 1),
            role("trainer", 2)
        ),
    );
    let ran = shell.opweave("run job.toml --on local --env B=a=flag");
    assert_eq!(
        sorted(&ran.stdout),
        [
            "[0] server 0 file a=flag",
            "[1] trainer 0 file a=flag",
            "[2] trainer 1 file a=flag"
        ]
    );

    let piped = finish(
        shell
            .command("run - --on local", None)
            .stdin(fs::File::open(shell.path("project/job.toml")).unwrap()),
    );
    assert_eq!(piped.stdout.lines().count(), 3);
}

#[test]
fn settings_come_from_flags_then_each_file_in_turn() {
    let shell = Shell::new();
    let backend_tried = |flags: &str| {
        let stderr = shell
            .opweave(&format!("run {flags}--dry-run -- true"))
            .stderr;
        stderr.split('`').nth(1).unwrap().to_owned()
    };
    shell.write(
        "project/.torchxconfig",
        "[cli:run]\nscheduler = torchx-here",
    );
    assert_eq!(backend_tried(""), "torchx-here");
    shell.write(".torchxconfig", "[cli:run]\nscheduler = torchx-home");
    assert_eq!(backend_tried(""), "torchx-home");
    shell.write("named", "[cli:run]\nscheduler = torchx-named");
    let named = finish(
        shell
            .command("run --dry-run -- true", None)
            .env("TORCHXCONFIG", shell.path("named")),
    );
    assert!(named.stderr.contains("`torchx-named`"), "{named:?}");
    shell.write(".config/opweave/opweave.toml", "on = 'user'");
    assert_eq!(backend_tried(""), "user");
    shell.write("project/opweave.toml", "on = 'project'");
    assert_eq!(backend_tried(""), "project");
    shell.write("project/job.toml", "on = 'job'");
    assert_eq!(backend_tried("job.toml "), "job");
    assert_eq!(backend_tried("job.toml --on flag "), "flag");
}

#[test]
fn a_secret_reaches_the_worker_and_nothing_else() {
    let shell = Shell::new();
    let with_secret = |words| {
        finish(
            shell
                .command(words, Some(r#"test "${#TOKEN}" = 7"#))
                .env("TOKEN", "hunter2"),
        )
    };
    let dry = with_secret("run --secret-env TOKEN --dry-run");
    let request: Value = serde_json::from_str(&dry.stdout).unwrap();
    assert_eq!(request["processes"][0]["secret_env"][0], "TOKEN");
    assert!(!dry.stdout.contains("hunter2") && !shell.path(".local").exists());

    assert_eq!(with_secret("run --secret-env TOKEN").code, 0);
    let search = finish(
        std::process::Command::new("grep")
            .args(["-r", "hunter2"])
            .arg(shell.path(".local")),
    );
    assert_eq!(search.code, 1);
}

#[test]
fn joined_workers_take_their_place_in_the_outer_job() {
    let shell = Shell::new();
    let show = "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $CUDA_VISIBLE_DEVICES";
    let shared = "$MASTER_ADDR $MASTER_PORT $OPWEAVE_PORT $OPWEAVE_JOB_ID $OPWEAVE_JOB_TOKEN";
    let script = format!(
        r#"export OUTER="{shared}"; exec $OPWEAVE run --join -n 2 -- sh -c '[ "$OUTER" = "{shared}" ] && {show}'"#
    );
    let ran = shell.run("-n 2 --gpus 2", &script);
    assert_eq!(
        sorted(&ran.stdout),
        [
            "[0] [0] 0/4 0/2 0,1",
            "[0] [1] 1/4 1/2 0,1",
            "[1] [2] 2/4 0/2 2,3",
            "[1] [3] 3/4 1/2 2,3"
        ]
    );
    assert_eq!(shell.jobs().len(), 1);

    let ran = shell.run(
        "-n 2",
        "exec $OPWEAVE run --join -n 2 -- sh -c '[ $RANK = 3 ] && exit 5; sleep 600'",
    );
    assert_eq!(ran.code, 5);
    assert!(
        ran.stderr
            .contains("rank 1 reported 5: in the joined job, rank 3 exited with 5"),
        "{ran:?}"
    );
}
