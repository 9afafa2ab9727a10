//! The transport under the real executor, each rank a process of its own.
//!
//! Under `cargo test`, the ranks load the stand-in that Cargo builds beside this binary, and
//! `-- --ignored` runs the same cases on a GPU. `cargo xtask gpu` copies the binary to where there
//! is no stand-in, and then it runs only those. Each case runs blocking, and running ahead.

#![allow(clippy::panic, clippy::print_stdout, clippy::unwrap_used)]

mod cases;
mod faults;
mod kernels;
mod ranks;
mod streams;
mod twin;
mod workers;

use std::env;
use std::path::PathBuf;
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

    let library = env::current_exe()
        .unwrap()
        .with_file_name("libopweave_nccl_stand_in.so");
    let (mut arguments, has_stand_in) = (Arguments::from_args(), library.exists());
    let mut trials = Vec::new();
    let mut add = |cases: &[Case], stand_in: Option<(PathBuf, usize)>, run_ahead| {
        let place = if stand_in.is_some() {
            "stand_in"
        } else {
            "gpu"
        };
        let mode = if run_ahead == 0 { "blocking" } else { "ahead" };
        for &(name, case) in cases {
            let is_ignored = has_stand_in && stand_in.is_none();
            let machine = Machine {
                stand_in: stand_in.clone(),
                run_ahead,
            };
            let trial = Trial::test(format!("{place}::{mode}::{name}"), move || {
                case(&machine);
                Ok(())
            });
            trials.push(trial.with_ignored_flag(is_ignored));
        }
    };
    add(cases::ALL, None, 0);
    add(cases::ALL, None, 2);
    if has_stand_in {
        let with_gpus = |count| Some((library.clone(), count));
        add(cases::ALL, with_gpus(1), 0);
        add(cases::ALL, with_gpus(4), 2);
        add(faults::ALL, with_gpus(1), 0);
        add(faults::AHEAD, with_gpus(1), 2);
    }
    if !has_stand_in || arguments.ignored || arguments.include_ignored {
        // Processes on one GPU take turns.
        arguments.test_threads = Some(1);
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}
