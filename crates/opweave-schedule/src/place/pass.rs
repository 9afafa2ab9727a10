//! One event-driven pass through a run, which writes down the global sequence.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use super::links::{Links, Waiting};
use super::{Entry, Placement};
use crate::lower::{Lowered, NONE};
use crate::order::{Gates, Order};

/// Times that differ by less than this share are one moment, as 0.1 + 0.2 and 0.3 are.
const SAME_MOMENT: f64 = 1e-12;

/// How many peers an actor weighs against each other at once. It keeps a hub's work linear.
const PEERS_WEIGHED: usize = 16;

/// How often a task may be held back for a peer. Otherwise all who wait for one hub would look again
/// after each of its transfers.
const MOST_DELAYS: u8 = 32;

pub(super) struct Pass<'a> {
    lowered: &'a Lowered,
    order: &'a Order,
    tails: Vec<f64>,
    /// For each transfer, the first task that takes its value.
    first_user: Vec<u32>,
    gates: &'a Gates,

    now: f64,
    actors: Vec<Actor>,
    /// For each task, how many transfers it still waits for, and when the last host value lands.
    inputs: Vec<(u32, f64)>,
    /// For each transfer that has a gate, whether one of its value and its gate has started.
    half_ready: Vec<bool>,
    /// How many members are ready for each collective.
    joined: Vec<u32>,
    /// For each collective, the member that was last found busy, and so the first to look at.
    busy_member: Vec<u32>,
    links: Links<'a>,
    /// When to look at an actor again. The bits of times sort as the times do, none being negative.
    alarms: BinaryHeap<Reverse<(u64, u32)>>,
    /// Actors that may have a transfer to make now.
    awake: VecDeque<u32>,
    /// Actors that will compute now, once every transfer of this moment is made.
    poised: Vec<u32>,
    sequence: Vec<Entry>,
}

#[derive(Clone, Copy, Default)]
struct Actor {
    /// The place of its next task in its lane.
    place: usize,
    free_at: f64,
    awake: bool,
    /// Whether it is counted in `joined` for its next task.
    joined: bool,
    /// How often that task has been held back.
    delays: u8,
}

impl<'a> Pass<'a> {
    pub(super) fn new(lowered: &'a Lowered, order: &'a Order, gates: &'a Gates) -> Self {
        let first_user = order.first_users(lowered);
        Self {
            lowered,
            order,
            tails: order.tails(lowered),
            now: 0.0,
            actors: vec![Actor::default(); lowered.actors.len()],
            inputs: vec![(0, 0.0); lowered.tasks.len()],
            joined: vec![0; lowered.groups.len()],
            busy_member: vec![0; lowered.groups.len()],
            links: Links::new(&lowered.links, lowered.actors.len()),
            alarms: BinaryHeap::new(),
            awake: VecDeque::new(),
            poised: Vec::new(),
            sequence: Vec::new(),
            half_ready: vec![false; first_user.len()],
            first_user,
            gates,
        }
    }

    /// The makespan if no transfer blocked.
    pub(super) fn bound(&self) -> f64 {
        self.tails.iter().copied().fold(0.0, f64::max)
    }

    /// A `patient` actor may hold back a task that is ready, to meet a peer first.
    pub(super) fn run(&mut self, patient: bool) -> Placement {
        self.now = 0.0;
        self.actors.fill(Actor::default());
        self.inputs.fill((0, 0.0));
        self.joined.fill(0);
        self.half_ready.fill(false);
        self.sequence
            .reserve(self.lowered.tasks.len() + self.first_user.len());
        for &task in &self.first_user {
            self.inputs[task as usize].0 += 1;
        }
        (0..self.actors.len()).for_each(|actor| self.wake(actor));
        loop {
            while let Some(actor) = self.awake.pop_front() {
                self.exchange(actor as usize);
                self.actors[actor as usize].awake = false;
            }
            for index in 0..self.poised.len() {
                self.compute(self.poised[index] as usize, patient);
            }
            self.poised.clear();
            if self.awake.is_empty() && !self.advance() {
                let makespan = self
                    .actors
                    .iter()
                    .map(|actor| actor.free_at)
                    .fold(0.0, f64::max);
                return Placement {
                    sequence: std::mem::take(&mut self.sequence),
                    makespan,
                };
            }
        }
    }

    /// Moves to the next moment at which something happens, if there is one.
    fn advance(&mut self) -> bool {
        let Some(&Reverse((first, _))) = self.alarms.peek() else {
            return false;
        };
        let last = (f64::from_bits(first) * (1.0 + SAME_MOMENT)).to_bits();
        while let Some(&Reverse((time, actor))) =
            self.alarms.peek().filter(|alarm| alarm.0.0 <= last)
        {
            self.alarms.pop();
            self.now = self.now.max(f64::from_bits(time));
            self.wake(actor as usize);
        }
        true
    }

    fn wake(&mut self, actor: usize) {
        if !std::mem::replace(&mut self.actors[actor].awake, true) {
            self.awake.push_back(actor as u32);
        }
    }

    fn wake_at(&mut self, actor: usize, time: f64) {
        if time <= self.now {
            self.wake(actor);
        } else {
            self.alarms.push(Reverse((time.to_bits(), actor as u32)));
        }
    }

    fn is_free(&self, actor: usize) -> bool {
        self.actors[actor].free_at <= self.now
    }

    fn next_task(&self, actor: usize) -> Option<usize> {
        self.order.lanes[actor]
            .get(self.actors[actor].place)
            .map(|&task| task as usize)
    }

    /// The actor's next task, if all its inputs are there.
    fn ready_task(&self, actor: usize) -> Option<usize> {
        self.next_task(actor)
            .filter(|&task| self.inputs[task].0 == 0 && self.inputs[task].1 <= self.now)
    }

    /// Does all that an actor can do before it computes: transfers with peers that are free, and
    /// tasks that take no time.
    fn exchange(&mut self, actor: usize) {
        while self.is_free(actor) {
            let is_free = |peer: usize| self.actors[peer].free_at <= self.now;
            let weighed = self
                .links
                .of(actor)
                .take(PEERS_WEIGHED)
                .filter(|&(peer, _)| is_free(peer));
            let most_urgent = weighed.max_by_key(|&(_, waiting)| waiting);
            if let Some((peer, waiting)) = most_urgent.or_else(|| self.links.unpark(actor, is_free))
            {
                self.transfer(waiting.transfer, [actor, peer]);
                continue;
            }
            let Some(task) = self.next_task(actor) else {
                return;
            };
            let (missing, lands) = self.inputs[task];
            if missing > 0 {
                return;
            } else if lands > self.now {
                self.wake_at(actor, lands);
            } else if self.lowered.tasks[task].cost > 0.0 {
                self.poised.push(actor as u32);
            } else if self.start(actor, task) {
                continue;
            }
            return;
        }
    }

    fn transfer(&mut self, transfer: u32, ends: [usize; 2]) {
        self.links.take(self.lowered.transfer(transfer).link);
        self.inputs[self.first_user[transfer as usize] as usize].0 -= 1;
        self.sequence.push(Entry::Transfer(transfer));
        let duration = self.lowered.duration(self.lowered.transfer(transfer).value);
        for actor in ends {
            self.occupy(actor, duration);
        }
    }

    fn occupy(&mut self, actor: usize, duration: f64) {
        self.actors[actor].free_at = self.now + duration;
        self.wake_at(actor, self.now + duration);
    }

    fn compute(&mut self, actor: usize, patient: bool) {
        if self.is_free(actor)
            && let Some(task) = self.ready_task(actor)
        {
            let may_wait = patient && self.actors[actor].delays < MOST_DELAYS;
            match may_wait.then(|| self.worth_waiting(actor, task)).flatten() {
                Some(until) => {
                    self.actors[actor].delays += 1;
                    self.wake_at(actor, until);
                }
                None => drop(self.start(actor, task)),
            }
        }
    }

    /// When a busy peer will be free, if the run should end sooner for letting `task` wait until
    /// then and making a transfer first.
    fn worth_waiting(&self, actor: usize, task: usize) -> Option<f64> {
        let end = self.now + self.lowered.tasks[task].cost;
        let worth_it = |&(peer, waiting): &(usize, Waiting)| {
            let free_at = self.actors[peer].free_at;
            let peer_tail = self.next_task(peer).map_or(0.0, |task| self.tails[task]);
            let if_waiting = free_at + self.tails[task].max(peer_tail);
            free_at > self.now && free_at < end && if_waiting < end + waiting.urgency.0
        };
        let peers = self.links.of(actor).take(PEERS_WEIGHED).filter(worth_it);
        peers
            .map(|(peer, _)| self.actors[peer].free_at)
            .reduce(f64::min)
    }

    /// Starts a ready task, unless it has to wait for other members of its collective.
    fn start(&mut self, actor: usize, task: usize) -> bool {
        let lowered = self.lowered;
        let members = lowered.members(task);
        let group = lowered.tasks[task].group as usize;
        if let Some(joined) = self.joined.get_mut(group) {
            *joined += u32::from(!std::mem::replace(&mut self.actors[actor].joined, true));
            if (*joined as usize) < members.len() {
                return false;
            }
            let first = self.busy_member[group] as usize;
            let actor_at = |place: usize| lowered.tasks[members[place] as usize].actor as usize;
            let mut places = (first..members.len()).chain(0..first);
            if let Some(place) = places.find(|&place| !self.is_free(actor_at(place))) {
                self.busy_member[group] = place as u32;
                return false;
            }
        }
        self.sequence.push(Entry::Step(lowered.tasks[task].step));
        for &task in members {
            let node = lowered.tasks[task as usize];
            let actor = &mut self.actors[node.actor as usize];
            (actor.place, actor.joined, actor.delays) = (actor.place + 1, false, 0);
            self.occupy(node.actor as usize, node.cost);
            self.offer(task as usize, self.now + node.cost);
            for &transfer in self.gates.opened_by(task as usize) {
                self.queue(transfer, node.actor as usize);
            }
        }
        true
    }

    /// Queues a blocking transfer once its value and its gate have both started. `busy` is the end
    /// that has just started one of them.
    fn queue(&mut self, transfer: u32, busy: usize) {
        if self.gates.of(transfer).is_none()
            || std::mem::replace(&mut self.half_ready[transfer as usize], true)
        {
            let urgency = self.tails[self.first_user[transfer as usize] as usize];
            self.links.add(
                self.lowered.transfer(transfer).link,
                busy,
                transfer,
                urgency,
            );
        }
    }

    /// Announces a value that will exist at `end`. Its actor is busy until then, so no blocking
    /// transfer can take it early.
    fn offer(&mut self, value: usize, end: f64) {
        for index in self.lowered.transfers.range(value) {
            let transfer = self.lowered.transfer(index as u32);
            let user = self.first_user[index] as usize;
            if transfer.link != NONE {
                self.queue(index as u32, self.lowered.tasks[value].actor as usize);
                continue;
            }
            let (missing, lands) = self.inputs[user];
            let arrives = end + self.lowered.duration(transfer.value);
            self.inputs[user] = (missing - 1, lands.max(arrives));
            if missing == 1 && self.next_task(transfer.to as usize) == Some(user) {
                self.wake_at(transfer.to as usize, self.inputs[user].1);
            }
        }
    }
}
