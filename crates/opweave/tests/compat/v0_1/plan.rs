//! Planning, named schedules and pictures.
//!
//! Nothing here depends on a choice that the planner may improve, or on how a picture looks.

use std::error::Error;

use opweave::graph::{CollectiveKind, Graph, ReduceOp, Task, Transport};
use opweave::pipeline::csv::{self, Contents, Form};
use opweave::pipeline::{self, Action, Named, Pass, Pipeline, Stage};
use opweave::schedule::{self, ErrorKind, Op, Plan, Reordered, Schedule, Span, Timing};
use opweave::text::Source;
use opweave::timeline::Timeline;

type Outcome<T = ()> = Result<T, Box<dyn Error + Send + Sync>>;

const PLAN: &[u8] = include_bytes!("stored/plan.json");
const COMPUTE_ONLY: &[u8] = include_bytes!("stored/compute_only.csv");
const COMPUTE_COMMS: &[u8] = include_bytes!("stored/compute_comms.csv");

/// Each actor needs what the other produces.
fn crossing() -> Outcome<Graph> {
    let tasks = [
        Task::new("a0", "A").memory(2.0),
        Task::new("b0", "B"),
        Task::new("a1", "A").input("b0"),
        Task::new("b1", "B").input("a0"),
    ];
    Ok(Graph::builder()
        .transport(Transport::Nccl)
        .tasks(tasks)
        .build()?)
}

/// Each actor's operations: `a0` computes, `a0>B` writes and `b0<B` reads.
fn spelt(plan: &Plan) -> Vec<String> {
    let graph = plan.graph();
    let word = |op: &Op| {
        let name = graph.task(op.task()).name();
        match *op {
            Op::Compute { task } => graph.task(task).name().to_owned(),
            Op::Write { value: _, to } => format!("{name}>{}", graph.actor_name(to)),
            Op::Read { value: _, from } => format!("{name}<{}", graph.actor_name(from)),
            _ => format!("{op:?}"),
        }
    };
    let list = |actor| {
        plan.ops(actor)
            .iter()
            .map(word)
            .collect::<Vec<_>>()
            .join(" ")
    };
    graph.actors().map(list).collect()
}

#[test]
fn a_graph_is_planned_stored_and_checked_again() -> Outcome {
    let graph = crossing()?;
    let plan = schedule::plan(&graph)?;
    let a = graph.find_actor("A").ok_or("no A")?;
    assert_eq!((plan.makespan(), plan.peak_memory(a)), (2.0, 2.0));
    assert_eq!(plan.ops(a).iter().filter_map(|op| op.peer()).count(), 2);
    assert_eq!(plan.schedule().ops(a), plan.ops(a));

    let stored = Source::from_bytes("plan.json", plan.to_json())?;
    let again = std::thread::spawn(move || schedule::check(Schedule::read(&stored)?));
    let again = again.join().map_err(|_| "it panicked")??;
    let fingerprint: u64 = again.fingerprint();
    assert_eq!(
        (spelt(&again), fingerprint),
        (spelt(&plan), plan.fingerprint())
    );
    Ok(())
}

#[test]
fn a_schedule_written_by_hand_is_judged() -> Outcome {
    let graph = crossing()?;
    let task = |name| graph.find_task(name).ok_or(name);
    let (a, b) = (
        graph.task(task("a0")?).actor(),
        graph.task(task("b0")?).actor(),
    );
    let mut both_send_first = Schedule::new(&graph);
    for (actor, peer, [own, other, last]) in
        [(a, b, ["a0", "b0", "a1"]), (b, a, ["b0", "a0", "b1"])]
    {
        both_send_first.push(actor, Op::Compute { task: task(own)? });
        both_send_first.push(
            actor,
            Op::Write {
                value: task(own)?,
                to: peer,
            },
        );
        both_send_first.push(
            actor,
            Op::Read {
                value: task(other)?,
                from: peer,
            },
        );
        both_send_first.push(actor, Op::Compute { task: task(last)? });
    }
    assert_eq!(
        both_send_first.ops(a).len(),
        both_send_first.graph().task_count()
    );
    let fault = |change: fn(&mut Vec<Op>)| {
        let mut changed = both_send_first.clone();
        change(changed.ops_mut(b));
        schedule::check(changed).err().map(|error| error.kind())
    };
    assert_eq!(fault(|_| ()), Some(ErrorKind::Hang));
    assert_eq!(fault(|ops| ops.swap(1, 2)), None);
    assert_eq!(fault(|ops| ops[2] = ops[1]), Some(ErrorKind::Transfer));
    assert_eq!(fault(|ops| ops.truncate(3)), Some(ErrorKind::Compute));
    Ok(())
}

#[test]
fn a_refusal_has_a_kind() -> Outcome {
    let kind = |outcome: Result<Plan, schedule::Error>| outcome.err().map(|error| error.kind());
    let circle = Graph::builder()
        .task(Task::new("a", "A").input("a"))
        .build()?;
    assert_eq!(kind(schedule::plan(&circle)), Some(ErrorKind::Cycle));
    let tight = crossing()?.to_builder().memory_limit(1.0).build()?;
    assert_eq!(kind(schedule::plan(&tight)), Some(ErrorKind::Memory));
    let unknown = Schedule::read(&Source::from_bytes("plan.json", r#"{"plan": 1}"#)?);
    assert_eq!(
        kind(unknown.and_then(schedule::check)),
        Some(ErrorKind::BadInput)
    );

    let rows = "0F0,0F1,0SEND_F1,0SEND_F0\n1RECV_F0,1RECV_F1,1F0,1F1";
    let crossed = csv::read(&Source::from_bytes("rows.csv", rows)?)?
        .schedule
        .ok_or("no schedule")?;
    assert_eq!(kind(schedule::check(crossed)), Some(ErrorKind::Mismatch));
    Ok(())
}

#[test]
fn reordering_shortens_a_poor_order() -> Outcome {
    let tasks = [
        Task::new("slow", "A").cost(4.0),
        Task::new("urgent", "A"),
        Task::new("waiting", "B").input("urgent").cost(4.0),
    ];
    let graph = Graph::builder().tasks(tasks).build()?;
    assert_eq!(schedule::plan(&graph)?.makespan(), 9.0);
    let found: Reordered = schedule::reorder(&graph)?;
    assert_eq!((found.plan().makespan(), found.lower_bound()), (5.0, 5.0));
    let stored: serde_json::Value = serde_json::from_str(&found.to_json())?;
    assert_eq!(stored["lower_bound"].as_f64(), Some(5.0));
    assert!(
        schedule::reorder_with_effort(&graph, 0.1)?
            .into_plan()
            .makespan()
            <= 9.0
    );
    Ok(())
}

#[test]
fn a_recording_gives_costs_and_pictures() -> Outcome {
    let plan = schedule::plan(&crossing()?)?;
    let expected: Timing = plan.timing();
    let mut recorded = Timing::new(expected.graph());
    for actor in plan.graph().actors() {
        for &Span {
            op,
            reached,
            start,
            end,
            ..
        } in expected.spans(actor)
        {
            recorded.push(
                actor,
                Span::new(op, 10.0 * reached, 10.0 * start, 10.0 * end),
            );
        }
    }
    assert_eq!(recorded.makespan(), 20.0);
    assert!(
        recorded
            .costed_graph()?
            .tasks()
            .all(|task| task.cost() == 10.0)
    );

    for timeline in [
        Timeline::of_plan(&plan).with_lower_bound(2.0),
        Timeline::of_run(recorded),
    ] {
        let (text, svg) = (timeline.to_text(80), timeline.to_svg());
        assert!(text.contains("makespan 2") && text.contains("b1"), "{text}");
        assert!(svg.contains("<svg") && svg.contains("b1"), "{svg}");
        let trace: serde_json::Value = serde_json::from_str(&timeline.to_trace())?;
        let events = trace["traceEvents"].as_array().ok_or("no events")?;
        assert!(events.iter().any(|event| event["name"] == "b1"));
    }
    Ok(())
}

#[test]
fn every_named_schedule_has_its_published_makespan_or_less() -> Outcome {
    for (named, name, makespan) in [
        (Named::GPipe, "gpipe", 33.0),
        (Named::OneForwardOneBackward, "1f1b", 33.0),
        (Named::Interleaved1F1B, "interleaved-1f1b", 57.0),
        (Named::LoopedBfs, "looped-bfs", 57.0),
        (Named::ZeroBubble, "zero-bubble", 27.0),
        (
            Named::InterleavedZeroBubble,
            "interleaved-zero-bubble",
            51.0,
        ),
        (Named::ZeroBubbleV, "zero-bubble-v", 51.0),
        (Named::DualPipeV, "dualpipe-v", 51.0),
    ] {
        assert!(Named::ALL.contains(&named));
        assert_eq!(
            (name.parse::<Named>()?, named.name(), &*named.to_string()),
            (named, name, name)
        );
        let plan = schedule::plan(&Pipeline::new(named, 4, 8).graph()?)?;
        assert!(plan.makespan() <= makespan, "{name}");
    }
    let refused: Option<pipeline::Error> = Pipeline::new(Named::GPipe, 0, 8).graph().err();
    assert!(refused.is_some());
    Ok(())
}

#[test]
fn a_pipeline_takes_costs_and_names_its_tasks() -> Outcome {
    let stage = Stage::default()
        .cost(Pass::Forward, 2.0)
        .cost(Pass::Backward, 9.0)
        .cost(Pass::Input, 3.0)
        .cost(Pass::Weight, 4.0)
        .memory(8.0)
        .weight_memory(3.0);
    let graph = Pipeline::new(Named::InterleavedZeroBubble, 2, 4)
        .chunks(3)
        .stages([stage])
        .transport(Transport::Nccl)
        .latency(0.5)
        .memory_limit(99.0)
        .graph()?;
    assert_eq!(
        (
            graph.task_count(),
            graph.transport(),
            graph.latency(),
            graph.memory_limit()
        ),
        (72, Transport::Nccl, 0.5, Some(99.0))
    );
    let task = graph.task(
        graph
            .find_task(&Action::new(5, Pass::Input, 3).to_string())
            .ok_or("no 5I3")?,
    );
    assert_eq!(
        (graph.actor_name(task.actor()), task.cost(), task.memory()),
        ("rank1", 3.0, -5.0)
    );
    let Action {
        stage,
        pass,
        microbatch,
        ..
    } = Action::parse("12W7").ok_or("no action")?;
    assert_eq!((stage, pass, microbatch), (12, Pass::Weight, 7));
    Ok(())
}

#[test]
fn a_stored_plan_opens_whole() -> Outcome {
    let plan = schedule::check(Schedule::read(&Source::from_bytes("plan.json", PLAN)?)?)?;
    assert_eq!(
        spelt(&plan),
        ["a0<A b0 b0>A b1 b2", "a0 a0>B b0<B a1 a2", ""]
    );
    assert_eq!(plan.makespan(), 8.0);

    let graph = plan.graph();
    let names = |tasks: &[_]| {
        tasks
            .iter()
            .map(|&task| graph.task(task).name())
            .collect::<Vec<_>>()
            .join(",")
    };
    let tasks = graph.tasks().map(|task| {
        let (actor, inputs, after) = (
            graph.actor_name(task.actor()),
            names(task.inputs()),
            names(task.after()),
        );
        let (cost, memory, transport) = (task.cost(), task.memory(), task.transport());
        format!(
            "{} {actor} [{inputs}] [{after}] {cost} {memory} {transport} {}",
            task.name(),
            task.takes_input()
        )
    });
    let expected = [
        "a0 A [] [] 2 3 nccl true",
        "b0 B [a0] [] 1 0 host false",
        "a1 A [b0,a0] [] 1 -2.5 nccl false",
        "b1 B [b0] [] 3 0 nccl false",
        "a2 A [] [a1] 1 0 nccl false",
        "b2 B [b1] [] 0 0 nccl false",
    ];
    assert_eq!(tasks.collect::<Vec<_>>(), expected);
    let collectives = graph.collectives().map(|one| {
        (
            one.kind(),
            names(one.tasks()),
            one.op(),
            graph.task(one.root()).name(),
            one.transport(),
        )
    });
    let expected = [
        (
            CollectiveKind::AllReduce,
            "a1,b1".to_owned(),
            ReduceOp::Max,
            "a1",
            Transport::Nccl,
        ),
        (
            CollectiveKind::Broadcast,
            "a2,b2".to_owned(),
            ReduceOp::Sum,
            "b2",
            Transport::Host,
        ),
    ];
    assert_eq!(collectives.collect::<Vec<_>>(), expected);
    assert_eq!(
        (
            graph.latency(),
            graph.memory_limit(),
            &*names(graph.outputs())
        ),
        (0.5, Some(8.0), "a2,b0")
    );
    let actors: Vec<_> = graph
        .actors()
        .map(|actor| graph.actor_name(actor))
        .collect();
    assert_eq!(actors, ["B", "A", "spare"]);
    Ok(())
}

#[test]
fn both_stored_forms_of_the_csv_open_whole() -> Outcome {
    let source = Source::from_bytes("stdin", COMPUTE_ONLY)?;
    assert!(csv::is_csv(&source) && !csv::is_csv(&Source::from_bytes("stdin", PLAN)?));
    let Contents {
        graph,
        schedule: None,
        ..
    } = csv::read(&source)?
    else {
        return Err("it has no transfers".into());
    };
    let names: Vec<_> = graph.tasks().map(|task| task.name()).collect();
    assert_eq!(
        names.join(" "),
        "0F0 0F1 0I0 0W0 0I1 0W1 1F0 1I0 1F1 1I1 1W0 1W1"
    );

    let with_transfers = |source: Source| -> Outcome<Plan> {
        Ok(schedule::check(
            csv::read(&source)?.schedule.ok_or("no schedule")?,
        )?)
    };
    let plan = with_transfers(Source::from_bytes("stdin", COMPUTE_COMMS)?)?;
    assert_eq!(
        spelt(&plan),
        [
            "0F0 0F0>rank1 0F1 0F1>rank1 1I0<rank1 0I0 0W0 1I1<rank1 0I1 0W1",
            "0F0<rank0 1F0 0F1<rank0 1I0 1I0>rank0 1F1 1I1 1I1>rank0 1W0 1W1"
        ]
    );
    assert_eq!(plan.makespan(), 7.0);
    assert_eq!(
        csv::write(&plan, Form::ComputeOnly)?.as_bytes(),
        COMPUTE_ONLY
    );
    let written = csv::write(&plan, Form::ComputeComms)?;
    assert_eq!(
        spelt(&with_transfers(Source::from_bytes("stdin", written)?)?),
        spelt(&plan)
    );
    Ok(())
}
