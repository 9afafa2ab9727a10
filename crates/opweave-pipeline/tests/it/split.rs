use opweave_graph::Transport;
use opweave_pipeline::split::{
    Block, Measurement, Ordering, Rank, Refusal, Setup, Tie, choose, evaluate,
};
use opweave_pipeline::{Named, Order, Pass, Pipeline, Stage};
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
        (Pass::Input, 0.0),
        (Pass::Weight, 9.0),
    ];
    let stage = Stage::default()
        .memory(30.0)
        .weight_memory(30.0)
        .output_size(2.0);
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

fn auto(ranks: usize, memory: f64, microbatches: usize) -> Setup {
    Setup::new(
        Ordering::Auto,
        vec![Rank::new(1.0, memory); ranks],
        microbatches,
    )
}

#[test]
fn the_chosen_order_is_as_fast_as_any_named_one_and_runs_as_given() {
    for (seed, memory) in [(1, f64::INFINITY), (2, 900.0), (3, 700.0), (4, 640.0)] {
        let model = uneven(8, seed);
        let chosen = choose(&model, &auto(2, memory, 4)).unwrap();
        assert!(chosen.peak_memory.iter().all(|&peak| peak <= memory));
        for &named in Named::ALL {
            if let Ok(other) = choose(&model, &setup(named, 2, memory, 4)) {
                assert!(
                    chosen.step_time <= other.step_time * 1.03,
                    "{named} {memory}"
                );
            }
        }
        let order: Order = chosen.order.to_string().parse().unwrap();
        let given = Setup::new(order, [Rank::new(1.0, memory); 2], 4);
        let again = evaluate(&model, &given, &chosen.cuts()).unwrap();
        assert_eq!(again.step_time, chosen.step_time);
    }
}

#[test]
fn an_order_is_found_where_no_named_one_fits() {
    let mut model = layers(4);
    model
        .blocks
        .iter_mut()
        .for_each(|block| block.recomputable = false);
    // Room for two microbatches, where 1F1B's first rank holds four.
    assert!(choose(&model, &setup(PLAIN, 4, 120.0, 8)).is_err());
    let found = choose(&model, &auto(4, 120.0, 8)).unwrap();
    assert_eq!((found.schedule, found.peak_memory[0]), (None, 120.0));
    // One microbatch after the other would take 96.
    assert!(found.step_time <= 51.0, "{}", found.step_time);
    let refusal = choose(&model, &auto(2, 120.0, 8)).unwrap_err();
    assert!(refusal.to_string().ends_with("4 ranks would do"));
}

#[test]
fn a_given_order_takes_its_microbatches_in_turn() {
    let odd = "0F1,0F0,2F1,2I1,2F0,2B0,0B1,2W1,0B0\n1F1,1F0,1B1,1I0,1W0\n";
    let order: Order = odd.parse().unwrap();
    assert_eq!(
        order.to_string(),
        "0F0,0F1,2F0,2I0,2F1,2B1,0B0,2W0,0B1\n1F0,1F1,1B0,1I1,1W1\n"
    );
    assert_eq!(
        (order.ranks(), order.stages(), order.microbatches()),
        (2, 3, 2)
    );
    assert_eq!(order.repeated(3).microbatches(), 4);
    let copies = Pipeline::in_order(order.repeated(3)).data_parallel(2);
    plan(&copies.graph().unwrap()).unwrap();
    let other = choose(&layers(4), &Setup::new(order, [Rank::default(); 2], 3));
    assert!(
        other
            .unwrap_err()
            .to_string()
            .contains("2 microbatches, not for 2 and 3")
    );
}

#[test]
fn an_order_that_is_repeated_past_the_limit_is_refused() {
    let order: Order = "0F0,0B0\n1F0,1B0\n".parse().unwrap();
    let error = Pipeline::in_order(order.repeated(usize::MAX))
        .graph()
        .unwrap_err();
    assert!(
        error.to_string().contains("limit of 2000000 tasks"),
        "{error}"
    );
}

#[test]
fn the_optimizer_the_copies_and_a_stages_start_count() {
    let mut model = layers(4);
    for block in &mut model.blocks {
        (block.gradient_size, block.start_time, block.start_memory) = (50.0, 0.5, 3.0);
    }
    (model.optimizer_states, model.bandwidth) = (2.0, Some(1e14));
    let mut setup = setup(PLAIN, 2, f64::INFINITY, 4);
    let alone = choose(&model, &setup).unwrap();
    assert_eq!(alone.peak_memory, [446.0, 423.0]);
    assert!((alone.step_time - 5.0 * 6.5).abs() < 1e-9);
    (setup.copies, model.bandwidth) = (2, Some(100.0));
    let copies = choose(&model, &setup).unwrap();
    assert_eq!(copies.peak_memory, [346.0, 323.0]);
    assert_eq!(copies.step_time, copies.plan.makespan() + 1.0);
    model.optimizer_working = 0.8;
    assert_eq!(choose(&model, &setup).unwrap().peak_memory, [346.0, 340.0]);
    model.batch_memory = 2.0;
    assert_eq!(choose(&model, &setup).unwrap().peak_memory, [362.0, 356.0]);
    setup.ranks[1].memory = 355.0;
    assert_eq!(choose(&model, &setup).unwrap().cuts(), [3]);
}

#[test]
fn joined_microbatches_must_fit_too() {
    let mut model = layers(2);
    model.blocks[1].working_memory = 30.0;
    let mut setup = setup(PLAIN, 2, 150.0, 4);
    setup.recompute = false;
    assert_eq!(choose(&model, &setup).unwrap().peak_memory, [120.0, 140.0]);
    model.joined = 2;
    assert!(choose(&model, &setup).is_err());
    setup.ranks[1].memory = 180.0;
    assert_eq!(
        choose(&model, &setup).unwrap().joined_memory,
        [120.0, 180.0]
    );
}

#[test]
fn what_is_put_off_takes_memory_unless_the_stage_recomputes() {
    let mut model = layers(2);
    (
        model.blocks[1].weight_memory,
        model.blocks[1].recomputed_memory,
    ) = (40.0, Some(1.0));
    let last = |memory| {
        let split = choose(&model, &setup(Named::ZeroBubble, 2, memory, 4)).unwrap();
        (split.peak_memory[1], split.stages[1].recomputed.len())
    };
    assert_eq!(last(f64::INFINITY), (200.0, 0));
    assert_eq!(last(199.0), (110.0, 1));
}

#[test]
fn a_longer_stage_is_found_where_only_its_recomputing_makes_room() {
    let mut model = layers(4);
    (model.blocks[2].recomputable, model.blocks[3].recomputable) = (false, false);
    model.blocks[3].weight_memory = 400.0;
    let split = choose(&model, &setup(Named::ZeroBubble, 2, 400.0, 4)).unwrap();
    assert_eq!(split.cuts(), [1]);
    assert_eq!(split.stages[1].recomputed, [1]);
}
