//! A team's defaults, and seeing what became of jobs.

use serde_json::json;

use super::user;

#[test]
fn the_settings_file_gives_every_role_its_defaults_and_has_profiles() {
    let user = user().env("TOKEN", "t");
    user.write(
        "opweave.toml",
        "image = 'team:1'\ncode = 'src'\nenv = { A = 1, B = 1 }\nsecret_env = ['TOKEN']\nresources = { gpus = 2 }\n\
         [profile.small]\non = 'local'\nenv = { B = 2 }\nresources = { gpus = 0 }\n\
         [profile.odd]\non = 'local'\n[profile.odd.local]\nspeed = 1\n",
    );
    user.write("src/say", "echo $A $B $TOKEN $CUDA_VISIBLE_DEVICES");
    user.write("none.toml", "[[role]]\nresources = { gpus = 0 }");
    for (flags, expected) in [
        ("--on local", "1 1 t 0,1"),
        ("--on local --env A=3 --gpus 1", "3 1 t 0"),
        ("--on local --gpus 0", "1 1 t 0,1,2,3"),
        ("none.toml --on local", "1 1 t 0,1,2,3"),
        ("--profile small", "1 2 t 0,1,2,3"),
    ] {
        assert_eq!(
            user.run(flags, ". ./say").success().trim(),
            expected,
            "{flags}"
        );
    }
    user.run("--profile smal", "true")
        .fails(2, "did you mean `small`?");
    user.run("--profile odd", "true")
        .fails(2, "opweave.toml:13");
}

#[cfg(feature = "slurm")]
#[test]
fn flags_say_what_only_a_file_could() {
    let user = user();
    let flags = r#"--on slurm --queue q --dry-run --image a.sif --set slurm.bin_dir=/nowhere --set slurm.container=apptainer --timeout 1-12:00:00 --grace 0:00:35 --mount /a:b:/data:ro --set slurm.account=007 --set slurm.sbatch=["--nice"]"#;
    let ran = user.run(flags, "true");
    for part in [
        "--time=2161",
        "--account=007",
        "#SBATCH --nice",
        r#""src=/a:b","dst=/data",ro"#,
    ] {
        assert!(ran.success().contains(part), "{part}: {ran:?}");
    }
    for (flags, saying) in [
        ("--timeout 12:30", "hours, minutes and seconds"),
        ("--mount data", "SOURCE:TARGET"),
        ("--set account=x", "BACKEND.KEY=VALUE"),
        ("--set slrum.account=x", "did you mean `slurm`?"),
        ("--set timeout.hours=1", "is the job's key"),
        ("--on slurm --set slurm.acount=x", "did you mean `account`?"),
        ("--on slurm,local", "local: the job names no queue for it"),
    ] {
        user.run(flags, "true").fails(2, saying);
    }
}

#[test]
fn a_status_has_the_jobs_history_and_logs_have_a_tail() {
    let user = user();
    let script = "seq 1 5; printf end; sleep 0.2; [ $OPWEAVE_ATTEMPT = 2 ]";
    user.run("--name job --retries 1", script).success();
    let status = user.status("job");
    let times = ["submitted", "started", "ended"]
        .map(|key| humantime::parse_rfc3339(status[key].as_str().unwrap()).unwrap());
    assert!(times.is_sorted() && times[2].duration_since(times[1]).unwrap().as_millis() >= 200);
    assert_eq!(status["command"], json!(["sh", "-c", script]));
    assert_eq!(status["attempts"][0]["exit_code"], 1);
    assert_eq!(user.opweave("logs job --tail 2").success(), "5\nend");

    let id = user.detach(
        "-n 2",
        "seq 3; echo ready; until [ -e open ]; do sleep 0.05; done; echo late",
    );
    user.await_ready(&id, 2);
    let ran = user.shell(&format!(
        "opweave logs {id} --tail 1 -f | {{ read a; touch open; echo $a; cat; }} | sort"
    ));
    assert_eq!(ran.success(), "[0] late\n[0] ready\n[1] late\n[1] ready\n");
}
