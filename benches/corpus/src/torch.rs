//! `torch_schedules.json`: PyTorch's compute orders, with their makespans and peak memory.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result};
use opweave_graph::{Graph, Task, Transport};
use opweave_pipeline::Pipeline;
use opweave_schedule::{Plan, plan};
use serde::Deserialize;

use crate::cases;
use crate::report::Report;

#[derive(Deserialize)]
struct Case {
    schedule: String,
    ranks: usize,
    microbatches: usize,
    chunks: usize,
    host_makespan: f64,
    best_known_nccl_makespan: f64,
    peak_live_chunks: usize,
    actions: Vec<Vec<String>>,
}

/// PyTorch's own orders, with our placement of the transfers.
pub(crate) fn orders(dir: &Path) -> Result<Report> {
    let mut report = Report::new("best known makespan over nccl");
    let (mut better, mut free) = (0, 0);
    for case in cases::read::<Case>(dir, "torch_schedules.json")? {
        let host = plan(&case.graph(Transport::Host)?)?.makespan();
        let nccl = plan(&case.graph(Transport::Nccl)?)?.makespan();
        let best = case.best_known_nccl_makespan;
        better += usize::from(nccl < best);
        free += usize::from(nccl == host);
        report.case(
            nccl <= best && host == case.host_makespan,
            format!(
                "{}: nccl {nccl}, best known {best}; host {host}, known {}",
                case.name(),
                case.host_makespan
            ),
        );
    }
    Ok(report.summary(
        true,
        format!("{better} beat it; in {free}, blocking costs no time"),
    ))
}

/// Our generators, at the same sizes.
pub(crate) fn generators(dir: &Path) -> Result<Report> {
    let mut report = Report::new("PyTorch's makespan and peak live chunks");
    let (mut faster, mut smaller) = (0, 0);
    for case in cases::read::<Case>(dir, "torch_schedules.json")? {
        let pipeline = Pipeline::new(case.schedule.parse()?, case.ranks, case.microbatches)
            .chunks(case.chunks);
        let host = plan(&pipeline.graph()?)?;
        let nccl = plan(&pipeline.transport(Transport::Nccl).graph()?)?.makespan();
        let (peak, host) = (peak_live_chunks(&host), host.makespan());
        faster += usize::from(host < case.host_makespan || nccl < case.best_known_nccl_makespan);
        smaller += usize::from(peak < case.peak_live_chunks);
        report.case(
            host <= case.host_makespan
                && nccl <= case.best_known_nccl_makespan
                && peak <= case.peak_live_chunks,
            format!(
                "{}: host {host}, nccl {nccl}, peak {peak}; PyTorch {}, {}, {}",
                case.name(),
                case.host_makespan,
                case.best_known_nccl_makespan,
                case.peak_live_chunks
            ),
        );
    }
    Ok(report.summary(true, format!("{faster} are faster, {smaller} hold less")))
}

/// A chunk is live from its F until its B or W. Counted by name, so as not to trust the generator's `memory`.
fn peak_live_chunks(plan: &Plan) -> usize {
    let graph = plan.graph();
    let peak = |actor| {
        let (mut live, mut peak) = (0_usize, 0);
        for name in graph
            .tasks_of(actor)
            .iter()
            .map(|&task| graph.task(task).name())
        {
            live = (live + usize::from(name.contains('F')))
                .saturating_sub(name.contains(['B', 'W']).into());
            peak = peak.max(live);
        }
        peak
    };
    graph.actors().map(peak).max().unwrap_or(0)
}

impl Case {
    fn name(&self) -> String {
        format!("{} {}x{}", self.schedule, self.ranks, self.microbatches)
    }

    fn graph(&self, transport: Transport) -> Result<Graph> {
        let all: HashSet<_> = self.actions.iter().flatten().collect();
        let last_stage = self.ranks * self.chunks - 1;
        let mut graph = Graph::builder();
        for (rank, actions) in self.actions.iter().enumerate() {
            for action in actions {
                let at = action
                    .find(char::is_alphabetic)
                    .with_context(|| format!("`{action}` has no kind"))?;
                let (stage, rest) = action.split_at(at);
                let (stage, (kind, batch)) = (stage.parse::<usize>()?, rest.split_at(1));
                let mut inputs = Vec::new();
                match kind {
                    "F" => {
                        inputs.extend(stage.checked_sub(1).map(|stage| format!("{stage}F{batch}")))
                    }
                    "W" => inputs.push(format!("{stage}I{batch}")),
                    _ => {
                        inputs.push(format!("{stage}F{batch}"));
                        let gradients =
                            ["B", "I"].map(|kind| format!("{}{kind}{batch}", stage + 1));
                        inputs.extend(
                            gradients
                                .into_iter()
                                .filter(|name| stage < last_stage && all.contains(name)),
                        );
                    }
                }
                let cost = if kind == "B" { 2.0 } else { 1.0 };
                graph.task(
                    Task::new(action, format!("rank{rank}"))
                        .inputs(inputs)
                        .cost(cost),
                );
            }
        }
        Ok(graph.transport(transport).build()?)
    }
}
