//! The job commands, as a user runs them.

mod killing;
mod life;
mod output;
mod running;
mod shell;
mod terminal;
