//! `cargo xtask test`.
//!
//! Tests that need a server, root or Python are `#[ignore]`d and grouped in suites. Suite `NAME`
//! is the test targets called `NAME*`, in any crate. `servers/NAME-up.sh` starts what they need
//! and prints their environment, and `servers/NAME-down.sh`, if there is one, stops it.

use std::fs;
use std::path::{self, PathBuf};
use std::process::Command;

use anyhow::{Result, bail, ensure};

use crate::shell::{Run, cargo, command, root};
use crate::workspace::Workspace;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Also run every suite that needs a server. Needs root; a missing server is a failure
    #[arg(long)]
    all: bool,
    /// Run only this suite, such as `docker`
    #[arg(long, value_name = "NAME", conflicts_with = "all")]
    suite: Vec<String>,
    #[command(flatten)]
    servers: Servers,
}

#[derive(clap::Args)]
pub(crate) struct Servers {
    /// Where servers keep their tools and logs: a short path that every user can search
    #[arg(
        long = "servers",
        value_name = "DIR",
        default_value = "/tmp/opweave-servers"
    )]
    dir: PathBuf,
}

impl Servers {
    /// A command that starts what suite `name` needs, and runs its arguments in that environment.
    pub(crate) fn up(&self, name: &str) -> Result<Command> {
        let mut bash = command("bash");
        offline(&mut bash)
            .args([
                "-c",
                r#"vars=$(bash "$0" "$1") && eval "$vars" && exec "${@:2}""#,
            ])
            .args([script(name, "up"), path::absolute(&self.dir)?]);
        Ok(bash)
    }

    fn down(&self, name: &str) -> Result<()> {
        let script = script(name, "down");
        if !script.exists() {
            return Ok(());
        }
        command("bash")
            .args([script, path::absolute(&self.dir)?])
            .run()
    }
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let known = suites()?;
    if let Some(name) = args.suite.iter().find(|name| !known.contains(name)) {
        bail!("there is no suite `{name}`; there are {}", known.join(", "));
    }
    let mut failures = Vec::new();
    if args.suite.is_empty() {
        failures.extend(
            offline(&mut cargo("test --locked --workspace --no-fail-fast"))
                .run()
                .err(),
        );
    } else {
        // The suites launch the training example.
        cargo("build --locked --workspace --examples").run()?;
    }
    for name in if args.all { &known } else { &args.suite } {
        let outcome = suite(name, &args.servers);
        failures.extend(
            outcome
                .err()
                .map(|error| error.context(format!("suite {name}"))),
        );
    }
    let failures: Vec<_> = failures.iter().map(|error| format!("{error:#}")).collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

pub(crate) fn suites() -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(root().join("xtask/servers"))? {
        let file = entry?.file_name();
        names.extend(
            file.to_string_lossy()
                .strip_suffix("-up.sh")
                .map(str::to_owned),
        );
    }
    names.sort();
    Ok(names)
}

fn suite(name: &str, servers: &Servers) -> Result<()> {
    let tests = format!("test --locked --workspace --no-fail-fast --test {name}* -- --ignored");
    let listed = cargo(&tests).args(["--list"]).read()?;
    ensure!(
        listed.lines().any(|line| line.ends_with(": test")),
        "it has no tests"
    );

    let train = Workspace::load()?
        .target_directory
        .join("debug/examples/train");
    let outcome = servers
        .up(name)?
        .arg("cargo")
        .args(tests.split(' '))
        .env("TEST_TRAIN", train)
        // These tests mostly wait for their server, so more run at once than there may be cores.
        .env("RUST_TEST_THREADS", "4")
        .run();
    outcome.and(servers.down(name))
}

fn script(suite: &str, end: &str) -> PathBuf {
    root().join(format!("xtask/servers/{suite}-{end}.sh"))
}

/// Whatever a test does, no AWS client gets real keys or reaches past this machine.
fn offline(command: &mut Command) -> &mut Command {
    command
        .env_remove("AWS_PROFILE")
        .env_remove("AWS_SESSION_TOKEN")
        .envs([
            ("AWS_ACCESS_KEY_ID", "test"),
            ("AWS_SECRET_ACCESS_KEY", "test"),
            ("AWS_ENDPOINT_URL", "http://127.0.0.1:1"),
            ("AWS_EC2_METADATA_DISABLED", "true"),
        ])
}
