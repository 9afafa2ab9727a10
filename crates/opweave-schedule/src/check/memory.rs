//! Whether each actor keeps the memory limit.

use crate::{Error, ErrorKind, Holding, Schedule};

/// Returns each actor's peak.
pub(super) fn check(schedule: &Schedule) -> Result<Vec<f64>, Error> {
    let graph = schedule.graph();
    let limit = graph.memory_limit().unwrap_or(f64::INFINITY);
    let peak = |actor| {
        let (mut holding, mut peak) = (Holding::new(graph), 0.0_f64);
        for &op in schedule.ops(actor) {
            let Some(held) = holding.after(op) else {
                continue;
            };
            peak = peak.max(held);
            if exceeds(held, limit) {
                let (actor, task) = (graph.actor_name(actor), graph.task(op.task()).name());
                let mut message =
                    format!("{actor} holds {held} after {task}, over the memory limit of {limit}");
                if holding.read_early() > 0.0 {
                    message += &format!("; {} of that is read early", holding.read_early());
                }
                return Err(Error::new(ErrorKind::Memory, message));
            }
        }
        Ok(peak)
    };
    graph.actors().map(peak).collect()
}

/// Whole numbers add exactly. Fractions are forgiven their rounding, so that 0.1 + 0.2 fits 0.3.
fn exceeds(held: f64, limit: f64) -> bool {
    held > limit && (held.fract() == 0.0 || held > limit * (1.0 + 1e-9))
}
