//! The files behind segments. One has a name only for the moment that its readers need to open it.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

const PREFIX: &str = "opweave-";

/// A random name, which says nothing about where it may be found.
pub(crate) type Name = [u8; 16];

/// Removes its files when dropped.
#[derive(Default)]
pub(crate) struct Names(pub(crate) Vec<PathBuf>);

impl Drop for Names {
    fn drop(&mut self) {
        for path in &self.0 {
            let _ = fs::remove_file(path);
        }
    }
}

pub(crate) fn path(folder: &Path, name: Name) -> PathBuf {
    folder.join(format!("{PREFIX}{:032x}", u128::from_le_bytes(name)))
}

/// The same for two processes if `folder` is one file system on one running kernel.
pub(crate) fn identity(folder: &Path) -> io::Result<Vec<u8>> {
    let boot = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    Ok([&boot[..], &fs::metadata(folder)?.dev().to_le_bytes()].concat())
}

/// A new file of `size` bytes, none of them reserved. It is locked for as long as it is open.
pub(crate) fn create(path: &Path, size: usize) -> io::Result<File> {
    let file = options().create_new(true).mode(0o600).open(path)?;
    file.lock()?;
    file.set_len(size as u64)?;
    Ok(file)
}

pub(crate) fn open(path: &Path) -> io::Result<File> {
    options().open(path)
}

/// Removes the files of ranks that were all killed in the moment when those had names.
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
        if ours && sized() && open(&entry.path()).is_ok_and(|file| file.try_lock().is_ok()) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

fn options() -> OpenOptions {
    let mut options = OpenOptions::new();
    options
        .read(true)
        .write(true)
        .custom_flags(OFlags::NOFOLLOW.bits() as i32);
    options
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sweep_removes_only_abandoned_segments() {
        let folder = tempfile::tempdir().unwrap();
        let [live, abandoned] = [[1; 16], [2; 16]].map(|name| path(folder.path(), name));
        let other = folder.path().join("opweave-notes");
        let _owner = create(&live, 4096).unwrap();
        drop(create(&abandoned, 4096).unwrap());
        fs::write(&other, "keep").unwrap();
        sweep(folder.path());
        assert_eq!(
            [live, abandoned, other].map(|path| path.exists()),
            [true, false, true]
        );
    }
}
