//! The result file. It lives inside the container and travels through the engine, so that it works
//! whichever machine the engine is on, and whichever user the image runs as.

use std::io::Read;

use bollard::query_parameters::DownloadFromContainerOptions;
use futures::StreamExt;
use opweave_backend::Result;

use crate::engine::{self, Engine};
use crate::upload;

const FOLDER: &str = ".opweave";
pub(crate) const PATH: &str = "/.opweave/result";

/// How much of the archive is read. A result is one short line.
const MAX_BYTES: usize = 16 << 10;

/// Gives a container that has not started the folder, which anybody may write to.
pub(crate) async fn prepare(engine: &Engine, container: &str) -> Result<()> {
    upload::open_folder(engine, container, FOLDER).await
}

/// The start of what a container left in the file. Empty if the engine says that it has none.
pub(crate) async fn read(engine: &Engine, container: &str) -> Result<Vec<u8>> {
    let path = PATH.to_owned();
    let options = DownloadFromContainerOptions { path };
    let mut parts = engine.api.download_from_container(container, Some(options));
    let mut archive = Vec::new();
    while archive.len() < MAX_BYTES {
        match parts.next().await {
            Some(Ok(part)) => archive.extend_from_slice(&part),
            None => break,
            Some(Err(fault)) if engine::status(&fault).is_some() => return Ok(Vec::new()),
            Some(Err(fault)) => return Err(engine::failed("read a result file", &fault)),
        }
    }
    let mut result = Vec::new();
    if let Ok(mut entries) = tar::Archive::new(archive.as_slice()).entries()
        && let Some(Ok(mut file)) = entries.next()
    {
        // An archive that was cut short still gives the start.
        let _ = file.read_to_end(&mut result);
    }
    Ok(result)
}
