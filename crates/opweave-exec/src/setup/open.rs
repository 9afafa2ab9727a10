//! Opening a run's lanes, and connecting its device.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use opweave_tensor::{Error, ErrorKind, Result};
use opweave_transport::host::{Lane, Wiring};
use opweave_transport::threads::{self, THREAD};

use crate::control::Proposal;
use crate::links::Links;
use crate::program::{RunConfig, Traffic};
use crate::rank::{Gather, Rank, Turn};

/// The links of each party on this rank.
pub(super) fn lanes(
    gather: &Gather<'_>,
    config: &Arc<RunConfig>,
    traffic: &Traffic,
    proposals: &[Proposal],
) -> Result<BTreeMap<usize, Links>> {
    let (me, parties) = (gather.rank.number(), config.ranks.len());
    let local = (0..parties).filter(|&party| config.ranks[party] == me);
    let mut links =
        BTreeMap::from_iter(local.map(|party| (party, Links::new(gather.rank, config, party))));
    let mut attach = |id: u64, name, sender: Option<_>, receiver: Option<_>| {
        let (from, to) = (id as usize / parties, id as usize % parties);
        if let (Some(links), Some(sender)) = (links.get_mut(&from), sender) {
            links.end(to, name).sender = Some(sender);
        }
        if let (Some(links), Some(receiver)) = (links.get_mut(&to), receiver) {
            links.end(from, name).receiver = Some(receiver);
        }
    };

    let mut waiting = BTreeMap::new();
    for (&(from, to), &depth) in &traffic.depths {
        let (id, outgoing) = ((from * parties + to) as u64, config.ranks[from] == me);
        let peer = config.ranks[if outgoing { to } else { from }];
        if peer == me {
            let (sender, receiver) = threads::queue();
            attach(id, THREAD, Some(sender), Some(receiver));
        } else {
            waiting.insert(id, Lane::new(id, peer, outgoing, depth));
        }
    }

    let is_near = |other: &&Proposal| other.host == proposals[me].host;
    let ranks_on_host = proposals.iter().filter(is_near).count();
    for transport in &gather.rank.options.transports {
        let name = transport.name();
        let peer_has_it =
            |lane: &&Lane| proposals[lane.peer()].transports.contains(&name.to_owned());
        let lanes: Vec<_> = waiting.values().filter(peer_has_it).copied().collect();
        if lanes.is_empty() {
            continue;
        }
        let wiring = Wiring::new(gather, lanes, config.pool_limit, ranks_on_host);
        let (senders, receivers) = transport.open(&wiring)?.into_ends();
        let senders = senders.into_iter().map(|(id, end)| (id, Some(end), None));
        let receivers = receivers.into_iter().map(|(id, end)| (id, None, Some(end)));
        let mut peers = BTreeSet::new();
        for (id, sender, receiver) in senders.chain(receivers) {
            if let Some(lane) = waiting.remove(&id) {
                peers.insert(lane.peer());
                attach(id, name, sender, receiver);
            }
        }
        for peer in peers {
            let (ours, theirs) = (&proposals[me].transports, &proposals[peer].transports);
            tracing::debug!(
                rank = me,
                peer,
                ?ours,
                ?theirs,
                "using {name}: the first that both have and can open"
            );
        }
    }
    match waiting.values().next().map(Lane::peer) {
        None => Ok(links),
        Some(peer) => Err(Error::usage(format_args!(
            "no transport connects rank {me}, which has {:?}, with rank {peer}, which has {:?}",
            proposals[me].transports, proposals[peer].transports,
        ))),
    }
}

/// Fails unless this rank could use the device, should the run need it. If it does, the run has
/// its turn from now on.
pub(super) fn check_device(rank: &Rank, config: &RunConfig) -> Result<Option<Turn>> {
    match (
        &config.device,
        rank.options.device.as_ref().zip(rank.device.as_ref()),
    ) {
        (Some(_), None) => {
            let error = Error::usage("the plan uses NCCL, but this program was built without it");
            Err(error.with_hint(
                "turn on opweave's `nccl` feature, or set OPWEAVE_NCCL=emulate to run on the CPU",
            ))
        }
        (Some(used), Some((transport, device))) if used.actors.contains_key(&rank.number()) => {
            let checked = transport.check();
            checked.map_err(|cause| Error::caused_by(ErrorKind::Usage, cause))?;
            device.take_turn(config.run).map(Some)
        }
        _ => Ok(None),
    }
}

/// Connects the rank's communicator for the run.
pub(super) fn device(gather: &Gather<'_>, config: &RunConfig) -> Result<()> {
    let (Some(used), Some(device)) = (&config.device, &gather.rank.device) else {
        return Ok(());
    };
    let connected = device.communicator.lock().connect(&used.topology, gather);
    connected.map_err(|cause| match cause.downcast::<Error>() {
        Ok(ours) => *ours,
        Err(cause) => Error::caused_by(ErrorKind::Lost, cause),
    })
}
