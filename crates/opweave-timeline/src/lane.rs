//! One actor's share of a timeline.

use opweave_graph::{ActorId, TaskId};
use opweave_schedule::{Holding, Op, Span, Timing};

/// Later than any plan ends, and early enough that no sum of times overflows.
const LATEST: f64 = 1e30;

#[derive(Clone, Debug)]
pub(crate) struct Lane {
    pub(crate) actor: ActorId,
    /// In order of time, and all within the graph.
    pub(crate) spans: Vec<Span>,
    /// The time spent computing.
    pub(crate) busy: f64,
    pub(crate) peak_memory: f64,
}

/// What an actor does during one slice of time.
#[derive(Clone, Copy, Default)]
pub(crate) struct Slice {
    /// The share of the slice spent computing.
    pub(crate) busy: f64,
    /// The task that takes most of it.
    pub(crate) main: Option<TaskId>,
    main_share: f64,
}

impl Lane {
    /// A recording may leave actors out. Those get no lane, rather than an idle one.
    pub(crate) fn all(timing: &Timing) -> Vec<Self> {
        let graph = timing.graph();
        let recorded =
            |&actor: &ActorId| !timing.spans(actor).is_empty() || graph.tasks_of(actor).is_empty();
        graph
            .actors()
            .filter(recorded)
            .map(|actor| Self::new(timing, actor))
            .collect()
    }

    fn new(timing: &Timing, actor: ActorId) -> Self {
        let graph = timing.graph();
        // Anybody can make a `Timing`, so it may hold spans that cannot be drawn.
        let drawable = |span: &&Span| {
            (0.0..=span.end).contains(&span.start)
                && span.end <= LATEST
                && span.op.task().index() < graph.task_count()
                && span
                    .op
                    .peer()
                    .is_none_or(|peer| peer.index() < graph.actor_count())
        };
        let spans = timing
            .spans(actor)
            .iter()
            .filter(drawable)
            .copied()
            .collect();
        let mut lane = Self {
            actor,
            spans,
            busy: 0.0,
            peak_memory: 0.0,
        };
        let (mut busy, mut holding, mut peak) = (0.0, Holding::new(graph), 0.0);
        for span in &lane.spans {
            if let Some(held) = holding.after(span.op) {
                busy += span.end - span.start;
                peak = f64::max(peak, held);
            }
        }
        (lane.busy, lane.peak_memory) = (busy, peak);
        lane
    }

    pub(crate) fn end(&self) -> f64 {
        self.spans.iter().map(|span| span.end).fold(0.0, f64::max)
    }

    pub(crate) fn computes(&self) -> impl Iterator<Item = &Span> {
        self.spans.iter().filter(|span| is_compute(span))
    }

    /// The lane cut into `count` slices, with `scale` slices to a unit of time.
    pub(crate) fn slices(&self, count: usize, scale: f64) -> Vec<Slice> {
        let mut slices = vec![Slice::default(); count];
        for span in self.computes() {
            let (start, end) = (span.start * scale, span.end * scale);
            let touched = slices
                .iter_mut()
                .enumerate()
                .take(end.ceil() as usize)
                .skip(start as usize);
            for (index, slice) in touched {
                let share = end.min(index as f64 + 1.0) - start.max(index as f64);
                slice.busy += share;
                if share > slice.main_share {
                    (slice.main, slice.main_share) = (Some(span.op.task()), share);
                }
            }
        }
        slices
    }
}

pub(crate) fn is_compute(span: &Span) -> bool {
    matches!(span.op, Op::Compute { .. })
}

/// At most `most` lanes, evenly spaced from the first to the last.
pub(crate) fn sample(lanes: &[Lane], most: usize) -> Vec<&Lane> {
    let shown = lanes.len().min(most);
    (0..shown)
        .map(|i| &lanes[i * (lanes.len() - 1) / (shown - 1).max(1)])
        .collect()
}

/// How long a typical task computes: the median of those that take any time.
pub(crate) fn typical_duration(lanes: &[&Lane]) -> Option<f64> {
    let spans = lanes.iter().flat_map(|lane| lane.computes());
    let mut durations: Vec<_> = spans
        .map(|span| span.end - span.start)
        .filter(|&d| d > 0.0)
        .collect();
    let middle = durations.len().checked_sub(1)? / 2;
    Some(*durations.select_nth_unstable_by(middle, f64::total_cmp).1)
}
