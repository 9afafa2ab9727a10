//! The planner against the checker, and both against answers that are found another way.

#![no_main]

// The answers by brute force are those of the planner's own tests.
#[path = "../../crates/opweave-schedule/tests/it/oracle.rs"]
mod oracle;
#[allow(dead_code)]
#[path = "../../crates/opweave-schedule/tests/it/support.rs"]
mod support;

use opweave_fuzz::{Choices, Sketch, assert_survives_its_file};
use opweave_graph::{ActorId, Graph, TaskId};
use opweave_schedule::{ErrorKind, Plan, Schedule, check, plan, reorder_with_effort};

/// The most tasks for which every interleaving, and every schedule, is tried.
const MOST_PLAYED: usize = 7;
const MOST_SEARCHED: usize = 4;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut choices = Choices(bytes);
    let (most_tasks, effort) = (
        choices.pick(&[4, 7, 16, 60]),
        choices.pick(&[0.0, 1e-5, 1e-3]),
    );
    let slips: Vec<_> = (0..choices.below(4))
        .map(|_| [(); 4].map(|()| choices.below(256)))
        .collect();
    let sketch = Sketch::new(&mut choices, most_tasks, |_| "t".into());

    let listed = planned(&sketch);
    let reordered = reordered(&sketch, listed.as_ref(), effort);
    let mut schedule = match reordered {
        Some(plan) if !choices.one_in(4) => plan.schedule().clone(),
        _ => support::naive(&sketch.graph),
    };
    slips
        .into_iter()
        .for_each(|slip| spoil(&mut schedule, slip));
    let verdict = check(schedule.clone()).ok().map(|plan| plan.makespan());
    if sketch.is_exact && sketch.graph.task_count() <= MOST_PLAYED {
        assert_eq!(verdict, oracle::verdict(&schedule));
    }
});

fn planned(Sketch { graph, is_exact }: &Sketch) -> Option<Plan> {
    let outcome = plan(graph);
    let kind = outcome.as_ref().err().map(|error| error.kind());
    assert!(
        matches!(kind, None | Some(ErrorKind::Cycle | ErrorKind::Memory)),
        "{outcome:?}"
    );
    assert_eq!(kind == Some(ErrorKind::Cycle), !can_run(graph, true));
    if *is_exact && kind != Some(ErrorKind::Cycle) {
        assert_eq!(kind.is_none(), fits_as_listed(graph));
    }
    let plan = outcome.ok()?;
    for actor in graph.actors() {
        let computes = plan.ops(actor).iter().filter(|op| op.peer().is_none());
        assert_eq!(
            computes.map(|op| op.task()).collect::<Vec<_>>(),
            graph.tasks_of(actor)
        );
    }
    assert_eq!(plan.timing().makespan(), plan.makespan());
    assert_survives_its_file(&plan);
    Some(plan)
}

fn reordered(
    Sketch { graph, is_exact }: &Sketch,
    listed: Option<&Plan>,
    effort: f64,
) -> Option<Plan> {
    let outcome = reorder_with_effort(graph, effort);
    let kind = outcome.as_ref().err().map(|error| error.kind());
    assert!(
        matches!(kind, None | Some(ErrorKind::Cycle | ErrorKind::Memory)),
        "{outcome:?}"
    );
    assert_eq!(kind == Some(ErrorKind::Cycle), !can_run(graph, false));
    let found = outcome.ok();
    if *is_exact && graph.task_count() <= MOST_SEARCHED {
        let optimum = oracle::optimum(graph, false);
        assert_eq!(optimum.is_some(), found.is_some());
        assert!(found.as_ref().map(|found| found.lower_bound()) <= optimum);
    }
    if let Some(listed) = listed {
        assert!(found.as_ref().unwrap().plan().makespan() <= listed.makespan());
    }
    let found = found?;
    assert!(
        found.lower_bound() <= found.plan().makespan(),
        "{}",
        found.to_json()
    );
    Some(found.into_plan())
}

/// Strikes off steps that wait for nothing until none is left, or none can go.
fn can_run(graph: &Graph, as_listed: bool) -> bool {
    let mut done = vec![false; graph.task_count()];
    loop {
        let is_ready = |&id: &TaskId| {
            let task = graph.task(id);
            let before = graph
                .tasks_of(task.actor())
                .iter()
                .take_while(|&&other| as_listed && other != id);
            let mut earlier = task.inputs().iter().chain(task.after()).chain(before);
            earlier.all(|task| done[task.index()])
        };
        let left = graph.tasks().filter(|task| !done[task.id().index()]);
        let mut steps = left.map(|task| match task.collective() {
            Some(collective) => graph.collective(collective).tasks().to_vec(),
            None => vec![task.id()],
        });
        let Some(step) = steps.find(|step| step.iter().all(is_ready)) else {
            return done.iter().all(|&done| done);
        };
        step.iter().for_each(|task| done[task.index()] = true);
    }
}

fn fits_as_listed(graph: &Graph) -> bool {
    graph.actors().all(|actor| {
        let mut held = 0.0;
        graph.tasks_of(actor).iter().all(|&task| {
            held += graph.task(task).memory();
            graph.memory_limit().is_none_or(|limit| held <= limit)
        })
    })
}

/// A slip that a person could make in one actor's list.
fn spoil(schedule: &mut Schedule, [kind, actor, from, to]: [usize; 4]) {
    let actors = schedule.graph().actor_count();
    let ops = schedule.ops_mut(ActorId::from_index(actor % actors));
    let (Some(one), Some(other)) = (from.checked_rem(ops.len()), to.checked_rem(ops.len())) else {
        return;
    };
    match kind % 8 {
        0 => drop(ops.remove(one)),
        1 => ops.insert(other, ops[one]),
        2 => {
            let op = ops.remove(one);
            schedule.push(ActorId::from_index(to % actors), op);
        }
        3..6 => ops[one.min(other)..=one.max(other)].rotate_left(1),
        _ => ops.swap(one, one.saturating_sub(1)),
    }
}
