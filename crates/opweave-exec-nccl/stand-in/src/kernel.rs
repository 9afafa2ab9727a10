//! What one group of NCCL's calls does once its stream gets there.

use std::collections::BTreeMap;
use std::time::Duration;
use std::{io, thread};

use crate::arithmetic::reduce;
use crate::device::{Access, Region};
use crate::wire::Wire;
use crate::{Fault, broken, setting};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Function {
    Send(usize),
    Receive(usize),
    AllReduce(u32),
    ReduceScatter(u32),
    AllGather,
    Broadcast(usize),
}

#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub(crate) function: Function,
    pub(crate) from: u64,
    pub(crate) into: u64,
    pub(crate) count: usize,
    pub(crate) dtype: u32,
}

/// One direction between this member and another.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lane {
    To(usize),
    From(usize),
}

/// Something to move over a lane: what both ends must call it, and the bytes or their number.
type Parcel = (Lane, String, Vec<u8>, usize);

impl Call {
    /// The memory that the call uses, what it reads first.
    pub(crate) fn uses(&self, me: usize, members: usize) -> Vec<(u64, usize, Access)> {
        let (read, written) = match self.function {
            Function::Send(_) => (1, 0),
            Function::Receive(_) => (0, 1),
            Function::AllReduce(_) => (1, 1),
            Function::ReduceScatter(_) => (members, 1),
            Function::AllGather => (1, members),
            Function::Broadcast(root) => (usize::from(root == me), 1),
        };
        let uses = [
            (self.from, read * self.len(), Access::Read),
            (self.into, written * self.len(), Access::Write),
        ];
        uses.into_iter().filter(|&(_, len, _)| len != 0).collect()
    }

    pub(crate) fn lanes(&self, members: usize) -> Vec<Lane> {
        match self.function {
            Function::Send(to) => vec![Lane::To(to)],
            Function::Receive(from) => vec![Lane::From(from)],
            _ => (0..members)
                .flat_map(|member| [Lane::To(member), Lane::From(member)])
                .collect(),
        }
    }

    /// Whether NCCL would use another algorithm than for a few bytes, with buffers of its own.
    pub(crate) fn is_large_collective(&self) -> bool {
        !matches!(self.function, Function::Send(_) | Function::Receive(_)) && self.len() >= 1 << 20
    }

    fn len(&self) -> usize {
        let sizes = [1, 1, 4, 4, 8, 8, 2, 4, 8, 2];
        self.count
            * sizes
                .get(self.dtype as usize)
                .unwrap_or_else(|| broken("a type is one that every GPU has"))
    }

    /// What this member's part of the call moves over each of its lanes.
    fn parcels(&self, input: &[u8], members: usize) -> Vec<Parcel> {
        let (
            Self {
                function,
                count,
                dtype,
                ..
            },
            len,
        ) = (*self, self.len());
        let what = match function {
            Function::Send(_) | Function::Receive(_) => {
                format!("a transfer of {count} of type {dtype}")
            }
            _ => format!("{function:?} of {count} of type {dtype}"),
        };
        let parcel = |lane| match (lane, function) {
            (Lane::To(member), Function::ReduceScatter(_)) => {
                (lane, what.clone(), input[member * len..][..len].to_vec(), 0)
            }
            (Lane::To(_), _) => (lane, what.clone(), input.to_vec(), 0),
            (Lane::From(member), Function::Broadcast(root)) if member != root => {
                (lane, what.clone(), Vec::new(), 0)
            }
            (Lane::From(_), _) => (lane, what.clone(), Vec::new(), len),
        };
        self.lanes(members).into_iter().map(parcel).collect()
    }
}

/// Waits until the other end of each of `lanes` connects too.
pub(crate) fn connect(wire: &Wire, lanes: &[Lane]) -> io::Result<()> {
    let parcels = lanes
        .iter()
        .map(|&lane| (lane, "a first call".to_owned(), vec![0], 1));
    deliver(wire, parcels.collect()).map(drop)
}

/// `regions` are those of each call's `uses`.
pub(crate) fn run(
    wire: &Wire,
    calls: &[Call],
    regions: Vec<Region>,
    me: usize,
    members: usize,
) -> io::Result<()> {
    let slowness = setting("STAND_IN_KERNEL_MILLISECONDS").unwrap_or(0);
    thread::sleep(Duration::from_millis(slowness as u64));
    let (mut regions, mut parcels, mut outputs) = (regions.into_iter(), Vec::new(), Vec::new());
    for call in calls {
        let uses = call.uses(me, members);
        let mut region = |wanted| {
            uses.iter()
                .any(|&(.., access)| access == wanted)
                .then(|| regions.next().unwrap())
        };
        let input = region(Access::Read)
            .map(|input| input.read())
            .unwrap_or_default();
        outputs.push(region(Access::Write));
        parcels.extend(call.parcels(&input, members));
    }
    if Fault::BadNetwork.is_on() && outputs.iter().flatten().any(|output| output.len() > 1) {
        return Err(io::ErrorKind::ConnectionReset.into());
    }
    let mut arrived = deliver(wire, parcels)?;
    for (call, output) in calls.iter().zip(outputs) {
        let lanes = call
            .lanes(members)
            .into_iter()
            .filter(|lane| matches!(lane, Lane::From(_)));
        let parts: Vec<_> = lanes
            .map(|lane| arrived.get_mut(&lane).unwrap().remove(0))
            .collect();
        let result = match call.function {
            Function::AllReduce(op) | Function::ReduceScatter(op) => reduce(call.dtype, op, &parts),
            _ => parts.concat(),
        };
        output.iter().for_each(|output| output.write(&result));
    }
    Ok(())
}

/// All lanes make progress together, each in its own order.
fn deliver(wire: &Wire, parcels: Vec<Parcel>) -> io::Result<BTreeMap<Lane, Vec<Vec<u8>>>> {
    let mut lanes = BTreeMap::<_, Vec<_>>::new();
    parcels
        .into_iter()
        .for_each(|parcel| lanes.entry(parcel.0).or_default().push(parcel));
    let carry = |(lane, what, bytes, len): Parcel| match lane {
        Lane::To(member) => wire.send(member, &what, &bytes).map(|()| Vec::new()),
        Lane::From(member) => wire.receive(member, &what, len),
    };
    thread::scope(|scope| {
        let start = |(lane, parcels): (Lane, Vec<_>)| {
            (
                lane,
                scope.spawn(|| parcels.into_iter().map(carry).collect::<io::Result<_>>()),
            )
        };
        let threads: Vec<_> = lanes.into_iter().map(start).collect();
        threads
            .into_iter()
            .map(|(lane, thread)| Ok((lane, thread.join().unwrap()?)))
            .collect()
    })
}
