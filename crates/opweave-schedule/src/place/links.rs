//! The blocking transfers that are waiting to be made.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use ordered_float::OrderedFloat;

/// A queue of transfers for each pair of actors, most urgent first.
pub(super) struct Links<'a> {
    ends: &'a [[u32; 2]],
    queues: Vec<BinaryHeap<Waiting>>,
    /// For each actor, its links whose queues are not empty.
    active: Vec<Vec<u32>>,
    /// Where each link stands in `active`, at either end.
    places: Vec<[u32; 2]>,
    /// Every active link is parked at one of its ends, which will look at it before it next rests.
    /// So a hub need not look at all its links whenever one peer becomes free.
    parked: Vec<Vec<u32>>,
    is_parked: Vec<bool>,
    added: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Waiting {
    pub(super) urgency: OrderedFloat<f64>,
    age: Reverse<u32>,
    pub(super) transfer: u32,
}

impl<'a> Links<'a> {
    pub(super) fn new(ends: &'a [[u32; 2]], actors: usize) -> Self {
        Self {
            ends,
            queues: vec![BinaryHeap::new(); ends.len()],
            active: vec![Vec::new(); actors],
            places: vec![[0; 2]; ends.len()],
            parked: vec![Vec::new(); actors],
            is_parked: vec![false; ends.len()],
            added: 0,
        }
    }

    /// `end`, which is one of the link's, is busy or is being looked at.
    pub(super) fn add(&mut self, link: u32, end: usize, transfer: u32, urgency: f64) {
        if !std::mem::replace(&mut self.is_parked[link as usize], true) {
            self.parked[end].push(link);
        }
        let queue = &mut self.queues[link as usize];
        if queue.is_empty() {
            for (place, actor) in self.places[link as usize]
                .iter_mut()
                .zip(self.ends[link as usize])
            {
                *place = self.active[actor as usize].len() as u32;
                self.active[actor as usize].push(link);
            }
        }
        self.added = self.added.wrapping_add(1);
        queue.push(Waiting {
            urgency: OrderedFloat(urgency),
            age: Reverse(self.added),
            transfer,
        });
    }

    /// Removes a link's most urgent transfer.
    pub(super) fn take(&mut self, link: u32) {
        let queue = &mut self.queues[link as usize];
        queue.pop();
        if !queue.is_empty() {
            return;
        }
        for (place, actor) in self.places[link as usize]
            .into_iter()
            .zip(self.ends[link as usize])
        {
            let active = &mut self.active[actor as usize];
            active.swap_remove(place as usize);
            if let Some(&moved) = active.get(place as usize) {
                let end = usize::from(self.ends[moved as usize][1] == actor);
                self.places[moved as usize][end] = place;
            }
        }
    }

    /// For each peer that `actor` has transfers with: the peer, and the most urgent of them.
    #[inline]
    pub(super) fn of(&self, actor: usize) -> impl Iterator<Item = (usize, Waiting)> {
        self.active[actor]
            .iter()
            .filter_map(move |&link| self.first(link, actor))
    }

    /// Finds a transfer with a free peer among the links parked at `actor`. Each link with a busy
    /// peer is parked there instead.
    pub(super) fn unpark(
        &mut self,
        actor: usize,
        is_free: impl Fn(usize) -> bool,
    ) -> Option<(usize, Waiting)> {
        while let Some(&link) = self.parked[actor].last() {
            match self.first(link, actor) {
                Some((peer, waiting)) if is_free(peer) => return Some((peer, waiting)),
                Some((peer, _)) => self.parked[peer].push(link),
                None => self.is_parked[link as usize] = false,
            }
            self.parked[actor].pop();
        }
        None
    }

    #[inline]
    fn first(&self, link: u32, actor: usize) -> Option<(usize, Waiting)> {
        let [one, other] = self.ends[link as usize].map(|end| end as usize);
        let waiting = self.queues[link as usize].peek()?;
        Some((if one == actor { other } else { one }, *waiting))
    }
}
