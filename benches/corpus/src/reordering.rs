//! `zero_bubble.json` and `optimal_orders.json`: what reordering finds from a naive order.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use opweave_graph::{Graph, Task};
use opweave_schedule::{plan, reorder};
use serde::Deserialize;

use crate::cases;
use crate::report::Report;

#[derive(Deserialize)]
struct Profile {
    model: String,
    ranks: usize,
    microbatches: usize,
    cost: BTreeMap<char, f64>,
    memory: BTreeMap<char, f64>,
    latency: f64,
    #[serde(rename = "ZB-1p")]
    tight: Published,
    #[serde(rename = "ZB-2p")]
    loose: Published,
}

#[derive(Deserialize)]
struct Published {
    memory_limit: f64,
    makespan: f64,
}

/// The Zero Bubble paper's profiles, at both memory limits.
pub(crate) fn zero_bubble(dir: &Path) -> Result<Report> {
    let mut report = Report::new("within 1% of the paper");
    let mut gaps = Gaps::default();
    for profile in cases::read::<Profile>(dir, "zero_bubble.json")? {
        for (label, paper) in [("ZB-1p", &profile.tight), ("ZB-2p", &profile.loose)] {
            let name = format!(
                "{} {}x{} {label}",
                profile.model, profile.ranks, profile.microbatches
            );
            let graph = profile.naive_graph(paper.memory_limit)?;
            gaps.measure(&mut report, &name, &graph, paper.makespan, 1.0)?;
        }
    }
    Ok(report.summary(true, gaps.summary()))
}

impl Profile {
    /// Each microbatch goes all the way forward and back before the next begins.
    fn naive_graph(&self, memory_limit: f64) -> Result<Graph> {
        let mut graph = Graph::builder();
        for batch in 0..self.microbatches {
            let name = |stage: usize, kind: char| format!("{stage}{kind}{batch}");
            let task = |stage: usize, kind: char| {
                let amount = |of: &BTreeMap<char, f64>| of.get(&kind).copied().unwrap_or(f64::NAN);
                Task::new(name(stage, kind), format!("rank{stage}"))
                    .cost(amount(&self.cost))
                    .memory(amount(&self.memory))
            };
            for stage in 0..self.ranks {
                graph.task(
                    task(stage, 'F').inputs(stage.checked_sub(1).map(|stage| name(stage, 'F'))),
                );
            }
            for stage in (0..self.ranks).rev() {
                let gradient = (stage + 1 < self.ranks).then(|| name(stage + 1, 'I'));
                graph.task(task(stage, 'I').input(name(stage, 'F')).inputs(gradient));
                graph.task(task(stage, 'W').input(name(stage, 'I')));
            }
        }
        Ok(graph
            .latency(self.latency)
            .memory_limit(memory_limit)
            .build()?)
    }
}

#[derive(Deserialize)]
struct Solved {
    name: String,
    optimum: f64,
    listed_order: Option<f64>,
    graph: serde_json::Value,
}

/// Irregular graphs whose shortest makespan is proven.
pub(crate) fn optimal(dir: &Path) -> Result<Report> {
    let mut report = Report::new("within 2% of the optimum, 0.5% on average");
    let mut gaps = Gaps::default();
    for case in cases::read::<Solved>(dir, "optimal_orders.json")? {
        let graph = cases::graph(&case.name, &case.graph)?;
        if let Some(known) = case.listed_order {
            let listed = plan(&graph)?.makespan();
            if listed > known {
                report.case(
                    false,
                    format!("{}: as listed {listed}, known {known}", case.name),
                );
            }
        }
        gaps.measure(&mut report, &case.name, &graph, case.optimum, 2.0)?;
    }
    Ok(report.summary(gaps.mean() <= 0.5, gaps.summary()))
}

/// How far each case ends behind its known makespan, in percent.
#[derive(Default)]
pub(crate) struct Gaps {
    percents: Vec<f64>,
    /// For information only: the benchmark holds the target for time.
    most_seconds: f64,
}

impl Gaps {
    pub(crate) fn measure(
        &mut self,
        report: &mut Report,
        name: &str,
        graph: &Graph,
        known: f64,
        most_percent: f64,
    ) -> Result<()> {
        let began = Instant::now();
        let found = reorder(graph)?;
        let seconds = began.elapsed().as_secs_f64();
        let (makespan, bound) = (found.plan().makespan(), found.lower_bound());
        let percent = 100.0 * (makespan / known - 1.0);
        self.percents.push(percent);
        self.most_seconds = self.most_seconds.max(seconds);
        report.case(
            percent <= most_percent && bound <= known,
            format!("{name}: {makespan}, known {known} ({percent:+.3}%), lower bound {bound:.0}, {seconds:.2} s"),
        );
        Ok(())
    }

    fn mean(&self) -> f64 {
        self.percents.iter().sum::<f64>() / self.percents.len() as f64
    }

    pub(crate) fn summary(&self) -> String {
        let level = self
            .percents
            .iter()
            .filter(|&&percent| percent <= 0.0)
            .count();
        let worst = self
            .percents
            .iter()
            .copied()
            .fold(f64::NEG_INFINITY, f64::max);
        format!(
            "{level} tie or beat it; mean {:+.3}%, worst {worst:+.3}%; slowest {:.1} s",
            self.mean(),
            self.most_seconds
        )
    }
}
