//! Reading case files.

use std::path::Path;

use anyhow::Result;
use opweave_graph::Graph;
use opweave_text::Source;
use serde::de::DeserializeOwned;

pub(crate) fn read<T: DeserializeOwned>(dir: &Path, file: &str) -> Result<Vec<T>> {
    Ok(Source::read(dir.join(file))?.parse()?)
}

/// Reads a case's graph as a user's file would be read.
pub(crate) fn graph(name: &str, json: &serde_json::Value) -> Result<Graph> {
    Ok(Graph::read(&Source::from_bytes(
        format!("{name}.json"),
        json.to_string(),
    )?)?)
}
