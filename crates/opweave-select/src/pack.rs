//! Packing replicas onto hosts that they share.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::need::{Resource, Role};
use crate::{InstanceType, Need};

/// Whether every replica finds room on the idle hosts of these types.
pub(crate) fn fits<'a>(
    types: impl IntoIterator<Item = &'a InstanceType>,
    max_vcpus: u64,
    need: &Need,
) -> bool {
    total(need, &Resource::MilliCpus) <= times(max_vcpus, 1000)
        && placed(types, max_vcpus, need) == need.replicas()
}

/// What all replicas together need of `resource`.
pub(crate) fn total(need: &Need, resource: &Resource) -> u128 {
    let of = |role: &Role| Some(times(role.replicas, *role.amounts.get(resource)?));
    let amounts = need.roles.iter().filter_map(of);
    amounts.fold(0, u128::saturating_add)
}

/// Exact, since a product that saturated would pass for being within the largest limit.
pub(crate) fn times(count: u64, each: u64) -> u128 {
    u128::from(count) * u128::from(each)
}

pub(crate) fn host_count(host: &InstanceType, max_vcpus: u64) -> u64 {
    // A ceiling below one host still allows part of one.
    let allowed = (max_vcpus / host.vcpus.max(1)).max(1);
    host.hosts.unwrap_or(allowed)
}

/// How many replicas find room, by first fit with the largest first. That is exact for one role
/// or one host. The time does not depend on the number of hosts or replicas.
pub(crate) fn placed<'a>(
    types: impl IntoIterator<Item = &'a InstanceType>,
    max_vcpus: u64,
    need: &Need,
) -> u64 {
    let idle = |host| Hosts {
        host,
        count: host_count(host, max_vcpus),
        taken: BTreeMap::new(),
    };
    let mut pool: Vec<Hosts<'_>> = types.into_iter().map(idle).collect();
    // Smallest first, so that a replica that could go anywhere leaves the scarce hosts alone.
    pool.sort_by_key(|hosts| (hosts.host.gpus, hosts.host.vcpus, hosts.host.memory_mib));
    let mut roles: Vec<&Role> = need.roles.iter().collect();
    roles.sort_by_key(|role| {
        let amount = |resource| role.amounts.get(&resource).copied();
        let sizes = [Resource::Gpus, Resource::MilliCpus, Resource::MemoryMib].map(amount);
        Reverse((role.instance_type.is_some(), sizes))
    });

    let mut placed = 0u64;
    for role in roles {
        let mut left = role.replicas;
        let mut filled = Vec::new();
        for hosts in &mut pool {
            // First the hosts that the role fills, then one more for the rest.
            for _ in 0..2 {
                let each = hosts.room_for(role).min(left);
                let count = left.checked_div(each).unwrap_or(0).min(hosts.count);
                if count > 0 {
                    filled.push(hosts.split_off(count, role, each));
                    left -= count * each;
                }
            }
        }
        pool.retain(|hosts| hosts.count > 0);
        pool.splice(0..0, filled);
        placed = placed.saturating_add(role.replicas - left);
    }
    placed
}

/// Hosts of one type that are equally full.
struct Hosts<'a> {
    host: &'a InstanceType,
    count: u64,
    taken: BTreeMap<Resource, u64>,
}

impl Hosts<'_> {
    /// How many more replicas of `role` one of these hosts holds.
    fn room_for(&self, role: &Role) -> u64 {
        if !role.allows(self.host) {
            return 0;
        }
        let room = role.amounts.iter().map(|(resource, amount)| {
            let taken = self.taken.get(resource).copied().unwrap_or(0);
            (resource.on(self.host) - taken) / amount
        });
        room.min().unwrap_or(u64::MAX)
    }

    /// Takes `count` of these hosts and puts `each` replicas on every one.
    fn split_off(&mut self, count: u64, role: &Role, each: u64) -> Self {
        self.count -= count;
        let mut taken = self.taken.clone();
        for (resource, amount) in &role.amounts {
            *taken.entry(resource.clone()).or_default() += amount * each;
        }
        let host = self.host;
        Self { host, count, taken }
    }
}
