//! What holds for every graph, against the checker and against brute force.

use opweave_graph::{ActorId, Graph};
use opweave_schedule::{ErrorKind, Schedule, check, plan, reorder_with_effort};
use opweave_text::Source;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::arbitrary::{config, sketch};
use crate::oracle;
use crate::support::{list, naive};

/// A slip that a person could make in one actor's list.
#[derive(Clone, Debug)]
struct Slip {
    kind: u8,
    actor: Index,
    from: Index,
    to: Index,
}

impl Slip {
    fn apply(&self, schedule: &mut Schedule) {
        let actors = schedule.graph().actor_count();
        let ops = schedule.ops_mut(ActorId::from_index(self.actor.index(actors)));
        if ops.is_empty() {
            return;
        }
        let (from, to) = (self.from.index(ops.len()), self.to.index(ops.len()));
        match self.kind {
            0 => drop(ops.remove(from)),
            1 => ops.insert(to, ops[from]),
            2 => {
                let op = ops.remove(from);
                schedule.push(ActorId::from_index(self.to.index(actors)), op);
            }
            3..10 => ops[from.min(to)..=from.max(to)].rotate_left(1),
            _ => ops.swap(from, from.saturating_sub(1)),
        }
    }
}

fn slips() -> impl Strategy<Value = Vec<Slip>> {
    let slip = (0..24_u8, any::<[Index; 3]>()).prop_map(|(kind, [actor, from, to])| Slip {
        kind,
        actor,
        from,
        to,
    });
    prop::collection::vec(slip, 0..4)
}

fn makespan_of(graph: &Graph) -> Result<f64, ErrorKind> {
    plan(graph)
        .map(|plan| plan.makespan())
        .map_err(|error| error.kind())
}

proptest! {
    #![proptest_config(config(1))]

    #[test]
    fn the_checker_agrees_with_brute_force(sketch in sketch(9), slips in slips(), start in 0..3) {
        let mut schedule = match start {
            0 => naive(&sketch.scrambled("t")),
            1 => naive(&sketch.runnable()),
            _ => plan(&sketch.runnable())?.schedule().clone(),
        };
        slips.iter().for_each(|slip| slip.apply(&mut schedule));
        prop_assert_eq!(oracle::verdict(&schedule), check(schedule).ok().map(|plan| plan.makespan()));
    }
}

proptest! {
    #![proptest_config(config(4))]

    #[test]
    fn a_graph_is_refused_exactly_when_no_schedule_runs(sketch in sketch(6)) {
        let graph = sketch.scrambled("t");
        match oracle::optimum(&graph, true) {
            Some(optimum) => prop_assert!(plan(&graph)?.makespan() >= optimum),
            None => prop_assert!(matches!(makespan_of(&graph), Err(ErrorKind::Cycle | ErrorKind::Memory))),
        }
    }

    #[test]
    fn reordering_a_tiny_graph_finds_the_optimum(sketch in sketch(6)) {
        let graph = sketch.scrambled("t");
        match (oracle::optimum(&graph, false), reorder_with_effort(&graph, 0.5)) {
            (Some(optimum), found) => {
                let found = found?;
                prop_assert_eq!(found.plan().makespan(), optimum);
                prop_assert!(found.lower_bound() <= optimum);
            }
            (None, found) => prop_assert!(found.unwrap_err().to_string().starts_with("no order keeps")),
        }
    }
}

proptest! {
    #![proptest_config(config(16))]

    #[test]
    fn a_plan_keeps_the_bind_order_and_survives_its_file(sketch in sketch(30)) {
        let graph = sketch.runnable();
        let plan = plan(&graph)?;
        for actor in graph.actors() {
            let computes = plan.ops(actor).iter().filter(|op| op.peer().is_none()).map(|op| op.task());
            prop_assert_eq!(computes.collect::<Vec<_>>(), graph.tasks_of(actor));
        }
        let again = check(Schedule::read(&Source::from_bytes("plan.json", plan.to_json())?)?)?;
        prop_assert_eq!((again.to_json(), again.fingerprint()), (plan.to_json(), plan.fingerprint()));
    }

    #[test]
    fn the_order_of_declaring_actors_changes_nothing(sketch in sketch(30)) {
        let (one, other) = (plan(&sketch.runnable())?, plan(&sketch.mirrored())?);
        for actor in one.graph().actors().map(|actor| one.graph().actor_name(actor)) {
            prop_assert_eq!(list(&one, actor), list(&other, actor));
        }
    }

    #[test]
    fn reordering_never_loses_and_ignores_names(sketch in sketch(30), unit in prop::sample::select(vec![1.0, 0.1, 1e15])) {
        let graph = sketch.runnable().with_costs(|task| task.cost() * unit)?;
        let found = reorder_with_effort(&graph, 0.005)?;
        prop_assert!(found.lower_bound() <= found.plan().makespan());
        prop_assert!(found.plan().makespan() <= plan(&graph)?.makespan());

        let ops = |prefix| {
            let graph = sketch.scrambled(prefix);
            let found = reorder_with_effort(&graph, 0.005).map_err(|error| error.kind())?;
            Ok(graph.actors().map(|actor| found.plan().ops(actor).to_vec()).collect::<Vec<_>>())
        };
        let found = ops("t");
        prop_assert!(matches!(found, Ok(_) | Err(ErrorKind::Memory)));
        prop_assert_eq!(found, ops("0F"));
    }
}

proptest! {
    #![proptest_config(config(64))]

    /// Large enough for several windows. With the listed order broken, there is none to fall back on.
    #[test]
    fn a_large_graph_keeps_a_tight_memory_limit(sketch in sketch(600)) {
        let roomy = plan(&sketch.runnable())?;
        let peak = roomy.graph().actors().map(|actor| roomy.peak_memory(actor)).fold(0.0, f64::max);
        let graph = sketch.scrambled("t").to_builder().memory_limit(peak).build()?;
        match reorder_with_effort(&graph, 0.01) {
            Ok(found) => prop_assert!(found.lower_bound() <= found.plan().makespan().min(roomy.makespan())),
            Err(error) => prop_assert!(error.to_string().starts_with("found no order"), "{error}"),
        }
    }
}
