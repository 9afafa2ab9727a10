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
#[cfg(test)]
mod reference;

use std::ffi::OsString;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{CommandFactory, Parser};
use opweave::launch::Launchers;
use opweave::logging;

use crate::failure::{Failure, Result};

/// Runs the command line `args`, whose first item is the program's name, and returns the exit code.
pub fn main(args: impl IntoIterator<Item = OsString>) -> u8 {
    let args = Vec::from_iter(args);
    match Cli::try_parse_from(&args) {
        Ok(cli) => cli.run().map_or_else(Failure::report, |()| 0),
        Err(mut usage) if usage.use_stderr() => {
            if lacks_dashes(&usage, &args) {
                let tip = ContextValue::StyledStrs(vec!["a command goes after `--`".into()]);
                usage.insert(ContextKind::Suggested, tip);
            }
            output::note(usage);
            2
        }
        // Help, in colour. With the stream closed there is nobody left to tell.
        Err(help) => {
            let _ = help.print();
            0
        }
    }
}

/// As in `opweave run python train.py`.
fn lacks_dashes(usage: &clap::Error, args: &[OsString]) -> bool {
    let cli = Cli::command();
    let chosen = args.iter().find_map(|word| cli.find_subcommand(word));
    let word = usage.get(ContextKind::InvalidArg);
    usage.kind() == ErrorKind::UnknownArgument
        && word.is_some_and(|word| !word.to_string().starts_with('-'))
        && chosen.is_some_and(|chosen| chosen.get_arguments().any(clap::Arg::is_last_set))
}

/// Select a queue, launch a job, plan its graph and execute the plan.
#[derive(Parser)]
#[command(name = "opweave", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Log each call to a backend and each retry on stderr; OPWEAVE_LOG takes a filter
    #[arg(short, long, global = true, display_order = 100)]
    verbose: bool,
}

#[derive(clap::Subcommand)]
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

impl Cli {
    fn run(self) -> Result {
        if let Command::Jobs(jobs::Command::Keeper) = self.command {
            // A bad filter is for its client to judge.
            let _ = logging::init_with(self.verbose, Launchers::log_to_client);
        } else {
            logging::init_with(self.verbose, |line| output::note(output::one_line(line)))
                .map_err(Failure::usage)?;
        }
        match self.command {
            Command::Jobs(command) => block_on(command.run(self.verbose)),
            Command::Queues(command) => block_on(command.run()),
            Command::Planning(command) => command.run(),
            Command::Ping(command) => command.run(),
            Command::Completions(args) => completions::run(&args),
        }
    }
}

fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|cause| Failure::no(format_args!("cannot start a runtime: {cause}")))?;
    let outcome = runtime.block_on(work);
    // A write to a reader who has stopped reading must not keep the command from ending.
    runtime.shutdown_background();
    outcome
}
