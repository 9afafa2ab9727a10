//! The ledger's file. The format only gains optional keys; any other change is a new version.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Error;

const VERSION: u64 = 1;
const NAME: &str = "ledger.json";

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    version: u64,
    entries: T,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) token: u64,
    pub(crate) owner: String,
    pub(crate) gpus: Vec<String>,
    pub(crate) hold: Hold,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Hold {
    /// Until this long after the epoch.
    Reserved(Duration),
    Allocated,
    Pinned,
}

pub(crate) fn read(folder: &Path) -> Result<Vec<Entry>, Error> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u64,
    }
    let bytes = match fs::read(folder.join(NAME)) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        bytes => bytes.map_err(|cause| Error::io(folder, cause, None))?,
    };
    // A power cut can leave the file blank, and ends every job too.
    if bytes.iter().all(|&byte| byte == 0) {
        return Ok(Vec::new());
    }
    let refuse = |why: String, hint| Error::io(folder, io::Error::other(why), Some(hint));
    let damaged = |why: serde_json::Error| {
        let hint = "delete it while no job holds a GPU";
        refuse(format!("{NAME} is damaged: {why}"), hint)
    };
    let Versioned { version } = serde_json::from_slice(&bytes).map_err(damaged)?;
    if version > VERSION {
        let why = format!("version {version} is newer than this opweave reads");
        return Err(refuse(why, "upgrade opweave"));
    }
    let stored: Stored<Vec<Entry>> = serde_json::from_slice(&bytes).map_err(damaged)?;
    Ok(stored.entries)
}

/// Only the lock's holder writes, so the draft has one name, and a killed writer's is used again.
pub(crate) fn write(folder: &Path, entries: &[Entry]) -> io::Result<()> {
    let (draft, version) = (folder.join("ledger.draft"), VERSION);
    fs::write(&draft, serde_json::to_vec(&Stored { version, entries })?)?;
    fs::rename(draft, folder.join(NAME))
}
