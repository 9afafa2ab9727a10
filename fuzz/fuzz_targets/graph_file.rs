//! Any text, as a graph and as a plan, is refused in plain words or comes back from its own file.

#![no_main]

use opweave_fuzz::{
    assert_peak_below, assert_plain, assert_survives_its_file, assert_well_told, source,
};
use opweave_graph::Graph;
use opweave_schedule::{ErrorKind, Schedule, check, plan};
use opweave_text::Source;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some(source) = source(bytes) else { return };
    match Graph::read(&source) {
        Ok(graph) => {
            as_graph(&graph);
            as_plan(&source, &graph);
        }
        Err(error) => assert_well_told(error, &source),
    }
    assert_peak_below(64);
});

fn as_graph(graph: &Graph) {
    let json = graph.to_json();
    let again = Graph::read(&Source::from_bytes("graph.json", json.as_str()).unwrap());
    assert_eq!(again.unwrap().to_json(), json);
    assert_eq!(graph.to_builder().build().unwrap().to_json(), json);
    match plan(graph) {
        Ok(plan) => assert_survives_its_file(&plan),
        Err(error) => {
            assert!(
                matches!(error.kind(), ErrorKind::Cycle | ErrorKind::Memory),
                "{error}"
            );
            assert_plain(error);
        }
    }
}

fn as_plan(source: &Source, graph: &Graph) {
    let schedule = match Schedule::read(source) {
        Ok(schedule) => schedule,
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::BadInput);
            return assert_well_told(error, source);
        }
    };
    assert_eq!(schedule.graph().to_json(), graph.to_json());
    match check(schedule) {
        Ok(plan) => assert_survives_its_file(&plan),
        Err(error) => {
            assert_ne!(error.kind(), ErrorKind::BadInput);
            assert_plain(error);
        }
    }
}
