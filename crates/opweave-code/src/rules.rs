//! Which of a folder's files are its code.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use ignore::{Walk, WalkBuilder};

const OWN_RULES: &str = ".opweaveignore";

/// Walks that together visit all that is shipped, some of it twice. They follow no link.
pub(crate) fn walks(root: &Path, skip: Option<PathBuf>) -> Vec<Walk> {
    let has_git = root.ancestors().any(|it| it.join(".git").exists());
    let walk = |with_gits_rules: bool, only: Option<HashSet<PathBuf>>| {
        let skip = skip.clone();
        WalkBuilder::new(root)
            .standard_filters(false)
            .add_custom_ignore_filename(OWN_RULES)
            .git_ignore(with_gits_rules)
            .git_exclude(with_gits_rules)
            .git_global(with_gits_rules)
            .current_dir(root)
            // A copy of a repository keeps its `.gitignore`, but the folders above are not its own.
            .require_git(has_git)
            .parents(has_git)
            .filter_entry(move |entry| {
                entry.file_name() != ".git"
                    && Some(entry.path()) != skip.as_deref()
                    && only.as_ref().is_none_or(|it| it.contains(entry.path()))
            })
            .build()
    };
    let forced = has_git.then(|| tracked_though_ignored(root));
    let forced = forced.filter(|paths| !paths.is_empty());
    let second = forced.map(|paths| walk(false, Some(paths)));
    [walk(true, None)].into_iter().chain(second).collect()
}

/// Git's rules do not hold for a file that it tracks. These are those files and their folders.
fn tracked_though_ignored(root: &Path) -> HashSet<PathBuf> {
    let listed = Command::new("git")
        .args([
            "ls-files",
            "-z",
            "--cached",
            "--ignored",
            "--exclude-standard",
        ])
        .current_dir(root)
        .stdin(Stdio::null())
        .output();
    // Without git, nothing has been added by force.
    let names = listed.map(|it| it.stdout).unwrap_or_default();
    let files = names.split(|&byte| byte == 0).filter(|it| !it.is_empty());
    let paths = files.flat_map(|name| Path::new(OsStr::from_bytes(name)).ancestors());
    paths.map(|path| root.join(path)).collect()
}
