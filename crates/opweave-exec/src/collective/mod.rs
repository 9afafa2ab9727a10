//! What the members of a collective say to each other, and what each makes of it.
//!
//! Every member sends every other one an *offer*: a header with the layouts of its value, and as
//! much of its host tensors as that member needs. All see all layouts, so all refuse alike; and
//! they reduce in the members' order, so all get the same bits, on every run.

mod reduce;

use std::fmt::Display;
use std::ops::Range;

use opweave_graph::{CollectiveKind, CollectiveRef, ReduceOp, TaskId, Transport};

use crate::engine::Links;
use crate::engine::header::{self, Entry, Header};
use crate::error::{Error, ErrorKind, Result};
use crate::setup::Stage;
use crate::tensor::{Layout, Tensor, Value};

/// One actor's part in one collective.
pub(crate) struct Membership {
    pub(crate) kind: CollectiveKind,
    pub(crate) op: ReduceOp,
    /// Each member's actor and task. `me` and `root` are places in this list.
    pub(crate) members: Vec<(usize, TaskId)>,
    pub(crate) me: usize,
    pub(crate) root: usize,
    /// Its group on the device, if tensors on the device stay there.
    pub(crate) group: Option<usize>,
    /// Whether NCCL's rules hold, also when it is emulated.
    nccl: bool,
    pub(crate) two_rounds: bool,
    /// The slot of this member's value, and then of the result.
    pub(crate) slot: usize,
    first_heard: usize,
}

impl Membership {
    pub(crate) fn new(
        stage: &Stage,
        collective: CollectiveRef<'_>,
        task: TaskId,
        slot: usize,
        first_heard: usize,
    ) -> Self {
        let tasks = collective.tasks();
        let place = |task| tasks.iter().position(|&member| member == task).unwrap_or(0);
        Self {
            kind: collective.kind(),
            op: collective.op(),
            members: stage
                .members(collective)
                .zip(tasks.iter().copied())
                .collect(),
            me: place(task),
            root: place(collective.root()),
            group: stage.group_of[collective.id().index()],
            nccl: collective.transport() == Transport::Nccl,
            two_rounds: stage.has_two_rounds(collective),
            slot,
            first_heard,
        }
    }

    /// The slots for what each member says in `round`.
    pub(crate) fn heard(&self, round: usize) -> Range<usize> {
        let start = self.first_heard + round * self.members.len();
        start..start + self.members.len()
    }

    /// What of `value` counts.
    pub(crate) fn contribution<'a>(&self, value: &'a [Tensor]) -> &'a [Tensor] {
        if self.kind == CollectiveKind::Broadcast && self.me != self.root {
            &[]
        } else {
            value
        }
    }

    /// The offer for each member.
    pub(crate) fn offers(&self, value: &[Tensor]) -> Result<Vec<Value>> {
        let mut value: Value = self.contribution(value).iter().cloned().collect();
        if self.group.is_none() {
            value = value.iter().map(Tensor::to_host).collect::<Result<_>>()?;
        }
        let list = header::describe(&value);
        let offer = |place| {
            let needed = |tensor: Tensor| {
                if self.is_split() {
                    tensor.part(self.share(tensor.layout(), place))
                } else {
                    Ok(tensor)
                }
            };
            [Ok(list.clone())]
                .into_iter()
                .chain(header::only(&value, false).map(needed))
                .collect()
        };
        (0..self.members.len()).map(offer).collect()
    }

    /// The entries of the result, and those of its tensors that are on the host. With two rounds,
    /// these are only this member's share.
    pub(crate) fn combine(
        &self,
        offers: &[&[Tensor]],
        links: &mut Links,
    ) -> Result<(Vec<Entry>, Value)> {
        let headers = offers
            .iter()
            .map(|offer| Header::read(offer))
            .collect::<Option<Vec<_>>>();
        let headers =
            headers.ok_or_else(|| self.refuse(&links.stage, self.me, "an offer makes no sense"))?;
        if self.kind == CollectiveKind::Broadcast {
            let Header { entries, host } = &headers[self.root];
            return Ok((entries.clone(), host.iter().cloned().collect()));
        }
        let results = self.results(&links.stage, &headers)?;
        let readers: Vec<_> = self
            .members
            .iter()
            .map(|&(actor, _)| actor)
            .filter(|&actor| self.two_rounds && actor != self.members[self.me].0)
            .collect();
        let mut value = Value::new();
        for (index, Entry { layout, .. }) in
            results.iter().filter(|entry| !entry.on_device).enumerate()
        {
            let parts = headers
                .iter()
                .map(|header| header.host[index].bytes())
                .collect::<Result<Vec<_>>>()?;
            let share = Layout::new(layout.dtype(), &[self.share(layout, self.me).len()])?;
            let mut result = links.tensor(
                if self.two_rounds {
                    share
                } else {
                    layout.clone()
                },
                &readers,
            )?;
            let done = match self.kind {
                CollectiveKind::AllGather => concatenate(result.bytes_mut(), &parts),
                _ => reduce::reduce(layout.dtype(), self.op, result.bytes_mut(), &parts),
            };
            done.map_err(|why| self.refuse(&links.stage, 0, why))?;
            value.push(result);
        }
        Ok((results, value))
    }

    /// Puts the members' reduced `shares` together, in the shapes of `own`.
    pub(crate) fn assemble(
        &self,
        own: &[Tensor],
        shares: &[&[Tensor]],
        links: &mut Links,
    ) -> Result<Value> {
        let whole = |(index, tensor): (usize, &Tensor)| {
            let parts: Vec<_> = shares
                .iter()
                .filter_map(|share| share.get(index)?.bytes().ok())
                .collect();
            let mut result = links.tensor(tensor.layout().clone(), &[])?;
            concatenate(result.bytes_mut(), &parts)
                .map_err(|why| self.refuse(&links.stage, self.me, why))?;
            Ok(result.freeze())
        };
        own.iter().enumerate().map(whole).collect()
    }

    fn is_split(&self) -> bool {
        self.two_rounds || self.kind == CollectiveKind::ReduceScatter
    }

    /// The elements that the member at `place` reduces.
    fn share(&self, layout: &Layout, place: usize) -> Range<usize> {
        let bound = |place: usize| {
            (layout.elements() as u128 * place as u128 / self.members.len() as u128) as usize
        };
        bound(place)..bound(place + 1)
    }

    /// Checks that the members' values go together, and works out what they give.
    fn results(&self, stage: &Stage, headers: &[Header<'_>]) -> Result<Vec<Entry>> {
        let first = &headers[0].entries;
        let gathers = self.kind == CollectiveKind::AllGather;
        let rows_may_differ = gathers && !self.nccl;
        let alike = |a: &Entry, b: &Entry| {
            let (x, y) = (a.layout.shape(), b.layout.shape());
            a == b
                || rows_may_differ
                    && a.layout.dtype() == b.layout.dtype()
                    && x.len() == y.len()
                    && x.get(1..) == y.get(1..)
        };
        let differs = |header: &Header<'_>| {
            header.entries.len() != first.len()
                || !header.entries.iter().zip(first).all(|(a, b)| alike(a, b))
        };
        if let Some(odd) = headers.iter().position(differs) {
            let name = |place: usize| stage.plan.graph().task(self.members[place].1).name();
            let why = format!(
                "`{}` gave {}, but `{}` gave {}",
                name(0),
                show(first),
                name(odd),
                show(&headers[odd].entries)
            );
            return Err(self.refuse(stage, odd, why));
        }
        let result = |(index, entry): (usize, &Entry)| {
            let (layout, members) = (&entry.layout, self.members.len());
            let mut shape = layout.shape().to_vec();
            match (self.kind, shape.first_mut()) {
                (CollectiveKind::AllReduce, _) => {}
                (_, None) => {
                    return Err(self.refuse(stage, 0, format_args!("{layout} has no axis 0")));
                }
                (_, Some(rows)) if gathers => {
                    *rows = headers
                        .iter()
                        .map(|header| header.entries[index].layout.shape()[0])
                        .fold(0, usize::saturating_add);
                }
                (_, Some(rows)) if rows.is_multiple_of(members) => *rows /= members,
                _ => {
                    return Err(self.refuse(
                        stage,
                        0,
                        format_args!("the rows of {layout} do not divide among {members} members"),
                    ));
                }
            }
            if !gathers {
                reduce::check(layout.dtype(), self.op, self.nccl)
                    .map_err(|why| self.refuse(stage, 0, why))?;
            }
            let layout =
                Layout::new(layout.dtype(), &shape).map_err(|why| self.refuse(stage, 0, why))?;
            Ok(Entry { layout, ..*entry })
        };
        first.iter().enumerate().map(result).collect()
    }

    fn refuse(&self, stage: &Stage, place: usize, why: impl Display) -> Error {
        let (actor, task) = self.members[place];
        let (name, actor) = (stage.plan.graph().task(task).name(), stage.describe(actor));
        stage.blame(
            task,
            Error::new(
                ErrorKind::Task,
                format_args!(
                    "the {} of task `{name}` of {actor} failed: {why}",
                    self.kind
                ),
            ),
        )
    }
}

fn concatenate(mut whole: &mut [u8], parts: &[&[u8]]) -> Result<(), String> {
    if parts.iter().map(|part| part.len()).sum::<usize>() != whole.len() {
        return Err("the parts do not add up".to_owned());
    }
    for part in parts {
        let (room, rest) = whole.split_at_mut(part.len());
        room.copy_from_slice(part);
        whole = rest;
    }
    Ok(())
}

fn show(entries: &[Entry]) -> String {
    let show = |entry: &Entry| {
        format!(
            "{}{}",
            entry.layout,
            if entry.on_device { " on a GPU" } else { "" }
        )
    };
    match entries {
        [] => "no tensors".to_owned(),
        _ => entries.iter().map(show).collect::<Vec<_>>().join(", "),
    }
}
