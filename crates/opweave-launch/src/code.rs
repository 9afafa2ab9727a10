//! A job's code, from its folder to its archive and the workers' copy.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use opweave_backend::support::{resolve, role_fault};
use opweave_code::{Archive, Contents, size};
use opweave_job::{JobId, JobSpec};
use opweave_store::{Record, Store};
use tokio::task::spawn_blocking;

use crate::context::Context;
use crate::{Error, Notice, Result};

/// How often packing shows its progress, and looks whether it is still wanted.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);
/// How many links a warning names.
const NAMED_LINKS: usize = 3;

/// Where a new job gets its code.
#[derive(Debug)]
pub(crate) enum Source {
    Folder(Contents),
    Job(JobId, Archive),
}

impl Source {
    /// That of `job`, which is the archive of the job that it is `like`, if there is one.
    pub(crate) async fn of(
        context: &Context,
        job: &JobSpec,
        like: Option<&Record>,
    ) -> Result<Option<Self>> {
        let Some(folder) = &job.code else {
            return Ok(None);
        };
        if let Some(Record { status, code, .. }) = like {
            let error = || Error::invalid(format_args!("{} has no code to take", status.id));
            return Ok(Some(Self::Job(
                status.id.clone(),
                code.clone().ok_or_else(error)?,
            )));
        }
        let (folder, store) = (resolve(folder, Path::new("")), context.store()?);
        let contents = on_a_thread(move || Ok(Contents::of(&folder, Some(store.dir()))?)).await?;
        check_workdirs(job, &contents)?;
        warnings(job, &contents).for_each(|warning| context.warn(warning));
        Ok(Some(Self::Folder(contents)))
    }

    /// The archive that a launch would make. Its files are told to the user.
    pub(crate) async fn rehearse(
        self,
        context: &Context,
        check: impl Fn(u64) -> Result<()>,
    ) -> Result<Archive> {
        match self {
            Self::Job(_, archive) => Ok(archive),
            Self::Folder(contents) => {
                context.notify(Notice::Code(format!("the code is {contents}")));
                let pack = move || Ok((contents.pack(io::sink(), |_| Ok(()))?, contents));
                let (archive, contents) = on_a_thread(pack).await?;
                checked(archive, &contents, check)
            }
        }
    }

    /// Gives the job `id` its archive.
    pub(crate) fn ship(
        self,
        context: &Context,
        id: &JobId,
        check: impl Fn(u64) -> Result<()>,
        is_cancelled: impl Fn() -> bool,
    ) -> Result<Archive> {
        let store = context.store()?;
        match self {
            Self::Job(from, archive) => Ok(store.copy_archive(&from, id).map(|()| archive)?),
            Self::Folder(contents) => checked(
                pack(context, &store, id, &contents, is_cancelled)?,
                &contents,
                check,
            ),
        }
    }
}

/// Makes the workers' copy, unless an earlier launch has.
pub(crate) async fn unpack(archive: PathBuf, copy: PathBuf) -> Result<()> {
    on_a_thread(move || {
        if copy.exists() {
            return Ok(());
        }
        let file = File::open(archive).map(BufReader::new);
        let unpacked = file.and_then(|file| opweave_code::unpack(file, &copy));
        let what = format_args!("unpack the job's code in {}", copy.display());
        unpacked.map_err(|cause| Error::cannot(what, cause))
    })
    .await
}

/// A backend's refusal of an archive for its size names the largest files too.
fn checked(
    archive: Archive,
    contents: &Contents,
    check: impl Fn(u64) -> Result<()>,
) -> Result<Archive> {
    check(archive.bytes).map(|()| archive).map_err(|error| {
        let message = format_args!("{}; {}", error.message(), contents.largest());
        Error::new(error.kind(), message).with_hints(error.hint())
    })
}

fn pack(
    context: &Context,
    store: &Store,
    id: &JobId,
    contents: &Contents,
    is_cancelled: impl Fn() -> bool,
) -> Result<Archive> {
    let (path, total, mut shown) = (store.archive(id), contents.bytes(), Instant::now());
    let unwritable = |cause| Error::cannot(format_args!("write {}", path.display()), cause);
    let file = File::create_new(&path).map_err(unwritable)?;
    let progress = |done: u64| {
        if shown.elapsed() >= PROGRESS_INTERVAL {
            shown = Instant::now();
            let (done, total) = (size(done.min(total)), size(total));
            context.notify(Notice::Progress(format!(
                "packing the code: {done} of {total}"
            )));
            if is_cancelled() {
                return Err(io::Error::other("cancelled"));
            }
        }
        Ok(())
    };
    let packed = contents.pack(&file, progress);
    if is_cancelled() {
        return Err(Error::cancelled());
    }
    let archive = packed?;
    // Later jobs may share it, so a power cut must not leave half of it under its name.
    file.sync_data().map_err(unwritable)?;
    store.share_archive(id, &archive);
    Ok(archive)
}

/// Deletes the workers' copy. The path may have come from a backend, so it must be the job's.
pub(crate) async fn remove_copy(id: &JobId, copy: PathBuf) -> Result<()> {
    if !copy.ends_with(id.slug()) {
        return Err(Error::other(format_args!(
            "{copy:?} is not the folder of {id}"
        )));
    }
    on_a_thread(move || match fs::remove_dir_all(&copy) {
        Err(cause) if copy.exists() => Err(Error::cannot(
            format_args!("delete {}", copy.display()),
            cause,
        )),
        _ => Ok(()),
    })
    .await
}

pub(crate) async fn on_a_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    spawn_blocking(work).await.map_err(Error::other)?
}

fn check_workdirs(job: &JobSpec, contents: &Contents) -> Result<()> {
    for role in &job.roles {
        let inside = role.workdir.as_ref().filter(|it| !it.starts_with('/'));
        if let Some(folder) = inside.filter(|it| !contents.has_folder(Path::new(it))) {
            let root = contents.root().display();
            let message = format!("the `workdir` {folder} is no folder of the code in {root}");
            let error = Error::invalid(message).with_hint("--dry-run lists what is shipped");
            return Err(role_fault(role, error));
        }
    }
    Ok(())
}

fn warnings(job: &JobSpec, contents: &Contents) -> impl Iterator<Item = String> {
    let root = contents.root();
    let empty = (contents.files().next().is_none()).then(|| {
        format!(
            "the code in {} has no file that is not ignored",
            root.display()
        )
    });
    let links = contents.broken_links().take(NAMED_LINKS);
    let links = links.map(|link| {
        format!(
            "the link {} leads to what is not shipped, and is not followed",
            link.display()
        )
    });
    let words = job.roles.iter().flat_map(|role| &role.command);
    let mut originals = words.filter_map(|word| {
        let inside = Path::new(word).strip_prefix(root).ok()?;
        contents.files().find(|(path, _)| *path == inside)?;
        let inside = inside.display();
        Some(format!(
            "{word} is the original, and not the job's copy; write `./{inside}`"
        ))
    });
    empty.into_iter().chain(links).chain(originals.next())
}
