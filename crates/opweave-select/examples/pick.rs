//! Picks a queue for a two-node GPU job, and says what became of the others.

#![allow(clippy::print_stdout)]

use opweave_select::{
    Direction, Environment, InstanceType, JobQueue, Need, NoQueue, Order, Select,
};

fn main() -> Result<(), NoQueue> {
    let p4d = InstanceType::new("p4d.24xlarge", 96, 1_132_462).with_gpus(8);
    let trn1 = InstanceType::new("trn1.32xlarge", 128, 503_316).with_device("neuron", 16);
    let hosts = |kind: &InstanceType, all: u64, busy: u64| {
        Environment::new(format!("{all} × {}", kind.name), all * kind.vcpus)
            .with_used_vcpus(busy * kind.vcpus)
            .with_instance_type(kind.clone())
    };
    let queues = vec![
        JobQueue::new("ml-busy").with_environment(hosts(&p4d, 16, 15)),
        JobQueue::new("ml-calm").with_environment(hosts(&p4d, 8, 1)),
        JobQueue::new("ml-release").with_environment(hosts(&p4d, 4, 0)),
        JobQueue::new("ml-spot").with_environment(hosts(&p4d, 64, 0).with_multi_node(false)),
        JobQueue::new("ml-trainium").with_environment(hosts(&trn1, 4, 0)),
        JobQueue::new("web").with_environment(hosts(&p4d, 2, 0)),
    ];

    let need = Need::new(2).with_gpus(8);
    let selection = queues
        .explain()
        .get_matching("ml-*")
        .filter_resource(&need)
        .keep_if("it is kept for releases", |q| !q.name.ends_with("-release"))
        .order_by(Order::Soonest(need), Direction::Ascending);

    for dropped in selection.dropped() {
        let (name, stage) = (&dropped.queue.name, &dropped.stage);
        println!("{stage} dropped {name}: {}", dropped.reason);
    }
    for (place, queue) in (1..).zip(selection.into_result()?) {
        println!("choice {place}: {}", queue.name);
    }
    Ok(())
}
