//! Takes a distributed ML job from "which queue?" to "last tensor delivered".

pub mod exec;
pub mod launch;

pub use opweave_graph as graph;
pub use opweave_job as job;
pub use opweave_pipeline as pipeline;
pub use opweave_schedule as schedule;
pub use opweave_select as select;
pub use opweave_timeline as timeline;

/// A file's text, which the readers of jobs, queues, graphs and plans take.
pub mod text {
    pub use opweave_text::{Error, Source};
}
