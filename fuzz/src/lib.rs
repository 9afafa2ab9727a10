//! What the fuzz targets share. `cargo xtask fuzz` runs them.

mod choices;
mod graphs;
mod memory;
mod reading;

pub use choices::Choices;
pub use graphs::{Sketch, assert_survives_its_file};
pub use memory::assert_peak_below;
pub use reading::{assert_plain, assert_well_told, scratch, source};
