//! The measures that queues are sorted by.

use std::cmp::Reverse;

use ordered_float::OrderedFloat;

use crate::{JobQueue, Need, soonest};

/// A measure to sort queues by. Sort after `filter_resource`, so that only the environments and
/// instance types that the job can use are counted.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// How long this job should wait. A queue that can start it now has the least wait, and a
    /// blocked one the most. The estimate in between may improve from release to release.
    Soonest(Need),
    /// The [free hosts](crate::Environment::free_hosts) of the freest environment, then of the
    /// second freest, and so on. With all those equal, more environments count as more capacity.
    FreeCapacity,
    /// [`JobQueue::utilization`].
    Utilization,
    /// The number of waiting jobs.
    Backlog,
    /// The queue's priority.
    Priority,
    /// The name, bytewise.
    Name,
}

/// Which end of a measure comes first. Ties keep their order either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// The least first.
    Ascending,
    /// The most first.
    Descending,
}

impl Order {
    /// What [`Order::from_name`] accepts.
    pub const NAMES: &[&str] = &[
        "soonest",
        "free-capacity",
        "utilization",
        "backlog",
        "priority",
        "name",
    ];

    /// The order that the command line calls `name`, for a job with this need.
    pub fn from_name(name: &str, need: &Need) -> Option<Self> {
        Some(match name {
            "soonest" => Self::Soonest(need.clone()),
            "free-capacity" => Self::FreeCapacity,
            "utilization" => Self::Utilization,
            "backlog" => Self::Backlog,
            "priority" => Self::Priority,
            "name" => Self::Name,
            _ => return None,
        })
    }

    /// The direction that puts the best queue first.
    pub fn best_first(&self) -> Direction {
        match self {
            Self::FreeCapacity | Self::Priority => Direction::Descending,
            Self::Soonest(_) | Self::Utilization | Self::Backlog | Self::Name => {
                Direction::Ascending
            }
        }
    }

    /// Why the first of `queues`, which are in this order, comes first. It is a clause.
    pub fn why_first(&self, queues: &[JobQueue]) -> &'static str {
        match self {
            Self::Soonest(need) => soonest::why_first(queues, need),
            Self::FreeCapacity => "it has the most free hosts",
            Self::Utilization => "it is the least used",
            Self::Backlog => "it has the fewest waiting jobs",
            Self::Priority => "it has the highest priority",
            Self::Name => "it is the first by name",
        }
    }

    pub(crate) fn sort(&self, queues: &mut Vec<JobQueue>, direction: Direction) {
        match self {
            Self::Soonest(need) => {
                let waits = soonest::waits(queues, need);
                let mut pairs: Vec<_> = queues.drain(..).zip(waits).collect();
                sort(&mut pairs, direction, |&(_, wait)| wait);
                queues.extend(pairs.into_iter().map(|(queue, _)| queue));
            }
            Self::FreeCapacity => sort(queues, direction, free_hosts),
            Self::Utilization => sort(queues, direction, |q| OrderedFloat(q.utilization())),
            Self::Backlog => sort(queues, direction, |q| q.waiting_jobs),
            Self::Priority => sort(queues, direction, |q| q.priority),
            Self::Name => sort(queues, direction, |q| q.name.clone()),
        }
    }
}

fn sort<T, K: Ord>(items: &mut [T], direction: Direction, key: impl Fn(&T) -> K) {
    match direction {
        Direction::Ascending => items.sort_by_cached_key(key),
        Direction::Descending => items.sort_by_cached_key(|item| Reverse(key(item))),
    }
}

/// Freest first. Lists compare item by item and then by length, which is the documented order.
fn free_hosts(queue: &JobQueue) -> Vec<OrderedFloat<f64>> {
    let environments = queue.environments.iter();
    let mut free: Vec<_> = environments.map(|e| OrderedFloat(e.free_hosts())).collect();
    free.sort_unstable_by_key(|&hosts| Reverse(hosts));
    free
}
