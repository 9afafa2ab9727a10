//! The operations in Graphviz's language.
//!
//! An actor's order and `after` are dotted. What a blocking peer waits for is dashed, and is drawn
//! only in a cycle.

use std::collections::HashSet;

use super::{Dependency, Operations};
use crate::Op;
use crate::lists::Lists;

const MARKED: &str = ", color=red, penwidth=3";

impl Operations {
    /// A picture for Graphviz's `dot`, with a box around each actor. One cycle, if there is any,
    /// is red. Of the [`Dependency::Peer`] edges, it shows only those of that cycle.
    pub fn to_dot(&self) -> String {
        let cycle = self.order().err().unwrap_or_default();
        let stuck: HashSet<_> = cycle.iter().copied().collect();
        let next = cycle.iter().copied().cycle().skip(1);
        let mut waits: HashSet<_> = cycle.iter().copied().zip(next).collect();
        let actors = self.nodes.iter().map(|node| node.actor.index());
        let of_actor = Lists::grouped(self.graph.actor_count(), actors.zip(0..));

        let mut dot = String::from("digraph operations {\n  newrank=true;\n");
        for actor in self.graph.actors() {
            let name = quoted(self.graph.actor_name(actor));
            dot += &format!(
                "  subgraph cluster_{} {{\n    label={name};\n",
                actor.index()
            );
            for &node in &of_actor[actor.index()] {
                let label = quoted(&self.label(node));
                let shape = match self.nodes[node].op {
                    Op::Compute { .. } => "box",
                    _ => "ellipse",
                };
                let mark = if stuck.contains(&node) { MARKED } else { "" };
                dot += &format!("    n{node} [label={label}, shape={shape}{mark}];\n");
            }
            dot += "  }\n";
        }
        for &(from, to, why) in &self.edges {
            let is_marked = waits.remove(&(from, to));
            let look = match why {
                Dependency::Value => "style=solid",
                Dependency::Transfer => "style=bold",
                Dependency::After | Dependency::Order => "style=dotted",
                Dependency::Collective => "style=bold, dir=both",
                Dependency::Peer if is_marked => "style=dashed",
                Dependency::Peer => continue,
            };
            let mark = if is_marked { MARKED } else { "" };
            dot += &format!("  n{from} -> n{to} [{look}{mark}];\n");
        }
        dot + "}\n"
    }
}

/// Graphviz reads escapes such as `\N`, and HTML's entities, even between quotes.
fn quoted(text: &str) -> String {
    let text = text.replace('\\', r"\\").replace('"', "\\\"");
    format!("\"{}\"", text.replace('&', "&amp;"))
}
