//! The plan file: a graph file with `makespan` and `schedule`.

use std::fmt;

use compact_str::CompactString;
use opweave_graph::json::Json;
use opweave_graph::{ActorId, Graph, TaskId};
use opweave_text::Source;
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};

use crate::{Error, Op, Plan, Reordered, Schedule};

impl Plan {
    /// The plan file, as JSON that ends with a newline.
    pub fn to_json(&self) -> String {
        write_plan(self, None)
    }
}

impl Reordered {
    /// The plan file with the key `lower_bound` added, as JSON that ends with a newline.
    pub fn to_json(&self) -> String {
        write_plan(self.plan(), Some(self.lower_bound()))
    }
}

fn write_plan(plan: &Plan, lower_bound: Option<f64>) -> String {
    let graph = plan.graph();
    let mut json = Json::open(graph);
    json.raw(",\n  \"makespan\": ").number(plan.makespan());
    if let Some(bound) = lower_bound {
        json.raw(",\n  \"lower_bound\": ").number(bound);
    }
    json.raw(",\n  \"schedule\": {");
    for actor in graph.actors() {
        json.raw(if actor.index() == 0 {
            "\n    "
        } else {
            ",\n    "
        });
        json.string(graph.actor_name(actor)).raw(": ");
        json.lines("    ", plan.ops(actor).iter(), |json, &op| {
            write_op(json, graph, op)
        });
    }
    json.raw("\n  }\n}\n");
    json.finish()
}

fn write_op(json: &mut Json, graph: &Graph, op: Op) {
    let (before_task, before_peer) = match op {
        Op::Compute { .. } => (r#"{"op": "compute", "task": "#, ""),
        Op::Write { .. } => (r#"{"op": "write", "value": "#, r#", "to": "#),
        Op::Read { .. } => (r#"{"op": "read", "value": "#, r#", "from": "#),
    };
    json.raw(before_task).string(graph.task(op.task()).name());
    if let Some(peer) = op.peer() {
        json.raw(before_peer).string(graph.actor_name(peer));
    }
    json.raw("}");
}

impl Schedule {
    /// Reads a plan file: JSON, TOML or YAML. Its `makespan` is ignored.
    ///
    /// # Errors
    ///
    /// Always [`BadInput`](crate::ErrorKind::BadInput): whether the schedule works is for
    /// [`check`](crate::check) to say.
    pub fn read(source: &Source) -> Result<Self, Error> {
        let (graph, lists) = opweave_graph::file::read::<OpLists>(source)?;
        let Some(OpLists(lists)) = lists else {
            let error = source.error("this is a graph, not a plan: it has no `schedule`");
            return Err(error
                .with_hint("`opweave plan --json` turns a graph into a plan")
                .into());
        };
        let names = Resolver {
            graph: &graph,
            source,
        };
        let mut schedule = Self::new(&graph);
        let mut seen = vec![false; graph.actor_count()];
        for (name, ops) in lists {
            let actor = names.actor(&name)?;
            if std::mem::replace(&mut seen[actor.index()], true) {
                return Err(source
                    .error_at("schedule", format!("`schedule` lists `{name}` twice"))
                    .into());
            }
            let resolved = ops.iter().map(|op| names.op(op));
            *schedule.ops_mut(actor) = resolved.collect::<Result<_, _>>()?;
        }
        Ok(schedule)
    }
}

/// The JSON schema of the plan file.
#[cfg(feature = "schema")]
pub fn json_schema() -> String {
    opweave_graph::file::schema::<std::collections::BTreeMap<String, Vec<Operation>>>(
        "opweave plan",
        &["schedule"],
    )
}

struct Resolver<'a> {
    graph: &'a Graph,
    source: &'a Source,
}

impl Resolver<'_> {
    fn op(&self, op: &NamedOp) -> Result<Op, Error> {
        let task = self.task(&op.task)?;
        Ok(match op.verb {
            Verb::Compute => Op::Compute { task },
            Verb::Write => Op::Write {
                value: task,
                to: self.actor(&op.peer)?,
            },
            Verb::Read => Op::Read {
                value: task,
                from: self.actor(&op.peer)?,
            },
        })
    }

    fn task(&self, name: &str) -> Result<TaskId, Error> {
        let known = self.graph.tasks().map(|task| task.name());
        self.graph
            .find_task(name)
            .ok_or_else(|| self.unknown("task", name, known))
    }

    fn actor(&self, name: &str) -> Result<ActorId, Error> {
        let known = self
            .graph
            .actors()
            .map(|actor| self.graph.actor_name(actor));
        self.graph
            .find_actor(name)
            .ok_or_else(|| self.unknown("actor", name, known))
    }

    fn unknown<'a>(&self, what: &str, name: &str, known: impl Iterator<Item = &'a str>) -> Error {
        let message = format!(
            "`schedule` names `{}`, but no {what} has that name",
            name.escape_debug()
        );
        let error = self.source.error_at(name, message);
        match opweave_text::closest(name, known) {
            Some(meant) => error.with_hint(format!("did you mean `{meant}`?")).into(),
            None => error.into(),
        }
    }
}

/// One operation of one actor.
// A tagged enum would make serde buffer every operation, and lose the line of an error.
#[derive(serde::Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "an operation, with `op`")]
struct Operation {
    /// What the actor does.
    op: Verb,
    /// For `compute`: the task.
    #[cfg_attr(feature = "schema", schemars(with = "Option<String>"))]
    task: Option<CompactString>,
    /// For `write` and `read`: the task whose value is moved.
    #[cfg_attr(feature = "schema", schemars(with = "Option<String>"))]
    value: Option<CompactString>,
    /// For `write`: the actor that reads the value.
    #[cfg_attr(feature = "schema", schemars(with = "Option<String>"))]
    to: Option<CompactString>,
    /// For `read`: the actor that computes the value.
    #[cfg_attr(feature = "schema", schemars(with = "Option<String>"))]
    from: Option<CompactString>,
}

#[derive(Clone, Copy, serde::Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
enum Verb {
    Compute,
    Write,
    Read,
}

/// An operation that has the right keys. A compute's `peer` is empty.
#[derive(serde::Deserialize)]
#[serde(try_from = "Operation")]
struct NamedOp {
    verb: Verb,
    task: CompactString,
    peer: CompactString,
}

impl TryFrom<Operation> for NamedOp {
    type Error = &'static str;

    fn try_from(op: Operation) -> Result<Self, Self::Error> {
        let (task, peer) = match (op.op, op.task, op.value, op.to, op.from) {
            (Verb::Compute, Some(task), None, None, None) => (task, CompactString::default()),
            (Verb::Write, None, Some(value), Some(peer), None)
            | (Verb::Read, None, Some(value), None, Some(peer)) => (value, peer),
            (Verb::Compute, ..) => return Err("a `compute` takes just `task`"),
            (Verb::Write, ..) => return Err("a `write` takes just `value` and `to`"),
            (Verb::Read, ..) => return Err("a `read` takes just `value` and `from`"),
        };
        Ok(Self {
            verb: op.op,
            task,
            peer,
        })
    }
}

/// Each actor's operations. A map would drop one list in silence when an actor is given twice.
struct OpLists(Vec<(String, Vec<NamedOp>)>);

impl<'de> Deserialize<'de> for OpLists {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for OpLists {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of operations for each actor")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(entry) = map.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }
}
