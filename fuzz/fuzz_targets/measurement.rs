//! Any text, as a measurement file, is refused in plain words or can be written and read again. A
//! small model then gets a split within its memory, or is told that none fits.

#![no_main]

use opweave_fuzz::{assert_peak_below, assert_plain, assert_well_told, source};
use opweave_pipeline::Named;
use opweave_pipeline::split::{Measurement, Ordering, Rank, Refusal, Setup, choose};
use opweave_text::Source;

const MEMORY: f64 = 4e9;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    source(bytes).iter().for_each(file);
    assert_peak_below(64);
});

fn file(source: &Source) {
    let model = match Measurement::read(source) {
        Ok(model) => model,
        Err(error) => return assert_well_told(error, source),
    };
    let written = Source::from_bytes("again.json", model.to_json()).unwrap();
    assert_eq!(Measurement::read(&written).unwrap(), model);
    if !(4..=12).contains(&model.blocks.len()) {
        return;
    }
    for schedule in [
        Named::OneForwardOneBackward.into(),
        Named::VHalf.into(),
        Ordering::Auto,
    ] {
        match choose(
            &model,
            &Setup::new(schedule, [Rank::new(1.0, MEMORY); 2], 3),
        ) {
            Ok(split) => assert!(split.peak_memory.iter().all(|&peak| peak <= MEMORY)),
            Err(refusal) => {
                assert!(matches!(refusal, Refusal::NoFit { .. }), "{refusal}");
                assert_plain(refusal);
            }
        }
    }
}
