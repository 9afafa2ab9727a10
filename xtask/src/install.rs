//! `cargo xtask install`: gets opweave in each way that a user can, outside the checkout.
//!
//! Only the target folder is shared with the checkout, so that dependencies are built once.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use tempfile::TempDir;

use crate::python;
use crate::shell::{Run, cargo, command, root};
use crate::workspace::Workspace;

/// What the training example needs beside the facade.
const TRAIN_DEPENDENCIES: &str = r#"
clap = { version = "4", features = ["derive"] }
futures = "0.3"
ndarray = "0.17"
rand = "0.10"
rand_chacha = "0.10"
tokio = { version = "1", features = ["macros", "rt"] }
"#;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The ways to try. All of them by default
    ways: Vec<Way>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Way {
    /// A new project that depends on the packaged `opweave-select` alone, built from nothing
    Select,
    /// A new project that depends on the packaged facade, and runs the training example
    Facade,
    /// `cargo install` from this repository's last commit, by URL
    Git,
    /// `cargo install` from the packaged crates
    Packages,
    /// A release wheel, in a new Python environment
    Wheel,
    /// Each crate with no feature, and with each feature by itself
    Features,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let workspace = Workspace::load()?;
    let outside = Outside::with_packages(&workspace)?;
    let ways = match args.ways.as_slice() {
        [] => Way::value_variants(),
        chosen => chosen,
    };
    ways.iter().try_for_each(|way| match way {
        Way::Select => outside.select(),
        Way::Facade => outside.facade(),
        Way::Git => outside.install("git", &["--locked", "--git", &url(), "opweave-cli"]),
        Way::Packages => outside.install("packages", &["--path", "crates/opweave-cli"]),
        Way::Wheel => outside.wheel(&workspace),
        Way::Features => features(&workspace),
    })
}

fn url() -> String {
    format!("file://{}", root().display())
}

fn features(workspace: &Workspace) -> Result<()> {
    for package in workspace.products() {
        let names = package.features.keys().filter(|name| *name != "default");
        for feature in [""].into_iter().chain(names.map(String::as_str)) {
            let mut check = cargo("check --locked --quiet --no-default-features --package");
            check.args([&package.name, &format!("--features={feature}")]);
            // Without `latest`, the choice of k8s-openapi's version is left to the program.
            if package.name == "opweave-launch-kubernetes" && feature.is_empty() {
                check.env("K8S_OPENAPI_ENABLED_VERSION", "1.33");
            }
            check.run()?;
        }
    }
    Ok(())
}

/// Follows the first guide with the command in `prefix`, and has two of its ranks meet.
fn try_command(prefix: &Path) -> Result<()> {
    let home = TempDir::new()?;
    let path = env::join_paths([prefix.join("bin"), "/usr/bin".into(), "/bin".into()])?;
    // The guide shows a failure too, so it is the output that counts.
    let types = |line: &str| {
        command("sh")
            .args(["-c", &format!("{line} 2>&1 || true")])
            .current_dir(&home)
            .env_clear()
            .env("HOME", home.path())
            .env("PATH", &path)
            .read()
    };

    let guide = fs::read_to_string(root().join("docs/guides/first-job.md"))?;
    let mut exchanges = guide.split("\n$ ").skip(1).peekable();
    ensure!(exchanges.peek().is_some(), "the first guide has no command");
    for exchange in exchanges {
        let mut lines = exchange.lines().take_while(|line| *line != "```");
        let line = lines.next().unwrap_or_default();
        let said = types(line)?;
        ensure!(
            comparable(said.lines()) == comparable(lines),
            "`{line}` printed:\n{said}"
        );
    }
    let said = types("opweave run -n 2 -- opweave ping --json")?;
    ensure!(said.contains("p50_us"), "ping printed:\n{said}");
    Ok(())
}

/// Each line's words, without the random job ids. Sorted, since workers write when they like.
fn comparable<'a>(lines: impl Iterator<Item = &'a str>) -> Vec<Vec<&'a str>> {
    let words = |line: &'a str| Vec::from_iter(line.split(' ').filter(|it| !it.contains("://")));
    let mut lines = Vec::from_iter(lines.map(words));
    lines.sort();
    lines
}

/// A folder where the crates that `cargo package` made stand in for those of the registry.
struct Outside {
    dir: TempDir,
    target: PathBuf,
}

impl Outside {
    fn with_packages(workspace: &Workspace) -> Result<Self> {
        let dir = TempDir::new()?;
        let target = workspace.target_directory.clone();
        let published = || workspace.products().filter(|one| one.publish.is_none());
        cargo("package --locked --quiet --no-verify --allow-dirty")
            .args(published().map(|one| format!("--package={}", one.name)))
            .read()?;

        let mut patches = String::from("[patch.crates-io]\n");
        for package in published() {
            let (name, version) = (&package.name, &package.version);
            let unpacked = dir.path().join("crates").join(name);
            fs::create_dir_all(&unpacked)?;
            // New file times, or Cargo would take an earlier build of these crates for current.
            command("tar")
                .args(["--extract", "--touch", "--strip-components=1", "--file"])
                .arg(target.join(format!("package/{name}-{version}.crate")))
                .current_dir(&unpacked)
                .read()?;
            patches += &format!("{name}.path = {}\n", serde_json::to_string(&unpacked)?);
        }
        fs::write(dir.path().join("patches.toml"), patches)?;
        Ok(Self { dir, target })
    }

    fn select(&self) -> Result<()> {
        let example = self.dir.path().join("crates/opweave-select/examples");
        self.project("pick", "opweave-select = \"*\"")?;
        fs::copy(example.join("pick.rs"), self.source("pick").join("main.rs"))?;
        let cargo = |words| {
            let mut cargo = self.cargo(words, "pick");
            cargo.env("CARGO_TARGET_DIR", self.dir.path().join("pick/target"));
            cargo
        };
        cargo("fetch").read()?;
        cargo("build").run()?;
        let said = cargo("run").read()?;
        ensure!(said.contains("choice 1: ml-calm"), "it printed:\n{said}");
        Ok(())
    }

    fn facade(&self) -> Result<()> {
        let facade = self.dir.path().join("crates/opweave");
        self.project("trainer", &format!("opweave = \"*\"{TRAIN_DEPENDENCIES}"))?;
        for file in fs::read_dir(facade.join("examples/train"))? {
            let file = file?;
            fs::copy(file.path(), self.source("trainer").join(file.file_name()))?;
        }
        self.cargo("build --release", "trainer").run()?;
        let said = self
            .cargo("run --release", "trainer")
            .arg(facade.join("README.md"))
            .read()?;
        let losses: Vec<f64> = said
            .lines()
            .filter_map(|line| line.strip_prefix("step ")?.rsplit(' ').next()?.parse().ok())
            .collect();
        let (first, last) = (losses.first().zip(losses.last())).context("it printed no loss")?;
        ensure!(*last < 0.9 * first, "the loss went from {first} to {last}");
        Ok(())
    }

    /// Installs the command from `source`, and tries it.
    fn install(&self, name: &str, source: &[&str]) -> Result<()> {
        let prefix = self.dir.path().join(name);
        let mut install = self.cargo("install --root", "");
        install.arg(&prefix).args(source).run()?;
        try_command(&prefix)
    }

    fn wheel(&self, workspace: &Workspace) -> Result<()> {
        let (prefix, wheels) = (self.dir.path().join("venv"), self.dir.path().join("wheels"));
        let build = "-m maturin build --locked --release --out";
        command(python::maturin(workspace)?)
            .args(build.split(' '))
            .arg(&wheels)
            .run()?;
        command("python3").args(["-m", "venv"]).arg(&prefix).run()?;
        command(prefix.join("bin/pip"))
            .args("install --quiet --no-index opweave --find-links".split(' '))
            .arg(&wheels)
            .run()?;
        try_command(&prefix)
    }

    fn project(&self, name: &str, dependencies: &str) -> Result<()> {
        fs::create_dir_all(self.source(name))?;
        let manifest = format!(
            "[package]\nname = \"{name}\"\nedition = \"2024\"\n[dependencies]\n{dependencies}"
        );
        let path = self.dir.path().join(name).join("Cargo.toml");
        Ok(fs::write(path, manifest)?)
    }

    fn source(&self, project: &str) -> PathBuf {
        self.dir.path().join(project).join("src")
    }

    fn cargo(&self, words: &str, folder: &str) -> Command {
        let mut cargo = command("cargo");
        cargo
            .args(["--quiet", "--config"])
            .arg(self.dir.path().join("patches.toml"))
            .args(words.split(' '))
            .current_dir(self.dir.path().join(folder))
            .env("CARGO_TARGET_DIR", &self.target)
            .env("OPWEAVE_STATE_DIR", self.dir.path().join("state"));
        cargo
    }
}
