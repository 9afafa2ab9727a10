//! Which ranks share one of NCCL's communicators. Every rank of a job works out the same.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use opweave_transport::device::Topology;

/// The groups that a job's runs have needed so far. Each costs time and GPU memory, so a run adds
/// only what it lacks.
#[derive(Default)]
pub(crate) struct Groups {
    /// The ranks of each, in the order in which they are made.
    pub(crate) members: Vec<Vec<usize>>,
    /// Which of them carries the transfers from one rank to another.
    of_pair: BTreeMap<(usize, usize), usize>,
    /// Which of them serves the collectives among these ranks, in this order.
    of_collective: BTreeMap<Vec<usize>, usize>,
}

/// What a run has added: the groups to make, and the pairs and collectives' groups to warm up.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Added {
    pub(crate) groups: Range<usize>,
    pub(crate) pairs: Vec<(usize, usize)>,
    pub(crate) collectives: Vec<usize>,
}

impl Groups {
    pub(crate) fn extend(&mut self, topology: &Topology) -> Added {
        let (first, mut added) = (self.members.len(), Added::default());
        let paired = BTreeSet::from_iter(topology.pairs.iter().flat_map(|&(from, to)| [from, to]));
        for &(from, to) in &topology.pairs {
            if !self.of_pair.contains_key(&(from, to)) {
                let has_both = |known: &Vec<usize>| known.contains(&from) && known.contains(&to);
                let group = self.find_or_add(has_both, paired.iter().copied());
                self.of_pair.insert((from, to), group);
                added.pairs.push((from, to));
            }
        }
        for ranks in &topology.groups {
            if !self.of_collective.contains_key(ranks) {
                let group = self.find_or_add(|known| known == ranks, ranks.iter().copied());
                self.of_collective.insert(ranks.clone(), group);
                added.collectives.push(group);
            }
        }
        added.groups = first..self.members.len();
        added
    }

    pub(crate) fn of_pair(&self, from: usize, to: usize) -> Option<usize> {
        self.of_pair.get(&(from, to)).copied()
    }

    pub(crate) fn of_collective(&self, ranks: &[usize]) -> Option<usize> {
        self.of_collective.get(ranks).copied()
    }

    pub(crate) fn position(&self, group: usize, rank: usize) -> Option<usize> {
        self.members[group]
            .iter()
            .position(|&member| member == rank)
    }

    fn find_or_add(
        &mut self,
        fits: impl Fn(&Vec<usize>) -> bool,
        ranks: impl Iterator<Item = usize>,
    ) -> usize {
        self.members.iter().position(fits).unwrap_or_else(|| {
            self.members.push(ranks.collect());
            self.members.len() - 1
        })
    }
}

#[cfg(test)]
mod tests {
    use super::{Groups, Topology};

    #[test]
    fn a_run_adds_only_what_earlier_ones_have_not() {
        let mut all = Groups::default();
        let mut add = |pairs: &[(usize, usize)], groups: &[&[usize]]| {
            let added = all.extend(&Topology {
                ranks: Vec::new(),
                pairs: pairs.to_vec(),
                groups: groups.iter().map(|group| group.to_vec()).collect(),
            });
            (added.groups, added.pairs, added.collectives)
        };
        assert_eq!(
            add(&[(3, 1), (1, 3)], &[&[3, 1], &[1, 3], &[0, 1]]),
            (0..3, vec![(3, 1), (1, 3)], vec![1, 0, 2])
        );
        assert_eq!(add(&[(1, 3)], &[&[0, 1]]), (3..3, vec![], vec![]));
        assert_eq!(add(&[(1, 0)], &[]), (3..3, vec![(1, 0)], vec![]));
        assert_eq!(
            add(&[(1, 3), (2, 3)], &[&[1, 2, 3]]),
            (3..4, vec![(2, 3)], vec![3])
        );
        assert_eq!(all.members, [&[1, 3][..], &[3, 1], &[0, 1], &[1, 2, 3]]);
        assert_eq!([all.of_pair(1, 0), all.of_pair(0, 1)], [Some(2), None]);
    }
}
