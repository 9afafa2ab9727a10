//! Opening a run's lanes, and its communicator.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::agree::Card;
use super::stage::Stage;
use super::traffic::Traffic;
use crate::device::{Communicator, DeviceSetup};
use crate::engine::Links;
use crate::error::{Error, ErrorKind, Result, with_sources};
use crate::post::Post;
use crate::transport::{self, Lane, THREAD, Wiring};

/// The links of each party on this rank.
pub(super) fn open_lanes(
    post: &Post<'_>,
    stage: &Arc<Stage>,
    traffic: &Traffic,
    cards: &[Card],
) -> Result<BTreeMap<usize, Links>> {
    let (me, parties) = (post.meeting().rank(), stage.ranks.len());
    let local = (0..parties).filter(|&party| stage.ranks[party] == me);
    let mut links: BTreeMap<_, _> = local
        .map(|party| {
            (
                party,
                Links::new(post.job.clone(), Arc::clone(stage), party),
            )
        })
        .collect();

    let mut waiting = BTreeMap::new();
    for (&(from, to), &depth) in &traffic.depths {
        let (id, outgoing) = ((from * parties + to) as u64, stage.ranks[from] == me);
        let peer = stage.ranks[if outgoing { to } else { from }];
        if peer == me {
            let (sender, receiver) = transport::queue();
            links
                .entry(from)
                .and_modify(|links| links.end(to, THREAD).sender = Some(sender));
            links
                .entry(to)
                .and_modify(|links| links.end(from, THREAD).receiver = Some(receiver));
        } else {
            waiting.insert(
                id,
                Lane {
                    id,
                    peer,
                    outgoing,
                    depth,
                },
            );
        }
    }

    let ranks_on_host = cards
        .iter()
        .filter(|card| card.host == cards[me].host)
        .count();
    let pair = |id: u64| (id as usize / parties, id as usize % parties);
    for transport in &post.job.options().transports {
        let name = transport.name();
        let shared = |lane: &&Lane| {
            cards[lane.peer]
                .transports
                .iter()
                .any(|theirs| theirs == name)
        };
        let lanes: Vec<_> = waiting.values().filter(shared).copied().collect();
        if lanes.is_empty() {
            continue;
        }
        let opened = transport.open(&Wiring {
            post,
            lanes,
            pool_limit: stage.pool_limit,
            ranks_on_host,
        })?;
        for (id, sender) in opened.senders {
            let (from, to) = pair(id);
            if let (Some(_), Some(links)) = (waiting.remove(&id), links.get_mut(&from)) {
                links.end(to, name).sender = Some(sender);
            }
        }
        for (id, receiver) in opened.receivers {
            let (from, to) = pair(id);
            if let (Some(_), Some(links)) = (waiting.remove(&id), links.get_mut(&to)) {
                links.end(from, name).receiver = Some(receiver);
            }
        }
    }
    match waiting.values().next() {
        None => Ok(links),
        Some(&Lane { peer, .. }) => Err(Error::usage(format_args!(
            "no transport connects rank {me}, which has {:?}, with rank {peer}, which has {:?}",
            cards[me].transports, cards[peer].transports,
        ))),
    }
}

/// Fails unless this rank could open a communicator, should the run need one.
pub(super) fn check_device(post: &Post<'_>, stage: &Stage) -> Result<()> {
    let here = |actor: &usize| stage.ranks[*actor] == post.meeting().rank();
    match &post.job.options().device {
        None if stage.on_device => Err(Error::usage(
            "the plan uses NCCL, but this program was built without it\n\
             hint: turn on opweave's `nccl` feature, or set OPWEAVE_NCCL=emulate to run on the CPU",
        )),
        Some(device) if stage.device_actors().iter().any(here) => device
            .check()
            .map_err(|cause| Error::usage(with_sources(&*cause))),
        _ => Ok(()),
    }
}

/// This rank's communicator, and the actor that uses it.
pub(super) fn open_device(
    post: &Post<'_>,
    stage: &Stage,
) -> Result<Option<(usize, Box<dyn Communicator>)>> {
    let Some(transport) = post
        .job
        .options()
        .device
        .as_ref()
        .filter(|_| stage.on_device)
    else {
        return Ok(None);
    };
    let actors = stage.device_actors();
    let mut ranks: Vec<_> = actors.iter().map(|&actor| stage.ranks[actor]).collect();
    ranks.sort_unstable();
    let pairs = stage
        .device_pairs()
        .into_iter()
        .map(|(from, to)| (stage.ranks[from], stage.ranks[to]))
        .collect();
    let opened = transport.open(&DeviceSetup {
        post,
        ranks,
        pairs,
        groups: &stage.groups,
    });
    let communicator = opened.map_err(|cause| match cause.downcast::<Error>() {
        Ok(ours) => *ours,
        Err(cause) => Error::new(ErrorKind::Lost, with_sources(&*cause)),
    })?;
    match (
        actors
            .into_iter()
            .find(|&actor| stage.ranks[actor] == post.meeting().rank()),
        communicator,
    ) {
        (Some(actor), Some(communicator)) => Ok(Some((actor, communicator))),
        (Some(_), None) => Err(Error::new(
            ErrorKind::Lost,
            "the device transport gave no communicator",
        )),
        (None, _) => Ok(None),
    }
}
