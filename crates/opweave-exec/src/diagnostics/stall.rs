//! Tells a launcher that this rank takes steps, and once it does not, whom it waits for.
//!
//! After a step, a byte is added to the file in `OPWEAVE_PROGRESS_FILE`. A rank that has long waited
//! asks those that it waits for. If one of them waits for nobody, it writes `RANK WORDS` to that
//! path with `.stall` after it. So of a chain of waits, only the last link speaks.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use opweave_meet::Meeting;

use super::{Registry, Watcher};
use crate::control::Message;

const TICK: Duration = Duration::from_millis(250);
/// The most time between two writes, which a shared disk takes from every rank.
const LONGEST_PERIOD: Duration = Duration::from_secs(60);
/// Leaving the job waits for the thread.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(1);

/// What a launcher with a `stall_timeout` has asked for.
#[derive(Clone)]
pub(crate) struct ProgressFile {
    pub(crate) path: PathBuf,
    pub(crate) limit: Duration,
}

impl ProgressFile {
    pub(crate) fn keep(
        self,
        meeting: Arc<Meeting>,
        registry: Arc<Registry>,
    ) -> io::Result<Watcher> {
        let period = (self.limit / 4).min(LONGEST_PERIOD);
        let note = self.path.with_added_extension("stall");
        let (mut position, mut moved, mut written) = (None, Instant::now(), None::<Instant>);
        let (mut is_news, mut has_noted) = (false, false);
        // A file that cannot be written is the launcher's to notice.
        Watcher::start("opweave-steps", TICK, move || {
            let now = Some(registry.position());
            if std::mem::replace(&mut position, now) != now {
                (moved, is_news) = (Instant::now(), true);
            }
            if is_news && std::mem::take(&mut has_noted) {
                let _ = fs::remove_file(&note);
                written = None;
            }
            if written.is_some_and(|it| it.elapsed() < period) {
                return true;
            }
            if std::mem::take(&mut is_news) {
                let file = File::options().append(true).create(true).open(&self.path);
                let _ = file.and_then(|mut file| file.write_all(b"."));
                written = Some(Instant::now());
            } else if moved.elapsed() >= self.limit / 2 {
                written = Some(Instant::now());
                if let Some(line) = blame(&meeting, &registry) {
                    has_noted = overwrite(&note, &line).is_ok();
                }
            }
            true
        })
    }
}

/// Emptied first, the file would say nothing for as long as a busy disk takes.
fn overwrite(note: &Path, line: &str) -> io::Result<()> {
    let mut options = File::options();
    let mut file = options
        .write(true)
        .create(true)
        .truncate(false)
        .open(note)?;
    file.write_all(line.as_bytes())?;
    file.set_len(line.len() as u64)
}

fn blame(meeting: &Meeting, registry: &Registry) -> Option<String> {
    let (me, ranks) = (meeting.rank(), registry.needed_ranks().ok()?);
    let responses = Message::GetDoing.ask(meeting, &ranks, RESPONSE_TIMEOUT);
    let (rank, doing) = ranks
        .iter()
        .zip(responses)
        .find_map(|(rank, it)| match it {
            Some(Message::Doing(doing)) => Some((rank, doing?)),
            _ => Some((
                rank,
                "does not respond: it is stopped, or its host is".to_owned(),
            )),
        })?;
    let doing = doing.replace(char::is_control, " ");
    let line = format!("{rank} rank {me} waits for rank {rank}, which {doing}\n");
    meeting.check().is_ok().then_some(line)
}
