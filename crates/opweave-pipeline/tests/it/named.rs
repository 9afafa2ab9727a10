use opweave_graph::Transport;
use opweave_pipeline::{Named, Pass, Pipeline, Stage};
use opweave_schedule::{Plan, plan};

fn peak(plan: &Plan) -> usize {
    plan.graph()
        .actors()
        .map(|actor| plan.peak_memory(actor) as usize)
        .max()
        .unwrap()
}

fn chunk_counts(schedule: Named) -> Vec<usize> {
    match schedule {
        Named::Interleaved1F1B | Named::LoopedBfs | Named::InterleavedZeroBubble => vec![1, 2, 3],
        Named::ZeroBubbleV | Named::DualPipeV | Named::VHalf | Named::VMin => vec![2],
        _ => vec![1],
    }
}

#[test]
fn every_schedule_is_whole_and_runs_at_every_small_size() {
    for &schedule in Named::ALL {
        for chunks in chunk_counts(schedule) {
            for (ranks, microbatches) in (1..=6).flat_map(|p| (1..=3 * p + 2).map(move |m| (p, m)))
            {
                let size = format!("{schedule} {ranks} x {microbatches} x {chunks}");
                let pipeline = Pipeline::new(schedule, ranks, microbatches).chunks(chunks);
                let graph = pipeline.graph().expect(&size);
                plan(&graph).expect(&size);
                let work: f64 = graph.tasks().map(|task| task.cost()).sum();
                assert_eq!(work, (3 * ranks * chunks * microbatches) as f64, "{size}");
                assert_eq!(
                    graph.tasks().map(|task| task.memory()).sum::<f64>(),
                    0.0,
                    "{size}"
                );
            }
        }
    }
}

/// The bubbles and peaks that the schedules' authors state, with F = I = W = 1.
#[test]
fn bubbles_and_peaks_are_the_published_ones() {
    for (p, m) in [(2, 6), (3, 9), (3, 11), (5, 10), (5, 17), (6, 24)] {
        for (schedule, v, bubble, most_held) in [
            (Named::GPipe, 1, 3 * (p - 1), Some(m)),
            (Named::OneForwardOneBackward, 1, 3 * (p - 1), Some(p)),
            (Named::ZeroBubble, 1, p - 1, Some(p)),
            (Named::LoopedBfs, 3, 3 * (p - 1), Some(3 * m)),
            (
                Named::Interleaved1F1B,
                3,
                3 * (p - 1),
                (m % p == 0).then_some(4 * p - 1),
            ),
            (
                Named::InterleavedZeroBubble,
                3,
                p - 1,
                (m % p == 0).then_some(3 * p),
            ),
            (Named::ZeroBubbleV, 2, p - 1, Some(2 * p)),
            (Named::DualPipeV, 2, p - 1, Some(2 * p + 1)),
        ] {
            let plan = plan(&Pipeline::new(schedule, p, m).chunks(v).graph().unwrap()).unwrap();
            assert_eq!(
                plan.makespan(),
                (3 * m * v + bubble) as f64,
                "{schedule} {p} x {m}"
            );
            assert!(
                most_held.is_none_or(|most| peak(&plan) == most),
                "{schedule} {p} x {m}"
            );
        }
    }
}

#[test]
fn one_forward_one_backward_takes_turns() {
    let graph = Pipeline::new("1F1B".parse().unwrap(), 2, 3)
        .graph()
        .unwrap();
    let names: Vec<_> = graph.tasks().map(|task| task.name()).collect();
    assert_eq!(names[..6].join(" "), "0F0 0F1 0B0 0F2 0B1 0B2");
    assert_eq!(names[6..].join(" "), "1F0 1B0 1F1 1B1 1F2 1B2");
}

/// A V's pattern is as long as the ranks are many, even where nearly all of it is dropped.
#[test]
fn a_deep_v_with_one_microbatch_is_whole() {
    for schedule in [Named::ZeroBubbleV, Named::DualPipeV, Named::VMin] {
        let graph = Pipeline::new(schedule, 20_000, 1).graph().unwrap();
        let work: f64 = graph.tasks().map(|task| task.cost()).sum();
        assert_eq!(work, 3.0 * 40_000.0);
    }
}

#[test]
fn costs_and_memory_are_set_per_stage() {
    let heavy = Stage::default()
        .cost(Pass::Input, 5.0)
        .memory(8.0)
        .weight_memory(3.0);
    let graph = |schedule| {
        let pipeline = Pipeline::new(schedule, 2, 2).stages([Stage::default(), heavy]);
        pipeline
            .transport(Transport::Nccl)
            .latency(0.5)
            .memory_limit(9.0)
            .graph()
            .unwrap()
    };
    let numbers = |schedule, name| {
        let graph = graph(schedule);
        let task = graph.task(graph.find_task(name).unwrap());
        (task.cost(), task.memory())
    };
    assert_eq!(numbers(Named::GPipe, "0B1"), (2.0, -1.0));
    assert_eq!(numbers(Named::GPipe, "1B1"), (6.0, -8.0));
    assert_eq!(numbers(Named::ZeroBubble, "1F0"), (1.0, 8.0));
    assert_eq!(numbers(Named::ZeroBubble, "1I0"), (5.0, -5.0));
    assert_eq!(numbers(Named::ZeroBubble, "1W0"), (1.0, -3.0));
    let graph = graph(Named::GPipe);
    assert_eq!(
        (graph.transport(), graph.latency(), graph.memory_limit()),
        (Transport::Nccl, 0.5, Some(9.0))
    );
}

#[test]
fn nonsense_is_refused_by_name() {
    let gpipe = |ranks, microbatches| Pipeline::new(Named::GPipe, ranks, microbatches);
    for (pipeline, cause) in [
        (gpipe(0, 4), "at least one rank"),
        (gpipe(4, 0), "at least one microbatch"),
        (
            gpipe(4, 4).chunks(2),
            "gpipe has one chunk on each rank, not 2",
        ),
        (gpipe(usize::MAX, usize::MAX), "limit of 2000000 tasks"),
        (
            Pipeline::new(Named::ZeroBubble, 1, 700_000),
            "the pipeline would have more than",
        ),
        (
            gpipe(4, 4).stages([Stage::default(); 3]),
            "given for 3 stages, but the pipeline has 4",
        ),
        (gpipe(4, 4).stages([]), "given for 0 stages"),
        (
            gpipe(1, 1).stages([Stage::default().memory(-1.0)]),
            "negative amount of memory",
        ),
        (
            gpipe(1, 1).stages([Stage::default().cost(Pass::Forward, f64::NAN)]),
            "0F0",
        ),
    ] {
        let error = pipeline.graph().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let error = "gpip".parse::<Named>().unwrap_err();
    assert_eq!(
        error.to_string(),
        "unknown schedule `gpip`\nhint: did you mean `gpipe`?"
    );
    let error = "\x1b[2J".parse::<Named>().unwrap_err().to_string();
    assert!(
        error.starts_with(r"unknown schedule `\u{1b}[2J`"),
        "{error}"
    );
}

#[test]
fn copies_add_up_each_stage_once_it_is_whole_and_cannot_hang() {
    for &schedule in Named::ALL {
        for (ranks, microbatches, copies) in [(1, 1, 2), (2, 5, 3), (3, 6, 2)] {
            let one = Pipeline::new(schedule, ranks, microbatches).transport(Transport::Nccl);
            let stages = ranks
                * chunk_counts(schedule)
                    .len()
                    .min(2)
                    .max(chunk_counts(schedule)[0]);
            let graph = one.clone().data_parallel(copies).graph().unwrap();
            let each = one.graph().unwrap().tasks().count() + stages;
            assert_eq!(graph.tasks().count(), each * copies, "{schedule}");
            plan(&graph).unwrap();
            for actor in graph.actors() {
                let tasks = Vec::from_iter(graph.tasks_of(actor).iter().map(|&it| graph.task(it)));
                for (at, task) in tasks.iter().enumerate() {
                    let Some((stage, _)) = task.name().split_once('R') else {
                        continue;
                    };
                    assert!(task.collective().is_some());
                    let is_own = |it: &opweave_graph::TaskRef<'_>| {
                        let action = opweave_pipeline::Action::parse(it.name());
                        action.is_some_and(|it| it.stage.to_string() == stage)
                    };
                    assert_eq!(tasks.iter().rposition(is_own), Some(at - 1), "{schedule}");
                }
            }
        }
    }
    let none = Pipeline::new(Named::GPipe, 2, 2).data_parallel(0).graph();
    assert!(none.unwrap_err().to_string().contains("at least one copy"));
}

#[test]
fn the_halves_of_a_backward_pass_add_up_to_its_cost() {
    let whole = Stage::default().cost(Pass::Backward, 20.0);
    let graph = |schedule, stage| Pipeline::new(schedule, 1, 1).stages([stage]).graph();
    for (stage, expected) in [
        (whole, [1.0, 10.0, 10.0]),
        (whole.cost(Pass::Input, 12.0), [1.0, 12.0, 8.0]),
        (whole.cost(Pass::Weight, 5.0), [1.0, 15.0, 5.0]),
    ] {
        let graph = graph(Named::ZeroBubble, stage).unwrap();
        assert_eq!(
            Vec::from_iter(graph.tasks().map(|task| task.cost())),
            expected
        );
    }
    let too_much = whole.cost(Pass::Input, 21.0);
    let error = graph(Named::ZeroBubble, too_much).unwrap_err();
    assert!(error.message().contains("more than the whole backward"));
    graph(Named::GPipe, too_much).unwrap();
}

#[test]
fn every_schedule_does_the_same_work_for_a_whole_model() {
    let forward = Stage::default().cost(Pass::Forward, 8.0);
    for (model, each) in [(forward, 10.0), (forward.cost(Pass::Backward, 24.0), 32.0)] {
        for &schedule in Named::ALL {
            let graph = Pipeline::new(schedule, 4, 8)
                .whole_model(model)
                .graph()
                .unwrap();
            let work: f64 = graph.tasks().map(|task| task.cost()).sum();
            assert_eq!(work, 8.0 * each, "{schedule}");
        }
    }
}

#[test]
fn the_low_memory_schedules_keep_their_peaks_and_bubbles() {
    for (p, m) in (2..=9_usize).flat_map(|p| [(p, 2 * p), (p, 3 * p + 1)]) {
        for (schedule, most_held, most_bubble) in [
            (Named::VHalf, 2 * (p + 1).div_ceil(2), 3 * p - 4),
            (Named::VMin, 2 * (p + 2).div_ceil(3), 4 * p - 5),
        ] {
            let plan = plan(&Pipeline::new(schedule, p, m).graph().unwrap()).unwrap();
            assert_eq!(peak(&plan), most_held, "{schedule} {p} x {m}");
            assert!(
                plan.makespan() <= (6 * m + most_bubble) as f64,
                "{schedule} {p} x {m}"
            );
        }
    }
}

#[test]
fn reordering_finds_a_block_as_good_as_v_min() {
    let named = plan(&Pipeline::new(Named::VMin, 7, 14).graph().unwrap()).unwrap();
    let other = Pipeline::new(Named::ZeroBubbleV, 7, 14).memory_limit(peak(&named) as f64);
    let found = opweave_schedule::reorder_with_effort(&other.graph().unwrap(), 0.02).unwrap();
    assert!(
        found.plan().makespan() <= named.makespan(),
        "{found:?} {named:?}"
    );
}

#[test]
fn an_output_and_its_gradient_cross_at_the_bandwidth() {
    let stages = [8.0, 100.0].map(|size| Stage::default().output_size(size));
    let graph = Pipeline::new(Named::GPipe, 2, 1)
        .stages(stages)
        .bandwidth(2.0)
        .graph();
    assert_eq!(plan(&graph.unwrap()).unwrap().makespan(), 6.0 + 4.0 + 4.0);
}
