//! Values that take time to cross, and memory until they are used.

use opweave_graph::{ActorId, Graph, GraphBuilder, Task, Transport};
use opweave_schedule::{ErrorKind, Schedule, check, plan, reorder_with_effort};
use opweave_text::Source;
use proptest::prelude::*;

use crate::arbitrary::{config, sketch};

/// A is free to send `big` long before B needs it, and busy by the time that B does.
fn early(transport: Transport) -> GraphBuilder {
    let mut graph = Graph::builder();
    graph
        .transport(transport)
        .task(Task::new("big", "A").size(6.0))
        .task(Task::new("long", "A").cost(9.0))
        .task(Task::new("first", "B"))
        .task(Task::new("take", "B").cost(4.0).memory(3.0))
        .task(Task::new("free", "B").memory(-3.0))
        .task(Task::new("use", "B").input("big").cost(4.0));
    graph
}

#[test]
fn a_transfer_takes_the_latency_and_its_size_over_the_bandwidth() {
    for transport in [Transport::Host, Transport::Nccl] {
        let mut graph = Graph::builder();
        graph.transport(transport).latency(0.5);
        graph
            .task(Task::new("a", "A").size(12.0))
            .task(Task::new("b", "B").input("a"));
        assert_eq!(plan(&graph.build().unwrap()).unwrap().makespan(), 2.5);
        assert_eq!(
            plan(&graph.bandwidth(4.0).build().unwrap())
                .unwrap()
                .makespan(),
            5.5
        );
    }
}

#[test]
fn a_value_is_read_early_only_where_there_is_room() {
    let planned = |graph: &GraphBuilder| {
        let plan = plan(&graph.build().unwrap()).unwrap();
        (plan.makespan(), plan.peak_memory(ActorId::from_index(1)))
    };
    assert_eq!(planned(&early(Transport::Host)), (10.0, 3.0));
    assert_eq!(
        planned(early(Transport::Nccl).memory_limit(9.0)),
        (10.0, 9.0)
    );
    assert_eq!(
        planned(early(Transport::Nccl).memory_limit(8.0)),
        (14.0, 3.0)
    );
    assert_eq!(
        planned(early(Transport::Nccl).memory_limit(3.0)),
        (14.0, 3.0)
    );

    let roomy = plan(&early(Transport::Nccl).memory_limit(9.0).build().unwrap()).unwrap();
    let file = roomy
        .to_json()
        .replace("\"memory_limit\": 9", "\"memory_limit\": 8");
    let error = check(Schedule::read(&Source::from_bytes("plan.json", file).unwrap()).unwrap());
    let error = error.unwrap_err();
    assert_eq!(
        (error.kind(), error.message()),
        (
            ErrorKind::Memory,
            "B holds 9 after take, over the memory limit of 8; 6 of that is read early"
        )
    );
}

#[test]
fn the_fingerprint_covers_sizes_and_the_bandwidth() {
    let of = |size, bandwidth| {
        let graph = Graph::builder()
            .task(Task::new("a", "A").size(size))
            .bandwidth(bandwidth)
            .build();
        plan(&graph.unwrap()).unwrap().fingerprint()
    };
    assert!(of(1.0, 1.0) != of(2.0, 1.0) && of(1.0, 1.0) != of(1.0, 2.0));
}

#[test]
fn sizes_and_bandwidths_that_make_no_sense_are_refused() {
    for (size, bandwidth, cause) in [
        (-1.0, 1.0, "the `size` of task `a` is -1.0"),
        (f64::NAN, 1.0, "finite"),
        (1.0, 0.0, "`bandwidth` is 0"),
        (1.0, -2.0, "`bandwidth` is -2.0"),
        (1.0, 1e-300, "to cross"),
    ] {
        let graph = Graph::builder()
            .task(Task::new("a", "A").size(size))
            .bandwidth(bandwidth)
            .build();
        assert!(graph.unwrap_err().message().contains(cause), "{cause}");
    }
}

proptest! {
    #![proptest_config(config(4))]

    #[test]
    fn an_order_that_fits_is_planned_whatever_the_sizes(sketch in sketch(20), spare in 0..5_u8) {
        let bare = plan(&sketch.runnable()).unwrap();
        let peak = bare.graph().actors().map(|actor| bare.peak_memory(actor)).fold(0.0, f64::max);
        let graph = sketch.sized().memory_limit(peak + f64::from(spare)).build().unwrap();
        let planned = plan(&graph).unwrap();
        let reordered = reorder_with_effort(&graph, 0.001).unwrap();
        prop_assert!(reordered.lower_bound() <= reordered.plan().makespan());

        let stored = Source::from_bytes("plan.json", planned.to_json()).unwrap();
        let again = check(Schedule::read(&stored).unwrap()).unwrap();
        prop_assert_eq!((again.makespan(), again.fingerprint()), (planned.makespan(), planned.fingerprint()));
        prop_assert_eq!(graph.to_builder().build().unwrap().to_json(), graph.to_json());
    }
}
