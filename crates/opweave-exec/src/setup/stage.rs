//! What all ranks have agreed on for one run.

use std::collections::{BTreeSet, HashMap};

use opweave_graph::{ActorId, CollectiveKind, CollectiveRef, TaskId, Transport};
use opweave_schedule::{Op, Plan};

use crate::error::{Error, Result};

/// What all ranks have agreed on for one run.
///
/// Its *parties* are the actors, by their index in the graph, and after them the caller, if any.
pub(crate) struct Stage {
    pub(crate) run: u64,
    pub(crate) plan: Plan,
    /// The rank of each party.
    pub(crate) ranks: Vec<usize>,
    pub(crate) in_flight: usize,
    pub(crate) pool_limit: usize,
    pub(crate) record: bool,
    /// Whether `nccl` edges go through a device transport.
    pub(crate) on_device: bool,
    /// The ranks of each distinct collective on the device, and the group of each collective.
    pub(crate) groups: Vec<Vec<usize>>,
    pub(crate) group_of: Vec<Option<usize>>,
}

impl Stage {
    pub(super) fn new(
        run: u64,
        plan: Plan,
        ranks: Vec<usize>,
        in_flight: usize,
        pool_limit: usize,
        record: bool,
        on_device: bool,
    ) -> Result<Self> {
        let mut stage = Self {
            run,
            plan,
            ranks,
            in_flight,
            pool_limit,
            record,
            on_device,
            groups: Vec::new(),
            group_of: Vec::new(),
        };
        let mut known = HashMap::new();
        for collective in stage.plan.clone().graph().collectives() {
            let group = (on_device
                && collective.transport() == Transport::Nccl
                && collective.tasks().len() > 1)
                .then(|| {
                    let members: Vec<_> = stage
                        .members(collective)
                        .map(|actor| stage.ranks[actor])
                        .collect();
                    *known.entry(members).or_insert_with_key(|members| {
                        stage.groups.push(members.clone());
                        stage.groups.len() - 1
                    })
                });
            stage.group_of.push(group);
        }
        let mut on_rank = HashMap::new();
        for actor in stage.device_actors() {
            if let Some(other) = on_rank.insert(stage.ranks[actor], actor) {
                return Err(Error::usage(format_args!(
                    "{} and {} share a process, but NCCL needs one for each\nhint: OPWEAVE_NCCL=emulate runs `nccl` edges on the CPU",
                    stage.describe(other),
                    stage.describe(actor),
                )));
            }
        }
        Ok(stage)
    }

    pub(crate) fn actors(&self) -> usize {
        self.plan.graph().actor_count()
    }

    /// The caller, as a party.
    pub(crate) fn caller(&self) -> Option<usize> {
        (self.ranks.len() > self.actors()).then_some(self.actors())
    }

    pub(crate) fn actor_of(&self, task: TaskId) -> usize {
        self.plan.graph().task(task).actor().index()
    }

    pub(crate) fn members<'a>(
        &'a self,
        collective: CollectiveRef<'a>,
    ) -> impl Iterator<Item = usize> + Clone {
        collective.tasks().iter().map(|&task| self.actor_of(task))
    }

    /// Whether each member reduces one part, and the parts are then gathered. That takes a second
    /// round of messages, but the traffic no longer grows with the number of members.
    pub(crate) fn has_two_rounds(&self, collective: CollectiveRef<'_>) -> bool {
        collective.kind() == CollectiveKind::AllReduce
            && collective.tasks().len() > 2
            && self.group_of[collective.id().index()].is_none()
    }

    /// Each writer and reader of a value on the device.
    pub(crate) fn device_pairs(&self) -> BTreeSet<(usize, usize)> {
        let graph = self.plan.graph();
        let ops = graph
            .actors()
            .filter(|_| self.on_device)
            .flat_map(|actor| self.plan.ops(actor));
        let pair = |op: &Op| match *op {
            Op::Write { value, to } if graph.task(value).transport() == Transport::Nccl => {
                Some((self.actor_of(value), to.index()))
            }
            _ => None,
        };
        ops.filter_map(pair).collect()
    }

    pub(crate) fn device_actors(&self) -> BTreeSet<usize> {
        let collectives = self
            .plan
            .graph()
            .collectives()
            .filter(|collective| self.group_of[collective.id().index()].is_some());
        let members = collectives.flat_map(|collective| self.members(collective));
        self.device_pairs()
            .into_iter()
            .flat_map(<[usize; 2]>::from)
            .chain(members)
            .collect()
    }

    /// How messages name a party.
    pub(crate) fn describe(&self, party: usize) -> String {
        let rank = self.ranks[party];
        if party == self.actors() {
            return format!("the caller (rank {rank})");
        }
        format!(
            "actor `{}` (rank {rank})",
            self.plan.graph().actor_name(ActorId::from_index(party))
        )
    }

    /// Marks `error` as coming from `task`.
    pub(crate) fn blame(&self, task: TaskId, error: Error) -> Error {
        let (graph, actor) = (self.plan.graph(), self.actor_of(task));
        let error = error.in_task(
            graph.task(task).name(),
            graph.actor_name(ActorId::from_index(actor)),
        );
        error.at_rank(self.ranks[actor])
    }
}
