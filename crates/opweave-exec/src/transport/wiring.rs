//! What a transport is told, and what it hands back, when a run starts.

use std::collections::BTreeSet;
use std::fmt;
use std::net::TcpStream;

use super::{Receiver, Sender, Watch};
use crate::error::Result;
use crate::post::Post;

/// A lane with one end on this rank and the other on a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lane {
    pub(crate) id: u64,
    pub(crate) peer: usize,
    pub(crate) outgoing: bool,
    pub(crate) depth: usize,
}

impl Lane {
    /// The same at both ends, and unique within the run.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The rank at the other end.
    pub fn peer(&self) -> usize {
        self.peer
    }

    /// Whether this rank has the writing end.
    pub fn is_outgoing(&self) -> bool {
        self.outgoing
    }

    /// The most messages that can ever be unread at once.
    pub fn depth(&self) -> usize {
        self.depth
    }
}

/// The lanes on offer, and the means to agree on them with the ranks at their other ends.
pub struct Wiring<'a> {
    pub(crate) post: &'a Post<'a>,
    pub(crate) lanes: Vec<Lane>,
    pub(crate) pool_limit: usize,
    pub(crate) ranks_on_host: usize,
}

impl Wiring<'_> {
    /// This rank.
    pub fn rank(&self) -> usize {
        self.post.meeting().rank()
    }

    /// The lanes that no earlier transport has opened.
    pub fn lanes(&self) -> &[Lane] {
        &self.lanes
    }

    /// The ranks at the other ends of those lanes.
    pub fn peers(&self) -> BTreeSet<usize> {
        self.lanes.iter().map(Lane::peer).collect()
    }

    /// The most bytes that this rank may hold for readers that have not come yet, and so the
    /// largest message. It is the same on every rank.
    pub fn pool_limit(&self) -> usize {
        self.pool_limit
    }

    /// How many of the job's ranks run on this host, this one included.
    #[doc(hidden)]
    pub fn ranks_on_host(&self) -> usize {
        self.ranks_on_host
    }

    /// Sends set-up data of up to 64 MiB to the same transport on `peer`, without waiting for it
    /// to be heard.
    pub fn tell(&self, peer: usize, letter: &[u8]) -> Result<()> {
        self.post.send(peer, letter)
    }

    /// What `peer` told this rank next. Everything that is told must be heard.
    pub fn hear(&self, peer: usize) -> Result<Vec<u8>> {
        self.post.receive(peer)
    }

    /// Opens an authenticated stream for an outgoing lane, without waiting for it to be accepted.
    /// `number` tells the streams of one lane apart.
    pub fn connect(&self, lane: &Lane, number: u8) -> Result<TcpStream> {
        Ok(self
            .post
            .meeting()
            .connect(lane.peer, label(lane, number))?)
    }

    /// The other end of [`connect`](Self::connect).
    pub fn accept(&self, lane: &Lane, number: u8) -> Result<TcpStream> {
        let (meeting, label) = (self.post.meeting(), label(lane, number));
        self.post
            .wait(|slice| Ok(meeting.accept(lane.peer, label, slice)?))
    }

    /// For background threads, to learn that the job is over.
    pub fn watch(&self) -> Watch {
        self.post.watch()
    }

    pub(crate) fn run(&self) -> u64 {
        self.post.run
    }
}

fn label(lane: &Lane, number: u8) -> u64 {
    lane.id << u8::BITS | u64::from(number)
}

/// The ends of lanes that a transport has opened.
#[derive(Default)]
pub struct Opened {
    pub(crate) senders: Vec<(u64, Box<dyn Sender>)>,
    pub(crate) receivers: Vec<(u64, Box<dyn Receiver>)>,
}

impl Opened {
    /// Adds the end of an outgoing lane.
    pub fn sender(&mut self, lane: &Lane, sender: impl Sender + 'static) {
        self.senders.push((lane.id, Box::new(sender)));
    }

    /// Adds the end of an incoming lane.
    pub fn receiver(&mut self, lane: &Lane, receiver: impl Receiver + 'static) {
        self.receivers.push((lane.id, Box::new(receiver)));
    }
}

impl fmt::Debug for Wiring<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Wiring")
            .field("lanes", &self.lanes)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Opened {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Opened({} senders, {} receivers)",
            self.senders.len(),
            self.receivers.len()
        )
    }
}
