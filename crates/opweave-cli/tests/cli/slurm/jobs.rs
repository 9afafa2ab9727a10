//! A job's life.

use std::fs;

use opweave_testing::{IDLE, Ran, started, until, variable};

use super::{MAIN, PLAIN, await_accounted, job_folder, slug, slurm, squeue, user};
use crate::scenarios;

#[test]
#[ignore = "needs Slurm"]
fn a_detached_job_is_managed_from_later_processes() {
    for cluster in [MAIN, PLAIN] {
        let user = user(cluster);
        let folder = job_folder(&user);
        scenarios::a_detached_job_is_managed_from_later_processes(&user, |id| {
            let live = slurm(cluster, "squeue", &["-h", "--name", slug(id)]);
            live + if folder(id).exists() { "folder" } else { "" }
        });
    }
}

#[test]
#[ignore = "needs Slurm"]
fn the_first_failure_of_four_is_named() {
    scenarios::the_first_failure_of_four_is_named(&user(MAIN));
}

#[test]
#[ignore = "needs Slurm"]
fn cancel_leaves_no_stubborn_child() {
    scenarios::cancel_leaves_no_stubborn_child(&user(MAIN), &format!("72{}", std::process::id()));
}

#[test]
#[ignore = "needs Slurm"]
fn ctrl_c_gives_one_sigterm_and_time_to_save() {
    scenarios::ctrl_c_gives_one_sigterm_and_time_to_save(&user(MAIN));
}

#[test]
#[ignore = "needs Slurm"]
fn sigterm_comes_once_where_slurm_signals_every_process() {
    scenarios::ctrl_c_gives_one_sigterm_and_time_to_save(&user(PLAIN));
}

#[test]
#[ignore = "needs Slurm, on a host with cgroup v1"]
fn running_out_of_memory_is_named() {
    assert_eq!(
        variable("TEST_SLURM_CGROUPS"),
        "1",
        "this Slurm cannot limit memory"
    );
    scenarios::running_out_of_memory_is_named(&user(MAIN));
}

#[test]
#[ignore = "needs Slurm"]
fn the_job_of_a_killed_client_stops_its_own_gang() {
    let user = user(PLAIN);
    let script = "trap 'sleep 3; echo saved; exit 0' TERM; echo ready
        until [ $RANK = 1 -a -e go ]; do sleep 0.2 & wait; done; exit 5";
    let mut client = started(&mut user.job("-n 2 --name orphan --grace 10m", script), 2);
    client.kill().unwrap();
    client.wait().unwrap();
    let status = user.status("orphan");
    assert_eq!(status["state"], "running");

    user.write("go", "");
    let id = status["id"].as_str().unwrap();
    until("the job to end", || {
        ["FAILED", ""].contains(&&*squeue(PLAIN, id, "%T"))
    });
    user.opweave(&["wait", id]).fails(5, "rank 1 exited with 5");
    assert_eq!(user.logs(id), "[0] ready\n[0] saved\n[1] ready\n");
}

#[test]
#[ignore = "needs Slurm"]
fn a_forgotten_job_is_known_by_its_files_or_the_accounting() {
    let (plain, main) = (user(PLAIN), user(MAIN));
    let (in_plain, in_main) = (job_folder(&plain), job_folder(&main));
    let [failed, passed, vanished] =
        ["exit 3", "true", "true"].map(|script| plain.detach("", script));
    let late = plain.detach("--timeout 1s --grace 1s", "trap '' TERM; sleep 600");
    let [accounted, cancelled] = ["exit 3", IDLE].map(|script| main.detach("", script));
    until("the job to run", || {
        in_main(&cancelled).join("rank-0.out").exists()
    });
    slurm(MAIN, "scancel", &["--name", slug(&cancelled)]);
    for id in [&failed, &passed, &vanished, &late] {
        until("Slurm to forget", || squeue(PLAIN, id, "%T").is_empty());
    }
    for id in [&accounted, &cancelled] {
        until("Slurm to forget", || squeue(MAIN, id, "%T").is_empty());
    }
    await_accounted(&accounted, "FAILED");
    fs::remove_dir_all(in_plain(&vanished)).unwrap();
    fs::remove_dir_all(in_main(&accounted)).unwrap();

    plain
        .opweave(&["wait", &failed])
        .fails(3, "rank 0 exited with 3");
    assert_eq!(plain.status(&passed)["state"], "succeeded");
    assert_eq!(plain.status(&vanished)["reason"], "lost");
    assert_eq!(plain.status(&late)["reason"], "timed-out");
    let status = main.status(&accounted);
    assert_eq!(
        (&status["reason"], &status["exit_code"]),
        (&"exited".into(), &3.into()),
        "{status}"
    );
    assert_eq!(main.status(&cancelled)["state"], "cancelled");
}

#[test]
#[ignore = "needs Slurm"]
fn the_script_is_the_dry_runs_and_slurm_gets_its_options() {
    let user = user(MAIN)
        .env("SBATCH_PARTITION", "none")
        .env("SQUEUE_STATES", "F");
    user.write(
        "job.toml",
        r#"on = "slurm"
        name = "held"
        timeout = "90m 1s"
        [[role]]
        replicas = 2
        command = ["true"]
        resources = { cpus = 1.5, memory = "1001MiB" }
        [slurm]
        account = "research"
        qos = "normal"
        sbatch = ["--hold", "--comment=a \"b\" \\ #c 'd' $e"]"#,
    );
    let rehearsal = user
        .opweave(&["run", "job.toml", "--dry-run"])
        .success()
        .to_owned();
    let id = user
        .opweave(&["run", "job.toml", "--detach"])
        .success()
        .trim()
        .to_owned();
    let asked = squeue(MAIN, &id, "%P %a %q %l %C %m %k");
    assert_eq!(
        asked,
        r#"cpu research normal 1:31:00 4 501M a "b" \ #c 'd' $e"#
    );
    until("a reason", || {
        user.status(&id)["message"]
            .to_string()
            .contains("JobHeldUser")
    });

    let kept = fs::read_to_string(format!("{}/job.sh", squeue(MAIN, &id, "%Z"))).unwrap();
    let other_slug = rehearsal
        .lines()
        .find_map(|line| line.strip_prefix("#SBATCH --job-name="));
    assert_eq!(kept, rehearsal.replace(other_slug.unwrap(), slug(&id)));
    let submitted = slurm(
        MAIN,
        "scontrol",
        &["write", "batch_script", &squeue(MAIN, &id, "%A"), "-"],
    );
    assert_eq!(submitted, kept.trim());
    user.opweave(&["cancel", &id]).success();
    assert_eq!(user.status(&id)["state"], "cancelled");
}

#[test]
#[ignore = "needs Slurm"]
fn roles_that_differ_each_get_their_own_resources() {
    let user = user(PLAIN);
    user.write_script(
        "a=b",
        r#"echo "$ROLE_NAME $ROLE_RANK $SLURM_JOB_CPUS_PER_NODE_HET_GROUP_0 $(printenv odd.name)""#,
    );
    user.write(
        "job.toml",
        r#"[[role]]
        name = "server"
        command = ["./a=b"]
        resources = { cpus = 2, memory = "1GiB" }
        [[role]]
        name = "trainer"
        replicas = 2
        command = ["printenv", "ROLE_RANK", "SLURM_MEM_PER_CPU_HET_GROUP_1", "odd.name"]
        env = { "odd.name" = "a\r\nb" }
        resources = { memory = "100MiB" }"#,
    );
    user.opweave(&["run", "job.toml", "--on", "slurm", "--name", "mixed"])
        .success();
    let printed =
        ["0", "1", "2"].map(|rank| user.opweave(&["logs", "mixed", "--rank", rank]).stdout);
    assert_eq!(
        printed,
        ["server 0 2 \n", "0\n100\na\r\nb\n", "1\n100\na\r\nb\n"]
    );
}

#[test]
#[ignore = "needs Slurm"]
fn jobs_on_one_node_get_ports_of_their_own() {
    let user = user(PLAIN);
    let script = format!("echo $MASTER_PORT; echo $OPWEAVE_PORT; {IDLE}");
    let ids = [(); 3].map(|()| user.detach("", &script));
    ids.iter().for_each(|id| user.await_ready(id, 1));
    let printed = ids.map(|id| user.logs(&id)).concat();
    let ports: std::collections::BTreeSet<u16> = printed.lines().flat_map(str::parse).collect();
    assert_eq!(ports.len(), 6, "{printed}");
}

#[test]
#[ignore = "needs Slurm and Apptainer"]
fn an_image_runs_under_apptainer() {
    // As root, Apptainer would ask for every capability, and a host may withhold some.
    let user = user(PLAIN)
        .with_tools(&variable("TEST_APPTAINER"))
        .env("APPTAINER_NO_PRIVS", "1");
    user.write("in, put/word", "hello");
    let script = r#"cat /in/word; touch /in/new || echo " locked"; ls /usr/bin/env 2>/dev/null
        pwd; echo "$RANK $ROLE_RANK $TEXT $1"; echo 4 > "$OPWEAVE_RESULT_FILE""#;
    let job = serde_json::json!({
        "on": "slurm",
        "role": [{
            "image": variable("TEST_SLURM_IMAGE"),
            "command": ["/bin/sh", "-c", script, "sh", "$(id)"],
            "env": {"TEXT": "$(id) `id` 'a' \"b\""},
            "workdir": "/in",
            "mounts": [{"source": "in, put", "target": "/in", "read_only": true}],
        }],
        "slurm": {"container": "apptainer"},
    });
    user.write("job.json", job.to_string());
    let ran = user.opweave(&["run", "job.json"]);
    ran.fails(4, "rank 0 reported 4");
    assert_eq!(
        ran.stdout, "hello locked\n/in\n0 0 $(id) `id` 'a' \"b\" $(id)\n",
        "{ran:?}"
    );
}

#[test]
#[ignore = "needs Slurm"]
fn a_job_that_cannot_start_says_why_and_leaves_nothing() {
    let user = user(MAIN);
    for (keys, code, saying) in [
        ("image = 'trainer:1'", 2, "container = \"apptainer\""),
        ("mounts = [{ source = '/a', target = '/b' }]", 2, "`mounts`"),
        ("resources = { instance_type = 'p4d' }", 2, "`constraint`"),
        ("[slurm]\nsbatch = ['--out=x']", 2, "job.toml:4"),
        ("[slurm]\nsbatch = ['-N 2']", 2, "--NAME=VALUE"),
        (
            "[slurm]\naccount = \"a\\n#SBATCH --hold\"",
            2,
            "control character",
        ),
        (
            "[slurm]\nsbatch = ['--no-such-option']",
            1,
            "no-such-option",
        ),
        ("[slurm]\nqueue = 'nowhere'", 1, "nvalid partition"),
        ("[slurm]\nbin_dir = '/no/such'", 1, "login nodes"),
        (
            "[[role]]\nname = 'b'\ncommand = ['true']\nresources = { cpus = 2 }\n[slurm]\nqueue = 'gpu-small'",
            1,
            "needs 2 nodes",
        ),
        ("replicas = 33", 1, "no queue can run this job"),
        ("resources = { cpus = 999 }", 1, "cpu: a replica needs 999"),
    ] {
        user.write("job.toml", format!("[[role]]\ncommand = ['true']\n{keys}"));
        user.opweave(&["run", "job.toml", "--on", "slurm"])
            .fails(code, saying);
    }
    assert!(user.jobs().is_empty());
}

#[test]
#[ignore = "needs Slurm"]
fn a_folder_that_the_nodes_lack_is_explained() {
    let user = user(MAIN);
    let folder = job_folder(&user);
    let settings = fs::read_to_string(user.path("opweave.toml")).unwrap();
    user.write("opweave.toml", format!("{settings}\nsbatch = ['--hold']"));
    let id = user.detach("", "true");
    fs::remove_dir_all(folder(&id)).unwrap();
    slurm(MAIN, "scontrol", &["release", &squeue(MAIN, &id, "%A")]);
    let status = user.outcome(&id);
    assert_eq!(status["reason"], "never-started");
    assert!(
        status["message"].to_string().contains("`job_dir`"),
        "{status}"
    );
}

#[test]
#[ignore = "needs Slurm"]
fn another_cluster_does_not_take_the_job_for_lost() {
    let user = user(MAIN);
    let id = user.detach("", IDLE);
    let mut elsewhere = user.command(&["status", &id]);
    elsewhere.env("PATH", format!("{}:{}", variable(PLAIN), variable("PATH")));
    Ran::of(&mut elsewhere).fails(1, "on the cluster `main`, and this is `plain`");
    until("the job to run", || user.status(&id)["state"] == "running");
}

#[test]
#[ignore = "needs Slurm"]
fn a_job_without_a_record_is_known_and_removed_whole() {
    scenarios::a_job_without_a_record_is_known_and_removed_whole(&user(MAIN));
}

#[test]
#[ignore = "needs Slurm"]
fn the_log_holds_no_secret() {
    scenarios::the_log_holds_no_secret(user(MAIN));
}
