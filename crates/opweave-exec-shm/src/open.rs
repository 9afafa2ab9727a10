//! How two ranks find out that they share memory, and open their lanes in it.
//!
//! Each tells the other which file system it has. If it seems to be the same, each makes a
//! segment, says where it is, and says whether it could map the other's. Only that proves
//! anything, since containers on one host may or may not share `/dev/shm`, or run as one user.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use memmap2::MmapRaw;
use opweave_exec::transport::{Lane, Opened, Wiring};
use opweave_exec::{Error, ErrorKind};

use crate::files::{self, Id, Names};
use crate::lane::{ShmReceiver, ShmSender};
use crate::pool::{Pool, reserve};
use crate::segment::{LINE, RingPlace, Segment};

/// With fewer, the writer would often have to look at how far the reader has got.
const LEAST_SLOTS: usize = 32;

pub(crate) fn open(folder: &Path, wiring: &Wiring<'_>) -> Result<Opened, Error> {
    let random = || {
        getrandom::u64().map_err(|cause| {
            Error::new(
                ErrorKind::Lost,
                format_args!("cannot get a random number: {cause}"),
            )
        })
    };
    let id = [random()?, random()?];
    let near = find_near_peers(folder, id, wiring)?;
    let mut attempt = Attempt {
        folder,
        wiring,
        id,
        named: false,
        near,
        opened: Opened::default(),
    };
    attempt.run()?;
    if !attempt.near.is_empty() {
        files::sweep(folder);
        let _ours = Names(vec![files::path(folder, id)]);
        // If a peer dies now, it falls to this rank to remove its file.
        let mut theirs = Names(
            attempt
                .near
                .values()
                .map(|&id| files::path(folder, id))
                .collect(),
        );
        attempt.named = true;
        attempt.run()?;
        // A peer's other readers may still need its name.
        theirs.0.clear();
    }
    Ok(attempt.opened)
}

/// The peers that seem to have the same `folder`, with the ids of their segments.
fn find_near_peers(
    folder: &Path,
    id: Id,
    wiring: &Wiring<'_>,
) -> Result<BTreeMap<usize, Id>, Error> {
    let identity = files::identity(folder).ok();
    let card = identity
        .as_ref()
        .map(|identity| [&encode(id)[..], identity].concat())
        .unwrap_or_default();
    let peers = wiring.peers();
    peers
        .iter()
        .try_for_each(|&peer| wiring.tell(peer, &card))?;
    let mut near = BTreeMap::new();
    for peer in peers {
        let card = wiring.hear(peer)?;
        if let (&[high, low, ..], Some(theirs)) = (&decode(&card)[..], card.get(size_of::<Id>()..))
            && identity.as_deref() == Some(theirs)
        {
            near.insert(peer, [high, low]);
        }
    }
    Ok(near)
}

struct Attempt<'a> {
    folder: &'a Path,
    wiring: &'a Wiring<'a>,
    id: Id,
    /// Whether the files have names.
    named: bool,
    /// The peers with which it has not worked yet.
    near: BTreeMap<usize, Id>,
    opened: Opened,
}

/// This rank's segment.
struct Own {
    pool: Arc<Pool>,
    /// Where its file is, where its pool starts, and how much of that may be held.
    facts: Vec<u64>,
    /// Each outgoing lane, with the offset of its ring.
    rings: Vec<(Lane, usize, RingPlace)>,
}

impl Attempt<'_> {
    fn run(&mut self) -> Result<(), Error> {
        if self.near.is_empty() {
            return Ok(());
        }
        let (wiring, ours) = (self.wiring, self.create()?);
        for &peer in self.near.keys() {
            wiring.tell(
                peer,
                &ours
                    .as_ref()
                    .map(|ours| ours.describe(peer))
                    .unwrap_or_default(),
            )?;
        }
        let mut incoming = BTreeMap::new();
        for (&peer, &id) in &self.near {
            let rings = self
                .map_rings(peer, id, &decode(&wiring.hear(peer)?))
                .filter(|_| ours.is_some());
            wiring.tell(peer, &[u8::from(rings.is_some())])?;
            incoming.extend(rings.map(|rings| (peer, rings)));
        }
        for &peer in self.near.keys() {
            if wiring.hear(peer)? != [1] {
                incoming.remove(&peer);
            }
        }

        self.near.retain(|peer, _| !incoming.contains_key(peer));
        if let Some(Own { pool, rings, .. }) = ours {
            for (lane, _, ring) in rings
                .into_iter()
                .filter(|(lane, ..)| incoming.contains_key(&lane.peer()))
            {
                // SAFETY: the file is new, and each of its rings is listed once.
                self.opened
                    .sender(&lane, unsafe { ShmSender::new(ring, Arc::clone(&pool)) });
            }
        }
        for (lane, ring) in incoming.into_values().flatten() {
            // SAFETY: the owner names a ring only to the rank at the other end of its lane.
            self.opened
                .receiver(&lane, unsafe { ShmReceiver::new(ring) });
        }
        Ok(())
    }

    /// `None` if there is no shared memory to be had here. Having too little is an error, since
    /// the user would otherwise never learn why the job is slow.
    fn create(&self) -> Result<Option<Own>, Error> {
        let Self { folder, wiring, .. } = *self;
        let lanes = wiring
            .lanes()
            .iter()
            .filter(|lane| lane.is_outgoing() && self.near.contains_key(&lane.peer()));
        let mut pool_start = LINE;
        let place = |&lane: &Lane| {
            let end =
                pool_start.saturating_add(Segment::ring_size(slots(&lane)).unwrap_or(usize::MAX));
            (lane, std::mem::replace(&mut pool_start, end))
        };
        let places: Vec<_> = lanes.map(place).collect();
        let size = pool_start.saturating_add(wiring.pool_limit());
        let Ok(file) = files::create(folder, self.named.then_some(self.id), size) else {
            return Ok(None);
        };
        reserve(&file, folder, 0, pool_start)?;
        // A file system without a size reports no blocks at all.
        let space = rustix::fs::fstatvfs(&file)
            .ok()
            .filter(|space| space.f_blocks > 0);
        let share = space.map_or(u64::MAX, |space| {
            space.f_bavail * space.f_frsize / wiring.ranks_on_host() as u64
        });
        let most_held = share.min(wiring.pool_limit() as u64) / 2;
        Ok(MmapRaw::map_raw(&file).ok().and_then(|map| {
            let segment = Segment::new(map, pool_start, most_held)?;
            segment.set_id(self.id);
            let ring = |(lane, at)| Some((lane, at, segment.ring(at, slots(&lane))?));
            let rings = places.into_iter().map(ring).collect::<Option<_>>()?;
            let facts = [
                &files::locate(&file).ok()?[..],
                &[pool_start as u64, most_held],
            ]
            .concat();
            Some(Own {
                pool: Arc::new(Pool::new(segment, file, folder)),
                facts,
                rings,
            })
        }))
    }

    /// The rings of the lanes from `peer`, in the segment that it has described.
    fn map_rings(
        &self,
        peer: usize,
        id: Id,
        description: &[u64],
    ) -> Option<Vec<(Lane, RingPlace)>> {
        let (&[process, descriptor, inode, pool_start, most_held], offsets) =
            description.split_first_chunk()?;
        let offsets: BTreeMap<_, _> = offsets
            .as_chunks()
            .0
            .iter()
            .map(|&[lane, at]| (lane, at as usize))
            .collect();
        let file = if self.named {
            files::open_named(&files::path(self.folder, id))
        } else {
            files::open_nameless(self.folder, [process, descriptor, inode])
        };
        let segment = Segment::new(
            MmapRaw::map_raw(&file.ok()?).ok()?,
            pool_start as usize,
            most_held,
        )?;
        // Machines started from one snapshot can agree in all else.
        let segment = Some(segment).filter(|segment| segment.id() == id)?;
        let lanes = self
            .wiring
            .lanes()
            .iter()
            .filter(|lane| !lane.is_outgoing() && lane.peer() == peer);
        lanes
            .map(|&lane| Some((lane, segment.ring(*offsets.get(&lane.id())?, slots(&lane))?)))
            .collect()
    }
}

impl Own {
    fn describe(&self, peer: usize) -> Vec<u8> {
        let rings = self.rings.iter().filter(|(lane, ..)| lane.peer() == peer);
        encode(
            self.facts
                .iter()
                .copied()
                .chain(rings.flat_map(|&(lane, at, _)| [lane.id(), at as u64])),
        )
    }
}

fn slots(lane: &Lane) -> usize {
    lane.depth().max(LEAST_SLOTS)
}

fn encode(numbers: impl IntoIterator<Item = u64>) -> Vec<u8> {
    numbers.into_iter().flat_map(u64::to_le_bytes).collect()
}

fn decode(letter: &[u8]) -> Vec<u64> {
    letter
        .as_chunks()
        .0
        .iter()
        .copied()
        .map(u64::from_le_bytes)
        .collect()
}
