//! Checks the planner against a folder of cases with known answers.
//!
//! `opweave-corpus DIR [--verbose] [SET]...` prints one row for each set of cases, then each case
//! that misses its target, and fails if there is one. `--verbose` prints every case.

#![allow(clippy::print_stdout, clippy::print_stderr)]

mod cases;
mod csv_files;
mod graphs;
mod low_memory;
mod reordering;
mod report;
mod splits;
mod torch;

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};

use report::Report;

type Check = fn(&Path) -> Result<Report>;

const SETS: &[(&str, Check)] = &[
    ("graphs", graphs::check),
    ("torch-orders", torch::orders),
    ("generators", torch::generators),
    ("torch-csv", csv_files::check),
    ("zero-bubble", reordering::zero_bubble),
    ("optimal", reordering::optimal),
    ("low-memory", low_memory::check),
    ("splits", splits::check),
];

fn main() -> ExitCode {
    match run() {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(2)
        }
    }
}

fn run() -> Result<bool> {
    let (flags, words): (Vec<_>, Vec<_>) = std::env::args()
        .skip(1)
        .partition(|word| word == "--verbose");
    let (dir, wanted) = words
        .split_first()
        .context("usage: opweave-corpus DIR [--verbose] [SET]...")?;
    if let Some(unknown) = wanted
        .iter()
        .find(|word| SETS.iter().all(|(name, _)| name != word))
    {
        let names: Vec<_> = SETS.iter().map(|(name, _)| *name).collect();
        bail!(
            "there is no set `{unknown}`; the sets are {}",
            names.join(", ")
        );
    }
    let mut all_met = true;
    Report::print_header();
    for (name, check) in SETS {
        if wanted.is_empty() || wanted.iter().any(|word| word == name) {
            let report = check(Path::new(dir)).with_context(|| format!("set `{name}`"))?;
            report.print(name, !flags.is_empty());
            all_met &= report.is_met();
        }
    }
    Ok(all_met)
}
