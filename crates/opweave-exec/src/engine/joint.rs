//! The steps that actors take jointly: transfers on the device, and collectives.
//!
//! Whether the device is used is decided from headers alone, which all who take part have seen.
//! So either all call the communicator, or none does.

use opweave_tensor::{Error, Result, Tensor, Value};

use super::Core;
use super::header::{self, Header};
use super::slot::Slot;
use crate::program::{Membership, Transfer};
use crate::rank::Limits;

impl Core {
    pub(super) fn announce(&mut self, Transfer { party, tag, slot }: Transfer) -> Result<()> {
        let message = self.slots[slot].content().map(|value| {
            let list = [header::describe(value)];
            Value::from_iter(list.into_iter().chain(header::only(value, false)))
        });
        let content = message.as_deref().map_err(|&failure| failure);
        let unsent = self.links.send(party, tag, self.execution, content)?;
        self.announced = unsent.is_none() && message.is_ok();
        unsent.into_iter().for_each(|failure| self.fail(failure));
        Ok(())
    }

    pub(super) fn device_send(&mut self, to: Transfer, ready: usize, limits: Limits) -> Result<()> {
        let tensors: Value = header::only(&self.slots[to.slot].value, true).collect();
        if self.announced && self.slots[ready].failure.is_none() && !tensors.is_empty() {
            let rank = self.links.config.ranks[to.party];
            self.on_device(limits, &[], |device, patience| {
                device.send(rank, &tensors, patience).map(|()| Vec::new())
            })?;
        }
        Ok(())
    }

    pub(super) fn device_receive(&mut self, from: Transfer, limits: Limits) -> Result<()> {
        if self.slots[from.slot].failure.is_some() {
            return Ok(());
        }
        let message = std::mem::take(&mut self.slots[from.slot].value);
        let Header { entries, host } =
            Header::read(&message).ok_or_else(|| self.links.out_of_turn(from.party))?;
        let (mut received, layouts) = (Vec::new(), header::device_layouts(&entries));
        if !layouts.is_empty() {
            let rank = self.links.config.ranks[from.party];
            received = self.on_device(limits, &layouts, |device, patience| {
                device.receive(rank, &layouts, patience)
            })?;
        }
        self.slots[from.slot].value = header::merge(&entries, host.iter().cloned(), received);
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
        let offers = contents(&self.slots[member.received(0)]);
        let combined = offers.and_then(|offers| member.combine(&offers, &mut self.links));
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
        let (mut computed, layouts) = (Vec::new(), header::device_layouts(&results));
        if let Some(group) = member.group.filter(|_| !layouts.is_empty()) {
            let own = member.contribution(&self.slots[member.slot].value);
            let own: Value = header::only(own, true).collect();
            let used = self.links.config.device.as_ref();
            let group = used.map_or(&[][..], |used| &used.topology.groups[group]);
            computed = self.on_device(limits, &layouts, |device, patience| {
                member.run_on(device, group, &own, &layouts, patience)
            })?;
        }
        self.slots[member.slot].value = header::merge(&results, Vec::from(host), computed);
        Ok(())
    }

    pub(super) fn assemble(&mut self, member: &Membership) {
        let own = &self.slots[member.slot].value;
        let parts = contents(&self.slots[member.received(1)]);
        match parts.and_then(|parts| member.assemble(own, &parts, &mut self.links)) {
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
        let own = member.received(round).start + member.me;
        match message(member.me) {
            Ok(tensors) => self.slots[own].value = tensors.iter().cloned().collect(),
            Err(failure) => self.spoil(own, failure.clone()),
        }
        let tag = member.tag(member.me, round);
        for (place, to) in member.others() {
            match self.links.send(to, tag, self.execution, message(place))? {
                None => {}
                // Those who did get the header would wait on the device for ever.
                Some(unsent) if member.group.is_some() => {
                    return Err(self.links.rank.abort(unsent));
                }
                Some(unsent) => self.spoil(own, unsent),
            }
        }
        Ok(())
    }
}

/// The values in `slots`, or the first failure among them.
fn contents(slots: &[Slot]) -> Result<Vec<&[Tensor]>> {
    let contents: Result<_, &Error> = slots.iter().map(Slot::content).collect();
    contents.map_err(Error::clone)
}
