//! Release 0.1.

mod exec;

mod files;

mod launch;

mod plan;
