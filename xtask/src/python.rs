//! Python environments for tools and peers, kept in the target folder.

use std::fs;
use std::path::PathBuf;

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
