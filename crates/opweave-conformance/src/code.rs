//! A job that brings its code.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;

use opweave_job::{JobSpec, State};

use crate::Feature;
use crate::case::{Case, Checked, Passed, Verdict, output, require, same, sh};

const INNER: &str = "it's $HOME";

/// A folder in which `show` prints `first`.
pub(crate) fn project(case: &Case<'_>) -> Checked<PathBuf> {
    let root = case.dir.with_extension("project");
    let long = format!("{INNER}/{}", "é".repeat(70));
    for (name, text) in [
        ("show", "#!/bin/sh\ncat \"$OPWEAVE_CODE/link\"\n"),
        (".gitignore", "*.ckpt\n"),
        ("old.ckpt", ""),
        (".git/HEAD", ""),
        (&long, "first\n"),
    ] {
        let path = root.join(name);
        fs::create_dir_all(path.parent().unwrap_or(&root))?;
        fs::write(path, text)?;
    }
    fs::set_permissions(root.join("show"), Permissions::from_mode(0o700))?;
    symlink(long, root.join("link"))?;
    Ok(root)
}

pub(crate) async fn code_arrives_as_it_was_at_the_launch(case: &Case<'_>) -> Verdict {
    let script = r#"[ $OPWEAVE_ATTEMPT = 2 ] || exit 1
        ../show && echo >"written-$RANK" && basename "$PWD" && echo $(LC_ALL=C ls -A ..)"#;
    let (root, role) = (project(case)?, sh(script).replicas(2).workdir(INNER));
    let spec = JobSpec::new(role).code(&root).retries(1);
    if !case.has(Feature::Code) {
        case.refused(spec, "code").await?;
        return Ok(Passed::Lacking(Feature::Code));
    }
    let first = case.launch(spec).await?;
    fs::write(root.join("link"), "edited\n")?;
    first.wait().await?;
    let second = case.keep(case.launchers.rerun(&first).await?);
    let expected = format!("first\n{INNER}\n.gitignore {INNER} link show\n");
    // The second job needs nothing that goes with the first.
    for job in [first, second] {
        let (status, printed) = (job.wait().await?, output(&job, 1).await?);
        same(
            &format!("{status}: {printed}"),
            status.state,
            State::Succeeded,
        )?;
        same("what a worker finds", printed, expected.as_str())?;
        job.remove_with_folder().await?;
        case.forget(&status.id).await?;
    }
    require(!root.join(INNER).join("written-0").exists(), || {
        "a worker wrote in the original".into()
    })?;
    same("archives", fs::read_dir(case.dir.join("code"))?.count(), 0)?;
    Ok(Passed::Fully)
}
