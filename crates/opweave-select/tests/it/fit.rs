use opweave_select::{Environment, InstanceType, JobQueue, Need, Select};

use crate::{c5, gpu_queue, hosts, p4d};

/// Why a queue with this environment is dropped, or "fits".
fn verdict(environment: &Environment, need: Need) -> String {
    let queue = JobQueue::new("q").with_environment(environment.clone());
    let selection = vec![queue].explain().filter_resource(&need);
    let dropped = selection.dropped().first();
    dropped.map_or("fits".into(), |dropped| dropped.reason.clone())
}

#[test]
fn memory_is_compared_with_the_usable_size() {
    let trn1 = hosts("e", InstanceType::new("trn1.32xlarge", 128, 507_821), 4, 0);
    assert_eq!(
        verdict(&trn1, Need::new(1).with_memory_mib(507_821)),
        "fits"
    );
    assert_eq!(
        verdict(&trn1, Need::new(1).with_memory_mib(508_416)),
        "a replica needs 508416 MiB of memory, and the most is 507821 MiB usable (trn1.32xlarge)"
    );
}

#[test]
fn one_instance_type_must_have_everything() {
    let small_gpu = InstanceType::new("g5.xlarge", 4, 15_728).with_gpus(1);
    let mixed = hosts("e", c5(), 8, 0).with_instance_type(small_gpu);
    assert_eq!(
        verdict(&mixed, Need::new(1).with_gpus(1).with_cpus(8.0)),
        "a replica needs 8 CPUs, and the most with 1 GPU is 4 (g5.xlarge)"
    );
    let roles = Need::new(1).with_gpus(1).and(Need::new(1).with_cpus(8.0));
    assert_eq!(
        verdict(&mixed, roles.clone()),
        "no one instance type suits every role"
    );
    assert_eq!(verdict(&hosts("e", p4d(), 2, 0), roles), "fits");
}

#[test]
fn each_replica_costs_a_whole_instance_however_busy_they_are() {
    let full = hosts("e", p4d(), 4, 4);
    assert_eq!(verdict(&full, Need::new(4)), "fits");
    assert_eq!(
        verdict(&full, Need::new(5).with_cpus(1.0)),
        "5 × p4d.24xlarge is 480 vCPUs, and the limit is 384"
    );
}

#[test]
fn devices_and_named_types_count() {
    let trn1 = InstanceType::new("trn1.2xlarge", 8, 31_457).with_device("neuron", 1);
    let trn1 = hosts("e", trn1, 4, 0);
    let need = || Need::new(1);
    assert_eq!(verdict(&trn1, need().with_device("neuron", 1)), "fits");
    assert_eq!(verdict(&trn1, need().with_device("efa", 0)), "fits");
    assert_eq!(
        verdict(&trn1, need().with_device("neuron", 16)),
        "a replica needs 16 neuron devices, and the most is 1 (trn1.2xlarge)"
    );
    assert_eq!(
        verdict(&trn1, need().with_instance_type("trn1.32xlarge")),
        "it has no instance type trn1.32xlarge"
    );
}

#[test]
fn spot_takes_single_nodes_only() {
    let spot = hosts("e", p4d(), 64, 0).with_multi_node(false);
    assert_eq!(verdict(&spot, Need::new(1)), "fits");
    assert_eq!(
        verdict(&spot, Need::new(2)),
        "it runs no multi-node jobs, and this one has 2 replicas"
    );
}

#[test]
fn shared_hosts_need_only_be_packed() {
    let host = InstanceType::new("node", 16, 1000).with_gpus(4);
    let two = hosts("e", host, 2, 0).with_shared(true);
    assert_eq!(verdict(&two, Need::new(u64::MAX)), "fits");
    assert_eq!(verdict(&two, Need::new(320).with_cpus(0.1)), "fits");
    assert_eq!(verdict(&two, Need::new(8).with_gpus(1)), "fits");
    assert_eq!(
        verdict(&two, Need::new(9).with_gpus(1)),
        "the job needs 9 GPUs in all, and it has 8"
    );
    assert_eq!(
        verdict(&two, Need::new(3).with_cpus(10.0)),
        "its hosts hold only 2 of the 3 replicas"
    );
    let roles = |small| {
        let small = Need::new(small).with_cpus(6.0);
        small.and(Need::new(2).with_cpus(10.0))
    };
    assert_eq!(verdict(&two, roles(2)), "fits");
    assert_eq!(
        verdict(&two, roles(3)),
        "the job needs 38 CPUs in all, and it has 32"
    );
}

#[test]
fn counted_hosts_of_several_types_are_used_together() {
    let partition = Environment::new("e", 112)
        .with_shared(true)
        .with_instance_type(p4d().with_hosts(1))
        .with_instance_type(c5().with_hosts(1));
    assert_eq!(verdict(&partition, Need::new(7).with_cpus(16.0)), "fits");
    let roles = Need::new(1).with_cpus(96.0).with_gpus(8);
    let roles = roles.and(Need::new(1).with_cpus(16.0));
    assert_eq!(verdict(&partition, roles), "fits");
    assert_eq!(
        verdict(&partition, Need::new(2).with_gpus(8)),
        "the job needs 16 GPUs in all, and it has 8"
    );
}

#[test]
fn unknown_types_are_kept_with_a_warning_and_no_free_hosts() {
    let mut partly = hosts("e", c5(), 8, 0);
    partly.unknown_types.push("p9".into());
    let queues = [Environment::new("e", 999), partly.clone()];
    let queues = queues.map(|environment| JobQueue::new("q").with_environment(environment));
    let need = Need::new(1).with_gpus(8);
    let selection = queues.to_vec().explain().filter_resource(&need);
    assert_eq!(
        selection.warnings(),
        [
            "queue q: the instance types of e are unknown, so the job may not fit",
            "queue q: the instance types of e include unknown ones (p9), so the job may not fit"
        ]
    );
    let free = selection.kept().iter();
    let free: Vec<_> = free.map(|q| q.environments[0].free_hosts()).collect();
    assert_eq!(free, [0.0, 0.0]);

    let named = |name| verdict(&partly, Need::new(1).with_instance_type(name));
    assert_eq!(named("p9.48xlarge"), "fits");
    assert_eq!(
        named("p9e.48xlarge"),
        "it has no instance type p9e.48xlarge"
    );
}

#[test]
fn only_what_can_run_the_job_is_left() {
    let queue = JobQueue::new("q")
        .with_environment(hosts("cpu", c5(), 8, 0))
        .with_environment(hosts("off", p4d(), 8, 0).disabled("it is off"))
        .with_environment(hosts("q", p4d(), 8, 0).with_instance_type(c5()));
    let left = vec![queue].filter_resource(&Need::new(2).with_gpus(1));
    assert_eq!(left, [gpu_queue("q", 8, 0)]);
}

#[test]
fn totals_past_64_bits_are_over_any_limit() {
    let host = InstanceType::new("vast", u64::MAX, 0);
    let whole = Environment::new("e", u64::MAX).with_instance_type(host.clone());
    assert_eq!(verdict(&whole, Need::new(1)), "fits");
    assert_eq!(
        verdict(&whole, Need::new(2)),
        "2 × vast is 36893488147419103230 vCPUs, and the limit is 18446744073709551615"
    );
    let shared = Environment::new("e", 1 << 60)
        .with_shared(true)
        .with_instance_type(host.with_hosts(u64::MAX));
    let need = |replicas| Need::new(replicas).with_cpus(1024.0);
    assert_eq!(verdict(&shared, need(1 << 50)), "fits");
    assert!(verdict(&shared, need(1 << 51)).starts_with("the job needs"));
}
