//! Starting a run: the ranks agree on it, bind their tasks, and open their lanes.

mod agree;
mod stage;
mod traffic;
mod wire;

use std::collections::BTreeSet;
use std::sync::Arc;

pub(crate) use agree::Role;
use agree::{Card, agree};
use opweave_graph::ActorId;
pub(crate) use stage::Stage;
pub(crate) use traffic::Traffic;

use crate::actor::Actor;
use crate::deadlock::Seat;
use crate::engine::{Engine, Links, Program};
use crate::error::{Error, ErrorKind, Result};
use crate::post::Post;
use crate::recording::{Clock, Recorder};
use crate::run::Run;

/// This rank's parties, ready to go.
pub(crate) struct Started<'a, S> {
    pub(crate) actors: Vec<(Engine, Actor<'a, S>)>,
    pub(crate) caller: Option<Links>,
    pub(crate) seat: Arc<Seat>,
}

pub(crate) fn start<'a, S>(
    run: &Run,
    role: Role,
    actor: impl FnMut(&str) -> Option<Actor<'a, S>>,
) -> Result<Started<'a, S>> {
    run.job.check()?;
    let board = run.job.board();
    let number = board.start_run();
    let post = Post {
        job: &run.job,
        run: number,
        seat: &board.ledger.seat(number),
        timeout: run.timeout,
    };
    let started = set_up(&post, run, role, actor);
    board.end_set_up(post.run);
    started
}

/// An error that every rank comes to leaves the job usable. Any other goes through `give_up`.
fn set_up<'a, S>(
    post: &Post<'_>,
    run: &Run,
    role: Role,
    mut actor: impl FnMut(&str) -> Option<Actor<'a, S>>,
) -> Result<Started<'a, S>> {
    let fatal = |error| post.give_up("start the plan", error);
    let (me, graph) = (run.job.rank(), run.plan.graph());
    let cards = swap_cards(post, &Card::new(run, role)).map_err(fatal)?;
    let stage = Arc::new(agree(run, post.run, &cards)?);
    let traffic = Traffic::of(&stage, me);

    let local: Vec<_> = (0..stage.actors())
        .filter(|&actor| stage.ranks[actor] == me)
        .collect();
    let bind = |&index: &usize| {
        let id = ActorId::from_index(index);
        let actor = actor(graph.actor_name(id))
            .ok_or_else(|| Error::usage("this rank has more than one actor"))?;
        actor.bind(graph, id)
    };
    let actors = wire::check_device(post, &stage)
        .and_then(|()| local.iter().map(bind).collect::<Result<Vec<_>>>());
    let programs: Vec<_> = local
        .iter()
        .map(|&actor| Program::compile(&stage, actor, &traffic))
        .collect();

    // Before the last exchange, since after it a quick rank may finish and leave.
    let peers: BTreeSet<_> = traffic
        .depths
        .keys()
        .flat_map(|&(from, to)| [stage.ranks[from], stage.ranks[to]])
        .collect();
    peers
        .range(..me)
        .try_for_each(|&peer| post.meeting().watch(peer))
        .map_err(|error| fatal(error.into()))?;
    let clock = stage.record.then(|| Clock::shared(&run.job));
    let problem = actors
        .as_ref()
        .err()
        .map(ToString::to_string)
        .unwrap_or_default();
    let problems = post.gather(problem.as_bytes()).map_err(fatal)?;
    let actors = actors?;
    if let Some((rank, problem)) = problems
        .iter()
        .enumerate()
        .find(|(_, problem)| !problem.is_empty())
    {
        let problem = String::from_utf8_lossy(problem);
        return Err(
            Error::usage(format_args!("rank {rank} cannot run the plan: {problem}")).at_rank(rank),
        );
    }

    let mut links = wire::open_lanes(post, &stage, &traffic, &cards).map_err(fatal)?;
    let mut device = wire::open_device(post, &stage).map_err(fatal)?;
    let caller = stage.caller().and_then(|caller| links.remove(&caller));
    let engine = |(program, links): (Program, Links)| {
        let device = device
            .take_if(|(user, _)| *user == program.actor)
            .map(|(_, device)| device);
        Engine::new(
            run.job.board().post(program),
            links,
            device,
            clock.map(Recorder::new),
        )
    };
    let engines = programs.into_iter().zip(links.into_values()).map(engine);
    Ok(Started {
        actors: engines.zip(actors).collect(),
        caller,
        seat: Arc::clone(post.seat),
    })
}

fn swap_cards(post: &Post<'_>, mine: &Card) -> Result<Vec<Card>> {
    let garbled = |cause| {
        Error::new(
            ErrorKind::Lost,
            format_args!("the ranks are out of step with each other: {cause}"),
        )
    };
    let cards = post.gather(&serde_json::to_vec(mine).map_err(garbled)?)?;
    cards
        .iter()
        .map(|card| serde_json::from_slice(card).map_err(garbled))
        .collect()
}
