//! How early each blocking transfer may be read, if its reader is to keep the memory limit.
//!
//! A value is held after each task between its read and its first use. The room that the tasks
//! leave goes to the values that are used soonest. A read just before the first use needs no room,
//! so an order that fits always has a placement that fits.

use super::Order;
use crate::lists::Lists;
use crate::lower::{Lowered, NONE};

/// The most tasks by which a read may be early. It keeps the work linear.
const EARLIEST: usize = 1024;

/// A transfer's gate is a task of its reader that must run before it.
pub(crate) struct Gates {
    /// Both are empty if no read can break the limit.
    of_transfer: Vec<u32>,
    opened_by: Lists<u32>,
}

impl Gates {
    pub(crate) fn new(lowered: &Lowered, order: &Order) -> Self {
        if !Self::are_needed(lowered) {
            return Self {
                of_transfer: Vec::new(),
                opened_by: Lists::with_capacity(0),
            };
        }
        let mut of_transfer = vec![NONE; lowered.transfers.items().len()];
        let mut is_seen = vec![false; of_transfer.len()];
        for lane in (0..order.lanes.len()).map(|actor| &order.lanes[actor]) {
            let (mut held, mut rooms) = (0.0, Vec::with_capacity(lane.len()));
            for &task in lane {
                for &index in &lowered.needs[task as usize] {
                    let transfer = lowered.transfer(index);
                    let size = lowered.sizes[transfer.value as usize];
                    let is_first_use = !std::mem::replace(&mut is_seen[index as usize], true);
                    if is_first_use && transfer.link != NONE && size > 0.0 {
                        let gate = take_room(&mut rooms, size);
                        of_transfer[index as usize] = gate.map_or(NONE, |place| lane[place]);
                    }
                }
                held += lowered.tasks[task as usize].memory;
                rooms.push(lowered.memory_limit - held);
            }
        }
        let gated = (of_transfer.iter().zip(0..)).filter(|&(&gate, _)| gate != NONE);
        let gated = gated.map(|(&gate, transfer)| (gate as usize, transfer));
        let opened_by = Lists::grouped(lowered.tasks.len(), gated);
        Self {
            of_transfer,
            opened_by,
        }
    }

    pub(crate) fn are_needed(lowered: &Lowered) -> bool {
        lowered.memory_limit.is_finite() && !lowered.sizes.is_empty() && !lowered.links.is_empty()
    }

    #[inline]
    pub(crate) fn of(&self, transfer: u32) -> Option<u32> {
        (self.of_transfer.get(transfer as usize).copied()).filter(|&gate| gate != NONE)
    }

    /// The transfers whose gate is `task`.
    #[inline]
    pub(crate) fn opened_by(&self, task: usize) -> &[u32] {
        if self.of_transfer.is_empty() {
            &[]
        } else {
            &self.opened_by[task]
        }
    }
}

/// Takes `size` from as many of the last places as have it, and returns the place before those.
fn take_room(rooms: &mut [f64], size: f64) -> Option<usize> {
    let roomy = rooms
        .iter()
        .rev()
        .take(EARLIEST)
        .take_while(|&&room| room >= size);
    let first = rooms.len() - roomy.count();
    rooms[first..].iter_mut().for_each(|room| *room -= size);
    first.checked_sub(1)
}
