//! Sets up one rank's communicators for a run, and carries the run's values over them.

use opweave_exec::device::{Cancel, Communicator, DeviceCollective, DeviceSetup};
use opweave_exec::{BoxError, Layout, Tensor};
use opweave_graph::{CollectiveKind, ReduceOp};

use crate::closing::Open;
use crate::error::{Error, Result};
use crate::nccl::{Id, Library, Version, Work};

/// The communicators of a run. Every rank works out the same.
pub(crate) struct Teams {
    /// The ranks of each, in the order in which they are made.
    members: Vec<Vec<usize>>,
    /// The team of each of the run's groups. Transfers go by the first team.
    of_group: Vec<usize>,
}

pub(crate) struct Connected {
    open: Open,
    teams: Teams,
    /// Each team's number in the session, if this rank is in it.
    comms: Vec<Option<usize>>,
}

impl Teams {
    pub(crate) fn new(pairs: &[(usize, usize)], groups: &[Vec<usize>]) -> Self {
        let mut paired: Vec<_> = pairs.iter().flat_map(|&(from, to)| [from, to]).collect();
        paired.sort_unstable();
        paired.dedup();
        let mut members = Vec::from_iter(Some(paired).filter(|paired| !paired.is_empty()));
        // Each communicator costs GPU memory, so the same ranks in the same order share one.
        let team_of = |group: &Vec<usize>| {
            members
                .iter()
                .position(|team| team == group)
                .unwrap_or_else(|| {
                    members.push(group.clone());
                    members.len() - 1
                })
        };
        let of_group = groups.iter().map(team_of).collect();
        Self { members, of_group }
    }

    /// Each team's id, which its first member makes. All ranks of the job take part; one that is
    /// in no team needs no `library`.
    pub(crate) fn exchange_ids(
        &self,
        setup: &DeviceSetup<'_>,
        library: Option<Library>,
    ) -> Result<Vec<Id>, BoxError> {
        let mut letter = Vec::new();
        if let Some(library) = library {
            letter.extend(library.version.0.to_le_bytes());
            for _ in self
                .members
                .iter()
                .filter(|team| team.first() == Some(&setup.rank()))
            {
                letter.extend(library.new_id()?);
            }
        }
        let letters = setup.exchange(&letter)?;
        let mut letters: Vec<_> = letters.iter().map(Vec::as_slice).collect();

        let mut first = None;
        for &rank in setup.ranks() {
            let version = Version(i32::from_le_bytes(take(&mut letters, rank)?));
            let (other, theirs) = *first.get_or_insert((rank, version));
            if version != theirs {
                let message = format!(
                    "rank {other} has NCCL {theirs}, but rank {rank} has {version}\nhint: all ranks need the same release"
                );
                return Err(message.into());
            }
        }
        Ok(self
            .members
            .iter()
            .filter_map(|team| team.first())
            .map(|&rank| take(&mut letters, rank))
            .collect::<Result<_>>()?)
    }

    fn position(&self, team: usize, rank: usize) -> Option<usize> {
        self.members
            .get(team)?
            .iter()
            .position(|&member| member == rank)
    }
}

/// The next bytes of `rank`'s letter.
fn take<const N: usize>(letters: &mut [&[u8]], rank: usize) -> Result<[u8; N]> {
    let bytes = letters
        .get_mut(rank)
        .and_then(|letter| letter.split_off(..N)?.try_into().ok());
    bytes.ok_or_else(|| {
        Error::new(format_args!(
            "rank {rank} did not set up NCCL as this rank does"
        ))
    })
}

impl Connected {
    /// All ranks go through teams, pairs and groups in one order, so none waits for ever.
    pub(crate) fn new(
        mut open: Open,
        teams: Teams,
        ids: &[Id],
        setup: &DeviceSetup<'_>,
    ) -> Result<Self, BoxError> {
        let (rank, cancel) = (setup.rank(), setup.cancel());
        let mut comms = Vec::new();
        for (team, (members, &id)) in teams.members.iter().zip(ids).enumerate() {
            comms.push(match teams.position(team, rank) {
                Some(me) => Some(
                    open.session()?
                        .join(id, me, members.len(), &|| Ok(cancel.check()?))?,
                ),
                None => None,
            });
        }
        let mut connected = Self { open, teams, comms };
        connected.warm_up(setup)?;
        Ok(connected)
    }

    /// NCCL connects two ranks when they first talk. Doing that now keeps its cost out of the
    /// first step, and shows a bad network before any task has run.
    fn warm_up(&mut self, setup: &DeviceSetup<'_>) -> Result<(), BoxError> {
        let (rank, cancel) = (setup.rank(), setup.cancel());
        let probe = [self.open.session()?.gpu().upload(&Tensor::scalar(0u8))?];
        let layouts = [probe[0].layout().clone()];
        for &(from, to) in setup.pairs() {
            if rank == from {
                self.send(to, &probe, &cancel)?;
            } else if rank == to {
                self.receive(from, &layouts, &cancel)?;
            }
        }
        let sum = Work::Collective {
            kind: CollectiveKind::AllReduce,
            op: ReduceOp::Sum,
            root: 0,
        };
        for (group, _) in setup
            .groups()
            .iter()
            .enumerate()
            .filter(|(_, members)| members.contains(&rank))
        {
            self.run(self.teams.of_group[group], sum, &probe, &layouts, &cancel)?;
        }
        Ok(())
    }

    fn peer(&self, rank: usize) -> Result<usize> {
        let position = self.teams.position(0, rank);
        position
            .ok_or_else(|| Error::new(format_args!("the plan has no transfer with rank {rank}")))
    }

    fn run(
        &mut self,
        team: usize,
        work: Work,
        inputs: &[Tensor],
        results: &[Layout],
        cancel: &Cancel<'_>,
    ) -> Result<Vec<Tensor>, BoxError> {
        let comm = self
            .comms
            .get(team)
            .copied()
            .flatten()
            .ok_or("this rank has no part in that transfer")?;
        self.open
            .session()?
            .run(comm, work, inputs, results, &|| Ok(cancel.check()?))
    }
}

impl Communicator for Connected {
    fn send(&mut self, to: usize, tensors: &[Tensor], cancel: &Cancel<'_>) -> Result<(), BoxError> {
        self.run(0, Work::Send { to: self.peer(to)? }, tensors, &[], cancel)
            .map(drop)
    }

    fn receive(
        &mut self,
        from: usize,
        layouts: &[Layout],
        cancel: &Cancel<'_>,
    ) -> Result<Vec<Tensor>, BoxError> {
        self.run(
            0,
            Work::Receive {
                from: self.peer(from)?,
            },
            &[],
            layouts,
            cancel,
        )
    }

    fn collective(
        &mut self,
        collective: &DeviceCollective<'_>,
        tensors: &[Tensor],
        cancel: &Cancel<'_>,
    ) -> Result<Vec<Tensor>, BoxError> {
        let &DeviceCollective {
            kind,
            op,
            group,
            root,
            results,
            ..
        } = collective;
        let team = *self
            .teams
            .of_group
            .get(group)
            .ok_or("the plan has no such collective")?;
        self.run(
            team,
            Work::Collective { kind, op, root },
            tensors,
            results,
            cancel,
        )
    }

    fn close(mut self: Box<Self>, _: &Cancel<'_>) -> Result<(), BoxError> {
        self.open.orderly = true;
        Ok(())
    }

    fn abort(self: Box<Self>) {
        drop(self.open);
    }
}

#[cfg(test)]
mod tests {
    use super::Teams;

    #[test]
    fn a_group_shares_a_communicator_only_with_the_same_ranks_in_the_same_order() {
        let teams = Teams::new(&[(3, 1), (1, 3)], &[vec![3, 1], vec![1, 3], vec![0, 1]]);
        assert_eq!(teams.members, [[1, 3], [3, 1], [0, 1]]);
        assert_eq!(teams.of_group, [1, 0, 2]);
        assert_eq!(Teams::new(&[], &[vec![2, 0]]).members, [[2, 0]]);
    }
}
