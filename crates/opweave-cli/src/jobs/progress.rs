//! The line on stderr that says why a job is not running yet.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use opweave::job::State;
use opweave::launch::{JobHandle, Notice};

use super::text::printable_lines;
use crate::output;

const REDRAW_INTERVAL: Duration = Duration::from_millis(120);

/// Where each message takes a line of its own, a launch's running commentary is thinned to this.
const COMMENTARY_INTERVAL: Duration = Duration::from_secs(5);

/// Redrawn in place on a terminal. Elsewhere, each new message is a line.
#[derive(Clone, Default)]
pub(super) struct ProgressLine(Arc<Mutex<Shown>>);

#[derive(Default)]
struct Shown {
    spinner: Option<ProgressBar>,
    text: String,
    commented: Option<Instant>,
    /// Whether the job's output has stopped in the middle of a line, which redrawing would wipe out.
    is_mid_line: bool,
}

impl ProgressLine {
    pub(super) fn listener(&self) -> impl Fn(Notice) + Send + Sync + 'static {
        let line = self.clone();
        move |notice| match notice {
            Notice::Progress(text) => line.comment(text),
            Notice::Warning(text) => line.warn(text),
            _ => {}
        }
    }

    /// Keeps the line in step with the job, and never returns.
    pub(super) async fn track<T>(&self, job: &JobHandle) -> T {
        let mut changes = job.changes();
        while let Some(Ok(status)) = changes.next().await {
            match (status.state, status.message) {
                // Why it is being stopped comes next, as its outcome or in a warning.
                (_, Some(why)) if why.starts_with("stopping") => self.clear(),
                (state @ (State::Queued | State::Starting), Some(why)) => {
                    self.show(format!("{state}: {why}"))
                }
                (State::Queued, None) => self.show("queued".to_owned()),
                _ => self.clear(),
            }
        }
        std::future::pending().await
    }

    pub(super) fn warn(&self, text: impl Display) {
        self.note(printable_lines(&format!("warning: {text}")));
    }

    /// Writes a message above the line.
    pub(super) fn note(&self, text: impl Display) {
        match &self.shown().spinner {
            Some(spinner) => spinner.suspend(|| output::note(text)),
            None => output::note(text),
        }
    }

    /// For a job's output, which may begin while the line is still there.
    pub(super) fn above<W: Write + IsTerminal>(&self, out: W) -> impl Write + use<W> {
        Above {
            is_terminal: out.is_terminal(),
            line: self.clone(),
            out,
        }
    }

    pub(super) fn clear(&self) {
        let mut shown = self.shown();
        shown.spinner.take().inspect(ProgressBar::finish_and_clear);
        (shown.text, shown.commented) = (String::new(), None);
    }

    fn comment(&self, text: String) {
        let mut shown = self.shown();
        if shown.spinner.is_some()
            || shown
                .commented
                .is_none_or(|last| last.elapsed() >= COMMENTARY_INTERVAL)
        {
            shown.commented = Some(Instant::now());
            drop(shown);
            self.show(text);
        }
    }

    fn show(&self, text: String) {
        let mut shown = self.shown();
        let text = printable_lines(&text);
        if shown.spinner.is_none() && !shown.is_mid_line && io::stderr().is_terminal() {
            let style = ProgressStyle::with_template("{spinner} {elapsed} {msg}");
            let spinner = ProgressBar::new_spinner()
                .with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
            spinner.enable_steady_tick(REDRAW_INTERVAL);
            // On a dumb terminal it draws nothing.
            shown.spinner = Some(spinner).filter(|spinner| !spinner.is_hidden());
        }
        match &shown.spinner {
            Some(spinner) => spinner.set_message(text.clone()),
            None if shown.text != text => output::note(&text),
            None => {}
        }
        shown.text = text;
    }

    fn shown(&self) -> MutexGuard<'_, Shown> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Above<W> {
    line: ProgressLine,
    out: W,
    is_terminal: bool,
}

impl<W: Write> Write for Above<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !self.is_terminal {
            return self.out.write(bytes);
        }
        let mut shown = self.line.shown();
        shown.is_mid_line = !bytes.ends_with(b"\n");
        if shown.is_mid_line {
            shown.spinner.take().inspect(ProgressBar::finish_and_clear);
        }
        let spinner = shown.spinner.clone();
        drop(shown);
        match spinner {
            Some(spinner) => spinner.suspend(|| self.out.write(bytes)),
            None => self.out.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
