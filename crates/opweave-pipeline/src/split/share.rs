//! One rank's share of a model: what it costs, what it holds, and which blocks it recomputes.

use std::collections::BTreeSet;
use std::ops::Range;

use super::layout::{Costs, Layout};
use super::{Measurement, Rank, Setup};
use crate::Error;

/// How many sets of blocks to recompute are looked at for one rank: all, for up to ten blocks.
const THOROUGH: usize = 2048;

/// Sums in another order round differently, so a limit with fractions is kept by this share of it.
const ROUNDING: f64 = 1e-12;

/// A model and a setup that have been checked.
pub(super) struct Case<'a> {
    pub(super) model: &'a Measurement,
    pub(super) setup: &'a Setup,
    pub(super) layout: Layout,
    /// The numbers of each tie's blocks.
    ties: Vec<Vec<usize>>,
}

/// A rank's stages, with the blocks to recompute chosen.
pub(super) struct Share {
    pub(super) costs: Vec<Costs>,
    /// What each stage holds for one microbatch, and then what each adds from an I until its W.
    pub(super) memory: Vec<f64>,
    /// What the rank needs besides: its fixed memory, and room for any one pass.
    pub(super) base: f64,
    /// What it holds while the optimizer updates the weights.
    pub(super) updating: f64,
    /// What it holds when microbatches run as one.
    pub(super) joined: f64,
    pub(super) recomputed: Vec<usize>,
    /// How far it is over the rank's memory, at best. 0 if it fits.
    pub(super) excess: f64,
    /// The work of finding it, in visits to a block.
    pub(super) work: usize,
}

impl Share {
    /// The rank's time for one microbatch.
    pub(super) fn load(&self) -> f64 {
        self.costs
            .iter()
            .map(|[forward, backward, ..]| forward + backward)
            .sum()
    }
}

impl<'a> Case<'a> {
    pub(super) fn new(model: &'a Measurement, setup: &'a Setup) -> Result<Self, Error> {
        let ties = model.check().map_err(Error)?;
        setup.check(model.blocks.len())?;
        Ok(Self {
            model,
            setup,
            layout: Layout::new(setup)?,
            ties,
        })
    }

    /// The share of `rank`, whose stage `s` has the blocks from `bounds[s]` up to `bounds[s + 1]`.
    pub(super) fn share_of(&self, rank: usize, bounds: &[usize]) -> Share {
        let live = &self.layout.live[rank];
        self.share(
            self.setup.ranks[rank],
            &self.blocks_of(rank, bounds),
            live,
            THOROUGH,
        )
    }

    pub(super) fn blocks_of(&self, rank: usize, bounds: &[usize]) -> Vec<Range<usize>> {
        let stages = self.layout.stages_of[rank].iter();
        stages
            .map(|&stage| bounds[stage]..bounds[stage + 1])
            .collect()
    }

    /// Recomputes what adds the least time, of the sets that fit among the first `tries`.
    pub(super) fn share(
        &self,
        rank: Rank,
        stages: &[Range<usize>],
        live: &[Vec<f64>],
        tries: usize,
    ) -> Share {
        let blocks = &self.model.blocks;
        let state = |size| self.model.state(size, self.setup.copies);
        let own = || {
            (stages.iter().enumerate())
                .flat_map(|(at, range)| range.clone().map(move |block| (at, block)))
        };
        let is_own = |block: &usize| stages.iter().any(|range| range.contains(block));
        let ties = self.model.tied.iter().zip(&self.ties);
        let tied = ties.filter(|(_, members)| members.iter().any(is_own));
        let mut fixed: f64 = (tied.clone())
            .map(|(tie, _)| tie.fixed_memory + state(tie.gradient_size))
            .sum();
        fixed +=
            self.model.batch_memory * self.setup.microbatches as f64 * self.setup.copies as f64;
        let (mut memory, mut working) = (vec![0.0; 2 * stages.len()], 0.0_f64);
        for (stage, range) in stages.iter().enumerate() {
            memory[stage] = blocks[range.start].start_memory;
        }
        for (stage, block) in own() {
            fixed += blocks[block].fixed_memory + state(blocks[block].gradient_size);
            // The first stage has no input to give a gradient, so its I does nothing.
            if stages[stage].start > 0 {
                memory[stages.len() + stage] += blocks[block].weight_memory;
            }
            memory[stage] += blocks[block].memory;
            working = working.max(blocks[block].working_memory);
        }
        let trained = own().map(|(_, block)| blocks[block].gradient_size);
        let trained: f64 = trained.chain(tied.map(|(tie, _)| tie.gradient_size)).sum();
        let update = (trained * self.model.optimizer_working / self.setup.copies as f64).ceil();
        let is_whole = memory
            .iter()
            .chain([&fixed, &working])
            .all(|amount| amount.fract() == 0.0);
        let room = rank.memory * if is_whole { 1.0 } else { 1.0 - ROUNDING } - fixed;
        let put_off = |live: &Vec<f64>| {
            (stages.len()..memory.len())
                .map(|at| live[at] * memory[at])
                .sum()
        };
        let mut search = Recomputing {
            live,
            put_off: live.iter().map(put_off).fold(0.0, f64::max),
            joined: f64::from(self.model.joined),
            room,
            options: Vec::new(),
            memory,
            chosen: Vec::new(),
            best: None,
            tries,
            work: 0,
        };
        if search.excess(&search.memory, working) > 0.0 && self.setup.recompute {
            search.options = own()
                .filter_map(|(stage, block)| self.option(stage, block, live))
                .collect();
            search
                .options
                .sort_by(|one, other| one.price.total_cmp(&other.price));
        }
        let (chosen, excess) = search.run(working);

        let mut memory = search.memory.clone();
        for option in &chosen {
            memory[option.stage] -= option.saving;
            working = working.max(option.working);
        }
        for option in chosen.iter().filter(|one| stages[one.stage].start > 0) {
            memory[stages.len() + option.stage] = -memory[option.stage];
        }
        let mut recomputed = Vec::from_iter(chosen.iter().map(|option| option.block));
        recomputed.sort_unstable();
        let costs = stages.iter().map(|range| {
            self.costs(range.clone(), &recomputed)
                .map(|time| time / rank.speed)
        });
        for held in &mut memory[..stages.len()] {
            *held = held.max(0.0);
        }
        Share {
            costs: costs.collect(),
            updating: fixed + update,
            joined: fixed + search.as_one(&memory, working),
            memory,
            base: fixed + working,
            recomputed,
            excess: excess.max(update - room),
            work: search.work + own().count(),
        }
    }

    fn costs(&self, stage: Range<usize>, recomputed: &[usize]) -> Costs {
        let blocks = &self.model.blocks;
        let [mut forward, mut backward, mut input, mut weight] = Costs::default();
        for block in &blocks[stage.clone()] {
            let own = block.weight_backward.unwrap_or(block.backward / 2.0);
            forward += block.forward;
            backward += block.backward;
            input += block.input_backward.unwrap_or(block.backward - own);
            weight += own;
        }
        let again = || recomputed.iter().filter(|block| stage.contains(block));
        backward = again().fold(backward, |sum, &block| sum + blocks[block].forward);
        if stage.start == 0 {
            (input, weight) = (0.0, backward);
        } else if again().next().is_some() {
            // What is recomputed is not kept for a W, so the whole backward pass comes at once.
            (input, weight) = (backward, 0.0);
        }
        [
            forward + blocks[stage.start].start_time,
            backward,
            input,
            weight,
        ]
    }

    fn option(&self, stage: usize, number: usize, live: &[Vec<f64>]) -> Option<Recompute> {
        let block = &self.model.blocks[number];
        // Only the input is kept. The first block's is the batch, which is held anyway.
        let input = number
            .checked_sub(1)
            .map_or(0.0, |before| self.model.blocks[before].output_size);
        let saving = block.memory - block.recomputed_memory.unwrap_or(input);
        let joined = f64::from(self.model.joined.max(1));
        let most_live = live.iter().map(|live| live[stage]).fold(joined, f64::max);
        (block.recomputable && saving > 0.0).then(|| Recompute {
            block: number,
            stage,
            time: block.forward,
            saving,
            working: block.working_memory + saving,
            price: block.forward / (saving * most_live),
        })
    }

    /// The time besides the passes, most of it for adding up gradients after the last one.
    pub(super) fn closing_time(&self, bounds: &[usize]) -> f64 {
        let (model, copies) = (self.model, self.setup.copies);
        let rank = |&block: &usize| {
            self.layout.rank_of[bounds.partition_point(|&start| start <= block) - 1]
        };
        // In a ring, each of `members` sends and receives so much.
        let adding_up = |size: f64, members: usize| match members > 1 && size > 0.0 {
            true => model.crossing(2.0 * size * (members - 1) as f64 / members as f64),
            false => 0.0,
        };
        let tied = model.tied.iter().zip(&self.ties).map(|(tie, members)| {
            let ranks = BTreeSet::from_iter(members.iter().map(rank));
            adding_up(tie.gradient_size, ranks.len() * copies)
        });
        // Later stages end earlier, and add up theirs meanwhile.
        let first = model.blocks[..bounds[1]].iter();
        let own = adding_up(first.map(|block| block.gradient_size).sum(), copies);
        own + tied.sum::<f64>()
    }
}

/// A block that could be recomputed.
#[derive(Clone, Copy)]
struct Recompute {
    block: usize,
    stage: usize,
    time: f64,
    /// What each live microbatch then holds less, and what its backward pass needs while it runs.
    saving: f64,
    working: f64,
    /// Time for each byte saved.
    price: f64,
}

/// Branch and bound over the sets of blocks. The first set that it reaches is the greedy one.
struct Recomputing<'a> {
    live: &'a [Vec<f64>],
    joined: f64,
    /// The most that is held only between I and W passes.
    put_off: f64,
    room: f64,
    /// The cheapest first.
    options: Vec<Recompute>,
    /// What each stage holds with nothing recomputed.
    memory: Vec<f64>,
    chosen: Vec<Recompute>,
    best: Option<(f64, Vec<Recompute>)>,
    tries: usize,
    work: usize,
}

impl Recomputing<'_> {
    fn excess(&self, memory: &[f64], working: f64) -> f64 {
        let stages = memory.len() / 2;
        // A stage that recomputes puts nothing off to its W.
        let counts = |at: usize| at < stages || memory[at - stages] == self.memory[at - stages];
        let held = |live: &Vec<f64>| {
            let places = (0..memory.len()).filter(|&at| counts(at));
            places.map(|at| live[at] * memory[at]).sum()
        };
        let in_step = self.live.iter().map(held).fold(0.0, f64::max) + working;
        in_step.max(self.as_one(memory, working)) - self.room
    }

    /// What the joined microbatches take. They run alone, and their backward pass is whole.
    fn as_one(&self, memory: &[f64], working: f64) -> f64 {
        self.joined * (memory[..memory.len() / 2].iter().sum::<f64>() + working)
    }

    /// The blocks to recompute, and the excess that is left.
    fn run(&mut self, working: f64) -> (Vec<Recompute>, f64) {
        // For any bound on working memory, the least is held by recomputing all that keeps it.
        let mut options = self.options.clone();
        options.sort_by(|one, other| one.working.total_cmp(&other.working));
        let mut least = self.memory.clone();
        let (mut count, mut excess) = (0, self.excess(&least, working));
        for (place, option) in options.iter().enumerate() {
            least[option.stage] -= option.saving;
            let left = self.excess(&least, working.max(option.working));
            if left < excess {
                (count, excess) = (place + 1, left);
            }
        }
        options.truncate(count);
        self.work += 8 * self.options.len();
        if excess > 0.0 || options.is_empty() {
            return (options, excess.max(0.0));
        }
        self.best = Some((options.iter().map(|option| option.time).sum(), options));
        self.tries += self.options.len();
        self.branch(0, 0.0, working, &mut self.memory.clone(), &mut least);
        (self.best.take().unwrap_or_default().1, 0.0)
    }

    /// `memory` is what the stages hold with those chosen, and `least` with all from `next` on too.
    fn branch(
        &mut self,
        next: usize,
        time: f64,
        working: f64,
        memory: &mut [f64],
        least: &mut [f64],
    ) {
        if self.tries == 0 {
            return;
        }
        (self.tries, self.work) = (self.tries - 1, self.work + 1 + self.live.len());
        let excess = self.excess(memory, working);
        let price = self.options.get(next).map_or(0.0, |option| option.price);
        // No block that is left saves a byte for less than `price`, but for what is put off.
        let to_save = (excess - self.put_off).max(0.0);
        if self
            .best
            .as_ref()
            .is_some_and(|best| time + to_save * price >= best.0)
        {
            return;
        }
        if excess <= 0.0 {
            self.best = Some((time, self.chosen.clone()));
            return;
        }
        let Some(&option) = self
            .options
            .get(next)
            .filter(|_| self.excess(least, working) <= 0.0)
        else {
            return;
        };
        let before = (memory[option.stage], least[option.stage]);
        memory[option.stage] -= option.saving;
        self.chosen.push(option);
        self.branch(
            next + 1,
            time + option.time,
            working.max(option.working),
            memory,
            least,
        );
        self.chosen.pop();
        memory[option.stage] = before.0;

        // Of blocks that are alike, only how many are taken matters.
        let numbers = |one: &Recompute| (one.stage, one.time, one.saving, one.working);
        let alike = self.options[next..]
            .iter()
            .take_while(|other| numbers(other) == numbers(&option))
            .count();
        least[option.stage] += option.saving * alike as f64;
        self.branch(next + alike, time, working, memory, least);
        least[option.stage] = before.1;
    }
}
