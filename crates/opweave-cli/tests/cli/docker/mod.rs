//! The command line on a real Docker engine.

mod faults;
mod jobs;
mod proxy;
mod registry;
mod restarts;
mod waiting;
mod workers;

use opweave_testing::{Signal, User, signal, tool, until, variable};

use crate::scenarios::keepers;

fn image() -> String {
    variable("TEST_DOCKER_IMAGE")
}

fn user() -> User {
    crate::user()
        .env("DOCKER_HOST", engine())
        .flags(&["--image", &image()])
}

fn engine() -> String {
    docker(&["context", "inspect", "--format={{.Endpoints.docker.Host}}"])
}

fn docker(args: &[&str]) -> String {
    tool("docker", args)
}

fn containers(id: &str) -> String {
    docker(&[
        "ps",
        "--all",
        "--quiet",
        &format!("--filter=label=opweave.job={id}"),
    ])
}

fn networks(id: &str) -> String {
    docker(&[
        "network",
        "ls",
        "--quiet",
        &format!("--filter=label=opweave.job={id}"),
    ])
}

fn container(id: &str, rank: u32) -> String {
    format!("{}-rank{rank}", id.trim_start_matches("docker://"))
}

/// Kills the keeper of the user's only job that has one.
fn kill_keeper(user: &User) {
    let found = keepers(user);
    assert_eq!(found.len(), 1);
    signal(found[0], Signal::KILL);
    until("the keeper to go", || keepers(user).is_empty());
}
