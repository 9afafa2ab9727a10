use opweave_graph::Graph;
use opweave_schedule::{ErrorKind, Schedule, check, plan, reorder};
use opweave_text::Source;

use crate::support::{assert_refused, nccl};

const PLAN: &str = r#"{
  "version": 1,
  "transport": "nccl",
  "latency": 0,
  "actors": ["A", "B"],
  "tasks": [
    {"name": "a0", "actor": "A", "inputs": [], "cost": 1},
    {"name": "b0", "actor": "B", "inputs": ["a0"], "cost": 1}
  ],
  "makespan": 2,
  "schedule": {
    "A": [
      {"op": "compute", "task": "a0"},
      {"op": "write", "value": "a0", "to": "B"}
    ],
    "B": [
      {"op": "read", "value": "a0", "from": "A"},
      {"op": "compute", "task": "b0"}
    ]
  }
}
"#;

fn source(name: &str, text: &str) -> Source {
    Source::from_bytes(name, text).unwrap()
}

fn checked(name: &str, text: &str) -> String {
    check(Schedule::read(&source(name, text)).unwrap())
        .unwrap()
        .to_json()
}

#[test]
fn a_plan_is_written_one_operation_to_a_line() {
    assert_eq!(plan(&nccl("a0 b0:a0")).unwrap().to_json(), PLAN);
}

#[test]
fn the_makespan_is_worked_out_afresh() {
    assert_eq!(
        checked(
            "plan.json",
            &PLAN.replace("\"makespan\": 2", "\"makespan\": 99")
        ),
        PLAN
    );
    assert_eq!(
        checked("plan.json", &PLAN.replace("\"makespan\": 2,", "")),
        PLAN
    );
}

#[test]
fn a_reordered_plan_carries_its_bound_and_reads_back() {
    let json = reorder(&nccl("a0 b0:a0")).unwrap().to_json();
    assert_eq!(json, PLAN.replace("2,\n", "2,\n  \"lower_bound\": 2,\n"));
    assert_eq!(checked("plan.json", &json), PLAN);
}

#[test]
fn a_plan_file_is_also_a_graph_file() {
    assert_eq!(
        plan(&Graph::read(&source("plan.json", PLAN)).unwrap())
            .unwrap()
            .to_json(),
        PLAN
    );
}

#[test]
fn a_plan_may_be_yaml_or_toml() {
    let yaml = "transport: nccl
tasks: [{name: a0, actor: A}, {name: b0, actor: B, inputs: [a0]}]
schedule:
  B: [{op: read, value: a0, from: A}, {op: compute, task: b0}]
  A: [{op: compute, task: a0}, {op: write, value: a0, to: B}]
";
    let toml = r#"transport = "nccl"
tasks = [{name = "a0", actor = "A"}, {name = "b0", actor = "B", inputs = ["a0"]}]
[schedule]
A = [{op = "compute", task = "a0"}, {op = "write", value = "a0", to = "B"}]
B = [{op = "read", value = "a0", from = "A"}, {op = "compute", task = "b0"}]
"#;
    assert_eq!(checked("plan.yaml", yaml), PLAN);
    assert_eq!(checked("plan.toml", toml), PLAN);
}

#[test]
fn a_bad_plan_file_is_bad_input() {
    for (old, new, message) in [
        (
            r#""task": "b0""#,
            r#""task": "b00""#,
            "plan.json:18: `schedule` names `b00`, but no task has that name\nhint: did you mean `b0`?",
        ),
        (
            r#""to": "B""#,
            r#""to": "nobody""#,
            "plan.json:14: `schedule` names `nobody`, but no actor has that name",
        ),
        (
            r#""B": ["#,
            r#""A": ["#,
            "plan.json:16:7: `A` is given twice",
        ),
        (
            r#""to": "B""#,
            r#""from": "B""#,
            "plan.json:15:5: a `write` takes just `value` and `to`",
        ),
        (
            r#""version": 1"#,
            r#""version": 2, "new": 1"#,
            "plan.json:2: version 2 is newer than this opweave reads (1)\nhint: upgrade opweave",
        ),
    ] {
        assert_refused(
            Schedule::read(&source("plan.json", &PLAN.replace(old, new))),
            ErrorKind::BadInput,
            message,
        );
    }
    assert_refused(
        Schedule::read(&source("graph.json", &nccl("a0").to_json())),
        ErrorKind::BadInput,
        "graph.json: this is a graph, not a plan: it has no `schedule`\nhint: `opweave plan --json` turns a graph into a plan",
    );
}
