//! An actor's operations, broken down into steps of which each either waits or works.
//!
//! That way a wait can be given up and taken up again anywhere, and the number of a step says all
//! about what an actor is doing. Nothing here runs anything.

mod compile;
mod config;
mod step;
mod traffic;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

pub(crate) use config::{RunConfig, uses_nccl};
use opweave_graph::ActorId;
use opweave_schedule::Op;
pub(crate) use step::{ARGUMENT, Action, Compute, Membership, Step, Tag, Transfer};
pub(crate) use traffic::Traffic;

pub(crate) struct Program {
    pub(crate) config: Arc<RunConfig>,
    pub(crate) actor: usize,
    pub(crate) steps: Vec<Step>,
    pub(crate) slots: usize,
    /// Where a message goes that comes before its turn.
    pub(crate) expected: HashMap<(usize, Tag), usize>,
    /// The slots that an execution in step returns, each with whether this is its last mention.
    pub(crate) outputs: Vec<(usize, bool)>,
}

impl Program {
    /// The sender, the execution and the tag of the message that `step` of `execution` waits for.
    pub(crate) fn awaited_at(&self, execution: u64, step: usize) -> Option<(usize, u64, Tag)> {
        let earlier = execution.checked_sub(self.config.in_flight as u64);
        match self.steps.get(step)?.action {
            Action::Await(Transfer { party, tag, .. }) => Some((party, execution, tag)),
            Action::Pace(reader) => Some((reader, earlier?, Tag::NEXT)),
            _ => None,
        }
    }

    /// The parties that may hold `step` up. A collective's are not told apart.
    pub(crate) fn parties_at(&self, step: usize) -> Range<usize> {
        let Some(Step { action, op, .. }) = self.steps.get(step) else {
            return 0..0;
        };
        let op = op.map(|op| self.config.plan.ops(ActorId::from_index(self.actor))[op]);
        let party = match (action, op) {
            (&Action::Await(Transfer { party, .. }) | &Action::Pace(party), _) => party,
            (Action::Compute(_), _) | (_, None) => return 0..0,
            (_, Some(Op::Write { to: party, .. } | Op::Read { from: party, .. })) => party.index(),
            (_, Some(_)) => return 0..self.config.actors(),
        };
        party..party + 1
    }

    /// Whether a step before `step` sends the message with `tag` to the actor `reader`.
    pub(crate) fn sends_before(&self, step: usize, reader: usize, wanted: Tag) -> bool {
        self.steps.iter().take(step).any(|step| match step.action {
            Action::Write(Transfer { party, tag, .. })
            | Action::Announce(Transfer { party, tag, .. })
            | Action::Signal(party, tag) => (party, tag) == (reader, wanted),
            Action::Offer(ref member) => member.tag(member.me, 0) == wanted,
            Action::Combine(ref member) => member.tag(member.me, 1) == wanted,
            _ => false,
        })
    }

    /// What an actor at `step` is doing, or `None` between executions.
    pub(crate) fn describe(&self, step: usize) -> Option<String> {
        let (Step { action, op, .. }, config) = (self.steps.get(step)?, &self.config);
        let op = op.map(|op| config.plan.ops(ActorId::from_index(self.actor))[op]);
        let task = op.map_or("", |op| config.name_of(op.task()));
        let who = |party| config.describe(party);
        Some(match (action, op) {
            (Action::Compute(_), _) => format!("computing `{task}`"),
            (&Action::Await(Transfer { party, .. }), _) => match op? {
                Op::Read { .. } => format!("waiting for `{task}` from {}", who(party)),
                Op::Write { .. } => format!("waiting for {} to take `{task}`", who(party)),
                _ => format!("waiting for {} in the collective of `{task}`", who(party)),
            },
            (&Action::Pace(reader), _) => {
                let (reader, lead) = (who(reader), config.in_flight);
                format!("waiting for {reader}, which is {lead} executions behind")
            }
            (_, Some(Op::Write { to, .. })) => format!("sending `{task}` to {}", who(to.index())),
            (_, Some(Op::Read { from, .. })) => {
                format!("receiving `{task}` from {}", who(from.index()))
            }
            (_, Some(_)) => format!("running the collective of `{task}`"),
            (_, None) => "reporting its end".to_owned(),
        })
    }
}
