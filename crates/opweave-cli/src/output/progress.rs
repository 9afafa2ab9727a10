//! The line on stderr that says why a job is not running yet.
//!
//! On a terminal it is redrawn in place. Elsewhere, each new message is a line.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use opweave::job::State;
use opweave::launch::{JobHandle, Notice};
use parking_lot::Mutex;

const REDRAW_INTERVAL: Duration = Duration::from_millis(120);

/// Where each message takes a line of its own, a launch's running commentary is thinned to this.
const COMMENTARY_INTERVAL: Duration = Duration::from_secs(5);

/// A process has one stderr, and the log writes to it from anywhere.
static SHOWN: Mutex<Shown> = Mutex::new(Shown {
    spinner: None,
    text: String::new(),
    commented: None,
    is_mid_line: false,
});

struct Shown {
    spinner: Option<ProgressBar>,
    text: String,
    commented: Option<Instant>,
    /// Whether the job's output has stopped in the middle of a line, which redrawing would wipe out.
    is_mid_line: bool,
}

pub(crate) fn on_notice(notice: Notice) {
    match notice {
        Notice::Progress(text) => comment(&text),
        Notice::Warning(text) | Notice::Advice(text) => super::warn(text),
        Notice::Code(files) => super::note(files),
        _ => {}
    }
}

/// Keeps the line in step with the job, and never returns.
pub(crate) async fn track<T>(job: &JobHandle) -> T {
    let mut changes = job.changes();
    while let Some(Ok(status)) = changes.next().await {
        match (status.state, status.message) {
            // Why it is being stopped comes next, as its outcome or in a warning.
            _ if job.is_stopping() => clear(),
            (state @ (State::Queued | State::Starting), Some(why)) => {
                show(&format!("{state}: {why}"))
            }
            (State::Queued, None) => show("queued"),
            (State::Running, _) if !SHOWN.lock().text.is_empty() => {
                clear();
                super::note("running");
            }
            _ => clear(),
        }
    }
    std::future::pending().await
}

/// Shows `counts`, and on a terminal also the table that `rows` gives.
pub(crate) fn table(counts: &str, rows: impl FnOnce() -> String) {
    let is_drawn = SHOWN.lock().spinner.is_some();
    match is_drawn {
        true => show(format!("{counts}\n{}", rows()).trim_end()),
        false => comment(counts),
    }
}

pub(crate) fn clear() {
    let mut shown = SHOWN.lock();
    shown.spinner.take().inspect(ProgressBar::finish_and_clear);
    (shown.text, shown.commented) = (String::new(), None);
}

/// For a job's output, which may begin while the line is still there.
pub(crate) fn above<W: Write + IsTerminal>(out: W) -> impl Write {
    let is_terminal = out.is_terminal();
    Above { out, is_terminal }
}

/// Takes the line away while `write` runs.
pub(super) fn suspend<T>(write: impl FnOnce() -> T) -> T {
    let spinner = SHOWN.lock().spinner.clone();
    match spinner {
        Some(spinner) => spinner.suspend(write),
        None => write(),
    }
}

fn comment(text: &str) {
    let mut shown = SHOWN.lock();
    let is_due = |last: Instant| last.elapsed() >= COMMENTARY_INTERVAL;
    if shown.spinner.is_some() || shown.commented.is_none_or(is_due) {
        shown.commented = Some(Instant::now());
        drop(shown);
        show(text);
    }
}

fn show(text: &str) {
    let mut shown = SHOWN.lock();
    if shown.spinner.is_none() && !shown.is_mid_line && io::stderr().is_terminal() {
        let style = ProgressStyle::with_template("{spinner} {elapsed} {msg}");
        let spinner = ProgressBar::new_spinner()
            .with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
        spinner.enable_steady_tick(REDRAW_INTERVAL);
        // On a dumb terminal it draws nothing.
        shown.spinner = Some(spinner).filter(|spinner| !spinner.is_hidden());
    }
    let is_new = std::mem::replace(&mut shown.text, text.to_owned()) != text;
    if let Some(spinner) = &shown.spinner {
        spinner.set_message(super::printable(text));
    } else if is_new {
        drop(shown);
        super::note(text);
    }
}

struct Above<W> {
    out: W,
    is_terminal: bool,
}

impl<W: Write> Write for Above<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !self.is_terminal {
            return self.out.write(bytes);
        }
        let mut shown = SHOWN.lock();
        shown.is_mid_line = !bytes.ends_with(b"\n");
        if shown.is_mid_line {
            shown.spinner.take().inspect(ProgressBar::finish_and_clear);
        }
        drop(shown);
        suspend(|| self.out.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
