//! The files behind segments, and how a peer gets at one.
//!
//! A file that never has a name cannot be left behind, but only a peer that sees the owner's
//! process can open it. For the others, such as containers that share `/dev/shm`, a file has a
//! name for the moment that they need to open it.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

const PREFIX: &str = "opweave-";

/// A random number that tells a segment from all others, and names its file if need be.
pub(crate) type Id = [u64; 2];

/// Removes its files when dropped.
pub(crate) struct Names(pub(crate) Vec<PathBuf>);

impl Drop for Names {
    fn drop(&mut self) {
        for path in &self.0 {
            let _ = fs::remove_file(path);
        }
    }
}

pub(crate) fn path(folder: &Path, [high, low]: Id) -> PathBuf {
    folder.join(format!("{PREFIX}{high:016x}{low:016x}"))
}

/// The same for two processes if `folder` is one file system on one running kernel.
pub(crate) fn identity(folder: &Path) -> io::Result<Vec<u8>> {
    let boot = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    Ok([&boot[..], &fs::metadata(folder)?.dev().to_le_bytes()].concat())
}

/// A new file of `size` bytes, none of them reserved. It is locked for as long as it is open.
pub(crate) fn create(folder: &Path, name: Option<Id>, size: usize) -> io::Result<File> {
    let file = match name {
        Some(id) => options(OFlags::NOFOLLOW)
            .create_new(true)
            .open(path(folder, id))?,
        None => options(OFlags::TMPFILE).open(folder)?,
    };
    file.lock()?;
    file.set_len(size as u64)?;
    Ok(file)
}

/// What [`open_nameless`] needs.
pub(crate) fn locate(file: &File) -> io::Result<[u64; 3]> {
    Ok([
        std::process::id().into(),
        file.as_raw_fd() as u64,
        file.metadata()?.ino(),
    ])
}

pub(crate) fn open_nameless(
    folder: &Path,
    [process, descriptor, inode]: [u64; 3],
) -> io::Result<File> {
    let path = format!("/proc/{process}/fd/{descriptor}");
    // In another namespace, that number is some other process, whose files are to be left alone.
    let found = fs::metadata(&path)?;
    if (found.dev(), found.ino()) != (fs::metadata(folder)?.dev(), inode) {
        return Err(io::ErrorKind::NotFound.into());
    }
    options(OFlags::empty()).open(path)
}

pub(crate) fn open_named(path: &Path) -> io::Result<File> {
    options(OFlags::NOFOLLOW).open(path)
}

/// Removes the files of ranks that were killed in the moment when those had names.
pub(crate) fn sweep(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let random = name.to_str().and_then(|name| name.strip_prefix(PREFIX));
        let ours = random.is_some_and(|name| {
            name.len() == 32 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
        });
        // An owner locks its file before it gives it a size.
        let sized = || {
            entry
                .metadata()
                .is_ok_and(|file| file.is_file() && file.len() > 0)
        };
        if ours && sized() && open_named(&entry.path()).is_ok_and(|file| file.try_lock().is_ok()) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

fn options(flags: OFlags) -> OpenOptions {
    let mut options = OpenOptions::new();
    options
        .read(true)
        .write(true)
        .mode(0o600)
        .custom_flags(flags.bits() as i32);
    options
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sweep_removes_only_abandoned_segments() {
        let folder = tempfile::tempdir().unwrap();
        let (folder, live, abandoned) = (folder.path(), [1; 2], [2; 2]);
        let other = folder.join("opweave-notes");
        let _owner = create(folder, Some(live), 4096).unwrap();
        drop(create(folder, Some(abandoned), 4096).unwrap());
        fs::write(&other, "keep").unwrap();
        sweep(folder);
        let paths = [path(folder, live), path(folder, abandoned), other];
        assert_eq!(paths.map(|path| path.exists()), [true, false, true]);
    }
}
