//! The schedules that have names.

use std::fmt;
use std::str::FromStr;

use opweave_text::{Fault, quoted};

use crate::Error;

/// A published pipeline schedule. It prints and parses as its name on the command line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Named {
    /// `gpipe`: every forward pass, then every backward pass.
    GPipe,
    /// `1f1b`: as fast as GPipe, holding at most one microbatch for each rank.
    OneForwardOneBackward,
    /// `interleaved-1f1b`: 1F1B with several stages on each rank, which shortens the bubble.
    Interleaved1F1B,
    /// `looped-bfs`: several stages on each rank, each of which sees every microbatch in one go.
    LoopedBfs,
    /// `zero-bubble`: ZB-H1, which is 1F1B with weight gradients put off into the bubble.
    ZeroBubble,
    /// `interleaved-zero-bubble`: ZB-H1 with several stages on each rank.
    InterleavedZeroBubble,
    /// `zero-bubble-v`: ZB-V, with two stages on each rank, laid out as a V.
    ZeroBubbleV,
    /// `dualpipe-v`: the V-shaped half of DualPipe.
    DualPipeV,
    /// `v-half`: a V that holds about half of 1F1B's memory.
    VHalf,
    /// `v-min`: a V that holds about a third of 1F1B's memory.
    VMin,
}

impl Named {
    /// Every schedule.
    pub const ALL: &[Self] = &[
        Self::GPipe,
        Self::OneForwardOneBackward,
        Self::Interleaved1F1B,
        Self::LoopedBfs,
        Self::ZeroBubble,
        Self::InterleavedZeroBubble,
        Self::ZeroBubbleV,
        Self::DualPipeV,
        Self::VHalf,
        Self::VMin,
    ];

    /// Its name on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::GPipe => "gpipe",
            Self::OneForwardOneBackward => "1f1b",
            Self::Interleaved1F1B => "interleaved-1f1b",
            Self::LoopedBfs => "looped-bfs",
            Self::ZeroBubble => "zero-bubble",
            Self::InterleavedZeroBubble => "interleaved-zero-bubble",
            Self::ZeroBubbleV => "zero-bubble-v",
            Self::DualPipeV => "dualpipe-v",
            Self::VHalf => "v-half",
            Self::VMin => "v-min",
        }
    }

    /// The number of stages on each rank, where the schedule allows only one.
    pub fn fixed_chunks(self) -> Option<usize> {
        match self {
            Self::GPipe | Self::OneForwardOneBackward | Self::ZeroBubble => Some(1),
            Self::ZeroBubbleV | Self::DualPipeV | Self::VHalf | Self::VMin => Some(2),
            Self::Interleaved1F1B | Self::LoopedBfs | Self::InterleavedZeroBubble => None,
        }
    }
}

impl fmt::Display for Named {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Named {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        if let Some(&known) = Self::ALL
            .iter()
            .find(|known| known.name().eq_ignore_ascii_case(name))
        {
            return Ok(known);
        }
        let names: Vec<_> = Self::ALL.iter().map(|known| known.name()).collect();
        let fault = Fault::new(format_args!("unknown schedule {}", quoted(name)))
            .with_hint(format_args!("the schedules are {}", names.join(", ")));
        Err(Error(fault.suggest(name, names)))
    }
}
