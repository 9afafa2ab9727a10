//! Says who waits for whom when a playback has stopped short.

use opweave_graph::{ActorId, Graph, Transport};

use super::play::Stuck;
use crate::{Error, ErrorKind, Op, Schedule, story};

pub(super) fn explain(schedule: &Schedule, stuck: &Stuck) -> Error {
    let graph = schedule.graph();
    let circle = find_circle(graph, stuck);
    let links: Vec<_> = circle.iter().map(|wait| wait.tell(graph)).collect();
    let first = circle
        .first()
        .map_or("", |wait| graph.actor_name(wait.actor));
    let story = story::tell(first, &links);
    match circle.as_slice() {
        [one, other] if one.mismatches(other, graph) => {
            let second = graph.actor_name(other.actor);
            let message = format!(
                "{first} and {second} disagree on the order of their nccl transfers: {story}"
            );
            Error::new(ErrorKind::Mismatch, message)
                .with_hint("nccl messages carry no tags, so one value would be taken for the other")
        }
        _ => Error::new(ErrorKind::Hang, format!("the schedule hangs: {story}")),
    }
}

/// `actor` cannot finish `op` until `peer` moves.
struct Wait {
    actor: ActorId,
    op: Op,
    peer: ActorId,
}

/// Every transfer has both its ends, so whoever is waited for is stuck too, and the waits lead
/// into a circle. It is told from its lowest rank.
fn find_circle(graph: &Graph, stuck: &Stuck) -> Vec<Wait> {
    let mut place = vec![None; stuck.len()];
    let mut path = Vec::new();
    let mut next = graph
        .actors()
        .find_map(|actor| Wait::of(graph, stuck, actor));
    while let Some(wait) = next {
        if let Some(start) = place[wait.actor.index()].replace(path.len()) {
            path.drain(..start);
            break;
        }
        next = Wait::of(graph, stuck, wait.peer);
        path.push(wait);
    }
    let lowest = (0..path.len()).min_by_key(|&at| path[at].actor);
    path.rotate_left(lowest.unwrap_or(0));
    path
}

impl Wait {
    fn of(graph: &Graph, stuck: &Stuck, actor: ActorId) -> Option<Self> {
        let op = stuck[actor.index()]?;
        let absent_member = || {
            let members = graph
                .collective(graph.task(op.task()).collective()?)
                .tasks()
                .iter();
            let mut members = members.map(|&task| (graph.task(task).actor(), Op::Compute { task }));
            members
                .find(|&(peer, op)| stuck[peer.index()] != Some(op))
                .map(|(peer, _)| peer)
        };
        Some(Self {
            actor,
            op,
            peer: op.peer().or_else(absent_member)?,
        })
    }

    fn tell(&self, graph: &Graph) -> String {
        let task = graph.task(self.op.task());
        let (name, peer) = (task.name(), graph.actor_name(self.peer));
        match self.op {
            Op::Write { .. } => format!("waits to send {name} to {peer}"),
            Op::Read { .. } => format!("waits to receive {name} from {peer}"),
            Op::Compute { .. } => {
                let kind = task
                    .collective()
                    .map_or("collective", |id| graph.collective(id).kind().as_str());
                format!("waits in the {kind} of {name} for {peer}")
            }
        }
    }

    /// Whether real NCCL would pair these two, although they mean different values.
    fn mismatches(&self, other: &Self, graph: &Graph) -> bool {
        let blocks = |op: Op| graph.task(op.task()).transport() != Transport::Host;
        let opposite = matches!(
            (self.op, other.op),
            (Op::Write { .. }, Op::Read { .. }) | (Op::Read { .. }, Op::Write { .. })
        );
        opposite && blocks(self.op) && blocks(other.op)
    }
}
