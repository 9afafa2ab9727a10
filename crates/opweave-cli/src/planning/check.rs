//! `opweave check`.

use std::path::PathBuf;

use opweave::pipeline::csv;
use opweave::schedule::{self, ErrorKind, Operations, Plan, Schedule};
use opweave::text::Source;
use opweave::timeline::Timeline;
use serde::Serialize;

use super::exports::Exports;
use crate::failure::{Failure, Result};
use crate::output;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A plan (JSON, TOML or YAML) or PyTorch's schedule CSV; `-` for stdin
    plan: PathBuf,
    /// Print the verdict as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    exports: Exports,
}

#[derive(Serialize)]
struct Verdict {
    ok: bool,
    makespan: Option<serde_json::Number>,
    message: String,
}

pub(crate) fn run(args: &Args) -> Result {
    let stdout_is_taken = args.exports.take_stdout(args.json)?;
    let source = Source::read(&args.plan).map_err(Failure::usage)?;
    let verdict = match check(&source, &args.exports)? {
        Ok(plan) => {
            args.exports.write(&plan, || Timeline::of_plan(&plan))?;
            let makespan = plan.makespan();
            let message = format!("the schedule cannot hang, and its makespan is {makespan}");
            // Through text, so that a whole number prints as it does in a plan: without `.0`.
            Verdict {
                ok: true,
                makespan: makespan.to_string().parse().ok(),
                message,
            }
        }
        Err(why) => Verdict {
            ok: false,
            makespan: None,
            message: why.to_string(),
        },
    };
    if args.json {
        output::json(&verdict)?;
    } else if verdict.ok && !stdout_is_taken {
        output::line(format_args!("ok: {}", verdict.message))?;
    }
    if verdict.ok {
        Ok(())
    } else {
        Err(Failure::no(verdict.message))
    }
}

/// The plan, or why the answer is no.
pub(super) fn check(source: &Source, exports: &Exports) -> Result<Result<Plan>> {
    let is_csv = csv::is_csv(source);
    let (graph, stored) = if is_csv {
        let contents = csv::read(source).map_err(Failure::usage)?;
        (contents.graph, contents.schedule)
    } else {
        let stored = Schedule::read(source)?;
        (stored.graph().clone(), Some(stored))
    };
    let outcome = (stored.clone()).map_or_else(|| schedule::plan(&graph), schedule::check);
    if outcome.is_err() {
        exports.write_dot(|| match &stored {
            Some(stored) => Operations::of_schedule(stored),
            None => Ok(Operations::in_bind_order(&graph)),
        })?;
    }
    Ok(outcome.map_err(|error| match error.kind() {
        ErrorKind::Hang | ErrorKind::Mismatch if is_csv => Failure::no(error).with_hint(
            "each SEND and RECV counts as blocking, as it is on a single NCCL stream; \
             `opweave plan` places them so that this is safe",
        ),
        _ => Failure::no(error),
    }))
}
