//! Draws a plan, or a recorded run, as text, as SVG, or as a trace for Perfetto.
//!
//! The text and the SVG keep a bounded size however large the graph is; the trace holds every
//! operation. How the drawings look may improve between releases.
//!
//! ```
//! use opweave_graph::{Graph, Task};
//! use opweave_timeline::Timeline;
//!
//! let graph = Graph::builder()
//!     .task(Task::new("encode", "A").cost(2.0))
//!     .task(Task::new("decode", "B").input("encode"))
//!     .build()?;
//! let timeline = Timeline::of_plan(&opweave_schedule::plan(&graph)?);
//! assert!(timeline.to_text(80).starts_with("makespan 3, 50.0% idle"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod figures;
mod lane;
mod palette;
mod picture;
mod text;
mod trace;

use opweave_schedule::{Plan, Timing};

#[doc(hidden)]
pub use crate::figures::number;
use crate::lane::Lane;

/// What each actor does when, ready to be drawn.
#[derive(Clone, Debug)]
pub struct Timeline {
    timing: Timing,
    lanes: Vec<Lane>,
    makespan: f64,
    lower_bound: Option<f64>,
    /// Empty for a plan, whose costs have no unit.
    unit: &'static str,
}

impl Timeline {
    /// The run that a plan expects, in the unit of its costs.
    pub fn of_plan(plan: &Plan) -> Self {
        Self::new(plan.timing(), "")
    }

    /// A recorded run, whose times are in microseconds. A span that makes no sense, such as one
    /// that ends before it starts, is left out.
    pub fn of_run(timing: Timing) -> Self {
        Self::new(timing, " µs")
    }

    /// Also shows a makespan that no order can beat, unless `bound` is negative or not finite.
    #[must_use]
    pub fn with_lower_bound(mut self, bound: f64) -> Self {
        self.lower_bound = Some(bound).filter(|bound| (0.0..f64::INFINITY).contains(bound));
        self
    }

    fn new(timing: Timing, unit: &'static str) -> Self {
        let lanes = Lane::all(&timing);
        let makespan = lanes.iter().map(Lane::end).fold(0.0, f64::max);
        Self {
            timing,
            lanes,
            makespan,
            lower_bound: None,
            unit,
        }
    }
}
