//! The steps that actors take together: transfers on the device, and collectives.
//!
//! Whether the device is used is decided from headers alone, which all who take part have seen.
//! So either all call the communicator, or none does.

use super::header::{self, Header};
use super::{Core, Slot, Tag};
use crate::collective::Membership;
use crate::device::{Communicator, DeviceCollective};
use crate::error::{BoxError, Error, ErrorKind, Result, with_sources};
use crate::tensor::{Layout, Tensor, Value};
use crate::watch::{Cancel, Limits};

impl Core {
    pub(super) fn announce(&mut self, to: usize, tag: Tag, slot: usize) -> Result<()> {
        let content = self.slots[slot].content();
        let message = content.map(|value| {
            [header::describe(value)]
                .into_iter()
                .chain(header::only(value, false))
                .collect::<Value>()
        });
        let unsent = self.links.send(
            to,
            tag,
            self.execution,
            message.as_deref().map_err(|&failure| failure),
        )?;
        self.announced = unsent.is_none() && message.is_ok();
        unsent.into_iter().for_each(|failure| self.fail(failure));
        Ok(())
    }

    pub(super) fn device_send(
        &mut self,
        to: usize,
        slot: usize,
        ready: usize,
        limits: Limits,
    ) -> Result<()> {
        let tensors: Value = header::only(&self.slots[slot].value, true).collect();
        if self.announced && self.slots[ready].failure.is_none() && !tensors.is_empty() {
            let rank = self.links.stage.ranks[to];
            self.on_device(limits, &[], |device, cancel| {
                device.send(rank, &tensors, cancel).map(|()| Vec::new())
            })?;
        }
        Ok(())
    }

    pub(super) fn device_receive(
        &mut self,
        from: usize,
        slot: usize,
        limits: Limits,
    ) -> Result<()> {
        if self.slots[slot].failure.is_some() {
            return Ok(());
        }
        let message = std::mem::take(&mut self.slots[slot].value);
        let Header { entries, host } =
            Header::read(&message).ok_or_else(|| self.links.out_of_turn(from))?;
        let (rank, layouts) = (
            self.links.stage.ranks[from],
            header::device_layouts(&entries),
        );
        let mut received = Vec::new();
        if !layouts.is_empty() {
            received = self.on_device(limits, &layouts, |device, cancel| {
                device.receive(rank, &layouts, cancel)
            })?;
        }
        self.slots[slot].value = header::merge(&entries, host.iter().cloned(), received);
        Ok(())
    }

    pub(super) fn offer(&mut self, member: &Membership) -> Result<()> {
        let own = self.slots[member.slot].content().map_err(Error::clone);
        match own.and_then(|value| member.offers(value)) {
            Ok(offers) => self.tell_members(member, 0, |place| Ok(&offers[place])),
            Err(failure) => self.tell_members(member, 0, |_| Err(&failure)),
        }
    }

    pub(super) fn combine(&mut self, member: &Membership, limits: Limits) -> Result<()> {
        let heard = contents(&self.slots[member.heard(0)]);
        let combined = heard.and_then(|offers| member.combine(&offers, &mut self.links));
        if member.two_rounds {
            let part = combined.map(|(_, part)| part);
            return self.tell_members(member, 1, |_| part.as_deref());
        }
        let (results, host) = match combined {
            Ok(combined) => combined,
            Err(failure) => {
                self.spoil(member.slot, failure);
                return Ok(());
            }
        };
        let layouts = header::device_layouts(&results);
        let mut computed = Vec::new();
        if let Some(group) = member.group.filter(|_| !layouts.is_empty()) {
            let own: Value =
                header::only(member.contribution(&self.slots[member.slot].value), true).collect();
            let call = DeviceCollective {
                kind: member.kind,
                op: member.op,
                group,
                root: member.root,
                results: &layouts,
            };
            computed = self.on_device(limits, &layouts, |device, cancel| {
                device.collective(&call, &own, cancel)
            })?;
        }
        self.slots[member.slot].value = header::merge(&results, Vec::from(host), computed);
        Ok(())
    }

    pub(super) fn assemble(&mut self, member: &Membership) {
        let heard = contents(&self.slots[member.heard(1)]);
        match heard.and_then(|parts| {
            member.assemble(&self.slots[member.slot].value, &parts, &mut self.links)
        }) {
            Ok(value) => self.slots[member.slot].value = value,
            Err(failure) => self.spoil(member.slot, failure),
        }
    }

    /// Sends each member its message of `round`. This member's own goes straight to its slot.
    fn tell_members<'a>(
        &mut self,
        member: &Membership,
        round: usize,
        message: impl Fn(usize) -> Result<&'a [Tensor], &'a Error>,
    ) -> Result<()> {
        let own = member.heard(round).start + member.me;
        match message(member.me) {
            Ok(tensors) => self.slots[own].value = tensors.iter().cloned().collect(),
            Err(failure) => self.spoil(own, failure.clone()),
        }
        let tag = Tag::round(member.members[member.me].1, round);
        for (place, &(to, _)) in member
            .members
            .iter()
            .enumerate()
            .filter(|&(place, _)| place != member.me)
        {
            match self.links.send(to, tag, self.execution, message(place))? {
                None => {}
                // Those who did get the header would wait on the device for ever.
                Some(unsent) if member.group.is_some() => return Err(self.raise(&unsent)),
                Some(unsent) => self.spoil(own, unsent),
            }
        }
        Ok(())
    }

    /// Makes a call that is to give tensors of `layouts`. There is no way back from a failed one.
    fn on_device(
        &mut self,
        limits: Limits,
        layouts: &[Layout],
        call: impl FnOnce(&mut dyn Communicator, &Cancel<'_>) -> Result<Vec<Tensor>, BoxError>,
    ) -> Result<Vec<Tensor>> {
        let cancel = Cancel::new(&self.links.job, self.links.stage.run, limits);
        let outcome = match &mut self.device {
            Some(device) => call(&mut **device, &cancel),
            None => Err("it has no communicator".into()),
        };
        let cause = match outcome {
            Ok(tensors) if tensors.iter().map(Tensor::layout).eq(layouts) => return Ok(tensors),
            Ok(_) => "the communicator returned other tensors than were asked for".to_owned(),
            Err(cause) => with_sources(&*cause),
        };
        let rank = self.links.job.rank();
        let failure = Error::new(
            ErrorKind::Lost,
            format_args!("NCCL failed on rank {rank}: {cause}"),
        );
        // NCCL often notices a dead peer before the meeting does, but cannot say which it is.
        Err(self.links.job.meeting().suspect(rank, failure).into())
    }

    fn raise(&self, cause: &Error) -> Error {
        self.links
            .job
            .meeting()
            .raise(self.links.job.rank(), cause)
            .into()
    }
}

/// The values in `slots`, or the first failure among them.
fn contents(slots: &[Slot]) -> Result<Vec<&[Tensor]>> {
    slots
        .iter()
        .map(|slot| slot.content().map_err(Error::clone))
        .collect()
}
