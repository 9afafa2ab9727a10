//! `cargo xtask gpu`: the tests that need a GPU, as files to copy to a machine that has one.

use std::path::{self, Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::python;
use crate::shell::{Run, cargo, command, root};
use crate::workspace::{Workspace, files};

const BINARY: &str = "opweave-gpu-test";
const SCRIPTS: &str = "crates/opweave-python/tests/gpu/*.py";
/// The bundle has to be quick to copy to a machine that is rented by the minute.
const MOST_MIB: f64 = 48.0;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Where to put the files [default: target/gpu]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Run the tests on this machine too
    #[arg(long)]
    run: bool,
    /// Add the optimised Python package, its tests, the measurements, and `run`, which runs
    /// everything. That needs a `python3` that has torch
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

    let mut program = build_binary(&out)?;
    if args.python {
        program = add_python(&workspace, &out)?;
    }
    let size = size_of_folder(&out)? as f64 / f64::from(1 << 20);
    eprintln!("built {} ({size:.1} MiB)", out.display());
    ensure!(size < MOST_MIB, "the folder must stay under {MOST_MIB} MiB");
    if args.run {
        return command(&program).current_dir(&out).run();
    }
    let name = program.strip_prefix(&out)?.display();
    eprintln!("Copy the folder to a machine with a GPU, and run `./{name}` there.");
    Ok(())
}

/// Unpacks the wheel beside the scripts, where Python finds it with nothing installed. Returns the
/// one that runs everything.
fn add_python(workspace: &Workspace, out: &Path) -> Result<PathBuf> {
    python::unpack_package(workspace, "release", out)?;
    for script in files(&[SCRIPTS])? {
        let name = Path::new(&script).file_name().unwrap_or_default();
        fs::copy(root().join(&script), out.join(name))?;
    }
    fs::rename(out.join("run.py"), out.join("run"))?;
    Ok(out.join("run"))
}

fn size_of_folder(folder: &Path) -> Result<u64> {
    let size = |entry: io::Result<fs::DirEntry>| match entry? {
        entry if entry.file_type()?.is_dir() => size_of_folder(&entry.path()),
        entry => Ok(entry.metadata()?.len()),
    };
    fs::read_dir(folder)?.map(size).sum()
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
