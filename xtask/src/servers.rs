//! The servers and tools that suites need.
//!
//! `servers/NAME-up.sh` installs and starts those of suite `NAME`, and prints the tests' variables.
//! With `INSTALL_ONLY` set, it starts nothing. `servers/NAME-down.sh`, if there is one, stops them.

use std::fs;
use std::path::{self, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::shell::{Run, command, root, timed};

/// They need something built, such as the training example for their test image.
const AFTER_THE_BUILD: [&str; 4] = ["clusters", "docker", "flagship", "kubernetes"];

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

/// The names of all suites.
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

impl Servers {
    /// Installs what every suite needs. One at a time, since Debian's packages have one lock.
    pub(crate) fn install_all(&self) -> Result<()> {
        for name in suites()? {
            timed(&format!("installing for {name}"), || {
                self.up(&name)?.env("INSTALL_ONLY", "1").arg("true").read()
            })?;
        }
        Ok(())
    }

    /// Does as much of [`up`](Self::up) as can be done while the tests are being built.
    pub(crate) fn prepare(&self, name: &str) -> Result<()> {
        let mut up = self.up(name)?;
        if AFTER_THE_BUILD.contains(&name) {
            up.env("INSTALL_ONLY", "1");
        }
        timed(&format!("preparing {name}"), || up.arg("true").read()).map(drop)
    }

    /// A command that starts what suite `name` needs, and runs its arguments in that environment.
    pub(crate) fn up(&self, name: &str) -> Result<Command> {
        let mut bash = command("bash");
        offline(&mut bash)
            // Otherwise each test would compile PyTorch's modules anew.
            .env_remove("PYTHONDONTWRITEBYTECODE")
            .args([
                "-c",
                r#"vars=$(bash "$0" "$1") && eval "$vars" && exec "${@:2}""#,
            ])
            .args([script(name, "up"), path::absolute(&self.dir)?]);
        Ok(bash)
    }

    pub(crate) fn down(&self, name: &str) -> Result<()> {
        let script = script(name, "down");
        if !script.exists() {
            return Ok(());
        }
        let arguments = [script, path::absolute(&self.dir)?];
        command("bash").args(arguments).read().map(drop)
    }
}

fn script(suite: &str, end: &str) -> PathBuf {
    root().join(format!("xtask/servers/{suite}-{end}.sh"))
}

/// Whatever a test does, no AWS client gets real keys or reaches past this machine.
pub(crate) fn offline(command: &mut Command) -> &mut Command {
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
