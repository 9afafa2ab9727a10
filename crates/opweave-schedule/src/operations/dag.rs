//! The operations as daggy's graph.

use daggy::{Dag, NodeIndex};

use super::{Dependency, Operation, Operations};
use crate::lists::Lists;
use crate::{Error, ErrorKind, story};

impl Operations {
    /// The same nodes, with the same numbers, and the same edges.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Cycle`], which tells the cycle.
    pub fn to_dag(&self) -> Result<Dag<Operation, Dependency>, Error> {
        let order = self.order().map_err(|cycle| {
            let waits = cycle
                .iter()
                .rev()
                .map(|&node| format!("waits for {}", self.label(node)));
            let story = story::tell(&self.label(cycle[0]), &Vec::from_iter(waits));
            Error::new(
                ErrorKind::Cycle,
                format!("the operations have a cycle: {story}"),
            )
        })?;
        let mut dag = Dag::with_capacity(self.nodes.len(), self.edges.len());
        for &node in &self.nodes {
            dag.add_node(node);
        }
        let by_target = self
            .edges
            .iter()
            .enumerate()
            .map(|(edge, &(_, to, _))| (to, edge));
        let incoming = Lists::grouped(self.nodes.len(), by_target);
        // In this order an edge's target has no children yet, so daggy need not search for a cycle.
        for &edge in order.iter().flat_map(|&node| &incoming[node]) {
            let (from, to, why) = self.edges[edge];
            dag.add_edge(NodeIndex::new(from), NodeIndex::new(to), why)
                .map_err(|cause| Error::new(ErrorKind::Cycle, cause))?;
        }
        Ok(dag)
    }
}
