//! `--code`, and what becomes of the workers' folder.

use std::fs;
use std::path::Path;

use super::user;

#[test]
fn a_dry_run_lists_the_files_and_creates_nothing() {
    let user = user();
    user.write("train.py", "pass\n");
    user.write("data/big", "");
    user.write(".opweaveignore", "data/\n");
    let ran = user.run("--code . --dry-run", "true");
    ran.fails(0, "2 files").fails(0, "5 B  train.py");
    assert!(!ran.stderr.contains("big") && !user.path(".local/state/opweave/work").exists());
}

#[test]
fn what_a_worker_writes_stays_until_it_is_asked_to_go() {
    let user = user();
    user.write("project/counts", "");
    let script = "echo $OPWEAVE_ATTEMPT >>counts; [ $OPWEAVE_ATTEMPT = 2 ]";
    let mut folders = Vec::new();
    for name in ["kept", "cleared"] {
        let ran = user.run(&format!("--name {name} --code project --retries 1"), script);
        ran.success();
        let folder = user.status(name)["folder"].as_str().unwrap().to_owned();
        assert!(user.opweave(&["status", name]).stdout.contains(&folder));
        assert_eq!(fs::read(format!("{folder}/counts")).unwrap(), b"1\n2\n");
        folders.push(folder);
    }
    let archives = || {
        fs::read_dir(user.path(".local/state/opweave/code"))
            .unwrap()
            .count()
    };
    assert_eq!(archives(), 1);
    user.opweave("remove kept").fails(0, &folders[0]);
    assert_eq!(archives(), 1);
    user.opweave("remove cleared --folder").success();
    assert_eq!(archives(), 0);
    assert!(Path::new(&folders[0]).exists() && !Path::new(&folders[1]).exists());
}

#[test]
fn a_home_folder_is_shipped_without_the_jobs_in_it() {
    let user = user();
    for _ in 0..2 {
        assert_eq!(user.run("--code .", "find . -type f").success(), "");
    }
}

#[test]
fn a_job_file_names_its_code_from_its_own_folder_and_a_rerun_gets_the_same() {
    let user = user();
    user.write_script("project/src/run", "echo first");
    let job = "name = 'job'\ncode = '..'\n[[role]]\ncommand = ['./run']\nworkdir = 'src'";
    user.write("project/jobs/job.toml", job);
    assert_eq!(
        user.opweave("run project/jobs/job.toml").success(),
        "first\n"
    );
    fs::remove_dir_all(user.path("project")).unwrap();
    assert_eq!(user.opweave("rerun job").success(), "first\n");
}

#[test]
fn code_that_cannot_be_shipped_is_refused_and_leaves_nothing() {
    let user = user();
    user.run("--code missing", "true").fails(2, "missing");
    let weights = user.write("project/runs/weights.bin", "");
    user.run("--code project/runs/weights.bin", "true")
        .fails(2, "Not a directory");
    user.opweave("run --code project -- ./absent")
        .fails(1, "absent");
    user.run("--code project --workdir src", "true")
        .fails(2, "no folder of the code");
    user.run("--code project --workdir ../x", "true")
        .fails(2, "`..`");
    let file = fs::File::options().write(true).open(weights).unwrap();
    file.set_len(1 << 30).unwrap();
    let ran = user.run("--code project", "true");
    ran.fails(2, "1.0 GiB  runs/weights.bin")
        .fails(2, ".opweaveignore");
    let left = user.shell("find .local -type f").stdout;
    assert_eq!((user.jobs().len(), left.as_str()), (0, ""));
}
