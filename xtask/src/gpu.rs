//! `cargo xtask gpu`: the tests that need a GPU, as files to copy to a machine that has one.

use std::fs;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::shell::{Run, cargo, command};
use crate::workspace::Workspace;

const BINARY: &str = "opweave-gpu-test";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Where to put the files [default: target/gpu]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Run the tests on this machine too
    #[arg(long)]
    run: bool,
}

/// A line of Cargo's output.
#[derive(Deserialize)]
struct Message {
    executable: Option<PathBuf>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let workspace = Workspace::load()?;
    let default = workspace.target_directory.join("gpu");
    let out = path::absolute(args.out.as_ref().unwrap_or(&default))?;
    fs::create_dir_all(&out).with_context(|| format!("cannot create {}", out.display()))?;

    let binary = build_binary(&out)?;
    let size = fs::metadata(&binary)?.len() as f64 / f64::from(1 << 20);
    eprintln!("built {} ({size:.1} MiB)", binary.display());
    if args.run {
        return command(&binary).run();
    }
    eprintln!("Copy it to a machine with a GPU, and run it there without arguments.");
    Ok(())
}

fn build_binary(out: &Path) -> Result<PathBuf> {
    let build = "test --locked --package opweave-exec-nccl --test gpu --no-run";
    let messages = cargo(build)
        .arg("--message-format=json-render-diagnostics")
        .read()?;
    let mut messages = messages
        .lines()
        .filter_map(|line| serde_json::from_str::<Message>(line).ok());
    let built = messages
        .find_map(|message| message.executable)
        .context("Cargo built no test binary")?;
    let binary = out.join(BINARY);
    command("strip").arg("-o").args([&binary, &built]).run()?;
    Ok(binary)
}
