//! `opweave compare`.

use opweave::pipeline::Named;
use opweave::schedule::{self, ErrorKind};
use opweave::timeline::number;
use serde::Serialize;

use super::model::Model;
use crate::failure::{Failure, Result};
use crate::output;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
#[command(mut_args = of_whole_model)]
pub(crate) struct Args {
    /// Print the rows as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: Model,
}

fn of_whole_model(arg: clap::Arg) -> clap::Arg {
    match arg.get_help_heading() {
        Some(_) => arg.help_heading("Costs and memory of the whole model, for one microbatch"),
        None => arg,
    }
}

#[derive(Serialize)]
struct Row {
    schedule: &'static str,
    chunks: usize,
    makespan: f64,
    /// The share of the ranks' time in which they do not compute.
    idle: f64,
    peak_memory: f64,
    fits: bool,
}

pub(crate) fn run(args: &Args) -> Result {
    let rows = Named::ALL.iter().map(|&named| row(&args.model, named));
    let mut rows = rows.collect::<Result<Vec<_>>>()?;
    rows.sort_by(|one, other| {
        // As printed, so that rounding does not part schedules that tie.
        let time = |row: &Row| number(row.makespan).parse().unwrap_or(row.makespan);
        (other.fits.cmp(&one.fits))
            .then(time(one).total_cmp(&time(other)))
            .then(one.peak_memory.total_cmp(&other.peak_memory))
    });
    if args.json {
        output::json(&rows)?;
    } else {
        let header = ["SCHEDULE", "CHUNKS", "MAKESPAN", "IDLE", "PEAK MEMORY"].map(String::from);
        let cells = rows.iter().map(|row| {
            let remark = if row.fits { "" } else { " (over the limit)" };
            vec![
                row.schedule.to_owned(),
                row.chunks.to_string(),
                number(row.makespan),
                format!("{:.1}%", 100.0 * row.idle),
                number(row.peak_memory) + remark,
            ]
        });
        output::line(output::table([header.to_vec()].into_iter().chain(cells)).trim_fmt())?;
    }
    if rows.iter().any(|row| row.fits) {
        Ok(())
    } else {
        Err(Failure::no("no named schedule keeps the memory limit"))
    }
}

fn row(model: &Model, named: Named) -> Result<Row> {
    let chunks = named.fixed_chunks().or(model.chunks).unwrap_or(2);
    let free = model.pipeline(named, true)?.chunks(chunks);
    let limited = match model.memory_limit {
        Some(limit) => free.clone().memory_limit(limit),
        None => free.clone(),
    };
    let (plan, fits) = match schedule::plan(&limited.graph().map_err(Failure::usage)?) {
        Err(error) if error.kind() == ErrorKind::Memory => (
            schedule::plan(&free.graph().map_err(Failure::usage)?)?,
            false,
        ),
        planned => (planned?, true),
    };
    let graph = plan.graph();
    let work: f64 = graph.tasks().map(|task| task.cost()).sum();
    let peaks = graph.actors().map(|actor| plan.peak_memory(actor));
    Ok(Row {
        schedule: named.name(),
        chunks,
        makespan: plan.makespan(),
        idle: (1.0 - work / (plan.makespan() * graph.actor_count() as f64)).max(0.0),
        peak_memory: peaks.fold(0.0, f64::max),
        fits,
    })
}
