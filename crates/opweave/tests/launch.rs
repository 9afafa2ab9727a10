//! A program that depends only on the facade, on a machine without the `opweave` binary.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use opweave::job::{JobSpec, Role, State};
use opweave::launch::{self, ErrorKind};

/// Tells the copy of this test that it is the program.
const BE_THE_PROGRAM: &str = "LAUNCH_TEST_PROGRAM";

/// Prints its id, and that of an orphan that ignores SIGTERM, in a session of its own.
const WORKER: &str = r#"
    away=$(setsid env -i /bin/sh -c 'trap "" TERM; echo $$; exec sleep 600 > /dev/null' &)
    echo ids $$ $away; exec sleep 600"#;

fn is_alive(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[test]
fn workers_die_with_the_program_that_launched_them() {
    if env::var_os(BE_THE_PROGRAM).is_some() {
        launch::run(JobSpec::new(Role::new(["sh", "-c", WORKER]).replicas(2))).unwrap();
        return;
    }
    let state = tempfile::tempdir().unwrap();
    let mut program = Command::new(env::current_exe().unwrap())
        .args([
            "workers_die_with_the_program_that_launched_them",
            "--nocapture",
        ])
        .envs([(BE_THE_PROGRAM, "1"), ("PATH", "/usr/bin:/bin")])
        .env("OPWEAVE_STATE_DIR", state.path())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let lines = BufReader::new(program.stdout.as_mut().unwrap())
        .lines()
        .map(Result::unwrap);
    let lines: Vec<String> = lines
        .filter_map(|line| Some(line.split_once("] ids ")?.1.to_owned()))
        .take(2)
        .collect();
    let pids: Vec<&str> = lines.iter().flat_map(|line| line.split(' ')).collect();
    assert_eq!(pids.iter().filter(|pid| is_alive(pid)).count(), 4);

    program.kill().unwrap();
    program.wait().unwrap();
    let deadline = Instant::now() + Duration::from_secs(60);
    while pids.iter().any(|pid| is_alive(pid)) {
        assert!(
            Instant::now() < deadline,
            "some of {pids:?} outlived the program"
        );
        thread::sleep(Duration::from_millis(10));
    }
}

#[tokio::test]
async fn only_detaching_needs_the_binary() {
    let state = tempfile::tempdir().unwrap();
    let launchers = launch::launchers().state_dir(state.path());
    let job = JobSpec::new(Role::new(["true"]));
    // Blocking, though this test has a runtime of its own.
    let status = launchers
        .run(job.clone(), std::io::sink(), std::io::sink())
        .unwrap();
    assert_eq!(status.state, State::Succeeded);

    let error = launchers
        .keeper(["/not/installed/opweave", "keeper"])
        .detach(job)
        .await
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Other);
    assert!(
        error.to_string().contains("needs the opweave binary"),
        "{error}"
    );
}
