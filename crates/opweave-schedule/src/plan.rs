//! Planning a graph in its bind order, and the plan that results.

use std::fmt;
use std::sync::Arc;

use opweave_graph::{ActorId, Graph};

use crate::check::{self, Checked};
use crate::lower::Lowered;
use crate::order::Order;
use crate::{Error, ErrorKind, Op, Schedule, Timing, fingerprint, place};

/// Plans a graph: each actor computes its tasks as listed, and the transfers are placed between
/// them so that the run cannot hang and ends early.
///
/// The same graph gives the same plan on every machine, within one release.
///
/// # Errors
///
/// [`ErrorKind::Cycle`] if inputs, bind order and collectives form a cycle, and
/// [`ErrorKind::Memory`] if the listed order breaks the memory limit.
pub fn plan(graph: &Graph) -> Result<Plan, Error> {
    let schedule = {
        let lowered = Lowered::new(graph);
        let order = Order::listed(graph, &lowered)?;
        place::place(&lowered, &order).into_schedule(graph, &lowered)
    };
    check::check(schedule).map_err(|error| match error.kind() {
        ErrorKind::Memory => {
            error.with_hint("reordering (`--reorder`) looks for an order that fits")
        }
        _ => error,
    })
}

/// A schedule that has passed the checker: it computes every task, delivers every value, keeps
/// the memory limit, and cannot hang whatever the real costs turn out to be.
///
/// Clones share their data.
#[derive(Clone)]
pub struct Plan(pub(crate) Arc<Checked>);

impl Plan {
    /// The graph that is planned.
    pub fn graph(&self) -> &Graph {
        self.schedule().graph()
    }

    /// The operations of every actor. A clone can be changed and checked again.
    pub fn schedule(&self) -> &Schedule {
        &self.0.schedule
    }

    /// An actor's operations, in order. Panics if the graph has no such actor.
    pub fn ops(&self, actor: ActorId) -> &[Op] {
        self.schedule().ops(actor)
    }

    /// When the last actor ends, in the unit of the costs.
    pub fn makespan(&self) -> f64 {
        self.0.makespan
    }

    /// The most memory that an actor holds, at least 0. Panics if the graph has no such actor.
    pub fn peak_memory(&self, actor: ActorId) -> f64 {
        self.0.peak_memory[actor.index()]
    }

    /// When each operation runs if the costs are right. Worked out on each call.
    pub fn timing(&self) -> Timing {
        check::timing(self.schedule())
    }

    /// A hash of all that ranks must agree on: actors, tasks, inputs, transports, collectives,
    /// outputs, sizes, the bandwidth and operations, but not costs or memory. It is the same on every
    /// machine. Worked out on each call.
    pub fn fingerprint(&self) -> u64 {
        fingerprint::of(self.schedule())
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan")
            .field("graph", self.graph())
            .field("makespan", &self.makespan())
            .finish_non_exhaustive()
    }
}
