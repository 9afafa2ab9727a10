//! Says why no order within the memory limit was found.

use opweave_graph::Graph;

use crate::lower::Lowered;
use crate::{Error, ErrorKind};

pub(super) struct NoFit {
    /// Whether every order was ruled out.
    pub(super) proven: bool,
    /// The lowest peak found, and the actor that has it.
    pub(super) peak: f64,
    pub(super) actor: usize,
}

impl NoFit {
    pub(super) fn explain(&self, graph: &Graph, lowered: &Lowered) -> Error {
        let limit = graph.memory_limit().unwrap_or(f64::INFINITY);
        let kept = |actor| -> f64 {
            let tasks = graph.tasks_of(actor).iter();
            tasks.map(|&task| graph.task(task).memory()).sum()
        };
        let hoarder = graph
            .actors()
            .find(|&actor| kept(actor) > lowered.memory_limit);
        let proven = format!("no order keeps the memory limit of {limit}");
        let frugal = format!(
            "in the most frugal one found, {} holds {}",
            graph.actor_name(lowered.actors[self.actor]),
            self.peak
        );
        let message = match hoarder {
            Some(actor) => format!(
                "{proven}: {} holds {} after all its tasks",
                graph.actor_name(actor),
                kept(actor)
            ),
            None if self.proven => format!("{proven}; {frugal}"),
            None => format!(
                "found no order that keeps the memory limit of {limit}, though one may exist; {frugal}"
            ),
        };
        Error::new(ErrorKind::Memory, message)
    }
}
