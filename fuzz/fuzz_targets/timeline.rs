//! Any plan or recording, with any names, draws as plain text, sound SVG and a sound trace.

#![no_main]

use opweave_fuzz::{Choices, Sketch, assert_plain};
use opweave_graph::{ActorId, Graph, TaskId};
use opweave_schedule::{Op, Span, Timing, plan};
use opweave_timeline::Timeline;
use serde_json::Value;
use unicode_width::UnicodeWidthStr;

const ELEMENTS: [&str; 6] = ["svg", "g", "rect", "line", "text", "title"];
/// Characters that take one or two columns, whatever stands beside them.
const STEADY: [&str; 8] = [
    "",
    "0F",
    "a",
    "<&>\"'",
    "]]>",
    "模型",
    "~\\",
    "a name that is too long for any row",
];
const TIMES: [f64; 10] = [
    0.0,
    1.0,
    2.5,
    40.0,
    1e-4,
    5e-324,
    1e29,
    f64::MAX,
    -1.0,
    f64::NAN,
];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut choices = Choices(bytes);
    let (width, is_steady, is_plan) = (choices.below(256), choices.one_in(2), !choices.one_in(3));
    let stem = |choices: &mut Choices| match is_steady {
        true => choices.pick(&STEADY).to_owned(),
        false => choices.text(30).replace(char::is_control, ""),
    };
    let Sketch { graph, .. } = Sketch::new(&mut choices, 12, stem);
    let (timeline, operations) = match plan(&graph) {
        Ok(plan) if is_plan => {
            let operations = graph.actors().map(|actor| plan.ops(actor).len()).sum();
            (Timeline::of_plan(&plan), Some(operations))
        }
        _ => (
            Timeline::of_run(recording(&graph, &mut choices))
                .with_lower_bound(choices.pick(&TIMES)),
            None,
        ),
    };
    check_text(&timeline.to_text(width), is_steady);
    check_svg(&timeline.to_svg());
    check_trace(&timeline.to_trace(), operations);
});

/// Its spans may overlap, run backwards, or belong to another graph.
fn recording(graph: &Graph, choices: &mut Choices) -> Timing {
    let mut timing = Timing::new(graph);
    for _ in 0..choices.below(16) {
        let task = TaskId::from_index(choices.below(graph.task_count() + 1));
        let peer = ActorId::from_index(choices.below(graph.actor_count() + 1));
        let op = choices.pick(&[
            Op::Compute { task },
            Op::Write {
                value: task,
                to: peer,
            },
            Op::Read {
                value: task,
                from: peer,
            },
        ]);
        let [reached, start, end] = [(); 3].map(|()| choices.pick(&TIMES));
        let actor = ActorId::from_index(choices.below(graph.actor_count()));
        timing.push(actor, Span::new(op, reached, start, end));
    }
    timing
}

fn check_text(text: &str, is_steady: bool) {
    assert_plain(text);
    assert!(text.lines().count() <= 70, "{text}");
    if is_steady {
        assert!(!text.contains("NaN") && !text.contains("inf"), "{text}");
        let rows = text.lines().skip(2).take_while(|row| !row.is_empty());
        let widths: Vec<_> = rows.map(UnicodeWidthStr::width).collect();
        assert!(widths.iter().all(|&width| width == widths[0]), "{text}");
    }
}

fn check_svg(svg: &str) {
    let document = roxmltree::Document::parse(svg).unwrap();
    for element in document.descendants().filter(|node| node.is_element()) {
        assert!(ELEMENTS.contains(&element.tag_name().name()), "{svg}");
        for length in ["x", "y", "x1", "width", "height"]
            .iter()
            .filter_map(|&name| element.attribute(name))
        {
            assert!(
                (0.0..10_000.0).contains(&length.parse::<f64>().unwrap()),
                "{svg}"
            );
        }
    }
}

fn check_trace(trace: &str, operations: Option<usize>) {
    let trace: Value = serde_json::from_str(trace).unwrap();
    let events = trace["traceEvents"].as_array().unwrap().iter();
    let slices: Vec<_> = events.filter(|event| event["ph"] == "X").collect();
    for slice in &slices {
        assert!(
            slice["ts"].as_f64() >= Some(0.0) && slice["dur"].as_f64() >= Some(0.0),
            "{slice}"
        );
    }
    let Some(operations) = operations else { return };
    assert_eq!(
        slices.iter().filter(|slice| slice["cat"] != "wait").count(),
        operations
    );
    let arrows = |end: &str| {
        let ends = slices.iter().filter(|slice| slice[end] == true);
        let mut arrows: Vec<_> = ends
            .map(|slice| slice["bind_id"].as_u64().unwrap())
            .collect();
        arrows.sort_unstable();
        arrows
    };
    assert_eq!(arrows("flow_out"), arrows("flow_in"));
}
