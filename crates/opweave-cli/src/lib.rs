//! The `opweave` command, as a library so that other packages can ship it.
//!
//! Data goes to stdout; messages and progress go to stderr.

mod completions;
mod failure;
mod jobs;
mod output;
mod ping;
mod planning;
mod queues;

use std::ffi::OsString;

use clap::Parser;

/// Runs the command line `args`, whose first item is the program's name, and returns the exit code.
pub fn main(args: impl IntoIterator<Item = OsString>) -> u8 {
    let command = match Command::try_parse_from(args) {
        Ok(command) => command,
        Err(usage) => {
            // With the stream closed there is nobody left to tell.
            let _ = usage.print();
            return if usage.use_stderr() { 2 } else { 0 };
        }
    };
    let outcome = match command {
        Command::Jobs(command) => command.run(),
        Command::Queues(command) => command.run(),
        Command::Planning(command) => command.run(),
        Command::Ping(command) => command.run(),
        Command::Completions(args) => completions::run(&args),
    };
    outcome.map_or_else(failure::Failure::report, |()| 0)
}

/// Select a queue, launch a job, plan its graph and execute the plan.
#[derive(Parser)]
#[command(name = "opweave", version)]
enum Command {
    #[command(flatten)]
    Jobs(jobs::Command),
    #[command(flatten)]
    Queues(queues::Command),
    #[command(flatten)]
    Planning(planning::Command),
    #[command(flatten)]
    Ping(ping::Command),
    /// Print a script that completes opweave's commands in a shell
    Completions(completions::Args),
}
