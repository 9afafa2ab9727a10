//! The transport under the real executor, each rank a process of its own.
//!
//! Under `cargo test`, the ranks load the stand-in that Cargo builds beside this binary, and
//! `-- --ignored` runs the same cases on a GPU. `cargo xtask gpu` copies the binary to where there
//! is no stand-in, and then it runs only those.

#![allow(clippy::panic, clippy::print_stdout, clippy::unwrap_used)]

mod cases;
mod faults;
mod ranks;
mod streams;
mod twin;
mod workers;

use std::env;
use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};
use ranks::Machine;

type Outcome<T = ()> = Result<T, opweave_exec::BoxError>;
type Case = (&'static str, fn(&Machine));

/// Lists functions with their names.
#[macro_export]
macro_rules! named {
    ($($function:ident),* $(,)?) => {
        &[$((stringify!($function), $function)),*]
    };
}

fn main() -> ExitCode {
    if let Ok(name) = env::var(ranks::WORKER) {
        let (_, worker) = workers::ALL
            .iter()
            .find(|(known, _)| *known == name)
            .unwrap();
        let outcome = worker().inspect_err(|error| println!("error: {error}"));
        return outcome.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }

    let trial = |prefix: &str, &(name, case): &Case, machine: Machine| {
        Trial::test(format!("{prefix}::{name}"), move || {
            case(&machine);
            Ok(())
        })
    };
    let library = env::current_exe()
        .unwrap()
        .with_file_name("libopweave_nccl_stand_in.so");
    let (mut arguments, has_stand_in) = (Arguments::from_args(), library.exists());
    let on_gpu = |case| trial("gpu", case, Machine::Gpu).with_ignored_flag(has_stand_in);
    let mut trials: Vec<_> = cases::ALL.iter().map(on_gpu).collect();
    if has_stand_in {
        let on_stand_in = |case| trial("stand_in", case, Machine::StandIn(library.clone()));
        trials.extend(cases::ALL.iter().chain(faults::ALL).map(on_stand_in));
    }
    if !has_stand_in || arguments.ignored || arguments.include_ignored {
        // There is one GPU, and its processes take turns.
        arguments.test_threads = Some(1);
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}
