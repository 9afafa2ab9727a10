//! Any text, as PyTorch's CSV, is refused in plain words or can be written and read again. So can
//! a named schedule of any size.

#![no_main]

use opweave_fuzz::{Choices, assert_peak_below, assert_plain, assert_well_told, source};
use opweave_graph::Transport;
use opweave_pipeline::csv::{self, Form};
use opweave_pipeline::{Named, Pipeline};
use opweave_schedule::{ErrorKind, Plan, check, plan};
use opweave_text::Source;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match bytes {
        // No text starts so.
        [0xC0, rest @ ..] => named(&mut Choices(rest)),
        _ => source(bytes).iter().for_each(file),
    }
    assert_peak_below(64);
});

fn named(choices: &mut Choices) {
    let pipeline = Pipeline::new(
        choices.pick(Named::ALL),
        1 + choices.below(6),
        1 + choices.below(14),
    )
    .chunks(1 + choices.below(3))
    .transport(choices.pick(&[Transport::Host, Transport::Nccl]));
    match pipeline.graph() {
        Ok(graph) => comes_back(&plan(&graph).unwrap()).unwrap(),
        Err(error) => assert!(error.to_string().contains("on each rank, not"), "{error}"),
    }
}

fn file(source: &Source) {
    let contents = match csv::read(source) {
        Ok(contents) => contents,
        Err(error) => return assert_well_told(error, source),
    };
    match contents
        .schedule
        .map_or_else(|| plan(&contents.graph), check)
    {
        // A file may hold what PyTorch cannot train, such as forward passes alone.
        Ok(plan) => comes_back(&plan).unwrap_or_else(assert_plain),
        Err(error) => {
            assert_ne!(error.kind(), ErrorKind::BadInput);
            assert_plain(error);
        }
    }
}

fn comes_back(original: &Plan) -> Result<(), opweave_pipeline::Error> {
    for form in [Form::ComputeOnly, Form::ComputeComms] {
        let text = csv::write(original, form)?;
        // A spreadsheet takes no such cell for a formula.
        let mut cells = text.lines().flat_map(|row| row.split(','));
        assert!(
            cells.all(|cell| cell.starts_with(|c: char| c.is_ascii_digit())),
            "{text}"
        );
        let source = Source::from_bytes("stdin", text).unwrap();
        assert!(csv::is_csv(&source));
        let contents = csv::read(&source).unwrap();
        assert_eq!(contents.schedule.is_some(), form == Form::ComputeComms);
        let again = contents
            .schedule
            .map_or_else(|| plan(&contents.graph), check);
        assert_eq!(computes(&again.unwrap()), computes(original));
    }
    Ok(())
}

fn computes(plan: &Plan) -> Vec<Vec<&str>> {
    let of_actor = |actor| {
        let computes = plan.ops(actor).iter().filter(|op| op.peer().is_none());
        computes
            .map(|op| plan.graph().task(op.task()).name())
            .collect()
    };
    plan.graph().actors().map(of_actor).collect()
}
