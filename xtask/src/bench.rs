//! `cargo xtask bench`: builds the benchmarks and what they measure, then runs them one by one.

use std::env;
use std::path::{self, PathBuf};

use anyhow::{Result, ensure};

use crate::python;
use crate::shell::{Run, cargo, command};
use crate::workspace::Workspace;

const PEERS: [&str; 8] = [
    "torch==2.16.*",
    "ray[cgraph]==2.61.*",
    "torchx==0.7.*",
    "numpy",
    "deepspeed==0.20.*",
    "transformers==5.27.*",
    "hyperqueue==0.27.*",
    "submitit==1.5.*",
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The benchmark to run: a folder of benches/. All of them by default
    name: Option<String>,
    /// Measure only the rows that this names
    rows: Vec<String>,
    /// A script that runs its arguments without a network. Ray is only run through it, because it
    /// asks cloud metadata addresses about its host
    #[arg(long, value_name = "SCRIPT", env = "OPWEAVE_BENCH_OFFLINE")]
    offline: Option<PathBuf>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let workspace = Workspace::load()?;
    let packages = workspace.packages.iter();
    let known: Vec<_> = packages
        .filter_map(|one| one.name.strip_prefix("opweave-bench-"))
        .collect();
    let chosen = args
        .name
        .as_deref()
        .map_or(known.clone(), |name| vec![name]);
    ensure!(
        chosen.iter().all(|name| known.contains(name)),
        "the benchmarks are {}",
        known.join(", ")
    );

    let python = match env::var_os("OPWEAVE_BENCH_PYTHON") {
        Some(python) => python.into(),
        None => python::environment(&workspace, "peers", &PEERS)?,
    };
    // Always the same packages, so that their dependencies are built once.
    cargo("build --locked --release --package opweave-cli")
        .args(
            known
                .iter()
                .map(|name| format!("--package=opweave-bench-{name}")),
        )
        .run()?;

    let release = workspace.target_directory.join("release");
    for name in chosen {
        let mut bench = command(release.join(format!("opweave-bench-{name}")));
        if let Some(script) = &args.offline {
            bench.env("OPWEAVE_BENCH_OFFLINE", path::absolute(script)?);
        }
        bench
            .args(&args.rows)
            .env("OPWEAVE_BENCH_BIN", release.join("opweave"))
            .env("OPWEAVE_BENCH_PYTHON", &python)
            .run()?;
    }
    Ok(())
}
