use opweave_select::{Environment, InstanceType, JobQueue, Need, Order, choose};

use crate::{c5, gpu_queue, hosts, names, p4d};

fn ranked(order: &str, need: Need, queues: &[JobQueue]) -> String {
    let order = Order::from_name(order, &need).unwrap();
    names(choose(queues.to_vec(), "*", &need, order).kept()).join(" ")
}

#[test]
fn free_capacity_compares_the_freest_environments_in_turn() {
    let queue = |name: &str, free: &[u64]| {
        let each = free.iter().map(|&free| hosts("e", p4d(), 8, 8 - free));
        each.fold(JobQueue::new(name), JobQueue::with_environment)
    };
    let fraction = hosts("e", p4d(), 8, 0).with_used_vcpus(5 * 96 - 1);
    let queues = [
        queue("a", &[2, 2, 2]),
        queue("b", &[3]),
        queue("c", &[0, 3]),
        queue("d", &[1, 3]),
        JobQueue::new("e").with_environment(fraction),
        JobQueue::new("f").with_environment(hosts("e", p4d(), 8, 9)),
        JobQueue::new("g").with_environment(hosts("e", c5(), 4, 0)),
    ];
    let order = ranked("free-capacity", Need::new(1), &queues);
    assert_eq!(order, "g e d c b a f");
}

#[test]
fn the_plain_measures_break_ties_by_name() {
    let queues = [
        gpu_queue("b", 4, 1).with_waiting(2, 192).with_priority(-1),
        gpu_queue("a", 4, 2).with_waiting(2, 192).with_priority(7),
        gpu_queue("Z", 4, 2).with_priority(7),
    ];
    let by = |order| ranked(order, Need::new(1), &queues);
    assert_eq!(by("utilization"), "Z b a");
    assert_eq!(by("backlog"), "Z a b");
    assert_eq!(by("priority"), "Z a b");
    assert_eq!(by("name"), "Z a b");
    assert_eq!(Order::from_name("fastest", &Need::new(1)), None);
}

#[test]
fn soonest_puts_room_first_and_a_blocked_queue_last() {
    let queues = [
        gpu_queue("blocked", 64, 0).with_blocked("no capacity"),
        gpu_queue("long", 8, 8).with_waiting(20, 40 * 96),
        gpu_queue("promised", 8, 4).with_waiting(1, 8 * 96),
        gpu_queue("room", 4, 2),
        gpu_queue("short", 64, 63),
        JobQueue::new("unknown").with_environment(Environment::new("e", 96).with_used_vcpus(96)),
    ];
    let order = ranked("soonest", Need::new(2), &queues);
    assert_eq!(order, "room short promised long unknown blocked");
}

#[test]
fn soonest_counts_a_shared_host_by_the_scarcest_resource() {
    let partition = |name: &str, used| {
        let node = InstanceType::new("node", 16, 1000).with_gpus(4);
        let nodes = hosts(name, node, 1, 0).with_shared(true);
        JobQueue::new(name).with_environment(nodes.with_used_vcpus(used))
    };
    let queues = [partition("a", 12), partition("b", 8)];
    assert_eq!(ranked("soonest", Need::new(2).with_gpus(1), &queues), "b a");
}

#[test]
fn soonest_counts_the_backlog_of_queues_that_come_first_on_the_same_hosts() {
    let on_pool = |name: &str, priority| {
        let queue = JobQueue::new(name).with_priority(priority);
        queue.with_environment(hosts("pool", p4d(), 16, 16))
    };
    let queues = [
        on_pool("a-low", 1),
        on_pool("b-busy", 5).with_waiting(10, 40 * 96),
        on_pool("c-high", 9),
        gpu_queue("d-apart", 16, 16).with_waiting(1, 96),
    ];
    let order = ranked("soonest", Need::new(1), &queues);
    assert_eq!(order, "c-high d-apart a-low b-busy");
}

#[test]
fn with_room_everywhere_soonest_spares_large_hosts_and_large_gaps() {
    let queues = [
        gpu_queue("a-wide", 64, 0),
        gpu_queue("b-tight", 8, 6),
        JobQueue::new("c-small").with_environment(hosts("e", c5(), 64, 0)),
    ];
    let order = ranked("soonest", Need::new(2).with_cpus(8.0), &queues);
    assert_eq!(order, "c-small b-tight a-wide");
}
