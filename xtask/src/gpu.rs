//! `cargo xtask gpu`: the tests that need a GPU, as files to copy to a machine that has one.

use std::fs;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::python;
use crate::shell::{Run, cargo, command, root};
use crate::workspace::Workspace;

const BINARY: &str = "opweave-gpu-test";
const SCRIPT: &str = "gpu_pipeline.py";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Where to put the files [default: target/gpu]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Run the tests on this machine too
    #[arg(long)]
    run: bool,
    /// Also build the Python wheel, and add the test of a pipeline on CUDA tensors. To run here,
    /// it needs a `python3` that has torch
    #[arg(long)]
    python: bool,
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
    if args.python {
        build_package(&workspace, &out)?;
    }
    if args.run {
        command(&binary).run()?;
        if args.python {
            command("python3").arg(out.join(SCRIPT)).run()?;
        }
        return Ok(());
    }
    eprintln!("Copy it to a machine with a GPU, and run it there without arguments.");
    if args.python {
        eprintln!("Copy the whole folder, and also run `python3 {SCRIPT}` there.");
    }
    Ok(())
}

/// Unpacks the wheel beside the script, where Python finds it with nothing installed.
fn build_package(workspace: &Workspace, out: &Path) -> Result<()> {
    python::unpack_package(workspace, out)?;
    let script = root().join("crates/opweave-python/tests").join(SCRIPT);
    fs::copy(script, out.join(SCRIPT))?;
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
