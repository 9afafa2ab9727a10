//! The three drawings, of small, large and awkward graphs.

#![allow(clippy::unwrap_used)]

use opweave_graph::{ActorId, Graph, Task, TaskId, Transport};
use opweave_schedule::{Op, Span, Timing, plan};
use opweave_timeline::Timeline;
use serde_json::Value;
use unicode_width::UnicodeWidthStr;

fn timeline(tasks: impl IntoIterator<Item = Task>, latency: f64) -> Timeline {
    let graph = Graph::builder()
        .transport(Transport::Nccl)
        .latency(latency)
        .tasks(tasks)
        .build();
    Timeline::of_plan(&plan(&graph.unwrap()).unwrap())
}

fn small() -> Timeline {
    let tasks = [
        Task::new("load", "cpu").cost(2.0).memory(3.0),
        Task::new("fit", "gpu").input("load").cost(3.0).memory(1.5),
        Task::new("save", "cpu").input("fit").cost(2.0).memory(-3.0),
    ];
    timeline(tasks, 1.0)
}

/// Every item passes through every actor.
fn chain(actors: usize, items: usize) -> Timeline {
    let task = |actor: usize, item| {
        let input = actor
            .checked_sub(1)
            .map(|before| format!("{before}F{item}"));
        Task::new(format!("{actor}F{item}"), format!("rank{actor}")).inputs(input)
    };
    timeline(
        (0..actors).flat_map(|actor| (0..items).map(move |item| task(actor, item))),
        0.0,
    )
}

fn svg_texts(svg: &str) -> Vec<String> {
    let document = roxmltree::Document::parse(svg).unwrap();
    let texts = document
        .descendants()
        .filter(|node| node.is_text())
        .filter_map(|node| node.text());
    texts.map(|text| text.trim().to_owned()).collect()
}

fn events(timeline: &Timeline) -> Vec<Value> {
    let mut trace: Value = serde_json::from_str(&timeline.to_trace()).unwrap();
    serde_json::from_value(trace["traceEvents"].take()).unwrap()
}

#[test]
fn a_small_graph_shows_every_task_by_name() {
    insta::assert_snapshot!(small().with_lower_bound(8.0).to_text(80));
}

#[test]
fn names_shorten_as_room_runs_out() {
    let drawings = [90, 50, 40].map(|width| chain(2, 11).to_text(width));
    insta::assert_snapshot!(drawings.join("\n") + "\n" + &chain(2, 99).to_text(60));
}

#[test]
fn a_large_graph_stays_small() {
    let large = chain(70, 1200);
    let text = large.to_text(100);
    assert!(
        text.lines().count() < 72 && text.lines().all(|line| line.width() <= 100),
        "{text}"
    );
    assert!(
        text.contains("\nrank69 ") && text.contains("64 of 70 actors are drawn"),
        "{text}"
    );
    let svg = large.to_svg();
    assert!(svg.len() < 100_000, "{} bytes", svg.len());
    assert!(svg_texts(&svg).contains(&"rank69".to_owned()));
}

#[test]
fn names_stay_text() {
    let (task, actor) = ("</title><script>&\"'", "<a>\u{ffff}模型");
    let drawn = timeline(
        [Task::new(task, actor), Task::new("模型", "B").input(task)],
        0.0,
    );
    let texts = svg_texts(&drawn.to_svg());
    assert!(texts.contains(&task.to_owned()) && texts.contains(&"<a>\u{fffd}模型".to_owned()));
    assert!(events(&drawn).iter().any(|event| event["name"] == task));
    let text = drawn.to_text(60);
    let widths: Vec<_> = text.lines().skip(2).map(UnicodeWidthStr::width).collect();
    assert_eq!(widths, [widths[0]; 3], "{text}");
}

#[test]
fn a_name_cannot_disturb_the_terminal() {
    let hearts = "❤\u{fe0f}".repeat(30);
    let text = timeline(
        [Task::new("a~\u{202e}", "A"), Task::new(&hearts, &hearts)],
        0.0,
    )
    .to_text(60);
    assert!(
        !text.contains('\u{202e}') && !text.contains("in a transfer"),
        "{text}"
    );
    let widths: Vec<_> = text.lines().skip(2).map(UnicodeWidthStr::width).collect();
    assert!(widths == [widths[0]; 3] && widths[0] <= 60, "{text}");
}

#[test]
fn the_trace_has_every_operation_wait_and_arrow() {
    let events = events(&small());
    let slices = events
        .iter()
        .filter(|event| event["ph"] == "X" && event["pid"] == 2);
    let slices: Vec<_> = slices
        .map(|one| format!("{} {}+{}", one["name"], one["ts"], one["dur"]))
        .collect();
    let expected = [
        r#""wait to receive load from cpu" 0.0+2.0"#,
        r#""fit" 3.0+3.0"#,
        r#""send fit to cpu" 6.0+1.0"#,
        r#""receive load from cpu" 2.0+1.0"#,
    ];
    assert_eq!(slices, expected);
    let arrow = |name: &str| &events.iter().find(|event| event["name"] == name).unwrap()["bind_id"];
    assert_eq!(arrow("send fit to cpu"), arrow("receive fit from gpu"));
    assert_ne!(arrow("send fit to cpu"), arrow("send load to gpu"));
}

#[test]
fn extreme_costs_draw_without_nonsense() {
    for costs in [
        [0.0, 0.0],
        [5e-324, 0.0],
        [1e-9, 1e18],
        [1e18, 1e18],
        [0.1, 0.2],
    ] {
        let drawn = timeline(
            [
                Task::new("a", "A").cost(costs[0]),
                Task::new("b", "B").cost(costs[1]),
            ],
            0.0,
        );
        for drawing in [
            drawn.to_text(0),
            drawn.to_text(usize::MAX),
            drawn.to_svg(),
            drawn.to_trace(),
        ] {
            assert!(drawing.len() < 10_000, "{costs:?}");
            assert!(
                !["NaN", "inf", "null"]
                    .iter()
                    .any(|word| drawing.contains(word)),
                "{drawing}"
            );
        }
    }
}

#[test]
fn a_recording_shows_only_what_was_recorded() {
    let graph = Graph::builder()
        .task(Task::new("a", "A"))
        .task(Task::new("b", "B"))
        .build()
        .unwrap();
    let mut timing = Timing::new(&graph);
    assert!(
        Timeline::of_run(timing.clone())
            .to_text(80)
            .starts_with("makespan 0 µs")
    );
    for (task, end) in [(1, 40.0), (1, f64::NAN), (1, f64::MAX), (7, 50.0)] {
        let op = Op::Compute {
            task: TaskId::from_index(task),
        };
        timing.push(ActorId::from_index(1), Span::new(op, 0.0, 10.0, end));
    }
    let text = Timeline::of_run(timing)
        .with_lower_bound(f64::NAN)
        .to_text(80);
    assert!(
        text.starts_with("makespan 40 µs, 25.0% idle") && !text.contains("\nA "),
        "{text}"
    );
}
