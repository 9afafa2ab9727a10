//! `opweave run --join`: local workers that are part of an outer job.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, io};

use opweave::job::{JobId, JobSpec};
use opweave::launch::{Launchers, LocalLauncher, UserSignals};

use super::interrupt::Interrupts;
use super::run::follow;
use crate::failure::{Failure, Result};
use crate::output;

/// When the outer job stops this replica, it is also the one to say when time is up.
const OUTER_GRACE: Duration = Duration::from_secs(24 * 60 * 60);

pub(super) async fn run(launchers: Launchers, mut job: JobSpec, dry_run: bool) -> Result {
    (job.on, job.queue, job.retries) = (Some("local".to_owned()), None, None);
    job.requeue = None;
    job.after.clear();
    let grace = job.grace.unwrap_or(OUTER_GRACE);
    let launchers = launchers.register(LocalLauncher::joining()?);
    let scratch = Scratch::new()?;
    let launchers = launchers.state_dir(&scratch.0);
    if dry_run {
        return output::exact(launchers.dry_run(job).await? + "\n");
    }
    let (mut interrupts, mut signals) = (Interrupts::new()?, UserSignals::new()?);
    let job = launchers.launch_until(job, interrupts.next()).await?;
    let status = follow(&job, &mut interrupts, &mut signals, Some(grace)).await?;
    let code = status.process_exit_code().unwrap_or(1);
    match status.message {
        _ if code == 0 => Ok(()),
        None => Err(Failure::silent(code)),
        Some(message) => {
            if let Some(file) = env::var_os(opweave::launch::backend::RESULT_FILE_VAR) {
                // It only adds words to the exit code.
                let _ = fs::write(file, format!("{code} in the joined job, {message}"));
            }
            Err(Failure::new(code, message))
        }
    }
}

/// A private folder in place of the user's job records, since the outer job has the record.
struct Scratch(PathBuf);

impl Scratch {
    fn new() -> Result<Self> {
        let name = JobId::generate("local", None, "opweave-join")?;
        let make = |parent: PathBuf| -> io::Result<Self> {
            let path = parent.join(name.slug());
            DirBuilder::new()
                .mode(0o700)
                .create(&path)
                .map(|()| Self(path))
        };
        // A container's root may be read-only, or have no /tmp.
        make(env::temp_dir())
            .or_else(|cause| make("/dev/shm".into()).map_err(|_| cause))
            .map_err(|cause| {
                let folder = env::temp_dir();
                Failure::no(format_args!(
                    "cannot create a folder in {}: {cause}",
                    folder.display()
                ))
                .with_hint("set TMPDIR")
            })
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
