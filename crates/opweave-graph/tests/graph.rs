//! Building, reading and writing graphs.

#![allow(clippy::unwrap_used)]

use opweave_graph::{
    Collective, CollectiveKind, Graph, GraphBuilder, MAX_TASKS, ReduceOp, Task, Transport,
};
use opweave_text::Source;

const EVERYTHING: &str = r#"{
  "version": 1,
  "transport": "nccl",
  "latency": 0.25,
  "memory_limit": 8,
  "actors": ["B", "idle", "A"],
  "tasks": [
    {"name": "b\"0\\ é", "actor": "B", "inputs": ["a0", "a0"], "cost": 0, "transport": "host"},
    {"name": "a0", "actor": "A", "inputs": [], "cost": 0.30000000000000004, "memory": -1, "takes_input": true},
    {"name": "a1", "actor": "A", "inputs": [], "after": ["a0"], "cost": 1e18},
    {"name": "b1", "actor": "B", "inputs": [], "cost": 1}
  ],
  "collectives": [
    {"kind": "reduce-scatter", "tasks": ["a1", "b1"], "op": "max", "root": "b1", "transport": "host"}
  ],
  "outputs": ["b1"]
}
"#;

fn read(name: &str, text: &str) -> Result<Graph, opweave_graph::Error> {
    Graph::read(&Source::from_bytes(name, text).unwrap())
}

fn two_tasks() -> GraphBuilder {
    let mut graph = Graph::builder();
    graph
        .task(Task::new("encode", "A"))
        .task(Task::new("decode", "B"));
    graph
}

#[track_caller]
fn assert_refused(graph: &GraphBuilder, message: &str) {
    assert_eq!(graph.build().unwrap_err().to_string(), message);
}

#[test]
fn code_and_file_give_the_same_graph() {
    let collective = Collective::new(CollectiveKind::ReduceScatter, ["a1", "b1"]);
    let graph = Graph::builder()
        .transport(Transport::Nccl)
        .latency(0.25)
        .memory_limit(8.0)
        .actors(["B", "idle", "A"])
        .task(
            Task::new("b\"0\\ é", "B")
                .inputs(["a0", "a0"])
                .cost(-0.0)
                .transport(Transport::Host),
        )
        .task(
            Task::new("a0", "A")
                .cost(0.1 + 0.2)
                .memory(-1.0)
                .takes_input(),
        )
        .task(Task::new("a1", "A").after("a0").cost(1e18))
        .task(Task::new("b1", "B"))
        .collective(
            collective
                .op(ReduceOp::Max)
                .root("b1")
                .transport(Transport::Host),
        )
        .output("b1")
        .build()
        .unwrap();
    assert_eq!(graph.to_json(), EVERYTHING);
    assert_eq!(read("g.json", EVERYTHING).unwrap().to_json(), EVERYTHING);
    assert_eq!(graph.to_builder().build().unwrap().to_json(), EVERYTHING);
}

#[test]
fn what_is_left_out_has_its_default() {
    let text = r#"{"transport": "nccl", "collectives": [{"kind": "broadcast", "tasks": ["y", "x"]}],
                   "tasks": [{"name": "x", "actor": "Z"}, {"name": "y", "actor": "A", "transport": "host"}]}"#;
    let graph = read("g.json", text).unwrap();
    assert_eq!(
        graph
            .actors()
            .map(|actor| graph.actor_name(actor))
            .collect::<Vec<_>>(),
        ["Z", "A"]
    );
    let tasks: Vec<_> = graph
        .tasks()
        .map(|task| (task.cost(), task.memory(), task.transport()))
        .collect();
    assert_eq!(
        tasks,
        [(1.0, 0.0, Transport::Nccl), (1.0, 0.0, Transport::Host)]
    );
    let group = graph.collectives().next().unwrap();
    assert_eq!(
        (
            group.op(),
            graph.task(group.root()).name(),
            group.transport()
        ),
        (ReduceOp::Sum, "y", Transport::Nccl)
    );
    assert_eq!((graph.latency(), graph.memory_limit()), (0.0, None));
}

#[test]
fn yaml_and_toml_give_the_same_graph() {
    let expected = Graph::builder()
        .task(Task::new("no", "0").cost(2.0))
        .task(Task::new("1.10", "1").input("no"))
        .build();
    let yaml = "tasks:\n  - {name: no, actor: 0, cost: 2}\n  - name: 1.10\n    actor: 1\n    inputs: [no]\n";
    let toml = "[[tasks]]\nname = 'no'\nactor = '0'\ncost = 2\n[[tasks]]\nname = '1.10'\nactor = '1'\ninputs = ['no']\n";
    let expected = expected.unwrap().to_json();
    assert_eq!(read("g.yaml", yaml).unwrap().to_json(), expected);
    assert_eq!(read("g.toml", toml).unwrap().to_json(), expected);
}

#[test]
fn a_bad_number_is_refused_by_name() {
    for (value, why) in [
        (f64::NAN, "NaN, but it must be a finite number"),
        (f64::INFINITY, "inf, but it must be a finite number"),
        (-1.0, "-1.0, but it must not be negative"),
        (1e300, "1e300, but the limit is 1e18"),
    ] {
        assert_refused(
            two_tasks().task(Task::new("x", "A").cost(value)),
            &format!("the `cost` of task `x` is {why}"),
        );
        assert_refused(two_tasks().latency(value), &format!("`latency` is {why}"));
        assert_refused(
            two_tasks().memory_limit(value),
            &format!("`memory_limit` is {why}"),
        );
        let error = two_tasks()
            .build()
            .unwrap()
            .with_costs(|_| value)
            .unwrap_err();
        assert_eq!(
            error.to_string(),
            format!("the `cost` of task `encode` is {why}")
        );
    }
    assert_refused(
        two_tasks().task(Task::new("x", "A").memory(f64::NEG_INFINITY)),
        "the `memory` of task `x` is -inf, but it must be a finite number",
    );
}

#[test]
fn a_bad_name_is_refused() {
    let x = || Task::new("x", "A");
    for (task, message) in [
        (
            x().input("encoed"),
            "task `x` takes input `encoed`, but no task has that name\nhint: did you mean `encode`?",
        ),
        (
            x().after("nothing"),
            "task `x` runs after `nothing`, but no task has that name",
        ),
        (
            x().after("decode"),
            "task `x` runs after `decode`, which is on another actor\n\
             hint: `after` orders the tasks of one actor; use `inputs` between actors",
        ),
        (Task::new("encode", "C"), "two tasks are named `encode`"),
        (Task::new("", "C"), "a task has an empty name"),
        (
            Task::new("x", "\u{1b}[2J"),
            "the name of an actor holds a control character: \"\\u{1b}[2J\"",
        ),
        (
            Task::new("é".repeat(513), "C"),
            "the name of a task is longer than the limit of 1024 bytes: \"éééééééééééééééééééé\"…",
        ),
    ] {
        assert_refused(two_tasks().task(task), message);
    }
    assert_refused(&Graph::builder(), "the graph has no tasks");
    assert_refused(
        two_tasks().output("loss"),
        "`outputs` names `loss`, but no task has that name",
    );
    assert_refused(
        two_tasks().actors(["A", "B", "A"]),
        "`actors` lists `A` twice",
    );
    assert_refused(
        two_tasks().actors(["worker"]),
        "task `encode` is on actor `A`, which `actors` does not list",
    );
}

#[test]
fn a_bad_collective_is_refused() {
    let of = |tasks: &[&str]| Collective::new(CollectiveKind::Broadcast, tasks.iter().copied());
    for (collective, message) in [
        (of(&[]), "collective 2 (broadcast) has no tasks"),
        (
            of(&["encode", "encode"]),
            "collective 2 (broadcast) lists `encode` twice",
        ),
        (
            of(&["decode"]),
            "task `decode` is in both collective 1 and collective 2 (broadcast)",
        ),
        (
            of(&["encode"]).root("x"),
            "collective 2 (broadcast) has the root `x`, which is not one of its tasks",
        ),
        (
            of(&["encode", "x"]),
            "collective 2 (broadcast) needs its tasks on distinct actors, but `encode` and `x` are both on `A`",
        ),
    ] {
        assert_refused(
            two_tasks()
                .task(Task::new("x", "A"))
                .collective(of(&["decode"]))
                .collective(collective),
            message,
        );
    }
}

#[test]
fn a_fault_in_a_file_has_its_line() {
    for (old, new, start) in [
        ("\"latency\"", "\"latancy\"", "g.json:4:"),
        (
            "\"after\": [\"a0\"]",
            "\"after\": [\"a9\"]",
            "g.json:10: task `a1` runs after `a9`",
        ),
        (
            "\"cost\": 1}",
            "\"cost\": -1}",
            "g.json:11: the `cost` of task `b1`",
        ),
        (
            "\"cost\": 0.30000000000000004",
            "\"cost\": -1",
            "g.json:9: the `cost` of task `a0`",
        ),
        (
            "\"name\": \"b1\"",
            "\"name\": \"a0\"",
            "g.json:11: two tasks are named `a0`",
        ),
        (
            "\"version\": 1",
            "\"version\": 2",
            "g.json:2: version 2 is newer",
        ),
        (
            "\"version\": 1",
            "\"version\": 0",
            "g.json:2: there is no version 0",
        ),
    ] {
        let error = read("g.json", &EVERYTHING.replace(old, new))
            .unwrap_err()
            .to_string();
        assert!(error.starts_with(start), "{error}");
    }
}

#[test]
fn too_many_tasks_are_refused_naming_the_limit() {
    assert_refused(
        Graph::builder().tasks(std::iter::repeat_n(Task::new("", ""), MAX_TASKS + 1)),
        "the graph has more tasks than the limit of 2000000",
    );
    let endless = format!("{{\"outputs\": [{}", "\"\",".repeat(MAX_TASKS + 1));
    let error = read("g.json", &endless).unwrap_err().to_string();
    assert!(
        error.ends_with("the graph has more names in one list than the limit of 2000000"),
        "{error}"
    );
}
