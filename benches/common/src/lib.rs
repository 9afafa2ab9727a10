//! What the benchmarks share: the programs that `cargo xtask bench` prepares, and the report.

#![allow(clippy::print_stdout)]

use std::env;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// The release build of the `opweave` binary.
pub fn opweave() -> Result<PathBuf> {
    prepared("OPWEAVE_BENCH_BIN")
}

/// The Python interpreter that has PyTorch, TorchX and Ray. Their commands lie beside it.
pub fn python() -> Result<PathBuf> {
    prepared("OPWEAVE_BENCH_PYTHON")
}

/// That interpreter, cut off from the network. Ray asks cloud metadata addresses about its host,
/// so it is only ever run this way.
pub fn offline_python() -> Result<Command> {
    let mut command = Command::new(prepared("OPWEAVE_BENCH_OFFLINE")?);
    command.arg(python()?);
    Ok(command)
}

fn prepared(variable: &str) -> Result<PathBuf> {
    let path = env::var_os(variable);
    let path = path.with_context(|| format!("{variable} is not set: run `cargo xtask bench`"))?;
    Ok(path.into())
}

/// Runs `command` to its end and returns its stdout.
pub fn stdout_of(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot start {command:?}"))?;
    ensure!(output.status.success(), "{command:?}: {}", output.status);
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// The median of `runs` measurements.
pub fn median(runs: usize, mut measure: impl FnMut() -> Result<f64>) -> Result<f64> {
    let mut values = (0..runs).map(|_| measure()).collect::<Result<Vec<_>>>()?;
    values.sort_by(f64::total_cmp);
    values.get(runs / 2).copied().context("no runs")
}

/// What a figure has to reach.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// The peer takes at least this many times as long.
    TimesFaster(f64),
    /// Ours is at most this many times the reference.
    Within(f64),
    /// The figure is there for scale.
    None,
}

/// A Markdown table on stdout, each row printed as soon as it is measured.
#[derive(Debug)]
pub struct Report(());

impl Report {
    /// Prints the heading.
    pub fn new(title: &str) -> Self {
        println!("\n### {title}\n");
        println!("| Measure | opweave | Beside | Result | Target |");
        println!("| --- | --- | --- | --- | --- |");
        Self(())
    }

    /// Our figure beside a named peer's, in one `unit` where less is better.
    pub fn beside(&self, measure: &str, unit: &str, ours: f64, peer: (&str, f64), target: Target) {
        let (name, theirs) = peer;
        let faster = format!("{} times faster", short(theirs / ours));
        let within = format!("{:.2} times", ours / theirs);
        let (result, target) = match target {
            Target::TimesFaster(n) => (faster, verdict(&format!("{n} times"), theirs / ours >= n)),
            Target::Within(n) => (within, verdict(&format!("within {n}"), ours / theirs <= n)),
            Target::None => (within, String::new()),
        };
        let (ours, theirs) = (short(ours), short(theirs));
        println!("| {measure} | {ours} {unit} | {name}: {theirs} {unit} | {result} | {target} |");
    }

    /// Our figure against a fixed limit.
    pub fn under(&self, measure: &str, unit: &str, ours: f64, limit: f64) {
        let target = verdict(&format!("under {limit} {unit}"), ours < limit);
        println!("| {measure} | {} {unit} | | | {target} |", short(ours));
    }
}

fn verdict(target: &str, met: bool) -> String {
    format!("{target}: {}", if met { "met" } else { "NOT MET" })
}

/// About three significant digits.
fn short(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|&&step| value < step).count();
    format!("{value:.decimals$}")
}
