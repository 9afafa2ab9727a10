//! Release 0.2.

mod files;

mod launch;

mod plan;
