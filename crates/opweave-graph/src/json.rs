//! Writing the graph file, one task to a line. Public only for `opweave-schedule`.
//!
//! serde_json with a `Formatter` can write the same bytes, but takes twice the instructions: 152
//! million against 74, by callgrind, for the plan of a 1F1B pipeline of 32,768 tasks.

use std::fmt::Write;

use crate::{CollectiveKind, CollectiveRef, Graph, ReduceOp, TaskId, TaskRef, VERSION};

impl Graph {
    /// The graph file, as JSON that ends with a newline.
    pub fn to_json(&self) -> String {
        let mut json = Json::open(self);
        json.raw("\n}\n");
        json.finish()
    }
}

/// JSON text, written piece by piece.
#[derive(Debug)]
pub struct Json(String);

impl Json {
    /// Writes the graph's keys, and leaves the object open.
    pub fn open(graph: &Graph) -> Self {
        let mut json = Self(String::new());
        json.raw("{\n  \"version\": ").number(VERSION.into());
        json.raw(",\n  \"transport\": ")
            .string(graph.transport().as_str());
        json.raw(",\n  \"latency\": ").number(graph.latency());
        if let Some(bandwidth) = graph.bandwidth() {
            json.raw(",\n  \"bandwidth\": ").number(bandwidth);
        }
        if let Some(limit) = graph.memory_limit() {
            json.raw(",\n  \"memory_limit\": ").number(limit);
        }
        json.raw(",\n  \"actors\": ")
            .strings(graph.actors().map(|actor| graph.actor_name(actor)));
        json.raw(",\n  \"tasks\": ")
            .lines("  ", graph.tasks(), |json, task| json.task(graph, task));
        if graph.collectives().len() > 0 {
            json.raw(",\n  \"collectives\": ");
            json.lines("  ", graph.collectives(), |json, collective| {
                json.collective(graph, collective)
            });
        }
        if !graph.outputs().is_empty() {
            json.raw(",\n  \"outputs\": ")
                .task_names(graph, graph.outputs());
        }
        json
    }

    /// Returns the text.
    pub fn finish(self) -> String {
        self.0
    }

    /// Writes text as it is.
    #[inline]
    pub fn raw(&mut self, text: &str) -> &mut Self {
        self.0.push_str(text);
        self
    }

    /// Writes a string, quoted and escaped.
    #[inline]
    pub fn string(&mut self, text: &str) -> &mut Self {
        if text
            .bytes()
            .any(|byte| byte < b' ' || byte == b'"' || byte == b'\\')
        {
            self.raw(&serde_json::Value::from(text).to_string())
        } else {
            self.raw("\"").raw(text).raw("\"")
        }
    }

    /// Writes a finite number; a whole one has no `.0`.
    pub fn number(&mut self, value: f64) -> &mut Self {
        let whole = value as i64;
        // Writing to a `String` cannot fail.
        let _ = if whole as f64 == value && whole.unsigned_abs() < 1 << 53 {
            write!(self.0, "{whole}")
        } else {
            write!(self.0, "{value:?}")
        };
        self
    }

    /// Writes an array with one item to a line, whose closing bracket stands behind `indent`.
    pub fn lines<T>(
        &mut self,
        indent: &str,
        items: impl Iterator<Item = T>,
        mut write: impl FnMut(&mut Self, T),
    ) -> &mut Self {
        let mut empty = true;
        for item in items {
            self.raw(if empty { "[\n  " } else { ",\n  " }).raw(indent);
            write(self, item);
            empty = false;
        }
        if empty {
            self.raw("[]")
        } else {
            self.raw("\n").raw(indent).raw("]")
        }
    }

    fn strings<'a>(&mut self, items: impl Iterator<Item = &'a str>) -> &mut Self {
        self.raw("[");
        for (index, item) in items.enumerate() {
            if index > 0 {
                self.raw(", ");
            }
            self.string(item);
        }
        self.raw("]")
    }

    fn task_names(&mut self, graph: &Graph, tasks: &[TaskId]) -> &mut Self {
        self.strings(tasks.iter().map(|&task| graph.task(task).name()))
    }

    fn task(&mut self, graph: &Graph, task: TaskRef<'_>) {
        self.raw("{\"name\": ").string(task.name());
        self.raw(", \"actor\": ")
            .string(graph.actor_name(task.actor()));
        self.raw(", \"inputs\": ").task_names(graph, task.inputs());
        if !task.after().is_empty() {
            self.raw(", \"after\": ").task_names(graph, task.after());
        }
        self.raw(", \"cost\": ").number(task.cost());
        if task.memory() != 0.0 {
            self.raw(", \"memory\": ").number(task.memory());
        }
        if task.size() != 0.0 {
            self.raw(", \"size\": ").number(task.size());
        }
        if let Some(transport) = task.row.transport {
            self.raw(", \"transport\": ").string(transport.as_str());
        }
        if task.takes_input() {
            self.raw(", \"takes_input\": true");
        }
        self.raw("}");
    }

    fn collective(&mut self, graph: &Graph, collective: CollectiveRef<'_>) {
        self.raw("{\"kind\": ").string(collective.kind().as_str());
        self.raw(", \"tasks\": ")
            .task_names(graph, collective.tasks());
        if collective.op() != ReduceOp::Sum {
            self.raw(", \"op\": ").string(collective.op().as_str());
        }
        if collective.kind() == CollectiveKind::Broadcast
            || collective.tasks().first() != Some(&collective.root())
        {
            self.raw(", \"root\": ")
                .string(graph.task(collective.root()).name());
        }
        if let Some(transport) = collective.group.transport {
            self.raw(", \"transport\": ").string(transport.as_str());
        }
        self.raw("}");
    }
}
