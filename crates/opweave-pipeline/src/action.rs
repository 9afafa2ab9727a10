//! One pass of one stage over one microbatch, named as PyTorch names it.

use std::fmt;

/// What a stage does with a microbatch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pass {
    /// `F`: the forward pass.
    Forward,
    /// `B`: the whole backward pass.
    Backward,
    /// `I`: the half of the backward pass that the stage before waits for, the input's gradient.
    Input,
    /// `W`: the half that can be put off, the weights' gradient.
    Weight,
}

impl Pass {
    pub(crate) const ALL: [Self; 4] = [Self::Forward, Self::Backward, Self::Input, Self::Weight];

    pub(crate) fn letter(self) -> &'static str {
        ["F", "B", "I", "W"][self as usize]
    }

    pub(crate) fn from_letter(letter: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|pass| pass.letter() == letter)
    }
}

/// A task of a pipeline. It prints as the task's name: `2F0` is stage 2's forward pass over
/// microbatch 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Action {
    /// The stage, counted from 0 through the whole model.
    pub stage: usize,
    /// What the stage does.
    pub pass: Pass,
    /// The microbatch, counted from 0.
    pub microbatch: usize,
}

impl Action {
    /// The action of `stage` that does `pass` over `microbatch`.
    pub fn new(stage: usize, pass: Pass, microbatch: usize) -> Self {
        Self {
            stage,
            pass,
            microbatch,
        }
    }

    /// The action that a task's name stands for, if it stands for one.
    pub fn parse(name: &str) -> Option<Self> {
        let (stage, letter, microbatch) = split(name)?;
        Some(Self::new(stage, Pass::from_letter(letter)?, microbatch?))
    }

    pub(crate) fn with_pass(self, pass: Pass) -> Self {
        Self { pass, ..self }
    }

    pub(crate) fn on_stage(self, stage: usize) -> Self {
        Self { stage, ..self }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}", self.stage, self.pass.letter(), self.microbatch)
    }
}

/// Splits `2SEND_F0` into its stage, kind and microbatch. Some kinds have no microbatch.
pub(crate) fn split(name: &str) -> Option<(usize, &str, Option<usize>)> {
    let is_digit = |c: char| c.is_ascii_digit();
    let (stage, rest) = name.split_at(name.find(|c| !is_digit(c))?);
    let (kind, microbatch) = rest.split_at(rest.trim_end_matches(is_digit).len());
    // Numbers fit 32 bits, so that counting on from one cannot overflow.
    let number = |digits: &str| digits.parse::<u32>().ok().map(|number| number as usize);
    match microbatch {
        "" => Some((number(stage)?, kind, None)),
        _ => Some((number(stage)?, kind, Some(number(microbatch)?))),
    }
}
