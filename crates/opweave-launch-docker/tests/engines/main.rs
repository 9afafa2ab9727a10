//! The conformance suite, on real engines.

#![allow(clippy::unwrap_used)]

mod docker;
mod logging;
mod podman;

use std::process::Command;

use opweave_conformance::Suite;
use opweave_job::JobId;
use opweave_launch_docker::DockerLauncher;

fn containers_and_networks(id: &JobId) -> Vec<String> {
    let filter = format!("--filter=label=opweave.job={id}");
    let mut left = Vec::new();
    for list in [["ps", "--all"], ["network", "ls"]] {
        let listed = Command::new("docker")
            .args(list)
            .args(["--quiet", &filter])
            .output()
            .unwrap();
        assert!(listed.status.success(), "{listed:?}");
        left.extend(
            String::from_utf8(listed.stdout)
                .unwrap()
                .lines()
                .map(str::to_owned),
        );
    }
    left
}

async fn conforms() {
    let image = std::env::var("TEST_DOCKER_IMAGE").expect("set by the server's script");
    let scratch = tempfile::tempdir().unwrap();
    let suite = Suite::new(DockerLauncher::new(), scratch.path())
        .adapt(move |job| {
            job.roles
                .iter_mut()
                .for_each(|role| role.image = Some(image.clone()))
        })
        .leftovers(|id| async move { containers_and_networks(&id) })
        .at_once(6);
    let report = suite.run().await;
    assert!(report.passed(), "{report}");
}
