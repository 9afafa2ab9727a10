use opweave_graph::Transport;
use opweave_pipeline::split::{Block, Measurement, Rank, Refusal, Setup, Tie, choose, evaluate};
use opweave_pipeline::{Named, Pass, Pipeline, Stage};
use opweave_schedule::plan;
use opweave_text::Source;

const PLAIN: Named = Named::OneForwardOneBackward;

/// Blocks that cost 1 and 2, hold 10 for each microbatch and 100 always, and give 2.
fn layers(count: usize) -> Measurement {
    Measurement::new((0..count).map(|number| {
        let mut block = Block::new(format!("layer{number}"), 1.0, 2.0);
        (block.memory, block.fixed_memory, block.output_size) = (10.0, 100.0, 2.0);
        block
    }))
}

/// Blocks that all differ.
fn uneven(count: usize, seed: usize) -> Measurement {
    let mut model = layers(count);
    for (number, block) in model.blocks.iter_mut().enumerate() {
        let draw = |salt: usize| ((number + 1) * (number + seed) * salt % 11 + 1) as f64;
        (block.forward, block.backward) = (draw(3), draw(5) + draw(3));
        (block.memory, block.working_memory) = (10.0 * draw(7), draw(2));
        block.output_size = draw(13);
    }
    model
}

fn setup(schedule: Named, ranks: usize, memory: f64, microbatches: usize) -> Setup {
    Setup::new(schedule, vec![Rank::new(1.0, memory); ranks], microbatches)
}

/// Every way to make so many cuts.
fn all_cuts(blocks: usize, cuts: usize) -> impl Iterator<Item = Vec<usize>> {
    let sets = (0..1_u32 << (blocks - 1)).filter(move |set| set.count_ones() as usize == cuts);
    sets.map(move |set| {
        (1..blocks)
            .filter(|cut| set >> (cut - 1) & 1 == 1)
            .collect()
    })
}

#[test]
fn the_choice_is_the_best_of_all_splits_under_every_schedule() {
    for (seed, &schedule) in Named::ALL.iter().enumerate() {
        for memory in [f64::INFINITY, 750.0] {
            let mut model = uneven(7, seed);
            model.bandwidth = Some(4.0);
            let mut setup = setup(schedule, 2, memory, 4);
            setup.ranks[1].speed = 1.5;
            let all = all_cuts(7, 2 * setup.chunks - 1)
                .filter_map(|cuts| evaluate(&model, &setup, &cuts).ok());
            let best = all.map(|split| split.step_time).reduce(f64::min).unwrap();
            let chosen = choose(&model, &setup).unwrap();
            assert!(
                (chosen.step_time - best).abs() < 1e-6,
                "{schedule} {memory}"
            );
            assert!(chosen.peak_memory.iter().all(|&peak| peak <= memory));
        }
    }
}

#[test]
fn the_prediction_is_the_plan_of_the_stages() {
    let split = choose(&layers(4), &setup(PLAIN, 2, f64::INFINITY, 4)).unwrap();
    assert_eq!((split.cuts(), split.step_time), (vec![2], 30.0));
    assert_eq!(split.peak_memory, [240.0, 220.0]);
    let stages = split.stages.iter().map(|part| part.stage);
    let graph = Pipeline::new(PLAIN, 2, 4).stages(stages).graph().unwrap();
    assert_eq!(plan(&graph).unwrap().makespan(), 30.0);
}

#[test]
fn a_faster_rank_gets_more_blocks_and_a_smaller_one_fewer() {
    let cuts = |ranks| {
        choose(&layers(12), &Setup::new(PLAIN, ranks, 16))
            .unwrap()
            .cuts()
    };
    assert_eq!(cuts([Rank::new(3.0, 1e6), Rank::new(1.0, 1e6)]), [9]);
    assert_eq!(cuts([Rank::new(1.0, 399.0), Rank::default()]), [3]);
}

#[test]
fn the_cheapest_blocks_that_make_room_are_recomputed() {
    let mut model = layers(4);
    model.blocks[2].forward = 0.5;
    // Of 560, each recomputed block saves 4 x 8, and the first 4 x 10. One at a time comes back.
    let recomputed = |model: &Measurement, memory| {
        let split = choose(model, &setup(Named::GPipe, 1, memory, 4)).unwrap();
        (
            split.stages[0].recomputed.clone(),
            split.peak_memory[0],
            split.step_time,
        )
    };
    assert_eq!(recomputed(&model, 560.0), (vec![], 560.0, 46.0));
    assert_eq!(recomputed(&model, 536.0), (vec![2], 536.0, 48.0));
    assert_eq!(recomputed(&model, 530.0), (vec![0], 530.0, 50.0));
    assert_eq!(recomputed(&model, 500.0), (vec![0, 2], 498.0, 52.0));
    model.blocks[2].recomputable = false;
    assert_eq!(recomputed(&model, 536.0).2, 50.0);

    let split = choose(&model, &setup(Named::GPipe, 1, 530.0, 4)).unwrap();
    let passes = [
        (Pass::Forward, 3.5),
        (Pass::Backward, 9.0),
        (Pass::Input, 6.0),
        (Pass::Weight, 3.0),
    ];
    let stage = Stage::default().memory(30.0).output_size(2.0);
    assert_eq!(
        split.stages[0].stage,
        passes
            .into_iter()
            .fold(stage, |stage, (pass, cost)| stage.cost(pass, cost))
    );
}

#[test]
fn tied_weights_count_once_on_each_rank_that_uses_them() {
    let mut model = layers(4);
    let mut tie = Tie::new(["layer0", "layer3"], 1000.0);
    tie.gradient_size = 8.0;
    (model.tied, model.bandwidth) = (vec![tie], Some(2.0));
    let apart = choose(&model, &setup(PLAIN, 2, 1e6, 1)).unwrap();
    assert_eq!(apart.peak_memory, [1220.0, 1220.0]);
    assert_eq!(apart.step_time, apart.plan.makespan() + 4.0);
    let together = choose(&model, &setup(Named::ZeroBubbleV, 2, 1e6, 1)).unwrap();
    assert_eq!(together.peak_memory, [1220.0, 220.0]);
    assert_eq!(together.step_time, together.plan.makespan());
}

#[test]
fn early_reads_stay_within_each_ranks_own_memory() {
    let mut model = layers(3);
    (model.blocks[0].output_size, model.blocks[1].forward) = (25.0, 5.0);
    let mut setup = setup(Named::GPipe, 3, f64::INFINITY, 4);
    (setup.transport, setup.recompute) = (Transport::Nccl, false);
    assert!(choose(&model, &setup).unwrap().peak_memory[1] > 140.0);
    setup.ranks[1].memory = 140.0;
    assert_eq!(choose(&model, &setup).unwrap().peak_memory[1], 140.0);
}

#[test]
fn a_refusal_says_how_many_ranks_would_do() {
    for schedule in [PLAIN, Named::VHalf] {
        let attempt = |ranks| choose(&layers(12), &setup(schedule, ranks, 390.0, 4));
        let Err(Refusal::NoFit {
            ranks_needed,
            message,
            ..
        }) = attempt(2)
        else {
            unreachable!("{schedule} fits");
        };
        assert_eq!(ranks_needed, Some(4), "{message}");
        assert!(attempt(3).is_err() && attempt(4).is_ok());
    }
    let never = choose(&layers(12), &setup(PLAIN, 2, 109.0, 4)).unwrap_err();
    assert!(
        never
            .to_string()
            .ends_with("block `layer0` alone needs 110 B"),
        "{never}"
    );
}

#[test]
fn with_too_many_splits_to_try_no_neighbour_of_the_choice_is_better() {
    let (model, setup) = (uneven(48, 4), setup(PLAIN, 6, f64::INFINITY, 6));
    let chosen = choose(&model, &setup).unwrap();
    for (cut, by) in (0..5).flat_map(|cut| [(cut, 1), (cut, -1)]) {
        let mut cuts = chosen.cuts();
        cuts[cut] = cuts[cut].saturating_add_signed(by);
        assert!(evaluate(&model, &setup, &cuts).unwrap().step_time >= chosen.step_time);
    }
    assert!(
        chosen.step_time
            < evaluate(&model, &setup, &[8, 16, 24, 32, 40])
                .unwrap()
                .step_time
    );
}

#[test]
fn a_measurement_comes_back_from_its_file_and_slips_are_named() {
    let mut model = uneven(3, 1);
    (model.tied, model.bandwidth) = (vec![Tie::new(["layer0", "layer2"], 0.1)], Some(1e9));
    let read = |name, text: &str| Measurement::read(&Source::from_bytes(name, text).unwrap());
    assert_eq!(read("m.json", &model.to_json()).unwrap(), model);

    let good =
        "blocks:\n- {name: a, forward: 1, backward: 2}\n- {name: 7, forward: 3, backward: 4}\n";
    assert_eq!(read("m.yaml", good).unwrap().blocks[1].name, "7");
    for (from, to, told) in [
        (
            "forward: 3",
            "forward: -3",
            "m.yaml:3: block `7`: `forward` is -3.0",
        ),
        ("name: 7", "name: a", "m.yaml:3: two blocks are named `a`"),
        ("forward: 1", "froward: 1", "did you mean `forward`?"),
        ("4}", "4, weight_backward: 5}", "more than `backward`"),
        (
            "blocks:",
            "version: 2\nnew: 1\nblocks:",
            "version 2 is newer",
        ),
        ("blocks:", "bandwidth: 0\nblocks:", "`bandwidth` is 0.0"),
        (
            "blocks:",
            "tied: [{blocks: [a, z], fixed_memory: 1}]\nblocks:",
            "`tied` names `z`",
        ),
    ] {
        let error = read("m.yaml", &good.replace(from, to))
            .unwrap_err()
            .to_string();
        assert!(error.contains(told), "{error}");
    }
}

#[test]
fn a_setup_or_cuts_that_make_no_sense_are_refused() {
    let two = setup(PLAIN, 2, 1e6, 2);
    for (outcome, told) in [
        (
            choose(&layers(3), &setup(Named::VMin, 2, 1e6, 2)),
            "has 4 stages, but the model has only 3 blocks",
        ),
        (
            choose(&layers(3), &setup(PLAIN, 0, 1e6, 2)),
            "at least one rank",
        ),
        (
            choose(&layers(3), &setup(PLAIN, 2, f64::NAN, 2)),
            "memory of rank 0",
        ),
        (
            choose(&layers(3), &Setup::new(PLAIN, [Rank::new(0.0, 1.0)], 2)),
            "speed of rank 0",
        ),
        (choose(&layers(0), &two), "there are 0 blocks"),
        (evaluate(&layers(3), &two, &[1, 2]), "needs 1 cuts, not 2"),
        (evaluate(&layers(3), &two, &[3]), "leave each stage a block"),
    ] {
        let refusal = outcome.unwrap_err();
        assert!(
            matches!(refusal, Refusal::BadInput(_)) && refusal.to_string().contains(told),
            "{refusal}"
        );
    }
}
