//! Laws that hold for all queues.

use opweave_select::{
    Direction, Environment, InstanceType, JobQueue, Need, Order, Select, choose, name_matches,
};
use proptest::collection::vec;
use proptest::prelude::*;

/// Mostly small, so that ties and exact fits are common, and now and then huge.
fn amount(most: u64) -> impl Strategy<Value = u64> {
    prop_oneof![30 => 0..=most, 1 => Just(u64::MAX)]
}

prop_compose! {
    fn host()(vcpus in amount(4), memory in amount(4), gpus in amount(2),
              hosts in proptest::option::weighted(0.3, amount(3))) -> InstanceType {
        let mut host = InstanceType::new("t", vcpus, memory).with_gpus(gpus);
        host.hosts = hosts;
        host
    }
}

prop_compose! {
    fn environment()(name in 0..4, most in amount(16), used in amount(16), flags in [0..5, 0..5, 0..3],
                     types in vec(host(), 0..3)) -> Environment {
        let mut environment = Environment::new(format!("e{name}"), most)
            .with_used_vcpus(used)
            .with_multi_node(flags[0] > 0)
            .with_shared(flags[2] == 0);
        environment.enabled = flags[1] > 0;
        environment.instance_types = types;
        environment
    }
}

prop_compose! {
    fn queue()(stem in 0..3usize, priority in -1..2i64, jobs in amount(1), vcpus in amount(8),
               flags in [0..8, 0..6], environments in vec(environment(), 0..3)) -> JobQueue {
        let mut queue = JobQueue::new(["a", "ab", "b"][stem])
            .with_priority(priority)
            .with_waiting(jobs, jobs.min(1) * vcpus);
        queue.enabled = flags[0] > 0;
        queue.blocked = (flags[1] == 0).then(|| "stuck".into());
        queue.environments = environments;
        queue
    }
}

prop_compose! {
    fn queues()(mut queues in vec(queue(), 0..8)) -> Vec<JobQueue> {
        for (index, queue) in queues.iter_mut().enumerate() {
            queue.name += &index.to_string();
        }
        queues
    }
}

/// (replicas, CPUs, memory, GPUs).
fn role() -> impl Strategy<Value = [u64; 4]> {
    (amount(3), amount(2), amount(2), amount(1)).prop_map(|(n, c, m, g)| [n.max(1), c, m, g])
}

fn need_of([replicas, cpus, memory, gpus]: [u64; 4]) -> Need {
    let need = Need::new(replicas).with_cpus(cpus as f64);
    need.with_memory_mib(memory).with_gpus(gpus)
}

fn need() -> impl Strategy<Value = Need> {
    vec(role(), 1..3).prop_map(|roles| roles.into_iter().map(need_of).reduce(Need::and).unwrap())
}

fn order(need: &Need, index: usize) -> Order {
    Order::from_name(Order::NAMES[index], need).unwrap()
}

fn glob(pattern: &[u8], name: &[u8]) -> bool {
    match (pattern, name) {
        ([], _) => name.is_empty(),
        ([b'*', rest @ ..], _) => (0..=name.len()).any(|skip| glob(rest, &name[skip..])),
        ([want, rest @ ..], [have, tail @ ..]) => {
            (want == have || *want == b'?') && glob(rest, tail)
        }
        _ => false,
    }
}

fn text(letters: &'static [char]) -> impl Strategy<Value = String> {
    vec(proptest::sample::select(letters), 0..5).prop_map(String::from_iter)
}

fn pattern() -> impl Strategy<Value = String> {
    text(&['a', 'b', '*', '*', '?'])
}

proptest! {
    #[test]
    fn matching_agrees_with_a_plain_matcher(pattern in pattern(), name in text(&['a', 'b', '*'])) {
        prop_assert_eq!(name_matches(&pattern)(&name), glob(pattern.as_bytes(), name.as_bytes()));
    }

    #[test]
    fn filters_commute_and_repeating_one_changes_nothing(
        queues in queues(), pattern in pattern(), need in need(),
    ) {
        let once = queues.clone().get_matching(&pattern).filter_resource(&need);
        prop_assert_eq!(&once, &queues.filter_resource(&need).get_matching(&pattern));
        prop_assert_eq!(&once, &once.clone().get_matching(&pattern).filter_resource(&need));
    }

    #[test]
    fn a_smaller_job_fits_wherever_a_larger_one_does(queues in queues(), a in role(), b in role()) {
        let smaller = need_of(std::array::from_fn(|i| a[i].min(b[i])));
        let smaller = queues.clone().filter_resource(&smaller);
        for queue in queues.filter_resource(&need_of(a)) {
            prop_assert!(smaller.iter().any(|other| other.name == queue.name));
        }
    }

    #[test]
    fn packing_agrees_with_placing_replicas_one_by_one(
        hosts in 1..4u64, has in [1..9u64, 0..9, 0..4], replicas in 1..12u64, asks in [0..4u64, 0..4, 0..2],
    ) {
        let mut free = vec![has; hosts as usize];
        let placed = (0..replicas).all(|_| {
            let host = free.iter_mut().find(|host| (0..3).all(|i| asks[i] <= host[i]));
            host.map(|host| (0..3).for_each(|i| host[i] -= asks[i])).is_some()
        });
        let host = InstanceType::new("t", has[0], has[1]).with_gpus(has[2]);
        let queue = JobQueue::new("q").with_environment(crate::hosts("e", host, hosts, 0).with_shared(true));
        let kept = vec![queue].filter_resource(&need_of([replicas, asks[0], asks[1], asks[2]]));
        prop_assert_eq!(kept.len(), usize::from(placed));
    }

    #[test]
    fn ordering_only_reorders_and_is_stable(
        queues in queues(), need in need(), by in 0..Order::NAMES.len(), up: bool,
    ) {
        let direction = if up { Direction::Ascending } else { Direction::Descending };
        let sort = |queues: Vec<JobQueue>| queues.order_by(order(&need, by), direction);
        let sorted = sort(queues.clone());
        prop_assert_eq!(&sort(sorted.clone()), &sorted);
        let by_name = |queues: Vec<JobQueue>| queues.order_by(Order::Name, Direction::Ascending);
        prop_assert_eq!(by_name(sorted), by_name(queues.clone()));

        // Copies that differ only in something unmeasured stay in their order.
        let copies: Vec<_> = queues.iter().take(1).flat_map(|queue| ["z", "a", "m"].map(|tag| {
            let mut copy = queue.clone();
            copy.disabled_reason = Some(tag.into());
            copy
        })).collect();
        prop_assert_eq!(&sort(copies.clone()), &copies);
    }

    #[test]
    fn the_account_changes_nothing_and_loses_no_queue(
        queues in queues(), pattern in pattern(), need in need(), by in 0..Order::NAMES.len(),
    ) {
        let order = order(&need, by);
        let plain = queues.clone().order_by(Order::Name, Direction::Ascending)
            .get_matching(&pattern).filter_resource(&need).order_by(order.clone(), order.best_first());
        let selection = choose(queues.iter().rev().cloned().collect(), &pattern, &need, order);
        prop_assert_eq!(selection.kept(), &plain);
        prop_assert_eq!(plain.len() + selection.dropped().len(), queues.len());
        for dropped in selection.dropped() {
            prop_assert!(queues.contains(&dropped.queue) && !dropped.reason.is_empty());
        }
    }

    #[test]
    fn soonest_takes_a_queue_with_room_if_there_is_one(mut queues in queues(), role in role()) {
        for environment in queues.iter_mut().flat_map(|queue| &mut queue.environments) {
            environment.shared = false;
        }
        let need = need_of(role);
        let selection = choose(queues, "*", &need, Order::Soonest(need.clone()));
        let has_room = |queue: &JobQueue, waiting: u64| queue.blocked.is_none()
            && queue.environments.iter().any(|e| e.instance_types.iter().any(|host| {
                role[0] as f64 * host.vcpus as f64 + waiting as f64 <= e.free_vcpus() as f64
            }));
        let kept = selection.kept();
        if kept.iter().any(|queue| queue.waiting_jobs == 0 && has_room(queue, 0)) {
            prop_assert!(has_room(&kept[0], kept[0].waiting_vcpus));
        }
        prop_assert!(kept.is_sorted_by_key(|queue| queue.blocked.is_some()));
    }
}
