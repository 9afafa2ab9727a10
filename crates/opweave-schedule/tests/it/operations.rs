//! The operation graph, against the planner and the checker.

use opweave_graph::{ActorId, Graph, Task};
use opweave_schedule::{ErrorKind, Operations, check, plan};
use proptest::prelude::*;
use proptest::sample::Index;

use crate::arbitrary::{config, sketch};

proptest! {
    #![proptest_config(config(4))]

    #[test]
    fn a_graph_has_a_cycle_exactly_when_the_planner_says_so(sketch in sketch(10)) {
        let graph = sketch.scrambled("t");
        let is_refused = plan(&graph).is_err_and(|error| error.kind() == ErrorKind::Cycle);
        prop_assert_eq!(Operations::in_bind_order(&graph).order().is_err(), is_refused);
        prop_assert!(Operations::of_graph(&graph).order().is_ok());
    }

    #[test]
    fn a_schedule_has_a_cycle_exactly_when_the_checker_refuses_it(
        sketch in sketch(12),
        [actor, one, other] in any::<[Index; 3]>(),
    ) {
        let graph = sketch.runnable();
        let mut schedule = plan(&graph).unwrap().schedule().clone();
        let ops = schedule.ops_mut(ActorId::from_index(actor.index(graph.actor_count())));
        let count = ops.len();
        ops.swap(one.index(count), other.index(count));
        let operations = Operations::of_schedule(&schedule).unwrap();
        let cycle = operations.order().err().unwrap_or_default();
        prop_assert_eq!(cycle.is_empty(), check(schedule).is_ok());
        for (&from, &to) in cycle.iter().zip(cycle.iter().cycle().skip(1)) {
            prop_assert!(operations.edges().iter().any(|edge| (edge.0, edge.1) == (from, to)));
        }
        // Each of its operations, and each of its edges.
        prop_assert_eq!(operations.to_dot().matches("color=red").count(), 2 * cycle.len());
        prop_assert_eq!(
            operations.to_dag().ok().map(|dag| (dag.node_count(), dag.edge_count())),
            cycle.is_empty().then_some((operations.nodes().len(), operations.edges().len()))
        );
    }
}

#[test]
fn names_stay_text_in_the_picture() {
    let graph = Graph::builder()
        .task(Task::new(r#"a"]; \N &lt;"#, r"<b>\"))
        .build()
        .unwrap();
    let dot = Operations::of_graph(&graph).to_dot();
    assert!(dot.contains(r#"label="<b>\\";"#), "{dot}");
    assert!(
        dot.contains(r#"[label="COMPUTE a\"]; \\N &amp;lt;", "#),
        "{dot}"
    );
}
