//! The list of what is shipped.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::{fmt, fs, io};

use crate::{Error, rules, size, unreadable};

/// The most bytes that a folder's files may have together.
pub const MAX_BYTES: u64 = 512 << 20;
/// The most files, folders and links that it may have.
pub const MAX_ENTRIES: usize = 200_000;
/// How many files, and how many folders, a refusal names.
const NAMED: usize = 5;

/// What a folder holds, less `.git` and what git's rules and `.opweaveignore` leave out.
///
/// It prints a line for each file and link.
#[derive(Clone, Debug)]
pub struct Contents {
    pub(crate) root: PathBuf,
    /// By their paths from the root, so a folder comes before what is in it.
    pub(crate) entries: BTreeMap<PathBuf, Entry>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Entry {
    Folder,
    File { bytes: u64 },
    Link { target: PathBuf },
}

impl Contents {
    /// Lists `folder`, without the folder `skip`.
    pub fn of(folder: &Path, skip: Option<&Path>) -> Result<Self, Error> {
        let root = fs::canonicalize(folder).map_err(unreadable(folder))?;
        fs::read_dir(&root).map_err(unreadable(folder))?;
        let skip = skip.and_then(|it| it.canonicalize().ok());
        let (walks, entries) = (rules::walks(&root, skip), BTreeMap::new());
        let mut contents = Self { root, entries };
        for found in walks.into_iter().flatten() {
            match found {
                Ok(found) if found.depth() > 0 => contents.add(&found)?,
                // An editor's file may go at any moment. Git, too, passes over a rule that is none.
                Err(error) if error.io_error().is_some_and(|it| !is_gone(it)) => Err(error)?,
                _ => {}
            }
            if contents.entries.len() > MAX_ENTRIES {
                let limit = format!("more than the limit of {MAX_ENTRIES} files");
                return Err(contents.too_large(&limit));
            }
        }
        if contents.bytes() > MAX_BYTES {
            let (has, limit) = (size(contents.bytes()), size(MAX_BYTES));
            return Err(contents.too_large(&format!("{has}, past the limit of {limit}")));
        }
        Ok(contents)
    }

    fn add(&mut self, found: &ignore::DirEntry) -> Result<(), Error> {
        let (path, kind) = (found.path(), found.file_type());
        let entry = match kind {
            Some(kind) if kind.is_dir() => Ok(Entry::Folder),
            Some(kind) if kind.is_symlink() => {
                fs::read_link(path).map(|target| Entry::Link { target })
            }
            Some(kind) if kind.is_file() => {
                fs::symlink_metadata(path).map(|it| Entry::File { bytes: it.len() })
            }
            // A socket or a pipe means nothing elsewhere.
            _ => return Ok(()),
        };
        if !entry.as_ref().is_err_and(is_gone) {
            let name = path.strip_prefix(&self.root).unwrap_or(path).to_owned();
            self.entries.insert(name, entry.map_err(unreadable(path))?);
        }
        Ok(())
    }

    /// The folder, as an absolute path without links.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Each file's path in the folder, and its size.
    pub fn files(&self) -> impl Iterator<Item = (&Path, u64)> {
        self.entries.iter().filter_map(|(path, entry)| match entry {
            Entry::File { bytes } => Some((path.as_path(), *bytes)),
            _ => None,
        })
    }

    /// The size of all files together.
    pub fn bytes(&self) -> u64 {
        let sizes = self.files().map(|(_, bytes)| bytes);
        sizes.fold(0, u64::saturating_add)
    }

    /// Whether a copy has the folder at this relative path, or a link on the way there.
    pub fn has_folder(&self, path: &Path) -> bool {
        let path = PathBuf::from_iter(path.components().filter(|it| *it != Component::CurDir));
        let is_link = |it| matches!(self.entries.get(it), Some(Entry::Link { .. }));
        path.as_os_str().is_empty()
            || self.entries.get(&path) == Some(&Entry::Folder)
            || path.ancestors().any(is_link)
    }

    /// The links that lead to something here, and to nothing in a copy.
    pub fn broken_links(&self) -> impl Iterator<Item = &Path> {
        let is_broken = |path: &Path, target: &Path| {
            let Ok(end) = self.root.join(path).canonicalize() else {
                return false;
            };
            let is_shipped = |it: &Path| it == Path::new("") || self.entries.contains_key(it);
            target.is_relative() && !end.strip_prefix(&self.root).is_ok_and(is_shipped)
        };
        self.entries.iter().filter_map(move |(path, entry)| {
            matches!(entry, Entry::Link { target } if is_broken(path, target)).then_some(&**path)
        })
    }

    fn too_large(&self, has: &str) -> Error {
        let (root, largest) = (self.root.display(), self.largest());
        Error::TooLarge(format!("the code in {root} has {has}; {largest}"))
    }

    /// Names the largest files and folders, with a line for each.
    pub fn largest(&self) -> String {
        let mut folders = BTreeMap::<&Path, (u64, usize)>::new();
        for (path, bytes) in self.files() {
            if let Some(top) = path.ancestors().skip(1).find(|it| it.iter().count() == 1) {
                let (sum, count) = folders.entry(top).or_default();
                (*sum, *count) = (sum.saturating_add(bytes), *count + 1);
            }
        }
        // By whichever of the two limits they take most of.
        let share = |(bytes, count): (u64, usize)| {
            bytes.max(count as u64 * (MAX_BYTES / MAX_ENTRIES as u64))
        };
        let (mut files, mut folders) = (Vec::from_iter(self.files()), Vec::from_iter(folders));
        files.sort_by_key(|&(_, bytes)| Reverse(bytes));
        folders.sort_by_key(|&(_, sums)| Reverse(share(sums)));
        let files = files
            .iter()
            .map(|(path, bytes)| row(*bytes, path.display()));
        let folders = folders.iter().map(|(path, (bytes, count))| {
            row(*bytes, format_args!("{}/ ({count} files)", path.display()))
        });
        let rows: String = files.take(NAMED).chain(folders.take(NAMED)).collect();
        format!("the largest are:{rows}")
    }
}

impl fmt::Display for Contents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (count, bytes) = (self.files().count(), size(self.bytes()));
        let plural = if count == 1 { "" } else { "s" };
        write!(
            f,
            "{count} file{plural} of {bytes} in {}",
            self.root.display()
        )?;
        self.entries
            .iter()
            .try_for_each(|(path, entry)| match entry {
                Entry::Folder => Ok(()),
                Entry::File { bytes } => f.write_str(&row(*bytes, path.display())),
                Entry::Link { target } => f.write_str(&row(
                    0,
                    format_args!("{} -> {}", path.display(), target.display()),
                )),
            })
    }
}

fn row(bytes: u64, name: impl fmt::Display) -> String {
    let name = name.to_string().replace(char::is_control, "?");
    format!("\n  {:>10}  {name}", size(bytes).to_string())
}

pub(crate) fn is_gone(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::NotFound
}
