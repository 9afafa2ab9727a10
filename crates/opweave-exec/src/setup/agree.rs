//! What the ranks tell each other before a run, and whether it fits together.

use std::collections::BTreeMap;

use opweave_graph::{Graph, Transport};
use serde::{Deserialize, Serialize};

use super::stage::Stage;
use crate::error::{Error, ErrorKind, Result};
use crate::run::Run;

/// Rings are sized for the limit, so it has one of its own.
const MOST_IN_FLIGHT: usize = 65_536;
/// How many ranks a message lists.
const NAMED: usize = 8;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Role {
    InStep,
    Drive,
    Serve,
}

/// One rank's view of a run.
#[derive(Serialize, Deserialize)]
pub(super) struct Card {
    role: Role,
    plan: String,
    places: BTreeMap<String, usize>,
    in_flight: usize,
    record: bool,
    emulate: bool,
    pool_limit: usize,
    pub(super) transports: Vec<String>,
    /// The same for ranks under one running kernel.
    pub(super) host: String,
}

impl Card {
    pub(super) fn new(run: &Run, role: Role) -> Self {
        let (graph, options) = (run.plan.graph(), run.job.options());
        let (tasks, actors) = (graph.task_count(), graph.actor_count());
        Self {
            role,
            plan: format!(
                "plan {:016x} ({tasks} tasks, {actors} actors)",
                run.plan.fingerprint()
            ),
            places: run.places.clone(),
            in_flight: run.in_flight,
            record: run.record,
            emulate: options.emulate_nccl(),
            pool_limit: options.pool_limit(),
            transports: options
                .transports
                .iter()
                .map(|transport| transport.name().to_owned())
                .collect(),
            host: std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
        }
    }
}

/// The run that `cards` describe. Every rank comes to the same answer.
pub(super) fn agree(run: &Run, number: u64, cards: &[Card]) -> Result<Stage> {
    let graph = run.plan.graph();
    same(
        cards,
        "the plan",
        "every rank must build the same graph, with the same release",
        |card| format!("has {}", card.plan),
    )?;
    same(
        cards,
        "how to run the plan",
        "either all run in step, or one drives and the others serve",
        |card| {
            if card.role == Role::InStep {
                "runs it in step"
            } else {
                "drives or serves it"
            }
            .to_owned()
        },
    )?;
    same(
        cards,
        "where the actors are",
        "every rank must make the same calls of `place`",
        |card| format!("has {:?}", card.places),
    )?;
    let uses_nccl = uses_nccl(graph);
    if uses_nccl {
        same(
            cards,
            "NCCL",
            "set OPWEAVE_NCCL alike on every rank",
            |card| {
                if card.emulate {
                    "emulates it"
                } else {
                    "does not emulate it"
                }
                .to_owned()
            },
        )?;
    }

    let caller = find_caller(cards)?;
    let in_flight = match caller {
        Some(rank) => cards[rank].in_flight,
        None => cards.iter().map(|card| card.in_flight).max().unwrap_or(1),
    };
    if !(1..=MOST_IN_FLIGHT).contains(&in_flight) {
        return Err(Error::usage(format_args!(
            "`in_flight` is {in_flight}, but must be from 1 to {MOST_IN_FLIGHT}"
        )));
    }
    let mut ranks = place(run, cards.len(), caller)?;
    ranks.extend(caller);
    let on_device = uses_nccl && !run.job.options().emulate_nccl();
    let record = cards.iter().any(|card| card.record);
    let pool_limit = cards.iter().map(|card| card.pool_limit).max().unwrap_or(0);
    Stage::new(
        number,
        run.plan.clone(),
        ranks,
        in_flight,
        pool_limit,
        record,
        on_device,
    )
}

fn uses_nccl(graph: &Graph) -> bool {
    let crosses = |task: opweave_graph::TaskRef<'_>| {
        let mut inputs = task.inputs().iter().map(|&input| graph.task(input));
        inputs.any(|input| input.transport() == Transport::Nccl && input.actor() != task.actor())
    };
    graph.tasks().any(crosses)
        || graph.collectives().any(|collective| {
            collective.transport() == Transport::Nccl && collective.tasks().len() > 1
        })
}

fn same(cards: &[Card], what: &str, hint: &str, view: impl Fn(&Card) -> String) -> Result<()> {
    let first = view(&cards[0]);
    let views = cards.iter().map(view).enumerate();
    let odd: Vec<_> = views
        .filter(|(_, view)| *view != first)
        .take(NAMED)
        .collect();
    let Some(&(first_odd, _)) = odd.first() else {
        return Ok(());
    };
    let others: Vec<_> = odd
        .iter()
        .map(|(rank, view)| format!("rank {rank} {view}"))
        .collect();
    let message = format!(
        "the ranks disagree on {what}: rank 0 {first}, but {}\nhint: {hint}",
        others.join(", ")
    );
    Err(Error::new(ErrorKind::Mismatch, message).at_rank(first_odd))
}

fn find_caller(cards: &[Card]) -> Result<Option<usize>> {
    let mut callers = (0..cards.len()).filter(|&rank| cards[rank].role == Role::Drive);
    let problem = match (callers.next(), callers.next()) {
        (Some(first), Some(second)) => {
            format!("rank {first} and rank {second} both drive the plan")
        }
        (None, _) if cards[0].role == Role::Serve => {
            "every rank serves the plan, and none drives it".to_owned()
        }
        (caller, _) => return Ok(caller),
    };
    Err(Error::new(
        ErrorKind::Mismatch,
        format_args!("{problem}\nhint: one rank calls `drive`, and all others `serve`"),
    ))
}

/// The rank of each actor.
fn place(run: &Run, size: usize, caller: Option<usize>) -> Result<Vec<usize>> {
    let graph = run.plan.graph();
    let actors = graph.actor_count();
    let by_default = |actor| match caller {
        _ if actors >= size => actor * size / actors,
        Some(caller) if actor >= caller => actor + 1,
        _ => actor,
    };
    let mut ranks: Vec<_> = (0..actors).map(by_default).collect();
    for (name, &rank) in &run.places {
        let unknown = || {
            Error::usage(format_args!(
                "`place` names actor `{name}`, which the graph does not have"
            ))
        };
        let actor = graph.find_actor(name).ok_or_else(unknown)?;
        if rank >= size {
            return Err(Error::usage(format_args!(
                "actor `{name}` is placed on rank {rank}, but the job has {size} ranks"
            )));
        }
        ranks[actor.index()] = rank;
    }
    if caller.is_some() {
        return Ok(ranks);
    }
    if actors != size {
        return Err(Error::usage(format_args!(
            "the plan has {actors} actors and the job {size} ranks, but in step each rank runs one actor\n\
             hint: start {actors} ranks, as with `opweave run -n {actors}`"
        )));
    }
    let mut taken = vec![false; size];
    match ranks
        .iter()
        .find(|&&rank| std::mem::replace(&mut taken[rank], true))
    {
        Some(rank) => Err(Error::usage(format_args!(
            "several actors are placed on rank {rank}, but in step each rank runs one"
        ))),
        None => Ok(ranks),
    }
}
