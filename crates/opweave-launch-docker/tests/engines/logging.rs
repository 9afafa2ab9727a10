//! A program with a `log` logger, which is where bollard logs.

use futures::TryStreamExt;
use opweave_job::{JobSpec, Role};
use opweave_launch::{Launchers, LogQuery};
use opweave_launch_docker::DockerLauncher;
use opweave_testing::Logger;

pub(crate) async fn the_log_holds_no_secret() {
    const SECRET: &str = "correct-horse-battery-staple";
    let logger = Logger::install();
    log::set_max_level(log::LevelFilter::Trace);
    let state = tempfile::tempdir().unwrap();
    let launchers = Launchers::new().register(DockerLauncher::new());
    let launchers = launchers.state_dir(state.path()).secret("PASSWORD", SECRET);
    let role = Role::new(["sh", "-c", "echo $PASSWORD $OPWEAVE_JOB_TOKEN"]);
    let role = role.image(std::env::var("TEST_DOCKER_IMAGE").unwrap());
    let job = JobSpec::new(role.secret_env("PASSWORD")).on("docker");
    let handle = launchers.launch(job).await.unwrap();
    handle.wait().await.unwrap();
    let output = handle.logs(LogQuery::default()).map_ok(|chunk| chunk.bytes);
    let output = String::from_utf8(output.try_concat().await.unwrap()).unwrap();
    handle.remove().await.unwrap();

    let (secret, token) = output.trim().split_once(' ').unwrap();
    assert_eq!((secret, token.len()), (SECRET, 32));
    log::set_max_level(log::LevelFilter::Off);
    let log = logger.take();
    assert!(log.contains("/containers/create"));
    assert!(!log.contains(secret) && !log.contains(token));
}
