//! The files that a plan can be written to.

use std::cell::LazyCell;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use opweave::pipeline::csv;
use opweave::schedule::{self, Operations, Plan};
use opweave::timeline::Timeline;

use crate::failure::{Failure, Result};
use crate::output;

/// The width of the timeline when stdout is no terminal.
const PIPED_COLUMNS: usize = 100;

#[derive(clap::Args)]
pub(super) struct Exports {
    /// Also draw the timeline as a picture
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Also write a trace that Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Also write the reads, computes and writes for Graphviz, with a deadlock's cycle in red
    #[arg(long, value_name = "FILE")]
    dot: Option<PathBuf>,
    /// Also write the plan as PyTorch's schedule CSV
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// Which of PyTorch's two forms --csv writes
    #[arg(
        long,
        value_name = "FORM",
        default_value = "compute_only",
        requires = "csv"
    )]
    csv_format: CsvFormat,
}

#[derive(Clone, Copy, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
enum CsvFormat {
    #[value(alias = "compute-only")]
    ComputeOnly,
    #[value(alias = "compute-comms")]
    ComputeComms,
}

impl Exports {
    /// Whether one of the files goes to stdout, which must then hold nothing else.
    pub(super) fn take_stdout(&self, json: bool) -> Result<bool> {
        let files = [&self.svg, &self.trace, &self.dot, &self.csv]
            .into_iter()
            .flatten();
        let on_stdout = files.filter(|path| is_stdout(path)).count();
        if on_stdout + usize::from(json) > 1 {
            return Err(Failure::usage(
                "only one of --json, --svg, --trace, --dot and --csv can go to stdout",
            ));
        }
        Ok(on_stdout > 0)
    }

    pub(super) fn write(&self, plan: &Plan, timeline: impl FnOnce() -> Timeline) -> Result {
        // The only one that can be refused goes first, so that a refusal leaves no file behind.
        if let Some(path) = &self.csv {
            let form = match self.csv_format {
                CsvFormat::ComputeOnly => csv::Form::ComputeOnly,
                CsvFormat::ComputeComms => csv::Form::ComputeComms,
            };
            save(path, &csv::write(plan, form).map_err(Failure::usage)?)?;
        }
        let timeline = LazyCell::new(timeline);
        if let Some(path) = &self.svg {
            save(path, &timeline.to_svg())?;
        }
        if let Some(path) = &self.trace {
            save(path, &timeline.to_trace())?;
        }
        self.write_dot(|| Operations::of_schedule(plan.schedule()))
    }

    /// The one file that needs no plan, so it can show why there is none.
    pub(super) fn write_dot(
        &self,
        operations: impl FnOnce() -> std::result::Result<Operations, schedule::Error>,
    ) -> Result {
        match &self.dot {
            Some(path) => save(path, &operations()?.to_dot()),
            None => Ok(()),
        }
    }
}

fn is_stdout(path: &Path) -> bool {
    path == Path::new("-")
}

fn save(path: &Path, text: &str) -> Result {
    if is_stdout(path) {
        return output::exact(text);
    }
    fs::write(path, text)
        .map_err(|error| Failure::usage(format_args!("cannot write {}: {error}", path.display())))
}

pub(super) fn columns() -> usize {
    let set = env::var("COLUMNS")
        .ok()
        .and_then(|columns| columns.parse().ok());
    let terminal = || {
        rustix::termios::tcgetwinsize(io::stdout())
            .ok()
            .map(|size| size.ws_col.into())
    };
    set.or_else(terminal)
        .filter(|&columns| columns > 0)
        .unwrap_or(PIPED_COLUMNS)
}
