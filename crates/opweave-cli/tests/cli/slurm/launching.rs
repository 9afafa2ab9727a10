//! What a launch takes from where it is made, and which commands it refuses.

use std::fs;
use std::process::Stdio;

use opweave_testing::{IDLE, Ran, User, text, tool, until, variable};

use super::{MAIN, PLAIN, attached, job_folder, settings, slurm, squeue, user, wrap};

const SECRET: &str = "correct-horse-battery-staple";

/// `opweave` from a shell with other variables, and another `program` first in its `PATH`.
fn elsewhere(user: &User, words: &[&str]) -> std::process::Command {
    user.write_script("other/program", "echo another program");
    let path = format!(
        "{}:{}",
        text(&user.path("other")),
        user.shell("echo $PATH").success().trim()
    );
    let mut command = user.command(words);
    command
        .env("PATH", path)
        .env("LATER", "set")
        .env_remove("API_KEY");
    command
}

#[test]
#[ignore = "needs Slurm"]
fn a_retry_has_the_launchs_environment_and_no_file_holds_it() {
    let user = user(PLAIN).env("API_KEY", SECRET);
    let body = r#"printf %s "$API_KEY ${LATER-unset} " | cksum; echo ready
        until [ -e go$OPWEAVE_ATTEMPT ]; do sleep 0.2; done; [ $OPWEAVE_ATTEMPT = 3 ]"#;
    user.write_script("bin/program", body);
    let id = user.detach("--retries 2", "program");
    for attempt in 1..=3 {
        // Each time, another process is the one that waits.
        let mut waiter = attached(&user, elsewhere(&user, &["logs", "--follow", &id]));
        assert_eq!(user.shell(&format!("grep -rl {SECRET} .")).stdout, "");
        user.write(&format!("go{attempt}"), "");
        if attempt < 3 {
            until("the retry", || {
                user.logs(&id).matches("ready").count() > attempt
            });
            waiter.kill().unwrap();
        }
        waiter.wait().unwrap();
    }
    let expected = user.shell(&format!("printf '{SECRET} unset ' | cksum; echo ready"));
    assert_eq!(user.logs(&id), expected.stdout.repeat(3));
    assert_eq!(user.status(&id)["state"], "succeeded");
    assert_eq!(user.shell("find . -name environment").success(), "");
}

#[test]
#[ignore = "needs Slurm"]
fn a_failover_has_the_launchs_environment_or_is_refused() {
    let user = user(MAIN).env("API_KEY", SECRET);
    let folder = job_folder(&user);
    // A job waits in the first partition that it is sent to.
    let hold = r#"[ $1 = --test-only ] || ! mkdir "$home/held" 2>/dev/null || set -- --hold "$@"; real "$@""#;
    wrap(&user, "sbatch", hold);
    user.write_script("bin/program", "echo $API_KEY");
    // A keeper would have the environment anyway, so the client is killed instead.
    let abandoned = |name: &str| {
        // Other tests' jobs may be ahead of it in every partition.
        let options = format!("--name {name} --queue gpu-* --pending-timeout 6s --keep-waiting");
        let mut client = user.job(&options, "program").spawn().unwrap();
        until("the launch", || {
            let mut jobs = user.jobs().into_iter();
            jobs.any(|job| job["name"] == name && job["backend_id"].is_string())
        });
        client.kill().unwrap();
        client.wait().unwrap();
        user.status(name)["id"].as_str().unwrap().to_owned()
    };

    let id = abandoned("kept");
    let held = slurm(
        MAIN,
        "scontrol",
        &["write", "batch_script", &squeue(MAIN, &id, "%A"), "-"],
    );
    let in_hex = tool(
        "sh",
        &["-c", "printf %s $0 | od -An -tx1 | tr -d ' \n'", SECRET],
    );
    assert!(!held.contains(SECRET) && !held.contains(&in_hex));
    Ran::of(&mut elsewhere(&user, &["wait", &id])).success();
    assert_eq!(user.logs(&id), format!("{SECRET}\n"));

    fs::remove_dir(user.path("held")).unwrap();
    let id = abandoned("lost");
    fs::remove_file(folder(&id).join("environment")).unwrap();
    Ran::of(&mut elsewhere(&user, &["wait", &id])).fails(1, "first launch is no longer known");
}

#[test]
#[ignore = "needs Slurm"]
fn variables_that_slurm_would_take_as_options_are_named() {
    let user = user(PLAIN);
    assert_eq!(user.run("--dry-run", "true").stderr, "");
    let user = user
        .env("SBATCH_ACCOUNT", SECRET)
        .env("SRUN_CPUS_PER_TASK", "9")
        .env("SLURM_MPI_TYPE", "pmix")
        .env("SQUEUE_FORMAT", "%j");
    for options in ["--dry-run", ""] {
        let ran = user.run(options, "true");
        ran.success();
        let names = "ignored: SBATCH_ACCOUNT, SLURM_MPI_TYPE, SRUN_CPUS_PER_TASK\n";
        assert!(
            ran.stderr.contains(names) && !ran.stderr.contains(SECRET),
            "{ran:?}"
        );
    }
}

#[test]
#[ignore = "needs Slurm"]
fn a_command_that_launches_tasks_itself_is_refused() {
    let user = user(MAIN);
    user.write_script(
        "jobs/train.sbatch",
        "# Trains.\r\n\r\n#SBATCH --nodes=2\r\nsrun true",
    );
    for (command, saying) in [
        ("-- srun true", "the command is `srun`"),
        (
            "-- /usr/bin/sbatch jobs/train.sbatch",
            "the command is `sbatch`",
        ),
        ("-- jobs/train.sbatch", "#SBATCH lines would be ignored"),
        ("--dry-run -- bash -e jobs/train.sbatch", "#SBATCH lines"),
        ("--workdir jobs -- sh train.sbatch", "#SBATCH lines"),
    ] {
        user.opweave(&format!("run --on slurm {command}"))
            .fails(2, saying);
    }
    assert!(user.jobs().is_empty());
    user.opweave("run --on slurm -- cat jobs/train.sbatch")
        .success();

    for replicas in ["-n 1", "-n 2"] {
        let script = format!("{}/srun touch ran; true", variable(MAIN));
        user.run(replicas, &script).fails(2, "called `srun`");
    }
    assert!(!user.path("ran").exists());
    // These mean to run beside the workers, or in a job of their own.
    let script = "srun --overlap echo beside; sbatch --wait --output=own --wrap='srun echo own' >&2; cat own";
    assert_eq!(user.run("", script).success(), "beside\nown\n");
}

#[test]
#[ignore = "needs Slurm"]
fn a_job_whose_dependency_has_failed_ends() {
    let user = user(MAIN);
    let first = user.detach("", IDLE);
    let after = format!("'--dependency=afterok:{}'", squeue(MAIN, &first, "%A"));
    let [alone, attended, kept] = ["", "", "'--kill-on-invalid-dep=no'"].map(|more| {
        settings(&user, &format!("sbatch = [{after}, {more}]"));
        user.detach("", "true")
    });
    let mut waiter = user.command(&["wait", &attended]);
    let mut waiter = waiter.stderr(Stdio::null()).spawn().unwrap();
    user.opweave(&["cancel", &first]).success();
    waiter.wait().unwrap();
    until("Slurm to forget", || squeue(MAIN, &alone, "%T").is_empty());
    for id in [&alone, &attended, &kept] {
        let status = user.outcome(id);
        assert_eq!(status["reason"], "never-started", "{status}");
        assert!(
            status["message"].to_string().contains("dependency"),
            "{status}"
        );
    }
}

#[test]
#[ignore = "needs Slurm"]
fn closing_the_output_leaves_the_job_running() {
    crate::scenarios::closing_the_output_leaves_the_job_running(&user(PLAIN));
}

#[test]
#[ignore = "needs Slurm and PyTorch"]
fn ddp_and_lightning_fabric_run_as_two_replicas_of_two_workers() {
    let user = user(PLAIN);
    settings(&user, "sbatch = ['--ntasks-per-node=1']");
    crate::torch::run::two_by_two(&user, &variable("TEST_PYTHON"), "--on slurm");
}
