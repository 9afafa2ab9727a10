//! The job commands, as a user runs them.

mod code;
mod killing;
mod life;
mod outcomes;
mod output;
mod running;
mod services;
mod settings;
mod sweeps;
mod team;
mod terminal;
mod workers;

use opweave_testing::User;

fn user() -> User {
    crate::user().env("CUDA_VISIBLE_DEVICES", "0,1,2,3")
}
