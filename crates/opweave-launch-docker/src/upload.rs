//! Putting files into a container that has not started. They travel through the engine, so this works
//! whichever machine that is on, and whatever the image holds.

use std::io;

use bollard::query_parameters::UploadToContainerOptions;
use futures::stream;
use opweave_backend::{CONTAINER_CODE, Code, Error, Launch, Result, size};
use tokio::fs::File;
use tokio::io::AsyncReadExt;

use crate::engine::{self, Engine};

const CHUNK_BYTES: u64 = 1 << 20;

/// Makes a folder in the root that anybody may write to.
pub(crate) async fn open_folder(engine: &Engine, container: &str, name: &str) -> Result<()> {
    let archive = bollard::body_full(empty_folder(name).map_err(Error::other)?.into());
    let upload = (engine.api).upload_to_container(container, Some(to("/")), archive);
    engine::call(&format!("set up {container}"), upload)
        .await
        .map_err(|fault| engine::refused(format_args!("set up {container}"), &fault))
}

/// Gives the container its copy of the job's code. The engine unpacks it.
pub(crate) async fn code(
    engine: &Engine,
    container: &str,
    code: &Code,
    launch: &Launch,
) -> Result<()> {
    open_folder(engine, container, CONTAINER_CODE.trim_start_matches('/')).await?;
    let unreadable = |cause| Error::cannot(format_args!("read {}", code.path.display()), cause);
    let (file, total) = (
        File::open(&code.path).await.map_err(unreadable)?,
        code.archive.bytes,
    );
    let next = move |(mut file, sent, launch): (File, u64, Launch)| async move {
        launch.check_cancelled().map_err(io::Error::other)?;
        if sent > 0 && sent < total {
            launch.progress(format_args!(
                "copying the code: {} of {}",
                size(sent),
                size(total)
            ));
        }
        let mut chunk = Vec::new();
        let count = (&mut file)
            .take(CHUNK_BYTES)
            .read_to_end(&mut chunk)
            .await?;
        Ok((count > 0).then(|| (chunk.into(), (file, sent + count as u64, launch))))
    };
    let archive = bollard::body_try_stream(stream::try_unfold((file, 0, launch.clone()), next));
    let upload = (engine.api).upload_to_container(container, Some(to(CONTAINER_CODE)), archive);
    let what = format!("copy the code to {container}");
    engine::call(&what, upload)
        .await
        .map_err(|fault| engine::refused(&what, &fault))
}

fn to(folder: &str) -> UploadToContainerOptions {
    UploadToContainerOptions {
        path: folder.to_owned(),
        ..Default::default()
    }
}

fn empty_folder(name: &str) -> io::Result<Vec<u8>> {
    let mut header = tar::Header::new_ustar();
    header.set_entry_type(tar::EntryType::Directory);
    header.set_mode(0o1777);
    header.set_size(0);
    let mut archive = tar::Builder::new(Vec::new());
    archive.append_data(&mut header, name, io::empty())?;
    archive.into_inner()
}
