//! How two ranks find out that they share memory, and open their lanes in it.
//!
//! Each tells the other three things in turn: which file system it has and what its file will be
//! called; where its rings are; and whether it could map the other's file. Only the last proves
//! anything, since containers on one host may or may not share `/dev/shm`, or run as one user.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::MmapRaw;
use opweave_exec::transport::{Lane, Opened, Wiring};
use opweave_exec::{Error, ErrorKind};

use crate::files::{self, Name, Names};
use crate::lane::{ShmReceiver, ShmSender, number};
use crate::pool::{Pool, reserve};
use crate::segment::{LINE, RingPlace, Segment};

/// With fewer, the writer would often have to look at how far the reader has got.
const LEAST_SLOTS: usize = 32;

pub(crate) fn open(folder: &Path, wiring: &Wiring<'_>) -> Result<Opened, Error> {
    let mut name = Name::default();
    getrandom::fill(&mut name).map_err(|cause| {
        Error::new(
            ErrorKind::Lost,
            format_args!("cannot get a random name: {cause}"),
        )
    })?;
    let near = find_near_peers(folder, name, wiring)?;
    let mut opened = Opened::default();
    if near.is_empty() {
        return Ok(opened);
    }
    files::sweep(folder);
    // If a peer dies now, it falls to this rank to remove its file.
    let mut theirs_named = Names(near.values().cloned().collect());
    let ours_named = Names(vec![files::path(folder, name)]);

    let lanes = || {
        wiring
            .lanes()
            .iter()
            .filter(|lane| near.contains_key(&lane.peer()))
    };
    let outgoing: Vec<_> = lanes().filter(|lane| lane.is_outgoing()).collect();
    let ours = Own::create(folder, &ours_named.0[0], &outgoing, wiring)?;
    for &peer in near.keys() {
        wiring.tell(
            peer,
            &ours
                .as_ref()
                .map(|ours| ours.describe(peer))
                .unwrap_or_default(),
        )?;
    }

    let mut incoming = BTreeMap::new();
    for (&peer, path) in &near {
        let wanted: Vec<_> = lanes()
            .filter(|lane| !lane.is_outgoing() && lane.peer() == peer)
            .collect();
        let rings = map_rings(path, &wiring.hear(peer)?, &wanted).filter(|_| ours.is_some());
        wiring.tell(peer, &[u8::from(rings.is_some())])?;
        incoming.extend(rings.map(|rings| (peer, rings)));
    }
    for &peer in near.keys() {
        if wiring.hear(peer)? != [1] {
            incoming.remove(&peer);
        }
    }
    // A peer's other readers may still need its name. One that dies from here on is swept up later.
    theirs_named.0.clear();

    if let Some(Own { pool, rings, .. }) = ours {
        for (lane, _, ring) in rings
            .into_iter()
            .filter(|(lane, ..)| incoming.contains_key(&lane.peer()))
        {
            // SAFETY: the file is new, and each of its rings is listed once.
            opened.sender(&lane, unsafe { ShmSender::new(ring, Arc::clone(&pool)) });
        }
    }
    for (lane, ring) in incoming.into_values().flatten() {
        // SAFETY: the owner names a ring only to the rank at the other end of its lane.
        opened.receiver(&lane, unsafe { ShmReceiver::new(ring) });
    }
    Ok(opened)
}

/// The peers that seem to have the same `folder`, and where their files will be.
fn find_near_peers(
    folder: &Path,
    name: Name,
    wiring: &Wiring<'_>,
) -> Result<BTreeMap<usize, PathBuf>, Error> {
    let identity = files::identity(folder).ok();
    let card = identity
        .as_ref()
        .map(|identity| [&name[..], identity].concat())
        .unwrap_or_default();
    let peers = wiring.peers();
    peers
        .iter()
        .try_for_each(|&peer| wiring.tell(peer, &card))?;
    let mut near = BTreeMap::new();
    for peer in peers {
        if let Some((&name, theirs)) = wiring.hear(peer)?.split_first_chunk()
            && identity.as_deref() == Some(theirs)
        {
            near.insert(peer, files::path(folder, name));
        }
    }
    Ok(near)
}

/// This rank's segment.
struct Own {
    pool: Arc<Pool>,
    pool_start: usize,
    most_held: usize,
    /// Each outgoing lane, with the offset of its ring.
    rings: Vec<(Lane, usize, RingPlace)>,
}

impl Own {
    /// `None` if there is no shared memory to be had here. Having too little is an error, since
    /// the user would otherwise never learn why the job is slow.
    fn create(
        folder: &Path,
        path: &Path,
        lanes: &[&Lane],
        wiring: &Wiring<'_>,
    ) -> Result<Option<Self>, Error> {
        let mut offsets = vec![LINE];
        let mut pool_start = LINE;
        for lane in lanes {
            pool_start =
                pool_start.saturating_add(Segment::ring_size(slots(lane)).unwrap_or(usize::MAX));
            offsets.push(pool_start);
        }
        let Ok(file) = files::create(path, pool_start.saturating_add(wiring.pool_limit())) else {
            return Ok(None);
        };
        reserve(&file, folder, 0, pool_start)?;
        // A file system without a size reports no blocks at all.
        let space = rustix::fs::fstatvfs(&file)
            .ok()
            .filter(|space| space.f_blocks > 0);
        let share = space.map_or(usize::MAX, |space| {
            (space.f_bavail * space.f_frsize) as usize / wiring.ranks_on_host()
        });
        let most_held = share.min(wiring.pool_limit()) / 2;
        let own = MmapRaw::map_raw(&file).ok().and_then(|map| {
            let segment = Segment::new(map, pool_start, most_held as u64)?;
            let ring = |(&&lane, at)| Some((lane, at, segment.ring(at, slots(&lane))?));
            let rings = lanes.iter().zip(offsets).map(ring).collect::<Option<_>>()?;
            Some(Self {
                pool: Arc::new(Pool::new(segment, file, folder)),
                pool_start,
                most_held,
                rings,
            })
        });
        Ok(own)
    }

    fn describe(&self, peer: usize) -> Vec<u8> {
        let rings = self.rings.iter().filter(|(lane, ..)| lane.peer() == peer);
        let rings = rings.flat_map(|&(lane, at, _)| [lane.id(), at as u64]);
        let numbers = [self.pool_start as u64, self.most_held as u64]
            .into_iter()
            .chain(rings);
        numbers.flat_map(u64::to_le_bytes).collect()
    }
}

/// The rings of `lanes` in the file that a peer has described.
fn map_rings(
    path: &Path,
    mut description: &[u8],
    lanes: &[&Lane],
) -> Option<Vec<(Lane, RingPlace)>> {
    let (pool_start, most_held) = (number(&mut description)?, number(&mut description)?);
    let mut offsets = BTreeMap::new();
    while let Some(id) = number(&mut description) {
        offsets.insert(id as u64, number(&mut description)?);
    }
    let map = MmapRaw::map_raw(&files::open(path).ok()?).ok()?;
    let segment = Segment::new(map, pool_start, most_held as u64)?;
    lanes
        .iter()
        .map(|&&lane| Some((lane, segment.ring(*offsets.get(&lane.id())?, slots(&lane))?)))
        .collect()
}

fn slots(lane: &Lane) -> usize {
    lane.depth().max(LEAST_SLOTS)
}
