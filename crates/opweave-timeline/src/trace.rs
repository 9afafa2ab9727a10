//! The timeline in the Trace Event format, which Perfetto and Chrome open.

use std::collections::HashMap;

use opweave_schedule::{Holding, Op};
use serde_json::{Value, json};

use crate::Timeline;
use crate::lane::{self, Lane};

impl Timeline {
    /// Every operation and wait, with an arrow for each transfer and a counter of held memory.
    ///
    /// The format counts in microseconds, so a plan's unit of cost shows as one microsecond.
    pub fn to_trace(&self) -> String {
        let mut arrows = HashMap::new();
        let (mut lines, mut receives) = (Vec::new(), Vec::new());
        for lane in &self.lanes {
            self.events(lane, &mut arrows, |mut event| {
                // Each actor is a process, so that its counter stays beside it.
                let id = lane.actor.index() + 1;
                (event["pid"], event["tid"]) = (id.into(), id.into());
                // Both ends of a transfer may share a moment. Perfetto then keeps the file's
                // order, and drops an arrow that ends before it begins.
                let list = if event["flow_in"] == true {
                    &mut receives
                } else {
                    &mut lines
                };
                list.push(event.to_string());
            });
        }
        lines.append(&mut receives);
        format!("{{\"traceEvents\": [\n{}\n]}}\n", lines.join(",\n"))
    }

    fn events(&self, lane: &Lane, arrows: &mut Arrows, mut emit: impl FnMut(Value)) {
        let graph = self.timing.graph();
        for name in ["process_name", "thread_name"] {
            emit(json!({"ph": "M", "name": name, "args": {"name": self.actor_name(lane)}}));
        }
        emit(
            json!({"ph": "M", "name": "process_sort_index", "args": {"sort_index": lane.actor.index()}}),
        );
        let (mut holding, mut held) = (Holding::new(graph), 0.0);
        for span in &lane.spans {
            let after = holding.after(span.op);
            let name = self.describe(span.op);
            let task = graph.task(span.op.task());
            if (0.0..span.start).contains(&span.reached) {
                let what = if lane::is_compute(span) { "for" } else { "to" };
                emit(slice(
                    &format!("wait {what} {name}"),
                    "wait",
                    span.reached,
                    span.start,
                ));
            }
            let (reader, arrow_end) = match span.op {
                Op::Write { to, .. } => (to, "flow_out"),
                Op::Read { .. } => (lane.actor, "flow_in"),
                _ => {
                    emit(slice(&name, "compute", span.start, span.end));
                    if let Some(after) = after.filter(|&after| after != held) {
                        held = after;
                        emit(
                            json!({"ph": "C", "name": "memory", "ts": span.end, "args": {"held": held}}),
                        );
                    }
                    continue;
                }
            };
            let mut transfer = slice(&name, task.transport().as_str(), span.start, span.end);
            let next = arrows.len() + 1;
            transfer["bind_id"] = (*arrows.entry((task.id(), reader)).or_insert(next)).into();
            transfer[arrow_end] = true.into();
            emit(transfer);
        }
    }
}

/// The number of the arrow that takes a value to a reader.
type Arrows = HashMap<(opweave_graph::TaskId, opweave_graph::ActorId), usize>;

fn slice(name: &str, category: &str, start: f64, end: f64) -> Value {
    // Viewers round start and duration to nanoseconds apart, and drop slices that then overlap.
    let nanoseconds = |microseconds: f64| (microseconds * 1e3).round();
    let (start, end) = (nanoseconds(start), nanoseconds(end));
    json!({"ph": "X", "name": name, "cat": category, "ts": start / 1e3, "dur": (end - start) / 1e3})
}
