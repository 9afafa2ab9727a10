//! `graphs.json`: small graphs with the best makespan known, and some that cannot run.

use std::path::Path;

use anyhow::Result;
use opweave_schedule::{ErrorKind, plan};
use serde::Deserialize;

use crate::cases;
use crate::report::Report;

#[derive(Deserialize)]
struct Case {
    name: String,
    runnable: bool,
    best_known_makespan: Option<f64>,
    graph: serde_json::Value,
}

pub(crate) fn check(dir: &Path) -> Result<Report> {
    let mut report = Report::new("best known makespan, or refused with a cycle");
    let (mut planned, mut refused) = (0, 0);
    for case in cases::read::<Case>(dir, "graphs.json")? {
        let name = &case.name;
        match plan(&cases::graph(name, &case.graph)?) {
            Ok(plan) => {
                planned += 1;
                let (makespan, best) = (
                    plan.makespan(),
                    case.best_known_makespan.unwrap_or(f64::NAN),
                );
                report.case(
                    case.runnable && makespan <= best,
                    format!("{name}: {makespan}, best known {best}"),
                );
            }
            Err(error) => {
                refused += 1;
                report.case(
                    !case.runnable && error.kind() == ErrorKind::Cycle,
                    format!("{name}: {error}"),
                );
            }
        }
    }
    Ok(report.summary(true, format!("{planned} planned, {refused} refused")))
}
