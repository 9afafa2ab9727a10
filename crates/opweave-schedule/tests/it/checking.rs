use opweave_graph::{ActorId, Collective, CollectiveKind, TaskId, Transport};
use opweave_schedule::ErrorKind::{BadInput, Compute, Hang, Memory, Mismatch, Transfer};
use opweave_schedule::{Op, check};

use crate::support::{assert_refused, host, naive, nccl, one_f_one_b, schedule, task, tasks};

#[test]
fn the_naive_order_hangs_on_1f1b() {
    assert_refused(
        check(naive(&one_f_one_b(2, 2))),
        Hang,
        "the schedule hangs: rank0 waits to send 0F1 to rank1, which waits to send 1B0 to rank0",
    );
}

#[test]
fn crossing_sends_hang_only_where_they_block() {
    let (graph, lists) = ("a0 b0 a1:b0 b1:a0", ["a0 a0>B b0<B a1", "b0 b0>A a0<A b1"]);
    assert_eq!(
        check(schedule(&host(graph), &lists)).unwrap().makespan(),
        2.0
    );
    assert_refused(
        check(schedule(&nccl(graph), &lists)),
        Hang,
        "the schedule hangs: A waits to send a0 to B, which waits to send b0 to A",
    );
}

#[test]
fn host_reads_can_hang_too() {
    assert_refused(
        check(schedule(
            &host("a0 b0 a1:b0 b1:a0"),
            &["b0<B a0 a0>B a1", "a0<A b0 b0>A b1"],
        )),
        Hang,
        "the schedule hangs: A waits to receive b0 from B, which waits to receive a0 from A",
    );
}

#[test]
fn the_story_leaves_out_actors_that_only_wait_for_the_circle() {
    let graph = nccl("a0:c1 b0 c0 b1:c0 c1:b0");
    assert_refused(
        check(schedule(
            &graph,
            &["c1<C a0", "b0 b0>C c0<C b1", "c0 c0>B b0<B c1 c1>A"],
        )),
        Hang,
        "the schedule hangs: B waits to send b0 to C, which waits to send c0 to B",
    );
}

#[test]
fn only_nccl_ends_must_agree_on_order() {
    let (graph, lists) = ("a0 a1 b0:a0,a1", ["a0 a1 a0>B a1>B", "a1<A a0<A b0"]);
    assert_eq!(
        check(schedule(&host(graph), &lists)).unwrap().makespan(),
        3.0
    );
    assert_refused(
        check(schedule(&nccl(graph), &lists)),
        Mismatch,
        "A and B disagree on the order of their nccl transfers: A waits to send a0 to B, which waits to receive a1 from A\n\
         hint: nccl messages carry no tags, so one value would be taken for the other",
    );
}

#[test]
fn collectives_in_opposite_orders_hang() {
    let graph = tasks("a0 b0 a1 b1")
        .collective(Collective::new(CollectiveKind::AllReduce, ["a0", "b0"]))
        .collective(Collective::new(CollectiveKind::Broadcast, ["a1", "b1"]))
        .build()
        .unwrap();
    assert_refused(
        check(schedule(&graph, &["a0 a1", "b1 b0"])),
        Hang,
        "the schedule hangs: A waits in the all-reduce of a0 for B, which waits in the broadcast of b1 for A",
    );
}

#[test]
fn each_slip_in_a_list_is_named() {
    let graph = tasks("a0 a1:a0 b0:a0 c0")
        .task(task("a2").after("a1"))
        .build()
        .unwrap();
    let (a, b) = ("a0 a0>B a1 a2", "a0<A b0");
    assert!(check(schedule(&graph, &[a, b, "c0"])).is_ok());
    for (a, b, kind, message) in [
        (
            "a0 a1 a2",
            b,
            Transfer,
            "a write is missing: A never sends a0 to B, which needs it",
        ),
        (
            a,
            "b0",
            Transfer,
            "a read is missing: B never receives a0 from A, but needs it for b0",
        ),
        (
            a,
            "b0 a0<A",
            Transfer,
            "B computes b0 before it receives its input a0 from A",
        ),
        ("a0 a0>B a0>B", b, Transfer, "A sends a0 to B twice"),
        (a, "a0<A a0<A b0", Transfer, "B receives a0 from A twice"),
        (
            "a0>B a0",
            b,
            Transfer,
            "A sends a0 to B before it has computed it",
        ),
        (
            "a0 a0>C",
            b,
            Transfer,
            "A sends a0 to C, which has no task that takes it",
        ),
        (
            "a0 a0>A",
            b,
            Transfer,
            "A sends a0 to A, but a value needs no transfer within one actor",
        ),
        (
            "a0 a0<A",
            b,
            Transfer,
            "A receives a0 from A, but a value needs no transfer within one actor",
        ),
        (
            a,
            "a0<A a0>C",
            Transfer,
            "B sends a0 to C, but it is computed by A",
        ),
        (
            a,
            "a0<C",
            Transfer,
            "B receives a0 from C, but it is computed by A",
        ),
        (
            a,
            "a1<A",
            Transfer,
            "B receives a1 from A, but has no task that takes it",
        ),
        ("a0 a0", b, Compute, "A computes a0 twice"),
        ("a0 a0>B a1", b, Compute, "A never computes a2"),
        ("a0 c0", b, Compute, "A computes c0, which is a task of C"),
        ("a1 a0", b, Compute, "A computes a1 before its input a0"),
        (
            "a0 a2 a1",
            b,
            Compute,
            "A computes a2 before a1, which must run first",
        ),
    ] {
        assert_refused(check(schedule(&graph, &[a, b, "c0"])), kind, message);
    }
}

#[test]
fn an_id_from_another_graph_is_bad_input() {
    let (task, far) = (TaskId::from_index(0), 7);
    for op in [
        Op::Compute {
            task: TaskId::from_index(far),
        },
        Op::Write {
            value: task,
            to: ActorId::from_index(far),
        },
    ] {
        let mut schedule = schedule(&host("a0"), &["a0"]);
        schedule.push(ActorId::from_index(0), op);
        assert_eq!(check(schedule).unwrap_err().kind(), BadInput);
    }
}

#[test]
fn memory_follows_the_schedule_and_not_the_listing() {
    let memories =
        [("a0", 2.0), ("a1", -2.0), ("a2", 3.0)].map(|(name, memory)| task(name).memory(memory));
    let graph = tasks("").tasks(memories).memory_limit(4.0).build().unwrap();
    assert_eq!(
        check(schedule(&graph, &["a0 a1 a2"]))
            .unwrap()
            .peak_memory(ActorId::from_index(0)),
        3.0
    );
    assert_refused(
        check(schedule(&graph, &["a0 a2 a1"])),
        Memory,
        "A holds 5 after a2, over the memory limit of 4",
    );
}

#[test]
fn the_memory_limit_forgives_rounding_but_not_one_byte() {
    let fits = |first, second, limit| {
        let graph = tasks("")
            .task(task("a0").memory(first))
            .task(task("a1").memory(second))
            .memory_limit(limit)
            .build();
        check(schedule(&graph.unwrap(), &["a0 a1"])).is_ok()
    };
    assert!(fits(0.1, 0.2, 0.3));
    assert!(!fits(0.1, 0.2001, 0.3));
    assert!(fits(80e9, 0.0, 80e9));
    assert!(!fits(80e9, 1.0, 80e9));
}

#[test]
fn timing_tells_waiting_from_working() {
    let spans = |transport| {
        let graph = tasks("a0 a1")
            .task(task("b0").cost(3.0))
            .task(task("b1").input("a0"))
            .latency(4.0)
            .transport(transport)
            .build();
        let plan = check(schedule(&graph.unwrap(), &["a0 a0>B a1", "b0 a0<A b1"])).unwrap();
        let timing = plan.timing();
        assert_eq!(timing.makespan(), plan.makespan());
        let transfer = |actor| timing.spans(actor)[1];
        plan.graph()
            .actors()
            .map(transfer)
            .map(|span| [span.reached, span.start, span.end])
            .collect::<Vec<_>>()
    };
    assert_eq!(spans(Transport::Host), [[1.0, 1.0, 1.0], [3.0, 5.0, 5.0]]);
    assert_eq!(spans(Transport::Nccl), [[1.0, 3.0, 7.0], [3.0, 3.0, 7.0]]);
}
