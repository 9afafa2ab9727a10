//! Sets up one rank's communicators as its runs need them, and carries their values.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use opweave_tensor::{BoxError, Error, Layout, Result, Tensor};
use opweave_transport::device::{
    CollectiveKind, Communicator, DeviceCollective, Patience, ReduceOp, Topology,
};
use opweave_transport::{Cancel, Peers, wire};

use crate::groups::{Added, Groups};
use crate::nccl::{Id, Library, Session, Setup, Version, Work};

const NO_PART: &str = "this rank has no part in that transfer";

pub(crate) struct NcclCommunicator {
    find: Box<dyn Fn() -> Result<Setup> + Send>,
    /// From the first run in which this rank has a part.
    session: Option<Session>,
    rank: usize,
    groups: Groups,
    /// The number in the session of each group that this rank is in.
    comms: BTreeMap<usize, usize>,
}

impl NcclCommunicator {
    pub(crate) fn new(find: impl Fn() -> Result<Setup> + Send + 'static) -> Self {
        Self {
            find: Box::new(find),
            session: None,
            rank: 0,
            groups: Groups::default(),
            comms: BTreeMap::new(),
        }
    }

    /// The id of each of the `new` groups, which its first member makes. All ranks of the job take
    /// part; one that has no part in the run needs no `library`.
    fn exchange_ids(
        &self,
        new: Range<usize>,
        topology: &Topology,
        peers: &dyn Peers,
        library: Option<Library>,
    ) -> Result<Vec<Id>, BoxError> {
        let mut ids = BTreeMap::new();
        for group in new.clone() {
            if let Some(library) = library.filter(|_| self.groups.members[group][0] == self.rank) {
                ids.insert(group, library.new_id()?.to_vec());
            }
        }
        let version = library.map_or(0, |library| library.version.0);
        let all = peers.exchange(&wire::encode(&(version, &ids)))?;

        let mut first = None;
        for &rank in &topology.ranks {
            let (version, made): (i32, BTreeMap<_, _>) = wire::decode(&all[rank])
                .ok_or_else(|| format!("rank {rank} did not set up NCCL as this rank does"))?;
            let version = Version(version);
            let (other, theirs) = *first.get_or_insert((rank, version));
            if version != theirs {
                let message =
                    format!("rank {other} has NCCL {theirs}, but rank {rank} has {version}");
                return Err(Error::usage(message)
                    .with_hint("all ranks need the same release")
                    .into());
            }
            ids.extend(made);
        }
        let id = |group| ids.remove(&group)?.try_into().ok();
        let ids: Option<_> = new.map(id).collect();
        Ok(ids.ok_or("a rank did not set up NCCL as this rank does")?)
    }

    /// NCCL connects two ranks when they first talk. Doing that now keeps its cost out of the
    /// first step, and shows a bad network before any task has run.
    fn warm_up(&mut self, added: &Added, cancel: Cancel<'_>) -> Result<(), BoxError> {
        let timeout = None;
        let wait = Patience { cancel, timeout };
        let probe = [self.upload(&Tensor::scalar(0u8))?];
        let layouts = [probe[0].layout().clone()];
        for &(from, to) in &added.pairs {
            if self.rank == from {
                self.send(to, &probe, wait)?;
            } else if self.rank == to {
                self.receive(from, &layouts, wait)?;
            }
        }
        let sum = Work::Collective {
            kind: CollectiveKind::AllReduce,
            op: ReduceOp::Sum,
            root: 0,
        };
        for &group in &added.collectives {
            if self.comms.contains_key(&group) {
                self.run(group, sum, &probe, &layouts, wait)?;
            }
        }
        self.drain(cancel)
    }

    fn session(&mut self) -> Result<&mut Session, BoxError> {
        Ok(self.session.as_mut().ok_or(NO_PART)?)
    }

    /// The group for transfers between two ranks, and the position in it of the one that is `peer`.
    fn route(&self, from: usize, to: usize, peer: usize) -> Result<(usize, usize), BoxError> {
        let group = self.groups.of_pair(from, to).ok_or(NO_PART)?;
        Ok((group, self.groups.position(group, peer).ok_or(NO_PART)?))
    }

    fn run(
        &mut self,
        group: usize,
        work: Work,
        inputs: &[Tensor],
        results: &[Layout],
        wait: Patience<'_>,
    ) -> Result<Vec<Tensor>, BoxError> {
        let comm = *self.comms.get(&group).ok_or(NO_PART)?;
        self.session()?.run(comm, work, inputs, results, wait)
    }
}

impl Communicator for NcclCommunicator {
    fn connect(&mut self, topology: &Topology, peers: &dyn Peers) -> Result<(), BoxError> {
        let (rank, added, start) = (peers.rank(), self.groups.extend(topology), Instant::now());
        self.rank = rank;
        if added.pairs.is_empty() && added.collectives.is_empty() {
            return Ok(());
        }
        let setup = topology
            .ranks
            .contains(&rank)
            .then(&self.find)
            .transpose()?;
        let library = setup.as_ref().map(|setup| setup.library);
        let ids = self.exchange_ids(added.groups.clone(), topology, peers, library)?;
        let Some(setup) = setup else {
            return Ok(());
        };
        let (gpu, version, run_ahead) = (setup.gpu, setup.library.version, setup.run_ahead);
        tracing::debug!(rank, ?gpu, %version, run_ahead, ?topology, "setting up NCCL");
        let session = match &mut self.session {
            Some(session) => session,
            none => none.insert(Session::new(setup, Some(Arc::clone(peers.meeting())))?),
        };
        session.make_room()?;
        // All ranks go through the groups in one order, so none waits for ever.
        let cancel = peers.start_wait();
        for (group, id) in added.groups.clone().zip(ids) {
            if let Some(me) = self.groups.position(group, rank) {
                let members = self.groups.members[group].len();
                self.comms
                    .insert(group, session.join(id, me, members, &cancel)?);
            }
        }
        self.warm_up(&added, &peers.start_wait())?;
        tracing::debug!(rank, took = ?start.elapsed(), "NCCL is connected and warmed up");
        Ok(())
    }

    fn send(&mut self, to: usize, tensors: &[Tensor], wait: Patience<'_>) -> Result<(), BoxError> {
        let (group, to) = self.route(self.rank, to, to)?;
        self.run(group, Work::Send { to }, tensors, &[], wait)
            .map(drop)
    }

    fn receive(
        &mut self,
        from: usize,
        layouts: &[Layout],
        wait: Patience<'_>,
    ) -> Result<Vec<Tensor>, BoxError> {
        let (group, from) = self.route(from, self.rank, from)?;
        self.run(group, Work::Receive { from }, &[], layouts, wait)
    }

    fn collective(
        &mut self,
        call: &DeviceCollective<'_>,
        tensors: &[Tensor],
        wait: Patience<'_>,
    ) -> Result<Vec<Tensor>, BoxError> {
        let &DeviceCollective { kind, op, root, .. } = call;
        let group = self.groups.of_collective(call.group).ok_or(NO_PART)?;
        let work = Work::Collective { kind, op, root };
        self.run(group, work, tensors, call.results, wait)
    }

    fn drain(&mut self, cancel: Cancel<'_>) -> Result<(), BoxError> {
        self.session()?.drain(cancel)
    }

    fn upload(&mut self, tensor: &Tensor) -> Result<Tensor, BoxError> {
        Ok(self.session()?.gpu().upload(tensor)?)
    }

    fn trim(&mut self) {
        if let Some(gpu) = self.session.as_ref().map(Session::gpu) {
            // This fails only once the context is broken, and then the memory goes with it.
            let _ = gpu.enter().and_then(|current| gpu.trim(&current));
        }
    }

    fn close(&mut self) {
        self.session.iter_mut().for_each(Session::close);
    }
}
