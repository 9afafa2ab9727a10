use opweave_graph::{Graph, GraphBuilder, Task, Transport};
use opweave_schedule::{ErrorKind, Reordered, plan, reorder, reorder_with_effort};

use crate::support::{assert_refused, host, list, task, tasks};

/// A pipeline with split backward passes, one microbatch after another. `rank` places each stage.
fn naive_pipeline(stages: usize, batches: usize, rank: impl Fn(usize) -> usize) -> Vec<Task> {
    let mut tasks = Vec::new();
    for batch in 0..batches {
        let name = |stage: usize, pass: char| format!("{stage}{pass}{batch}");
        let task = |stage, pass| Task::new(name(stage, pass), format!("rank{}", rank(stage)));
        for stage in 0..stages {
            tasks.push(
                task(stage, 'F')
                    .inputs(stage.checked_sub(1).map(|stage| name(stage, 'F')))
                    .memory(1.0),
            );
        }
        for stage in (0..stages).rev() {
            let gradient = (stage + 1 < stages).then(|| name(stage + 1, 'I'));
            tasks.push(task(stage, 'I').input(name(stage, 'F')).inputs(gradient));
            tasks.push(task(stage, 'W').input(name(stage, 'I')).memory(-1.0));
        }
    }
    tasks
}

fn quickly(graph: &GraphBuilder) -> Reordered {
    reorder_with_effort(&graph.build().unwrap(), 0.02).unwrap()
}

fn figures(found: &Reordered) -> (f64, f64) {
    (found.plan().makespan(), found.lower_bound())
}

#[test]
fn it_finds_the_zero_bubble_schedule_however_the_tasks_are_listed() {
    let listed = naive_pipeline(4, 12, |stage| stage);
    let scrambled = (0..listed.len())
        .map(|index| listed[index * 61 % listed.len()].clone())
        .collect();
    for tasks in [
        listed.clone(),
        listed.iter().rev().cloned().collect(),
        scrambled,
    ] {
        // 36 of work, which the last rank can begin at 3.
        assert_eq!(
            figures(&quickly(Graph::builder().tasks(tasks).memory_limit(4.0))),
            (39.0, 39.0)
        );
    }
}

#[test]
fn an_actor_with_two_stages_keeps_room_for_the_later_one() {
    let mut graph = Graph::builder();
    graph.tasks(naive_pipeline(8, 8, |stage| stage.min(7 - stage)));
    assert_eq!(figures(&quickly(graph.memory_limit(8.0))), (51.0, 51.0));
    assert_eq!(
        figures(&quickly(graph.transport(Transport::Nccl))),
        (51.0, 51.0)
    );
    let tight = quickly(graph.memory_limit(2.0));
    assert!(
        tight
            .plan()
            .graph()
            .actors()
            .all(|actor| tight.plan().peak_memory(actor) == 2.0)
    );
}

#[test]
fn the_bound_counts_the_idle_time_that_the_memory_limit_forces() {
    let mut graph = Graph::builder();
    graph.tasks(naive_pipeline(4, 2, |stage| stage));
    assert_eq!(figures(&quickly(&graph)), (11.0, 11.0));
    let (makespan, bound) = figures(&quickly(graph.memory_limit(1.0)));
    assert!(makespan == 18.0 && bound >= 15.0, "{makespan}, {bound}");
}

#[test]
fn a_graph_of_many_windows_improves_and_repeats() {
    let mut graph = Graph::builder();
    graph
        .tasks(naive_pipeline(4, 30, |stage| stage))
        .transport(Transport::Nccl)
        .latency(1.0)
        .memory_limit(3.0);
    let graph = graph
        .build()
        .unwrap()
        .with_costs(|task| (5 + task.id().index() * 7 % 11) as f64)
        .unwrap();
    let [one, again, idle] =
        [0.02, 0.02, 0.0].map(|effort| reorder_with_effort(&graph, effort).unwrap());
    assert_eq!(one.to_json(), again.to_json());
    assert!(one.plan().makespan() < idle.plan().makespan());
    assert!(idle.plan().makespan() < 0.6 * plan(&graph).unwrap().makespan());
}

#[test]
fn after_is_kept_even_where_it_costs_time() {
    let mut free = tasks("a0 a1 b0:a1");
    assert_eq!(list(quickly(&free).plan(), "A"), "a1 a1>B a0");
    free = tasks("a0 b0:a1");
    assert_eq!(
        list(quickly(free.task(task("a1").after("a0"))).plan(), "A"),
        "a0 a1 a1>B"
    );
}

#[test]
fn only_a_cycle_that_no_order_mends_is_refused() {
    assert_eq!(
        reorder(&host("a0:b0 a1 b0:a1")).unwrap().plan().makespan(),
        3.0
    );
    assert_refused(
        reorder(&host("a0:b0 b0:a0")),
        ErrorKind::Cycle,
        "the graph has a cycle: a0 on A needs b0 on B, which needs a0 on A",
    );
}

#[test]
fn a_limit_that_no_order_keeps_is_refused() {
    let mut graph = Graph::builder();
    graph
        .tasks(naive_pipeline(4, 3, |stage| stage % 2))
        .memory_limit(1.0);
    assert_refused(
        reorder(&graph.build().unwrap()),
        ErrorKind::Memory,
        "no order keeps the memory limit of 1; in the most frugal one found, rank0 holds 2",
    );
    assert_refused(
        reorder(&graph.task(task("x0").memory(5.0)).build().unwrap()),
        ErrorKind::Memory,
        "no order keeps the memory limit of 1: X holds 5 after all its tasks",
    );
}

#[test]
fn an_effort_that_is_no_amount_is_refused() {
    for effort in [-1.0, f64::NAN, f64::INFINITY] {
        assert_eq!(
            reorder_with_effort(&host("a0"), effort).unwrap_err().kind(),
            ErrorKind::BadInput
        );
    }
}

#[test]
fn a_listed_order_that_only_just_fits_is_kept() {
    let mut graph = Graph::builder();
    graph.task(task("a0").memory(1.0 + 5e-10)).memory_limit(1.0);
    let found = reorder(&graph.build().unwrap()).unwrap();
    assert_eq!((found.plan().makespan(), found.lower_bound()), (1.0, 1.0));
}

#[test]
fn halves_that_add_up_to_one_too_many_are_not_chosen() {
    // Taking both halves first would be faster, and only one part in 10¹¹ over the limit.
    let half = 5e10 + 0.5;
    let mut graph = Graph::builder();
    graph.memory_limit(1e11).tasks([
        task("a0").memory(half),
        task("a1").memory(half),
        task("b0").input("a0"),
        task("c0").input("a1").cost(2.0),
        task("a2").input("b0").memory(-half),
        task("a3").input("c0").memory(-half),
    ]);
    assert_eq!(
        reorder(&graph.build().unwrap()).unwrap().plan().makespan(),
        7.0
    );
}
