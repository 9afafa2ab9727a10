//! What the members of a collective say to each other, and what each makes of it.
//!
//! Every member sends every other one an *offer*: a header with the layouts of its value, and as
//! much of its host tensors as that member needs. All see all layouts, so all refuse alike; and
//! they reduce in the members' order, so all get the same bits, on every run.

mod on_device;
mod reduce;

use std::fmt::Display;
use std::ops::Range;

use opweave_graph::CollectiveKind;
use opweave_tensor::{Error, ErrorKind, Layout, Marker, Result, Tensor, Value};

use super::header::{self, Entry, Header};
use crate::links::Links;
use crate::program::{Membership, RunConfig};

impl Membership {
    /// What of `value` counts.
    pub(super) fn contribution<'a>(&self, value: &'a [Tensor]) -> &'a [Tensor] {
        let is_ignored = self.kind == CollectiveKind::Broadcast && self.me != self.root;
        if is_ignored { &[] } else { value }
    }

    /// The offer for each member.
    pub(super) fn offers(&self, value: &[Tensor]) -> Result<Vec<Value>> {
        let mut value: Value = self.contribution(value).iter().cloned().collect();
        if self.group.is_none() {
            value = value.iter().map(Tensor::to_host).collect::<Result<_>>()?;
        }
        let list = header::describe(&value);
        let is_split = self.two_rounds || self.kind == CollectiveKind::ReduceScatter;
        let offer = |place| {
            let needed = header::only(&value, false).map(|tensor| match is_split {
                true => tensor.part(self.share(tensor.layout(), place)),
                false => Ok(tensor),
            });
            [Ok(list.clone())].into_iter().chain(needed).collect()
        };
        (0..self.members.len()).map(offer).collect()
    }

    /// The entries of the result, and those of its tensors that are on the host. With two rounds,
    /// these are only this member's share.
    pub(super) fn combine(
        &self,
        offers: &[&[Tensor]],
        links: &mut Links,
    ) -> Result<(Vec<Entry>, Value)> {
        let headers: Option<Vec<_>> = offers.iter().map(|offer| Header::read(offer)).collect();
        let senseless = || self.refuse(&links.config, self.me, "an offer makes no sense");
        let headers = headers.ok_or_else(senseless)?;
        if self.kind == CollectiveKind::Broadcast {
            let Header { entries, host } = &headers[self.root];
            return Ok((entries.clone(), host.iter().cloned().collect()));
        }
        let results = self.results(&links.config, &headers)?;
        let readers = self.others().filter(|_| self.two_rounds);
        let readers = Vec::from_iter(readers.map(|(_, actor)| actor));
        let mut value = Value::new();
        for (index, entry) in results.iter().filter(|entry| !entry.on_device).enumerate() {
            let (mut layout, dtype) = (entry.layout.clone(), entry.layout.dtype());
            if self.two_rounds {
                layout = Layout::new(dtype, &[self.share(&layout, self.me).len()])?;
            }
            let parts = headers.iter().map(|header| header.host[index].bytes());
            let parts = parts.collect::<Result<Vec<_>>>()?;
            let mut result = links.tensor(layout, &readers)?;
            let done = match self.kind {
                CollectiveKind::AllGather => concatenate(result.bytes_mut(), &parts),
                _ => reduce::reduce(dtype, self.op, result.bytes_mut(), &parts),
            };
            done.map_err(|why| self.refuse(&links.config, 0, why))?;
            value.push(result);
        }
        Ok((results, value))
    }

    /// Puts the members' reduced `shares` together, in the shapes of `own`.
    pub(super) fn assemble(
        &self,
        own: &[Tensor],
        shares: &[&[Tensor]],
        links: &mut Links,
    ) -> Result<Value> {
        let whole = |(index, tensor): (usize, &Tensor)| {
            let parts = shares.iter().filter_map(|all| all.get(index)?.bytes().ok());
            let mut result = links.tensor(tensor.layout().clone(), &[])?;
            concatenate(result.bytes_mut(), &Vec::from_iter(parts))
                .map_err(|why| self.refuse(&links.config, self.me, why))?;
            Ok(result.freeze())
        };
        own.iter().enumerate().map(whole).collect()
    }

    /// The elements that the member at `place` reduces.
    fn share(&self, layout: &Layout, place: usize) -> Range<usize> {
        let (elements, members) = (layout.elements() as u128, self.members.len() as u128);
        let bound = |place: usize| (elements * place as u128 / members) as usize;
        bound(place)..bound(place + 1)
    }

    /// Checks that the members' values go together, and works out what they give.
    fn results(&self, config: &RunConfig, headers: &[Header<'_>]) -> Result<Vec<Entry>> {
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
            let gave = |place: usize| {
                let name = config.name_of(self.members[place].1);
                format!("`{name}` gave {}", show(&headers[place].entries))
            };
            return Err(self.refuse(config, odd, [0, odd].map(gave).join(", but ")));
        }
        let result = |(index, entry): (usize, &Entry)| {
            let (layout, members) = (&entry.layout, self.members.len());
            let mut shape = layout.shape().to_vec();
            let rows_of = |header: &Header<'_>| header.entries[index].layout.shape()[0];
            match (self.kind, shape.first_mut()) {
                (CollectiveKind::AllReduce, _) => {}
                (_, None) => return Err(format!("{layout} has no axis 0")),
                (_, Some(rows)) if gathers => {
                    *rows = headers.iter().map(rows_of).fold(0, usize::saturating_add)
                }
                (_, Some(rows)) if rows.is_multiple_of(members) => *rows /= members,
                _ => {
                    return Err(format!(
                        "the rows of {layout} do not divide among {members} members"
                    ));
                }
            }
            if !gathers {
                reduce::check(layout.dtype(), self.op, self.nccl)?;
            }
            let layout = Layout::new(layout.dtype(), &shape).map_err(|why| why.to_string())?;
            Ok(Entry { layout, ..*entry })
        };
        let results: Result<_, String> = first.iter().enumerate().map(result).collect();
        results.map_err(|why| self.refuse(config, 0, why))
    }

    fn refuse(&self, config: &RunConfig, place: usize, why: impl Display) -> Error {
        let (kind, (_, task)) = (self.kind, self.members[place]);
        let message = format!("the {kind} of {} failed: {why}", config.describe_task(task));
        config.blame(task, Error::new(ErrorKind::Task, message))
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
    let (mut shown, mut before) = (String::new(), None);
    for entry in entries {
        let marker = Marker::of(entry.layout.shape()).map(|(marker, _)| marker);
        // What follows a marker may be only its contents.
        let joint = match (std::mem::replace(&mut before, marker), marker) {
            (Some(Marker::Number | Marker::Bytes), _) => continue,
            (_, Some(Marker::Str | Marker::Letters)) => continue,
            (Some(Marker::Torch), _) => " of ",
            _ if shown.is_empty() => "",
            _ => ", ",
        };
        let place = if entry.on_device { " on a GPU" } else { "" };
        shown += &format!("{joint}{}{place}", entry.layout);
    }
    match entries {
        [] => "no tensors".to_owned(),
        _ => shown,
    }
}
