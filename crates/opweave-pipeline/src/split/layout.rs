//! What a schedule fixes whatever the cuts are: each stage's rank, and what waits for what.

use std::collections::HashMap;

use opweave_graph::Transport;
use opweave_schedule::{Op, Operations};

use super::Setup;
use crate::{Action, Error, Pass};

/// A schedule in a form that is quick to play with other costs.
pub(super) struct Layout {
    pub(super) rank_of: Vec<usize>,
    /// Each rank's stages, in the model's order.
    pub(super) stages_of: Vec<Vec<usize>>,
    /// For each rank, at each moment that could be its peak: the microbatches that are live in
    /// each of its stages, and then those of each that are between their I and their W.
    pub(super) live: Vec<Vec<Vec<f64>>>,
    /// Every task, after those that it waits for.
    tasks: Vec<Task>,
    blocks: bool,
}

struct Task {
    stage: u32,
    pass: Pass,
    rank: u32,
    /// The task of another rank that it waits for, and the cut between them.
    remote: Option<(u32, u32)>,
}

/// What a stage's F, B, I and W cost, in the order of [`Pass`].
pub(super) type Costs = [f64; 4];

impl Layout {
    pub(super) fn new(setup: &Setup) -> Result<Self, Error> {
        let graph = setup.pipeline()?.transport(Transport::Host).graph()?;
        let operations = Operations::in_bind_order(&graph);
        let order = (operations.order()).map_err(|_| Error::new("the schedule has a cycle"))?;
        let (ranks, stages) = (setup.ranks.len(), setup.stages());
        let mut layout = Self {
            rank_of: vec![0; stages],
            stages_of: vec![Vec::new(); ranks],
            live: Vec::new(),
            tasks: Vec::with_capacity(graph.task_count()),
            blocks: setup.transport != Transport::Host,
        };
        let mut places = HashMap::new();
        for node in order {
            let Op::Compute { task } = operations.nodes()[node].op else {
                continue;
            };
            let task = graph.task(task);
            let Some(Action { stage, pass, .. }) = Action::parse(task.name()) else {
                continue;
            };
            let remote = task
                .inputs()
                .iter()
                .find(|&&input| graph.task(input).actor() != task.actor());
            let cut = |_| if pass == Pass::Forward { stage - 1 } else { stage } as u32;
            places.insert(task.id(), layout.tasks.len() as u32);
            layout.rank_of[stage] = task.actor().index();
            layout.tasks.push(Task {
                stage: stage as u32,
                pass,
                rank: task.actor().index() as u32,
                remote: remote.map(|input| (places[input], cut(input))),
            });
        }
        for (stage, &rank) in layout.rank_of.iter().enumerate() {
            layout.stages_of[rank].push(stage);
        }
        layout.live = layout.peaks();
        Ok(layout)
    }

    fn peaks(&self) -> Vec<Vec<Vec<f64>>> {
        let mut live = vec![0.0; self.rank_of.len()];
        let mut halfway = live.clone();
        let mut peaks = vec![Vec::<Vec<f64>>::new(); self.stages_of.len()];
        let covers = |one: &[f64], other: &[f64]| one.iter().zip(other).all(|(a, b)| a >= b);
        for task in &self.tasks {
            let (stage, rank) = (task.stage as usize, task.rank as usize);
            match task.pass {
                Pass::Forward => live[stage] += 1.0,
                Pass::Backward => live[stage] -= 1.0,
                Pass::Input => halfway[stage] += 1.0,
                Pass::Weight => {
                    (live[stage], halfway[stage]) = (live[stage] - 1.0, halfway[stage] - 1.0)
                }
            }
            let own = self.stages_of[rank].iter();
            let now = own.clone().map(|&stage| live[stage]);
            let now = Vec::from_iter(now.chain(own.map(|&stage| halfway[stage])));
            if !peaks[rank].iter().any(|peak| covers(peak, &now)) {
                peaks[rank].retain(|peak| !covers(&now, peak));
                peaks[rank].push(now);
            }
        }
        peaks
    }

    /// The place of `stage` among its rank's.
    pub(super) fn chunk_of(&self, stage: usize) -> usize {
        self.stages_of[self.rank_of[stage]].partition_point(|&other| other < stage)
    }

    pub(super) fn task_count(&self) -> usize {
        self.tasks.len()
    }

    /// The makespan. `crossings` has the time of a transfer over each cut.
    ///
    /// It is exact for `host` transfers. For `nccl` it is an estimate, in which a transfer takes
    /// the time of both its ends, but neither waits for the other to be free.
    pub(super) fn play(&self, costs: &[Costs], crossings: &[f64]) -> f64 {
        let (mut costs, mut lags) = (costs.to_vec(), crossings.to_vec());
        let mut reads = vec![0.0; crossings.len()];
        for cut in (0..crossings.len()).filter(|&cut| self.rank_of[cut] != self.rank_of[cut + 1]) {
            if self.blocks {
                // The sender's time is part of its task, so the value is there when that ends.
                costs[cut][Pass::Forward as usize] += crossings[cut];
                costs[cut + 1][Pass::Backward as usize] += crossings[cut];
                costs[cut + 1][Pass::Input as usize] += crossings[cut];
                (lags[cut], reads[cut]) = (0.0, crossings[cut]);
            }
        }
        let mut clocks = vec![0.0_f64; self.stages_of.len()];
        let mut ends: Vec<f64> = Vec::with_capacity(self.tasks.len());
        for task in &self.tasks {
            let clock = &mut clocks[task.rank as usize];
            if let Some((sender, cut)) = task.remote {
                let arrives = ends[sender as usize] + lags[cut as usize];
                *clock = (*clock + reads[cut as usize]).max(arrives);
            }
            *clock += costs[task.stage as usize][task.pass as usize];
            ends.push(*clock);
        }
        clocks.into_iter().fold(0.0, f64::max)
    }
}
