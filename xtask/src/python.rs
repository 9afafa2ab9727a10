//! Python environments for tools and peers, kept in the target folder.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::shell::{Run, command};
use crate::workspace::Workspace;

/// The interpreter of the environment `name`, which is made and given `packages` on first use.
pub(crate) fn environment(workspace: &Workspace, name: &str, packages: &[&str]) -> Result<PathBuf> {
    let dir = workspace.target_directory.join("python").join(name);
    let (python, stamp) = (dir.join("bin/python"), dir.join("wanted"));
    let wanted = packages.join(" ");
    if fs::read_to_string(&stamp).ok().as_ref() != Some(&wanted) {
        command("python3").args(["-m", "venv"]).arg(&dir).run()?;
        command(&python)
            .args(["-m", "pip", "install", "--quiet"])
            .args(packages)
            .run()?;
        fs::write(stamp, wanted)?;
    }
    Ok(python)
}

/// An interpreter that can build the wheel.
pub(crate) fn maturin(workspace: &Workspace) -> Result<PathBuf> {
    environment(workspace, "maturin", &["maturin>=1.9,<2"])
}

/// Builds the package in Cargo's `profile` and without the cluster backends, and unpacks it in `out`.
pub(crate) fn unpack_package(workspace: &Workspace, profile: &str, out: &Path) -> Result<()> {
    let python = maturin(workspace)?;
    let wheels = workspace.target_directory.join("python/wheel");
    let build = "-m maturin build --locked --no-default-features --features extension,nccl --out";
    command(&python)
        .args(build.split(' '))
        .arg(&wheels)
        .args(["--profile", profile])
        .run()?;
    let install = "-m pip install --quiet --upgrade --no-index --no-deps opweave --find-links";
    command(&python)
        .args(install.split(' '))
        .arg(&wheels)
        .arg("--target")
        .arg(out)
        .run()
}
