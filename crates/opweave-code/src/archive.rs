//! The archive: a tar file with gzip, which any image can unpack.
//!
//! It holds no owner and no time, so equal contents give equal bytes. Anybody may write to what is
//! in it, since a container's user is not known. Whoever unpacks it takes that right away again.

use std::fs::{DirBuilder, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

use crate::contents::{Contents, Entry, is_gone};
use crate::{Error, unreadable};

/// The time of every file. A zip file, and so a wheel, cannot hold one before 1980.
const TIME: u64 = 946_684_800;
const BUFFER_BYTES: usize = 256 << 10;

/// What is known of a packed folder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Archive {
    /// The first half of the SHA-256 of the file, in hex.
    pub digest: String,
    /// The size of the file.
    pub bytes: u64,
}

impl Contents {
    /// Writes the archive to `out`. `progress` is told how many bytes have been packed, and its
    /// error ends the packing.
    pub fn pack(
        &self,
        out: impl Write,
        progress: impl FnMut(u64) -> io::Result<()>,
    ) -> Result<Archive, Error> {
        let mut hash = Sha256::new();
        let mut file = Watched::new(out, |bytes, _| {
            hash.update(bytes);
            Ok(())
        });
        self.write_tar(GzEncoder::new(&mut file, Compression::default()), progress)?
            .finish()
            .map_err(Error::Unwritten)?;
        let bytes = file.count;
        let digest = hex::encode(&hash.finalize()[..16]);
        Ok(Archive { digest, bytes })
    }

    fn write_tar<W: Write>(
        &self,
        out: W,
        mut progress: impl FnMut(u64) -> io::Result<()>,
    ) -> Result<W, Error> {
        let out = Watched::new(out, |_, count| progress(count));
        let mut tar = Builder::new(BufWriter::with_capacity(BUFFER_BYTES, out));
        for (path, entry) in &self.entries {
            let written = match entry {
                Entry::Folder => {
                    let mut header = header(EntryType::Directory, 0o777, 0);
                    tar.append_data(&mut header, path, io::empty())
                }
                Entry::Link { target } => {
                    tar.append_link(&mut header(EntryType::Symlink, 0o777, 0), path, target)
                }
                Entry::File { .. } => Ok(self.append_file(&mut tar, path)?),
            };
            written.map_err(Error::Unwritten)?;
        }
        let out = tar.into_inner().and_then(|it| Ok(it.into_inner()?));
        Ok(out.map_err(Error::Unwritten)?.out)
    }

    fn append_file(&self, tar: &mut Builder<impl Write>, name: &Path) -> Result<(), Error> {
        let path = self.root.join(name);
        // It may have become a link or a pipe since it was listed.
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = match rustix::fs::open(&path, flags, Mode::empty()).map_err(io::Error::from) {
            Err(cause) if is_gone(&cause) => return Ok(()),
            file => File::from(file.map_err(unreadable(&path))?),
        };
        let found = file.metadata().map_err(unreadable(&path))?;
        let is_program = found.permissions().mode() & 0o100 != 0;
        let mode = if is_program { 0o777 } else { 0o666 };
        // Of a log that grows meanwhile, what was there at first is taken.
        let (mut header, mut bytes) = (
            header(EntryType::Regular, mode, found.len()),
            file.take(found.len()),
        );
        let written = tar.append_data(&mut header, name, &mut bytes);
        written.map_err(Error::Unwritten)?;
        match bytes.limit() {
            0 => Ok(()),
            _ => Err(unreadable(&path)(io::Error::other("it is being rewritten"))),
        }
    }
}

/// Unpacks an archive into the new folder `to`, which only this user can enter.
pub fn unpack(archive: impl Read, to: &Path) -> io::Result<()> {
    let mut folders = DirBuilder::new();
    folders.mode(0o700).recursive(true);
    to.parent()
        .map_or(Ok(()), |parent| folders.create(parent))?;
    folders.recursive(false).create(to)?;
    let mut tar = tar::Archive::new(GzDecoder::new(archive));
    tar.set_mask(0o022);
    tar.unpack(to)?;
    // The checksum is at the very end.
    io::copy(&mut tar.into_inner(), &mut io::sink()).map(drop)
}

fn header(kind: EntryType, mode: u32, bytes: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(bytes);
    header.set_mtime(TIME);
    header.set_uid(0);
    header.set_gid(0);
    header
}

/// A writer that shows `watch` each write, and the count of bytes so far.
struct Watched<W, F> {
    out: W,
    count: u64,
    watch: F,
}

impl<W, F: FnMut(&[u8], u64) -> io::Result<()>> Watched<W, F> {
    fn new(out: W, watch: F) -> Self {
        let count = 0;
        Self { out, count, watch }
    }
}

impl<W: Write, F: FnMut(&[u8], u64) -> io::Result<()>> Write for Watched<W, F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.out.write(bytes)?;
        self.count += written as u64;
        (self.watch)(&bytes[..written], self.count).map(|()| written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
