//! An actor's operations, broken down into steps of which each either waits or works.
//!
//! That way a wait can be given up and taken up again anywhere.

use std::collections::HashMap;
use std::sync::Arc;

use opweave_graph::{ActorId, TaskId};
use opweave_schedule::Op;

use crate::collective::Membership;
use crate::setup::Stage;

/// The slot of the execution's input.
pub(crate) const ARGUMENT: usize = 0;

/// Says which of an execution's messages on a lane this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tag(pub(crate) u32);

impl Tag {
    /// For lanes whose messages are read in the order sent: the caller's, and acknowledgements.
    pub(crate) const NEXT: Self = Self(0);

    /// The task that the message is about.
    pub(crate) fn task(self) -> Option<TaskId> {
        Some(TaskId::from_index(self.0.checked_sub(1)? as usize / 4))
    }

    pub(super) fn value(task: TaskId) -> Self {
        Self(4 * task.index() as u32 + 1)
    }

    pub(super) fn ready(task: TaskId) -> Self {
        Self(4 * task.index() as u32 + 2)
    }

    /// What the member with `task` says in `round` 0 or 1 of its collective.
    pub(crate) fn round(task: TaskId, round: usize) -> Self {
        Self(4 * task.index() as u32 + 3 + round as u32)
    }
}

pub(crate) struct Program {
    pub(crate) stage: Arc<Stage>,
    pub(crate) actor: usize,
    pub(super) steps: Vec<Step>,
    pub(super) slots: usize,
    /// Where a message goes that comes before its turn.
    pub(super) expected: HashMap<(usize, Tag), usize>,
    /// The slots that an execution in step returns, each with whether this is its last mention.
    pub(super) outputs: Vec<(usize, bool)>,
}

pub(super) struct Step {
    pub(super) action: Action,
    /// Which of the plan's operations it is part of.
    pub(super) op: Option<usize>,
    /// The slots that are not needed after it.
    pub(super) frees: Vec<usize>,
}

pub(super) enum Action {
    Compute(Box<Compute>),
    Await {
        from: usize,
        tag: Tag,
        slot: usize,
    },
    Write {
        to: usize,
        tag: Tag,
        slot: usize,
    },
    /// An empty message: ready for a transfer, or done with an execution.
    Signal {
        to: usize,
        tag: Tag,
    },
    /// Waits until the reader `from` is no longer too far behind.
    Pace {
        from: usize,
    },
    /// Sends the header of a value whose tensors follow on the device.
    Announce {
        to: usize,
        tag: Tag,
        slot: usize,
    },
    DeviceSend {
        to: usize,
        slot: usize,
        ready: usize,
    },
    DeviceReceive {
        from: usize,
        slot: usize,
    },
    Offer(Arc<Membership>),
    Combine(Arc<Membership>),
    Assemble(Arc<Membership>),
    /// Tells the caller an output, or that there is none, or why the execution failed.
    Report {
        to: usize,
        slot: Option<usize>,
    },
    ReportTimes {
        to: usize,
    },
}

pub(super) struct Compute {
    pub(super) task: TaskId,
    /// Its place among its actor's tasks.
    pub(super) nth: usize,
    pub(super) takes_input: bool,
    pub(super) inputs: Vec<usize>,
    pub(super) slot: usize,
    pub(super) readers: Vec<usize>,
}

impl Program {
    /// Whether a step before `step` sends the message with `tag` to the actor `reader`.
    pub(crate) fn sends_before(&self, step: usize, reader: usize, wanted: Tag) -> bool {
        let in_round =
            |member: &Membership, round| Tag::round(member.members[member.me].1, round) == wanted;
        self.steps.iter().take(step).any(|step| match step.action {
            Action::Write { to, tag, .. }
            | Action::Signal { to, tag }
            | Action::Announce { to, tag, .. } => (to, tag) == (reader, wanted),
            Action::Offer(ref member) => in_round(member, 0),
            Action::Combine(ref member) => in_round(member, 1),
            _ => false,
        })
    }

    /// What an actor at `step` is doing, or `None` between executions.
    pub(crate) fn describe(&self, step: usize) -> Option<String> {
        let Step { action, op, .. } = self.steps.get(step)?;
        let op = op.map(|op| self.stage.plan.ops(ActorId::from_index(self.actor))[op]);
        let task = op.map_or("", |op| self.stage.plan.graph().task(op.task()).name());
        let who = |party: &usize| self.stage.describe(*party);
        Some(match (action, op) {
            (Action::Compute(_), _) => format!("computing `{task}`"),
            (Action::Await { .. }, None) => return None,
            (Action::Await { from, .. }, Some(Op::Read { .. })) => {
                format!("waiting for `{task}` from {}", who(from))
            }
            (Action::Await { from, .. }, Some(Op::Write { .. })) => {
                format!("waiting for {} to take `{task}`", who(from))
            }
            (Action::Await { from, .. }, _) => {
                format!("waiting for {} in the collective of `{task}`", who(from))
            }
            (Action::Pace { from }, _) => format!(
                "waiting for {}, which is {} executions behind",
                who(from),
                self.stage.in_flight
            ),
            (_, Some(Op::Write { to, .. })) => format!("sending `{task}` to {}", who(&to.index())),
            (_, Some(Op::Read { from, .. })) => {
                format!("receiving `{task}` from {}", who(&from.index()))
            }
            (_, Some(_)) => format!("running the collective of `{task}`"),
            (_, None) => "reporting its end".to_owned(),
        })
    }
}
