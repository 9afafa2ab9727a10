//! `opweave plan`.

use std::path::{Path, PathBuf};

use opweave::graph::Graph;
use opweave::pipeline::csv;
use opweave::schedule::{self, ErrorKind, Operations, Reordered, Schedule};
use opweave::text::Source;
use opweave::timeline::Timeline;

use super::exports::{Exports, columns};
use crate::failure::{Failure, Result};
use crate::output;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A graph (JSON, TOML or YAML) or PyTorch's schedule CSV; `-` for stdin
    graph: PathBuf,
    /// Choose each actor's order of computing, to shorten the makespan within the memory limit
    #[arg(long)]
    reorder: bool,
    /// How hard --reorder searches, as a multiple of the usual
    #[arg(
        long,
        value_name = "TIMES",
        default_value_t = 1.0,
        requires = "reorder"
    )]
    effort: f64,
    /// Print the plan as JSON, in place of the timeline
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    exports: Exports,
}

pub(crate) fn run(args: &Args) -> Result {
    let stdout_is_taken = args.exports.take_stdout(args.json)?;
    let graph = read(&args.graph, args.reorder)?;
    let planned = if args.reorder {
        schedule::reorder_with_effort(&graph, args.effort)
            .map(|reordered| (reordered.plan().clone(), Some(reordered)))
    } else {
        schedule::plan(&graph).map(|plan| (plan, None))
    };
    if planned
        .as_ref()
        .is_err_and(|error| error.kind() != ErrorKind::BadInput)
    {
        let operations = if args.reorder {
            Operations::of_graph
        } else {
            Operations::in_bind_order
        };
        args.exports.write_dot(|| Ok(operations(&graph)))?;
    }
    let (plan, reordered) = planned?;
    let timeline = || match &reordered {
        Some(reordered) => Timeline::of_plan(&plan).with_lower_bound(reordered.lower_bound()),
        None => Timeline::of_plan(&plan),
    };
    args.exports.write(&plan, timeline)?;
    if args.json {
        output::exact((reordered.as_ref()).map_or_else(|| plan.to_json(), Reordered::to_json))
    } else if stdout_is_taken {
        Ok(())
    } else {
        output::line(timeline().to_text(columns()))
    }
}

fn read(path: &Path, reorder: bool) -> Result<Graph> {
    let source = Source::read(path).map_err(Failure::usage)?;
    if csv::is_csv(&source) {
        return Ok(csv::read(&source).map_err(Failure::usage)?.graph);
    }
    // The search for the key spares a plain graph a second reading.
    if !reorder
        && source.text().contains("schedule")
        && let Ok(stored) = Schedule::read(&source)
    {
        if !keeps_listed_order(&stored) {
            output::warn(format_args!(
                "{} stores another order of computing, and `plan` goes back to the listed one\n\
                 hint: `opweave check` takes --csv, --svg and --trace, and keeps the stored order",
                output::one_line(source.name())
            ));
        }
        return Ok(stored.graph().clone());
    }
    Graph::read(&source).map_err(Failure::usage)
}

fn keeps_listed_order(stored: &Schedule) -> bool {
    let graph = stored.graph();
    graph.actors().all(|actor| {
        let computes = stored.ops(actor).iter().filter(|op| op.peer().is_none());
        (computes.map(|op| op.task())).eq(graph.tasks_of(actor).iter().copied())
    })
}
