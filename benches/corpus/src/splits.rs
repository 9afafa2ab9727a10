//! Generated models: the chosen split beside planning every split.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use opweave_graph::Transport;
use opweave_pipeline::Named;
use opweave_pipeline::split::{Block, Measurement, Rank, Setup, choose, evaluate};

use crate::report::Report;

const SMALL_CASES: usize = 120;

/// These cases need no file.
pub(crate) fn check(_: &Path) -> Result<Report> {
    let mut report = Report::new("within 1% of planning every split");
    let mut draws = Draws(1);
    let (mut worst, mut recomputing, mut refused) = (0.0_f64, 0, 0);
    for case in 0..SMALL_CASES {
        let schedule = Named::ALL[case % Named::ALL.len()];
        let ranks = if schedule.fixed_chunks() == Some(1) {
            3
        } else {
            2
        };
        let (model, setup) = draws.case(schedule, 8, ranks, 4, case / Named::ALL.len());
        let sets =
            (0..1_u32 << 7).filter(|set| set.count_ones() as usize + 1 == ranks * setup.chunks);
        let all = sets.filter_map(|set| {
            let cuts = Vec::from_iter((1..8).filter(|cut| set >> (cut - 1) & 1 == 1));
            Some(evaluate(&model, &setup, &cuts).ok()?.step_time)
        });
        let (best, chosen) = (all.reduce(f64::min), choose(&model, &setup).ok());
        let stages = chosen.iter().flat_map(|split| &split.stages);
        recomputing += usize::from(stages.clone().any(|part| !part.recomputed.is_empty()));
        refused += usize::from(chosen.is_none());
        let time = chosen.map(|split| split.step_time);
        let percent = time
            .zip(best)
            .map_or(0.0, |(time, best)| 100.0 * (time / best - 1.0));
        worst = worst.max(percent);
        let found = format!(
            "{case}, {schedule} over {}: {time:?}, best {best:?}",
            setup.transport
        );
        report.case(percent <= 1.0 && time.is_some() == best.is_some(), found);
    }

    // The time is for information only.
    let mut slowest = 0.0_f64;
    for (kind, schedule) in [Named::OneForwardOneBackward, Named::ZeroBubbleV]
        .repeat(2)
        .into_iter()
        .enumerate()
    {
        let (model, setup) = draws.case(schedule, 128, 16, 64, [0, 1, 3, 2][kind]);
        let began = Instant::now();
        let chosen = choose(&model, &setup)?.step_time;
        let seconds = began.elapsed().as_secs_f64();
        slowest = slowest.max(seconds);
        let even = Vec::from_iter((0..128).step_by(8 / setup.chunks).skip(1));
        let even = evaluate(&model, &setup, &even)
            .ok()
            .map(|split| split.step_time);
        let found = format!(
            "128 blocks, {schedule} over {}: {chosen}, even {even:?}, {seconds:.2} s",
            setup.transport
        );
        report.case(even.is_none_or(|even| chosen <= even), found);
    }
    let summary = format!(
        "worst {worst:+.3}%; {recomputing} recompute, {refused} cannot fit; 128 blocks on 16 ranks in {slowest:.1} s"
    );
    Ok(report.summary(true, summary))
}

/// A linear congruential generator, so that the cases never change.
struct Draws(u64);

impl Draws {
    fn between(&mut self, low: f64, high: f64) -> f64 {
        self.0 = self
            .0
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        low + (high - low) * (self.0 >> 40) as f64 / f64::from(1 << 24)
    }

    /// An odd `kind` is over `nccl`, and every other pair of kinds is short of memory.
    fn case(
        &mut self,
        schedule: Named,
        blocks: usize,
        ranks: usize,
        microbatches: usize,
        kind: usize,
    ) -> (Measurement, Setup) {
        let mut model = Measurement::new((0..blocks).map(|number| {
            let forward = self.between(0.002, 0.02);
            let mut block = Block::new(
                number.to_string(),
                forward,
                forward * self.between(1.5, 2.5),
            );
            block.memory = self.between(1e8, 4e8).round();
            block.fixed_memory = self.between(1e8, 1e9).round();
            block.working_memory = self.between(0.0, 1e8).round();
            block.output_size = self.between(4e6, 4e7).round();
            block
        }));
        (model.latency, model.bandwidth) = (1e-4, Some(1e10));
        let memory = if kind / 2 % 2 == 1 {
            1.2e9 * (blocks / ranks) as f64
        } else {
            f64::INFINITY
        };
        let ranks = (0..ranks).map(|_| {
            Rank::new(
                self.between(0.8, 1.25),
                (memory * self.between(0.9, 1.3)).round(),
            )
        });
        let mut setup = Setup::new(schedule, ranks, microbatches);
        setup.transport = [Transport::Host, Transport::Nccl][kind % 2];
        (model, setup)
    }
}
