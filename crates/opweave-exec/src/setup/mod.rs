//! Starting a run: the ranks agree on it, bind their tasks, and open their lanes.

mod agree;
mod open;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use opweave_graph::ActorId;
use opweave_schedule::Plan;
use opweave_tensor::{Error, Result};

use crate::control::{Message, Role};
use crate::diagnostics::RunStatus;
use crate::engine::{Actor, Engine, Recorder};
use crate::links::Links;
use crate::program::{Program, Traffic};
use crate::rank::{Gather, Rank};

/// How this rank is asked to run a plan.
#[derive(Clone, Debug)]
pub(crate) struct RunOptions {
    pub(crate) rank: Arc<Rank>,
    pub(crate) plan: Plan,
    pub(crate) places: BTreeMap<String, usize>,
    pub(crate) in_flight: usize,
    pub(crate) timeout: Option<Duration>,
    pub(crate) record: bool,
}

/// This rank's parties, ready to go.
pub(crate) struct Started<'a, S> {
    pub(crate) actors: Vec<(Engine, Actor<'a, S>)>,
    pub(crate) caller: Option<Links>,
    pub(crate) status: Arc<RunStatus>,
}

pub(crate) fn start<'a, S>(
    run: &RunOptions,
    role: Role,
    actor: impl FnMut(&str) -> Option<Actor<'a, S>>,
) -> Result<Started<'a, S>> {
    run.rank.meeting.check()?;
    *run.rank.timeout.lock() = run.timeout;
    let (status, start) = (run.rank.registry.start_run(), Instant::now());
    let gather = Gather {
        rank: &run.rank,
        status: &status,
        timeout: run.timeout,
    };
    let started = set_up(&gather, run, role, actor);
    run.rank.registry.end_set_up(status.number);
    let (rank, plan, ok) = (run.rank.number(), status.number, started.is_ok());
    tracing::debug!(rank, plan, ?role, ok, took = ?start.elapsed(), "set up a plan");
    started
}

/// An error that every rank comes to leaves the job usable. Any other goes through `give_up`.
fn set_up<'a, S>(
    gather: &Gather<'_>,
    run: &RunOptions,
    role: Role,
    mut actor: impl FnMut(&str) -> Option<Actor<'a, S>>,
) -> Result<Started<'a, S>> {
    let fatal = |error| gather.give_up("start the plan", error);
    let (rank, me, graph) = (&run.rank, run.rank.number(), run.plan.graph());
    let proposals = agree::exchange(gather, run, role).map_err(fatal)?;
    let config = Arc::new(agree::agree(run, gather.status.number, &proposals)?);
    let traffic = Traffic::of(&config, me);

    let local = (0..config.actors()).filter(|&actor| config.ranks[actor] == me);
    let bind = |id| {
        let actor = actor(graph.actor_name(id));
        let actor = actor.ok_or_else(|| Error::usage("this rank has more than one actor"))?;
        actor.bind(graph, id)
    };
    let mut turn = None;
    let actors: Result<Vec<_>> = open::check_device(rank, &config).and_then(|taken| {
        turn = taken;
        local.clone().map(ActorId::from_index).map(bind).collect()
    });
    let programs = Vec::from_iter(local.map(|actor| Program::compile(&config, actor, &traffic)));

    // Before the last exchange, since after it a quick rank may finish and leave.
    let ends = traffic.depths.keys().flat_map(|&(from, to)| [from, to]);
    for &peer in BTreeSet::from_iter(ends.map(|party| config.ranks[party])).range(..me) {
        rank.meeting.watch(peer).map_err(fatal)?;
    }
    let clock = (config.record).then(|| rank.registry.clock.aligned(&rank.meeting));
    let ready = Message::Ready(actors.as_ref().map(drop).map_err(Error::clone));
    let all_ready = gather.all(ready, |message| match message {
        Message::Ready(ready) => Some(ready),
        _ => None,
    });
    let (all_ready, actors) = (all_ready.map_err(fatal)?, actors?);
    for (other, ready) in all_ready.into_iter().enumerate() {
        let context = format!("rank {other} cannot run the plan");
        ready.map_err(|error| error.context(context).at_rank(other))?;
    }

    let mut links = open::lanes(gather, &config, &traffic, &proposals).map_err(fatal)?;
    open::device(gather, &config).map_err(fatal)?;
    let user = (config.device.as_ref()).and_then(|used| used.actors.get(&me).copied());
    let caller = config.caller().and_then(|caller| links.remove(&caller));
    let engine = |(program, links): (Program, Links)| {
        let turn = turn.take_if(|_| user == Some(program.actor));
        Engine::new(program, links, turn, clock.map(Recorder::new))
    };
    let engines = programs.into_iter().zip(links.into_values()).map(engine);
    Ok(Started {
        actors: engines.zip(actors).collect(),
        caller,
        status: Arc::clone(gather.status),
    })
}
