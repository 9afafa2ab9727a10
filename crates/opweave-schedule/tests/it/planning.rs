use opweave_graph::{ActorId, Collective, CollectiveKind, Graph, Task, Transport};
use opweave_schedule::{ErrorKind, Op, Span, Timing, plan};

use crate::support::{assert_refused, host, list, nccl, one_f_one_b, task, tasks};

const REORDER_HINT: &str = "hint: an actor computes its tasks as listed; list them in another order, or reorder (`--reorder`)";

#[test]
fn blocking_costs_1f1b_no_time() {
    for (stages, batches) in [(1, 3), (2, 2), (4, 8), (8, 3), (16, 40)] {
        let plan = plan(&one_f_one_b(stages, batches)).unwrap();
        assert_eq!(plan.makespan(), 3.0 * (stages + batches - 1) as f64);
        assert_eq!(
            plan.peak_memory(ActorId::from_index(0)),
            stages.min(batches) as f64
        );
    }
}

#[test]
fn costs_that_add_up_inexactly_still_meet() {
    let graph = one_f_one_b(16, 200)
        .with_costs(|task| task.cost() * 0.1)
        .unwrap();
    assert!((plan(&graph).unwrap().makespan() - 64.5).abs() < 1e-9);
}

#[test]
fn crossing_values_go_one_after_the_other() {
    let plan = plan(&nccl("a0 b0 a1:b0 b1:a0")).unwrap();
    assert_eq!(
        [list(&plan, "A"), list(&plan, "B")],
        ["a0 a0>B b0<B a1", "b0 a0<A b0>A b1"]
    );
}

#[test]
fn a_value_crosses_to_an_actor_once_and_never_to_its_own() {
    let plan = plan(&nccl("a0 a1:a0 b0:a0,a0 b1:a0")).unwrap();
    assert_eq!(
        [list(&plan, "A"), list(&plan, "B")],
        ["a0 a0>B a1", "a0<A b0 b1"]
    );
}

#[test]
fn the_end_that_can_spare_the_time_waits() {
    let makespan = |second: f64, last: f64| {
        let mut graph = tasks("a0");
        graph
            .task(task("a1").cost(second))
            .task(task("b0").cost(2.0))
            .task(task("b1").input("a0").cost(last));
        plan(&graph.transport(Transport::Nccl).build().unwrap())
            .unwrap()
            .makespan()
    };
    assert_eq!(makespan(10.0, 10.0), 12.0);
    assert_eq!(makespan(10.0, 0.5), 11.0);
}

#[test]
fn a_collective_takes_its_largest_cost_once_all_are_there() {
    let mut graph = tasks("a0 a1:a0 a2:a1");
    graph.task(task("b0").cost(4.0)).task(task("b1").cost(3.0));
    graph.collective(Collective::new(CollectiveKind::AllGather, ["a1", "b1"]));
    assert_eq!(plan(&graph.build().unwrap()).unwrap().makespan(), 8.0);
}

#[test]
fn a_cycle_is_told_by_task_and_actor() {
    let refused = |graph: &Graph, story: &str| {
        assert_refused(
            plan(graph),
            ErrorKind::Cycle,
            &format!("the graph has a cycle: {story}"),
        );
    };
    refused(&host("a0:a0"), "a0 on A needs a0 on A");
    refused(
        &nccl("c0:a0 a0:b0 b0:a0"),
        "a0 on A needs b0 on B, which needs a0 on A",
    );
    refused(
        &tasks("a0:a1").task(task("a1").after("a0")).build().unwrap(),
        "a0 on A needs a1 on A, which must run after a0 on A",
    );
    refused(
        &host("a0:b0 a1 a2 a3 b0:a3"),
        &format!(
            "a0 on A needs b0 on B, which needs a3 on A, which is listed after a0 on A\n{REORDER_HINT}"
        ),
    );
    refused(
        &tasks("a0 b0:a0")
            .collective(Collective::new(CollectiveKind::AllReduce, ["a0", "b0"]))
            .build()
            .unwrap(),
        "b0 on B needs a0 on A, which is in one all-reduce with b0 on B",
    );
}

#[test]
fn a_broken_memory_limit_points_to_reordering() {
    assert_refused(
        plan(
            &one_f_one_b(4, 8)
                .to_builder()
                .memory_limit(3.0)
                .build()
                .unwrap(),
        ),
        ErrorKind::Memory,
        "rank0 holds 4 after 0F3, over the memory limit of 3\nhint: reordering (`--reorder`) looks for an order that fits",
    );
}

/// Each task takes the next one listed, so a search from the first goes all the way down.
fn backward_chain(length: usize, closed: bool) -> Graph {
    let task = |index: usize| {
        let next = Some((index + 1) % length).filter(|&next| next > 0 || closed);
        Task::new(format!("t{index}"), format!("r{index}"))
            .inputs(next.map(|next| format!("t{next}")))
    };
    Graph::builder()
        .transport(Transport::Nccl)
        .tasks((0..length).map(task))
        .build()
        .unwrap()
}

#[test]
fn a_long_chain_needs_no_deep_stack() {
    let work = || {
        assert_eq!(
            plan(&backward_chain(20_000, false)).unwrap().makespan(),
            20_000.0
        );
        let reordered =
            opweave_schedule::reorder_with_effort(&backward_chain(20_000, false), 0.0).unwrap();
        assert_eq!(reordered.lower_bound(), 20_000.0);
        let story = plan(&backward_chain(20_000, true)).unwrap_err().to_string();
        assert!(
            story.contains("and so on for 19988 more") && story.len() < 500,
            "{story}"
        );
    };
    std::thread::Builder::new()
        .stack_size(128 << 10)
        .spawn(work)
        .unwrap()
        .join()
        .unwrap();
}

#[test]
fn a_hub_serves_more_peers_than_it_weighs_at_once() {
    let mut graph = tasks("h0");
    graph.tasks((0..100).map(|leaf| Task::new(format!("l{leaf}"), format!("L{leaf}")).input("h0")));
    graph.task(task("h1").inputs((0..100).map(|leaf| format!("l{leaf}"))));
    // The hub is busy throughout, with 200 transfers and 2 tasks.
    assert_eq!(
        plan(
            &graph
                .transport(Transport::Nccl)
                .latency(1.0)
                .build()
                .unwrap()
        )
        .unwrap()
        .makespan(),
        202.0
    );
}

#[test]
fn a_hub_meets_peers_that_end_at_any_time() {
    let mut graph = Graph::builder();
    for leaf in 0..100 {
        graph.task(
            Task::new(format!("l{leaf}"), format!("L{leaf}")).cost(f64::from(leaf * 37 % 100)),
        );
        graph.task(task(&format!("h{leaf}")).cost(0.7));
    }
    graph.task(task("hub").inputs((0..100).map(|leaf| format!("l{leaf}"))));
    assert_eq!(
        plan(&graph.transport(Transport::Nccl).build().unwrap())
            .unwrap()
            .makespan(),
        100.0
    );
}

#[test]
fn the_fingerprint_covers_what_ranks_must_agree_on() {
    let of = |graph: &Graph| plan(graph).unwrap().fingerprint();
    let graph = host("a0 b0:a0");
    // Ranks may be built apart, so the value itself must not drift.
    assert_eq!(of(&graph), 5_907_267_079_932_194_119);
    assert_eq!(of(&graph), of(&graph.with_costs(|_| 5.0).unwrap()));
    for other in [
        nccl("a0 b0:a0"),
        host("a0 b1:a0"),
        host("a0 b0:a0,a0"),
        tasks("a0 b0:a0").output("b0").build().unwrap(),
        tasks("a0 b0:a0").actors(["B", "A"]).build().unwrap(),
    ] {
        assert_ne!(of(&graph), of(&other));
    }
}

#[test]
fn a_recording_gives_the_graph_new_costs() {
    let graph = host("a0 b0:a0");
    let a0 = graph.find_task("a0").unwrap();
    let mut timing = Timing::new(&graph);
    timing.push(
        graph.task(a0).actor(),
        Span::new(Op::Compute { task: a0 }, 0.0, 2.0, 9.0),
    );
    let costs: Vec<_> = timing
        .costed_graph()
        .unwrap()
        .tasks()
        .map(|task| task.cost())
        .collect();
    assert_eq!(costs, [7.0, 1.0]);
}
