//! Finding a role's program and folder, before anything is started.

use std::env;
use std::ffi::OsString;
use std::path::{self, Path, PathBuf};

use opweave_backend::{Error, ErrorKind, Result};
use opweave_job::Role;

/// Where `execvp` looks when `PATH` is not set.
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// Both paths are absolute.
pub(crate) struct Program {
    pub(crate) path: PathBuf,
    pub(crate) workdir: Option<PathBuf>,
}

/// Looks as a shell would, from the role's folder and with the role's `PATH`.
pub(crate) fn find(role: &Role, origin: &Path) -> Result<Program> {
    let never_started = |message: String| Error::new(ErrorKind::NeverStarted, message);
    let absolute = |path: &Path| {
        path::absolute(path)
            .map_err(|cause| never_started(format!("cannot find {}: {cause}", path.display())))
    };
    // That may be a copy of the code, or the process may have moved on since the first attempt.
    let has_moved = env::current_dir().unwrap_or_default() != origin;
    let folder = role.workdir.as_ref().map(|folder| origin.join(folder));
    let folder = folder.or_else(|| has_moved.then(|| origin.to_owned()));
    let workdir = folder.as_deref().map(absolute).transpose()?;
    if let Some(folder) = workdir.as_ref().filter(|folder| !folder.is_dir()) {
        return Err(never_started(format!(
            "the `workdir` {} is not a folder",
            folder.display()
        )));
    }
    let base = workdir.clone().unwrap_or_else(|| ".".into());
    let name = role.command.first().map_or("", String::as_str);
    let search = role.env.get("PATH").map(OsString::from);
    let search = search
        .or_else(|| env::var_os("PATH"))
        .unwrap_or_else(|| DEFAULT_PATH.into());
    if let Ok(path) = which::which_in(name, Some(&search), &base) {
        let path = absolute(&path)?;
        return Ok(Program { path, workdir });
    }

    let folders = match name.contains('/') {
        true => vec![PathBuf::new()],
        false => env::split_paths(&search).collect(),
    };
    let mut candidates = folders
        .iter()
        .map(|folder| workdir.clone().unwrap_or_default().join(folder).join(name));
    let why = match candidates.find(|path| path.exists()) {
        Some(path) if path.is_dir() => format!("{} is a folder", path.display()),
        Some(path) => format!("{} is not executable", path.display()),
        None if name.contains('/') => "no such file".to_owned(),
        None => "no such program on PATH".to_owned(),
    };
    let error = never_started(format!("cannot run `{name}`: {why}"));
    Err(if name.contains(' ') {
        error.with_hint("there is no shell; give the program and each argument apart")
    } else if !name.contains('/') && base.join(name).is_file() {
        error.with_hint(format_args!(
            "for the file in the working directory, write `./{name}`"
        ))
    } else {
        error
    })
}
