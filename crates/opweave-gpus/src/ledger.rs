//! Who holds which GPU: one JSON file, changed only under a lock.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::Error;

/// A view of the ledger that hands out the given GPUs. Making one touches nothing.
#[derive(Clone, Debug)]
pub struct Ledger {
    folder: PathBuf,
    gpus: Vec<String>,
}

/// A token for GPUs that are set aside until it expires.
#[derive(Debug)]
pub struct Reservation {
    token: u64,
}

/// GPUs in use. They come back when they are freed, or when every process that shares this
/// value's descriptor has dropped it or died, unless they are [pinned](Ledger::pin).
#[derive(Debug)]
pub struct Allocation {
    token: u64,
    gpus: Vec<String>,
    alive: File,
}

/// One entry of the ledger.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holder {
    /// The name given to [`Ledger::reserve`].
    pub owner: String,
    /// The GPUs held.
    pub gpus: Vec<String>,
    /// Whether only its pin keeps it: the process that allocated the GPUs is gone.
    pub orphaned: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Entry {
    token: u64,
    owner: String,
    gpus: Vec<String>,
    hold: Hold,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Hold {
    /// Until this long after the epoch.
    Reserved(Duration),
    Allocated,
    Pinned,
}

impl Ledger {
    /// The ledger under `state_dir`, handing out `gpus`, which usually come from
    /// [`detect`](crate::detect). Hosts that share the folder each have their own ledger.
    pub fn new(
        state_dir: impl AsRef<Path>,
        gpus: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let host: String = host
            .chars()
            .filter(|c| c.is_ascii_alphanumeric() || "-.".contains(*c))
            .collect();
        let mut unique = Vec::new();
        for gpu in gpus.into_iter().map(Into::into) {
            if !unique.contains(&gpu) {
                unique.push(gpu);
            }
        }
        Self {
            folder: state_dir.as_ref().join(format!("gpus/on-{host}")),
            gpus: unique,
        }
    }

    /// The GPUs that this view hands out.
    pub fn gpus(&self) -> &[String] {
        &self.gpus
    }

    /// Sets aside the first `count` free GPUs for `owner`, all or none, for `lifetime`.
    pub fn reserve(
        &self,
        owner: &str,
        count: usize,
        lifetime: Duration,
    ) -> Result<Reservation, Error> {
        if count > self.gpus.len() {
            return Err(Error::TooFew {
                wanted: count,
                present: self.gpus.len(),
            });
        }
        let token =
            getrandom::u64().map_err(|cause| self.io(io::Error::other(cause.to_string())))?;
        self.change(|entries| {
            let is_free = |gpu: &&String| !entries.iter().any(|entry| entry.gpus.contains(gpu));
            let gpus: Vec<String> = self
                .gpus
                .iter()
                .filter(is_free)
                .take(count)
                .cloned()
                .collect();
            if gpus.len() < count {
                let in_the_way = entries
                    .iter()
                    .filter(|entry| entry.gpus.iter().any(|gpu| self.gpus.contains(gpu)));
                let holders = in_the_way.map(|entry| entry.owner.clone()).collect();
                return Err(Error::Busy {
                    wanted: count,
                    free: gpus.len(),
                    holders,
                });
            }
            let hold = Hold::Reserved(now().saturating_add(lifetime));
            entries.push(Entry {
                token,
                owner: owner.to_owned(),
                gpus,
                hold,
            });
            Ok(Reservation { token })
        })
    }

    /// Takes the reserved GPUs into use.
    pub fn allocate(&self, reservation: Reservation) -> Result<Allocation, Error> {
        let token = reservation.token;
        self.change(|entries| {
            let entry = entries
                .iter_mut()
                .find(|entry| entry.token == token)
                .ok_or(Error::Expired)?;
            let alive = File::create(self.alive_path(token)).map_err(|cause| self.io(cause))?;
            alive.lock().map_err(|cause| self.io(cause))?;
            entry.hold = Hold::Allocated;
            Ok(Allocation {
                token,
                gpus: entry.gpus.clone(),
                alive,
            })
        })
    }

    /// Keeps an allocation until it is freed, even if this process dies. This is for work that
    /// outlives its launcher, such as a container; [`Holder::orphaned`] shows when to check on it.
    pub fn pin(&self, allocation: &Allocation) -> Result<(), Error> {
        self.change(|entries| {
            let entry = entries
                .iter_mut()
                .find(|entry| entry.token == allocation.token);
            entry.ok_or(Error::Expired)?.hold = Hold::Pinned;
            Ok(())
        })
    }

    /// Gives back all that `owner` has reserved or allocated. Freeing twice is harmless.
    pub fn free(&self, owner: &str) -> Result<(), Error> {
        if !self.folder.exists() {
            return Ok(());
        }
        self.change(|entries| {
            entries.retain(|entry| entry.owner != owner);
            Ok(())
        })
    }

    /// Who holds GPUs now.
    pub fn holders(&self) -> Result<Vec<Holder>, Error> {
        if !self.folder.exists() {
            return Ok(Vec::new());
        }
        self.change(|entries| {
            let holder = |entry: &Entry| Holder {
                owner: entry.owner.clone(),
                gpus: entry.gpus.clone(),
                orphaned: entry.hold == Hold::Pinned && !self.is_alive(entry.token),
            };
            Ok(entries.iter().map(holder).collect())
        })
    }

    /// Lends `edit` the entries that still count, and stores what it leaves.
    fn change<T>(
        &self,
        edit: impl FnOnce(&mut Vec<Entry>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let lock = self.lock().map_err(|cause| self.io(cause))?;
        let outcome = self
            .read()
            .map_err(|cause| self.io(cause))
            .and_then(|before| {
                let mut entries = before.clone();
                entries.retain(|entry| match entry.hold {
                    Hold::Reserved(until) => now() < until,
                    Hold::Allocated => self.is_alive(entry.token),
                    Hold::Pinned => true,
                });
                let outcome = edit(&mut entries);
                if entries != before {
                    self.write(&before, &entries)
                        .map_err(|cause| self.io(cause))?;
                }
                outcome
            });
        // Closing is not enough: a child that another thread has just forked shares the lock.
        let _ = lock.unlock();
        outcome
    }

    fn lock(&self) -> io::Result<File> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.folder)?;
        let lock = File::create(self.folder.join("lock"))?;
        lock.lock()?;
        Ok(lock)
    }

    fn read(&self) -> io::Result<Vec<Entry>> {
        match fs::read(self.folder.join("ledger.json")) {
            // A power cut can leave the file empty, and ends every job too.
            Ok(bytes) if bytes.is_empty() => Ok(Vec::new()),
            Ok(bytes) => Ok(serde_json::from_slice(&bytes)?),
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            Err(cause) => Err(cause),
        }
    }

    fn write(&self, before: &[Entry], entries: &[Entry]) -> io::Result<()> {
        let draft = self.folder.join("ledger.draft");
        fs::write(&draft, serde_json::to_vec(entries)?)?;
        fs::rename(draft, self.folder.join("ledger.json"))?;
        for gone in before
            .iter()
            .filter(|old| entries.iter().all(|entry| entry.token != old.token))
        {
            // A reservation has no such file.
            let _ = fs::remove_file(self.alive_path(gone.token));
        }
        Ok(())
    }

    /// The kernel drops a lock with its last holder, so no process id can be mistaken for another.
    fn is_alive(&self, token: u64) -> bool {
        match File::open(self.alive_path(token)) {
            Ok(file) => matches!(
                file.try_lock_shared(),
                Err(TryLockError::WouldBlock | TryLockError::Error(_))
            ),
            Err(cause) => cause.kind() != ErrorKind::NotFound,
        }
    }

    fn alive_path(&self, token: u64) -> PathBuf {
        self.folder.join(format!("{token:016x}.alive"))
    }

    fn io(&self, cause: io::Error) -> Error {
        Error::Io {
            folder: self.folder.clone(),
            cause,
        }
    }
}

impl Allocation {
    /// The ids, as `CUDA_VISIBLE_DEVICES` and Docker take them.
    pub fn gpus(&self) -> &[String] {
        &self.gpus
    }
}

/// The descriptor that shows the holder to be alive. A forked process that keeps it open keeps the
/// GPUs held.
impl AsFd for Allocation {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.alive.as_fd()
    }
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
