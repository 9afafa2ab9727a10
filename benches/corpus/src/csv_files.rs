//! `torch_csv/`: schedule files that PyTorch wrote or tests with.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use opweave_pipeline::csv::{self, Form};
use opweave_schedule::{ErrorKind, Op, Plan, plan};
use opweave_text::Source;

use crate::report::Report;

pub(crate) fn check(dir: &Path) -> Result<Report> {
    let mut report = Report::new("read, planned, and the same after export");
    let (mut hanging, mut old) = (0, 0);
    for path in files(&dir.join("torch_csv"))? {
        let name = path.file_name().unwrap_or_default().display();
        let source = Source::read(&path)?;
        // PyTorch itself refuses the dialect in which `BW` was a full backward.
        if source.text().contains("BW") {
            old += 1;
            let outcome = csv::read(&source).map(drop);
            let found = outcome
                .as_ref()
                .map_or_else(ToString::to_string, |()| format!("{name}: read"));
            report.case(outcome.is_err() && found.contains("BW"), found);
            continue;
        }
        match one_file(&source) {
            Ok((makespan, None)) => report.case(true, format!("{name}: {makespan}")),
            Ok((makespan, Some(hang))) => {
                hanging += 1;
                report.case(
                    true,
                    format!("{name}: {makespan}; with its own transfers, {hang}"),
                );
            }
            Err(error) => report.case(false, format!("{name}: {error:#}")),
        }
    }
    Ok(report.summary(
        true,
        format!("{hanging} hang as written if sends block; {old} refused as an older dialect"),
    ))
}

fn files(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in
        fs::read_dir(folder).with_context(|| format!("cannot list {}", folder.display()))?
    {
        let path = entry?.path();
        if path.is_dir() {
            found.extend(files(&path)?);
        } else if path.extension().is_some_and(|ending| ending == "csv") {
            found.push(path);
        }
    }
    found.sort();
    Ok(found)
}

/// Returns our makespan, and the story if the file's own transfers hang. PyTorch's sends return
/// at once, so a sound file may hang where they block; it may have no other fault.
fn one_file(source: &Source) -> Result<(f64, Option<opweave_schedule::Error>)> {
    let contents = csv::read(source)?;
    let ours = plan(&contents.graph)?;
    for form in [Form::ComputeOnly, Form::ComputeComms] {
        let again = csv::read(&Source::from_bytes("export.csv", csv::write(&ours, form)?)?)?;
        let again = again
            .schedule
            .map_or_else(|| plan(&again.graph), opweave_schedule::check)?;
        ensure!(
            named_ops(&again) == named_ops(&ours),
            "the {form:?} export reads back as another plan"
        );
    }
    match contents.schedule.map(opweave_schedule::check) {
        Some(Ok(theirs)) => ensure!(
            ours.makespan() <= theirs.makespan(),
            "its own transfers end at {}",
            theirs.makespan()
        ),
        Some(Err(error)) if matches!(error.kind(), ErrorKind::Hang | ErrorKind::Mismatch) => {
            return Ok((ours.makespan(), Some(error)));
        }
        Some(Err(error)) => return Err(error.into()),
        None => {}
    }
    Ok((ours.makespan(), None))
}

fn named_ops(plan: &Plan) -> Vec<Vec<(&str, Option<usize>)>> {
    let named = |op: &Op| {
        (
            plan.graph().task(op.task()).name(),
            op.peer().map(|peer| peer.index()),
        )
    };
    plan.graph()
        .actors()
        .map(|actor| plan.ops(actor).iter().map(named).collect())
        .collect()
}
