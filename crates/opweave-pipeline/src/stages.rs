//! What every action reads, costs and holds.

use std::collections::HashSet;

use crate::{Action, Pass};

/// What one stage's passes cost, and what they hold for one microbatch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stage {
    forward: f64,
    input: Option<f64>,
    weight: Option<f64>,
    backward: Option<f64>,
    memory: f64,
    weight_memory: Option<f64>,
    pub(crate) reduce: f64,
    pub(crate) output_size: f64,
}

impl Default for Stage {
    /// F, I, W and R cost 1, and a microbatch holds 1 from its F until its B or W.
    fn default() -> Self {
        Self {
            forward: 1.0,
            input: None,
            weight: None,
            backward: None,
            memory: 1.0,
            weight_memory: None,
            reduce: 1.0,
            output_size: 0.0,
        }
    }
}

impl Stage {
    /// Sets the cost of a pass. B costs I and W together, so those that are not set follow from
    /// those that are. If only B is set, I and W are half of it each.
    #[must_use]
    pub fn cost(mut self, pass: Pass, cost: f64) -> Self {
        match pass {
            Pass::Forward => self.forward = cost,
            Pass::Backward => self.backward = Some(cost),
            Pass::Input => self.input = Some(cost),
            Pass::Weight => self.weight = Some(cost),
        }
        self
    }

    /// Sets the cost of R, which adds up the gradients of the stage's copies.
    #[must_use]
    pub fn reduce_cost(mut self, cost: f64) -> Self {
        self.reduce = cost;
        self
    }

    /// Sets the memory that a forward pass leaves held.
    #[must_use]
    pub fn memory(mut self, memory: f64) -> Self {
        self.memory = memory;
        self
    }

    /// Sets the memory that is still held between I and W. Unless it is set, that is all of it.
    #[must_use]
    pub fn weight_memory(mut self, memory: f64) -> Self {
        self.weight_memory = Some(memory);
        self
    }

    /// Sets the size of what the stage gives the next one, and so of the gradient that comes back.
    #[must_use]
    pub fn output_size(mut self, size: f64) -> Self {
        self.output_size = size;
        self
    }

    /// The costs of I and W.
    fn halves(self) -> (f64, f64) {
        match (self.input, self.weight, self.backward) {
            (None, None, Some(whole)) => (whole / 2.0, whole / 2.0),
            (Some(input), None, Some(whole)) => (input, whole - input),
            (None, Some(weight), Some(whole)) => (whole - weight, weight),
            (input, weight, _) => (input.unwrap_or(1.0), weight.unwrap_or(1.0)),
        }
    }

    /// Whether I or W would be left with a negative share of B.
    pub(crate) fn half_exceeds_whole(self) -> bool {
        match (self.input, self.weight, self.backward) {
            (Some(half), None, Some(whole)) | (None, Some(half), Some(whole)) => half > whole,
            _ => false,
        }
    }

    /// One of so many equal parts. What crosses a cut is as large wherever the cut is.
    pub(crate) fn share(self, parts: usize) -> Self {
        let part = |amount: f64| amount / parts as f64;
        let (input, weight) = self.halves();
        let follows = |own: Option<f64>, half| own.or(self.backward.is_none().then_some(half));
        Self {
            forward: part(self.forward),
            input: follows(self.input, input).map(part),
            weight: follows(self.weight, weight).map(part),
            backward: self.backward.map(part),
            memory: part(self.memory),
            weight_memory: self.weight_memory.map(part),
            reduce: part(self.reduce),
            ..self
        }
    }

    pub(crate) fn cost_and_memory(self, pass: Pass) -> (f64, f64) {
        let (input, weight) = self.halves();
        let kept = self.weight_memory.unwrap_or(self.memory);
        match pass {
            Pass::Forward => (self.forward, self.memory),
            Pass::Backward => (self.backward.unwrap_or(input + weight), -self.memory),
            Pass::Input => (input, kept - self.memory),
            Pass::Weight => (weight, -kept),
        }
    }

    /// The graph checks costs, but a task may free memory, so it cannot check this.
    pub(crate) fn holds_negative_memory(self) -> bool {
        self.memory < 0.0 || self.weight_memory.is_some_and(|kept| kept < 0.0)
    }
}

/// How the actions of a pipeline feed each other.
pub(crate) struct Flow {
    stages: usize,
    /// The I actions: wherever there is none, the gradient comes from a B.
    halves: HashSet<Action>,
}

impl Flow {
    pub(crate) fn new(rows: &[Vec<Action>]) -> Self {
        let actions = rows.iter().flatten().copied();
        Self {
            stages: actions
                .clone()
                .map(|action| action.stage + 1)
                .max()
                .unwrap_or(0),
            halves: actions
                .filter(|action| action.pass == Pass::Input)
                .collect(),
        }
    }

    /// The action that gives the gradient of the input of `action`'s stage and microbatch.
    pub(crate) fn gradient(&self, action: Action) -> Action {
        let half = action.with_pass(Pass::Input);
        if self.halves.contains(&half) {
            half
        } else {
            action.with_pass(Pass::Backward)
        }
    }

    /// What `action` takes from a neighbouring stage.
    pub(crate) fn received(&self, action: Action) -> Option<Action> {
        match action.pass {
            Pass::Forward => action
                .stage
                .checked_sub(1)
                .map(|before| action.on_stage(before)),
            Pass::Backward | Pass::Input if action.stage + 1 < self.stages => {
                Some(self.gradient(action.on_stage(action.stage + 1)))
            }
            _ => None,
        }
    }

    /// Its own stage's earlier pass, then what it receives.
    pub(crate) fn inputs(&self, action: Action) -> impl Iterator<Item = Action> + use<> {
        let own = match action.pass {
            Pass::Forward => None,
            Pass::Backward | Pass::Input => Some(action.with_pass(Pass::Forward)),
            Pass::Weight => Some(action.with_pass(Pass::Input)),
        };
        own.into_iter().chain(self.received(action))
    }
}

pub(crate) fn actor(rank: usize) -> String {
    format!("rank{rank}")
}
