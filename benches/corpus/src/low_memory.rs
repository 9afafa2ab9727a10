//! `low_memory.json`: V-Half and V-Min, by name and by reordering a naive order.

use std::path::Path;

use anyhow::Result;
use opweave_graph::{Graph, Task};
use opweave_pipeline::Pipeline;
use opweave_schedule::plan;
use serde::Deserialize;

use crate::cases;
use crate::reordering::Gaps;
use crate::report::Report;

#[derive(Deserialize)]
struct Case {
    schedule: String,
    ranks: usize,
    microbatches: usize,
    peak_live_chunks: f64,
    makespan: f64,
}

pub(crate) fn check(dir: &Path) -> Result<Report> {
    let mut report = Report::new("named and reordered: no longer, in the same memory");
    let mut gaps = Gaps::default();
    for case in cases::read::<Case>(dir, "low_memory.json")? {
        let name = format!("{} {}x{}", case.schedule, case.ranks, case.microbatches);
        let named = Pipeline::new(case.schedule.parse()?, case.ranks, case.microbatches);
        let makespan = plan(&named.memory_limit(case.peak_live_chunks).graph()?)?.makespan();
        let found = format!("{name} by name: {makespan}, known {}", case.makespan);
        report.case(makespan <= case.makespan, found);
        gaps.measure(&mut report, &name, &case.naive_graph()?, case.makespan, 0.0)?;
    }
    Ok(report.summary(true, gaps.summary()))
}

impl Case {
    /// Each microbatch goes all the way forward and back before the next begins.
    fn naive_graph(&self) -> Result<Graph> {
        let stages = 2 * self.ranks;
        let mut graph = Graph::builder();
        for batch in 0..self.microbatches {
            let name = |stage: usize, kind: char| format!("{stage}{kind}{batch}");
            let task = |stage: usize, kind| {
                Task::new(
                    name(stage, kind),
                    format!("rank{}", stage.min(stages - 1 - stage)),
                )
            };
            for stage in 0..stages {
                let before = stage.checked_sub(1).map(|stage| name(stage, 'F'));
                graph.task(task(stage, 'F').inputs(before).memory(1.0));
            }
            for stage in (0..stages).rev() {
                let gradient = (stage + 1 < stages).then(|| name(stage + 1, 'I'));
                graph.task(task(stage, 'I').input(name(stage, 'F')).inputs(gradient));
                graph.task(task(stage, 'W').input(name(stage, 'I')).memory(-1.0));
            }
        }
        Ok(graph.memory_limit(self.peak_live_chunks).build()?)
    }
}
