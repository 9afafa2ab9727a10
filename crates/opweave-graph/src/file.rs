//! Reading the graph file. Public only for `opweave-schedule`, whose plan file extends it.

use opweave_text::Source;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Deserializer};

use crate::limits::{Count, List};
use crate::{Collective, Error, Graph, GraphBuilder, MAX_TASKS, Name, Task, Transport, VERSION};

impl From<opweave_text::Error> for Error {
    fn from(error: opweave_text::Error) -> Self {
        Self(error.into())
    }
}

impl Graph {
    /// Reads a graph file: JSON, TOML or YAML. Of a plan file, it reads the graph alone.
    ///
    /// # Errors
    ///
    /// Names the file, the line and the first thing that is wrong.
    pub fn read(source: &Source) -> Result<Self, Error> {
        read::<IgnoredAny>(source).map(|(graph, _)| graph)
    }
}

/// Reads a graph, and its `schedule` as an `S`.
pub fn read<S: DeserializeOwned>(source: &Source) -> Result<(Graph, Option<S>), Error> {
    // The version is looked at first only when something is amiss: that saves a pass over the file.
    let parsed = source.parse::<File<S>>();
    if !parsed
        .as_ref()
        .is_ok_and(|file| file.version.is_none_or(|version| version == VERSION))
    {
        source.check_version(VERSION)?;
    }
    let file = parsed?;
    // Their defaults would be a different graph, with no sign of it.
    source.refuse_blank(&["transport", "op"])?;
    let builder = GraphBuilder {
        transport: file.transport.unwrap_or_default(),
        latency: file.latency,
        bandwidth: file.bandwidth,
        memory_limit: file.memory_limit,
        actors: Some(file.actors).filter(|actors| !actors.is_empty()),
        tasks: file.tasks,
        collectives: file.collectives,
        outputs: file.outputs,
    };
    let graph = builder.build().map_err(|error| source.error(error.0))?;
    Ok((graph, file.schedule))
}

/// Tasks, the actors that compute them, and the values that flow between them.
#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
struct File<S> {
    /// The version of the format.
    #[cfg_attr(test, schemars(range(min = 1, max = VERSION)))]
    version: Option<u32>,
    /// Where an editor finds this file's schema.
    #[serde(rename = "$schema")]
    _schema: Option<String>,
    /// The transport of the tasks and collectives that name none; by default `host`.
    transport: Option<Transport>,
    /// How long a transfer takes.
    #[serde(default)]
    #[cfg_attr(test, schemars(range(min = 0)))]
    latency: f64,
    /// How much `size` crosses in one unit of time, on top of `latency`; by default any amount.
    #[cfg_attr(test, schemars(extend("exclusiveMinimum" = 0)))]
    bandwidth: Option<f64>,
    /// The most memory that an actor may hold after any task.
    #[cfg_attr(test, schemars(range(min = 0)))]
    memory_limit: Option<f64>,
    /// The actors in rank order; by default as first listed.
    #[serde(default, deserialize_with = "crate::limits::names")]
    #[cfg_attr(test, schemars(with = "Vec<String>"))]
    actors: Vec<Name>,
    /// The tasks. An actor computes its own in this order.
    #[serde(deserialize_with = "tasks")]
    #[cfg_attr(test, schemars(length(min = 1)))]
    tasks: Vec<Task>,
    /// Sets of tasks that run as one step.
    #[serde(default, deserialize_with = "collectives")]
    collectives: Vec<Collective>,
    /// The tasks whose values an execution returns.
    #[serde(default, deserialize_with = "crate::limits::names")]
    #[cfg_attr(test, schemars(with = "Vec<String>"))]
    outputs: Vec<Name>,
    /// In a plan: when the last actor ends. It is always worked out afresh.
    #[serde(rename = "makespan")]
    _makespan: Option<f64>,
    /// In a reordered plan: a makespan that no schedule can beat. It is not read back.
    #[serde(rename = "lower_bound")]
    _lower_bound: Option<f64>,
    /// In a plan: each actor's operations, in order.
    schedule: Option<S>,
}

fn tasks<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Task>, D::Error> {
    let (mut tasks, mut edges) = (Count::TASKS, Count::EDGES);
    List::read(input, |task: &Task| {
        tasks.add(1).and(edges.add(task.edge_count()))
    })
}

fn collectives<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Collective>, D::Error> {
    let mut members = Count::new("members of collectives", MAX_TASKS);
    List::read(input, |one: &Collective| {
        members.add(one.tasks.len().max(1))
    })
}

#[test]
fn the_published_schema_is_current() {
    type AnyTable = serde_json::Map<String, serde_json::Value>;
    let schema = opweave_schemas::of::<File<AnyTable>>("opweave graph");
    opweave_schemas::assert_published("graph.json", schema);
}
