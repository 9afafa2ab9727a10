//! Looks through the ways to cut a model, playing the schedule for each.
//!
//! A split is its *bounds*: the first block of each stage, and then the number of blocks. Where the
//! splits are few, all are played. Else dynamic programming evens out the stages, and local search
//! goes on from there, since the evenest split is often not the fastest.

use std::cmp::Ordering;
use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::Rank;
use super::layout::Costs;
use super::share::{Case, Share};

/// The most work of one search, in visits to a task or a block.
const WORK: usize = 60_000_000;

/// The work that each stage adds to judging a split.
const STAGE_WORK: usize = 30;

/// How many of the best splits are kept, for the planner to judge.
const KEPT: usize = 24;

/// The search ends after so many fresh starts in a row that find nothing better.
const PATIENCE: usize = 60;

/// The lower, the better.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) struct Score {
    /// How far the ranks are over their memory, in all.
    pub(super) excess: f64,
    pub(super) time: f64,
    /// Of splits that tie, the evenest is nearest to a better one.
    unevenness: f64,
}

struct Search<'a> {
    case: &'a Case<'a>,
    shares: HashMap<(usize, Vec<Range<usize>>), Share>,
    scores: HashMap<Vec<usize>, Score>,
    work: usize,
    /// Whether any split that fits will do.
    only_fit: bool,
}

/// The best splits found, the best first. If the first does not fit, none was found that does.
pub(super) fn best(case: &Case<'_>) -> Vec<(Score, Vec<usize>)> {
    let mut search = Search::new(case, false);
    search.run();
    let mut found = Vec::from_iter(
        search
            .scores
            .into_iter()
            .map(|(bounds, score)| (score, bounds)),
    );
    found.sort_by(|one, other| one.partial_cmp(other).unwrap_or(Ordering::Equal));
    found.truncate(KEPT);
    found
}

/// Whether a short search finds a split that fits. If so, [`best`] does too.
pub(super) fn fits(case: &Case<'_>) -> bool {
    let mut search = Search::new(case, true);
    search.run();
    search.scores.values().any(|score| score.excess == 0.0)
}

impl<'a> Search<'a> {
    fn new(case: &'a Case<'a>, only_fit: bool) -> Self {
        Self {
            case,
            shares: HashMap::new(),
            scores: HashMap::new(),
            work: 0,
            only_fit,
        }
    }

    fn budget(&self) -> usize {
        if self.only_fit { WORK / 32 } else { WORK }
    }

    fn is_spent(&self) -> bool {
        self.work > self.budget()
    }

    fn run(&mut self) {
        let (blocks, stages) = (self.case.model.blocks.len(), self.case.layout.rank_of.len());
        let even = self.evenest();
        let first = self.score(&even);
        // With one stage on each rank, the evenest split fits if any does.
        if stages == 1
            || (self.only_fit && first.excess == 0.0)
            || (stages == self.case.setup.ranks.len() && first.excess > 0.0)
        {
            return;
        }
        let splits = (1..stages).fold(1.0, |count, cut| count * (blocks - cut) as f64 / cut as f64);
        let each = self.case.layout.task_count() + STAGE_WORK * stages;
        if splits * each as f64 <= self.budget() as f64 / 2.0 {
            self.try_all(&mut vec![0], blocks, stages);
            if !self.is_spent() {
                return;
            }
            // Choosing what to recompute took more than was foreseen.
            self.work = 0;
        }
        let mut best = self.descend(even);
        let (mut stale, mut turn) = (0, 0_u64);
        while stale < PATIENCE && !self.is_spent() && !(self.only_fit && best.0.excess == 0.0) {
            let mut start = best.1.clone();
            for _ in 0..2 + stale % 4 {
                // Multiples of the golden ratio spread evenly, and are the same on every machine.
                turn = turn.wrapping_add(0x9e37_79b9_7f4a_7c15);
                let pick = |shift: u32| 1 + (turn >> shift & 0xffff) as usize % (stages - 1);
                let (one, other) = (pick(48), pick(24));
                let by = [1, -1, 2, -2][(turn >> 20 & 3) as usize];
                start = shifted(&start, one.min(other)..one.max(other) + 1, by).unwrap_or(start);
            }
            let found = self.descend(start);
            stale += 1;
            if found.0 < best.0 {
                (best, stale) = (found, 0);
            }
        }
    }

    fn try_all(&mut self, bounds: &mut Vec<usize>, blocks: usize, stages: usize) {
        let (left, start) = (stages - bounds.len(), bounds[bounds.len() - 1]);
        for end in if left == 0 { blocks } else { start + 1 }..=blocks - left {
            if self.is_spent() {
                return;
            }
            bounds.push(end);
            if left == 0 {
                self.score(bounds);
            } else {
                self.try_all(bounds, blocks, stages);
            }
            bounds.pop();
        }
    }

    /// Shifts runs of neighbouring cuts while that helps. Such a shift takes blocks from one stage
    /// and gives as many to another, however far away.
    fn descend(&mut self, bounds: Vec<usize>) -> (Score, Vec<usize>) {
        let stages = bounds.len() - 1;
        let mut best = (self.score(&bounds), bounds);
        let mut seen = HashSet::new();
        while seen.insert(best.1.clone()) {
            for length in 1..stages {
                for first in 1..=stages - length {
                    let steps: &[isize] = if length == 1 {
                        &[1, -1, 2, -2, 3, -3]
                    } else {
                        &[1, -1]
                    };
                    for &by in steps {
                        if self.is_spent() {
                            return best;
                        }
                        let Some(other) = shifted(&best.1, first..first + length, by) else {
                            continue;
                        };
                        let score = self.score(&other);
                        if score < best.0 {
                            best = (score, other);
                        }
                    }
                }
            }
        }
        best
    }

    fn score(&mut self, bounds: &[usize]) -> Score {
        let Case { model, layout, .. } = self.case;
        self.work += bounds.len();
        if let Some(&score) = self.scores.get(bounds) {
            return score;
        }
        let mut costs = vec![Costs::default(); layout.rank_of.len()];
        let mut score = Score {
            excess: 0.0,
            time: 0.0,
            unevenness: 0.0,
        };
        for (rank, stages) in layout.stages_of.iter().enumerate() {
            let key = (rank, self.case.blocks_of(rank, bounds));
            let share = self.shares.entry(key).or_insert_with(|| {
                let share = self.case.share_of(rank, bounds);
                self.work += 3 * share.work;
                share
            });
            for (&stage, &own) in stages.iter().zip(&share.costs) {
                costs[stage] = own;
            }
            score.excess += share.excess;
            score.unevenness += share.load() * share.load();
        }
        self.work += STAGE_WORK * costs.len();
        if score.excess == 0.0 && !self.only_fit {
            let cuts = bounds[1..costs.len()].iter();
            let crossings = cuts.map(|&cut| model.crossing(model.blocks[cut - 1].output_size));
            let time =
                layout.play(&costs, &Vec::from_iter(crossings)) + self.case.closing_time(bounds);
            // Rounded, so that sums which differ only in their order tie.
            score.time = f64::from_bits(time.to_bits().next_multiple_of(1 << 16));
            self.work += layout.task_count();
        }
        self.scores.insert(bounds.to_vec(), score);
        score
    }

    /// The split whose worst stage is best: least over its memory, and then least loaded. Each
    /// stage is taken alone, with an equal part of its rank's memory.
    fn evenest(&self) -> Vec<usize> {
        let Case {
            model,
            setup,
            layout,
            ..
        } = self.case;
        let (blocks, stages) = (model.blocks.len(), layout.rank_of.len());
        let none = (f64::INFINITY, f64::INFINITY);
        // For each number of blocks: the worst of the stages so far, if they hold just those.
        let mut worst = vec![none; blocks + 1];
        worst[0] = (0.0, 0.0);
        let mut starts = vec![vec![0; blocks + 1]; stages];
        for (stage, &rank) in layout.rank_of.iter().enumerate() {
            let chunk = layout.chunk_of(stage);
            let chunks = layout.stages_of[rank].len();
            let own = |live: &Vec<f64>| vec![live[chunk], live[chunks + chunk]];
            let mut live = Vec::from_iter(layout.live[rank].iter().map(own));
            live.sort_by(|one, other| other.partial_cmp(one).unwrap_or(Ordering::Equal));
            live.dedup_by(|less, more| less[1] <= more[1]);
            let most_halfway = live.iter().map(|live| live[1]).fold(0.0, f64::max);
            let Rank { speed, memory } = setup.ranks[rank];
            let part = Rank::new(speed, memory / chunks as f64);
            let mut next = vec![none; blocks + 1];
            let left = stages - 1 - stage;
            for end in if left == 0 { blocks } else { stage + 1 }..=blocks - left {
                for start in (stage..end).rev() {
                    if worst[start] >= next[end] {
                        continue;
                    }
                    let share =
                        self.case
                            .share(part, std::slice::from_ref(&(start..end)), &live, 1);
                    let own = (share.excess, share.load());
                    if own >= next[end] {
                        // A longer stage has all of this but what its first block adds and, if it
                        // has a block to recompute, what is put off to a W.
                        let first = &model.blocks[start];
                        let added = first.start_memory * live[0][0].max(model.joined.into());
                        let put_off = share.memory[1].max(0.0) * most_halfway;
                        let least = (own.0 - added - put_off).max(0.0);
                        if (least, own.1 - first.start_time / speed) >= next[end] {
                            break;
                        }
                        continue;
                    }
                    next[end] = if own > worst[start] {
                        own
                    } else {
                        worst[start]
                    };
                    starts[stage][end] = start;
                }
            }
            worst = next;
        }
        let mut bounds = vec![blocks; stages + 1];
        for stage in (0..stages).rev() {
            bounds[stage] = starts[stage][bounds[stage + 1]];
        }
        bounds
    }
}

/// `bounds` with some of them moved, unless that leaves a stage empty.
fn shifted(bounds: &[usize], cuts: Range<usize>, by: isize) -> Option<Vec<usize>> {
    let mut bounds = bounds.to_vec();
    for cut in &mut bounds[cuts] {
        *cut = cut.checked_add_signed(by)?;
    }
    bounds
        .is_sorted_by(|one, next| one < next)
        .then_some(bounds)
}

#[test]
fn a_single_stage_is_the_answer_even_with_no_work_left() {
    use super::{Block, Measurement, Setup};

    let model = Measurement::new([Block::new("only", 1.0, 2.0)]);
    let setup = Setup::new(crate::Named::GPipe, [Rank::default()], 1);
    let case = Case::new(&model, &setup).unwrap();
    let mut search = Search::new(&case, false);
    search.work = WORK;
    search.run();
    assert_eq!(Vec::from_iter(search.scores.into_keys()), [[0, 1]]);
}
