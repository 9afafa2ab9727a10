//! `opweave split`.

use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use opweave::graph::Transport;
use opweave::job::Size;
use opweave::pipeline::split::{self, Measurement, Ordering, Part, Rank, Refusal, Setup, Split};
use opweave::pipeline::{Named, Order};
use opweave::text::Source;
use opweave::timeline::{Timeline, number};

use super::check;
use super::exports::{Exports, columns};
use super::model::transports;
use crate::failure::{Failure, Result};
use crate::output;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The measured blocks of a model (JSON, TOML or YAML); `-` for stdin
    measurement: PathBuf,
    /// How many ranks share the model
    #[arg(long, value_name = "P")]
    ranks: u16,
    /// How many microbatches make a batch
    #[arg(long, value_name = "M")]
    microbatches: usize,
    /// A schedule's name, `auto` to choose the order too, or a plan or CSV file
    #[arg(long, default_value = "1f1b")]
    schedule: String,
    /// Copies of the pipeline, each with P ranks and M microbatches
    #[arg(long, value_name = "D", default_value_t = 1)]
    data_parallel: usize,
    /// Stages on each rank [default: 1, or 2 where the schedule needs several]
    #[arg(long, value_name = "V")]
    chunks: Option<usize>,
    /// The memory of every rank, or of each, as in 40GiB,80GiB [default: no limit]
    #[arg(long, value_name = "SIZES", value_delimiter = ',')]
    memory: Vec<Size>,
    /// How many times as fast as the measured device every rank is, or each [default: 1]
    #[arg(long, value_name = "TIMES", value_delimiter = ',')]
    speed: Vec<f64>,
    /// How values cross between ranks
    #[arg(long, default_value = "host", value_parser = transports())]
    transport: Transport,
    /// Recompute no block, even where memory is short
    #[arg(long)]
    no_recompute: bool,
    /// Judge this split and choose none: the first block of each stage but the first
    #[arg(long, value_name = "BLOCKS", value_delimiter = ',')]
    at: Vec<String>,
    /// Print the split as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    exports: Exports,
}

pub(crate) fn run(args: &Args) -> Result {
    let stdout_is_taken = args.exports.take_stdout(args.json)?;
    let setup = setup(args)?;
    let source = Source::read(&args.measurement).map_err(Failure::usage)?;
    let model = Measurement::read(&source).map_err(Failure::usage)?;
    let find = |name: &String| {
        let place = model.blocks.iter().position(|block| block.name == *name);
        place.ok_or_else(|| {
            Failure::usage(format_args!(
                "--at names {name:?}, but no block has that name"
            ))
        })
    };
    let cuts = args.at.iter().map(find).collect::<Result<Vec<_>>>()?;
    let split = if cuts.is_empty() {
        split::choose(&model, &setup)
    } else {
        split::evaluate(&model, &setup, &cuts)
    };
    let split = split.map_err(|refusal| match refusal {
        Refusal::NoFit { .. } => Failure::no(refusal),
        _ => Failure::usage(refusal),
    })?;
    let timeline = || Timeline::of_plan(&split.plan);
    args.exports.write(&split.plan, timeline)?;
    if args.json {
        output::exact(split.to_json())
    } else if stdout_is_taken {
        Ok(())
    } else {
        let (time, table) = (number(split.step_time), table(&model, &split));
        let order = split.schedule.map_or("an order of its own", Named::name);
        output::line(format_args!(
            "step time {time} s, with {order}\n\n{table}\n\n{}",
            timeline().to_text(columns())
        ))
    }
}

fn setup(args: &Args) -> Result<Setup> {
    let count = usize::from(args.ranks);
    let each = |flag: &str, values: &[f64], default: f64| match *values {
        [] => Ok(vec![default; count]),
        [value] => Ok(vec![value; count]),
        _ if values.len() == count => Ok(values.to_vec()),
        _ => Err(Failure::usage(format_args!(
            "--{flag} has {} values, but --ranks is {count}",
            values.len()
        ))),
    };
    let memory = Vec::from_iter(args.memory.iter().map(|size| size.bytes() as f64));
    let ranks =
        each("speed", &args.speed, 1.0)?
            .into_iter()
            .zip(each("memory", &memory, f64::INFINITY)?);
    let ranks = ranks.map(|(speed, memory)| Rank::new(speed, memory));
    let mut setup = Setup::new(
        ordering(&args.schedule, &args.exports)?,
        ranks,
        args.microbatches,
    );
    setup.chunks = args.chunks.unwrap_or(setup.chunks);
    setup.copies = args.data_parallel;
    setup.transport = args.transport;
    setup.recompute = !args.no_recompute;
    Ok(setup)
}

fn ordering(schedule: &str, exports: &Exports) -> Result<Ordering> {
    match schedule.parse::<Named>() {
        Ok(named) => Ok(named.into()),
        Err(_) if schedule.eq_ignore_ascii_case("auto") => Ok(Ordering::Auto),
        Err(unknown) if !Path::new(schedule).exists() => Err(Failure::usage(unknown)),
        Err(_) => {
            let source = Source::read(schedule).map_err(Failure::usage)?;
            let plan = check::check(&source, exports)??;
            Ok(Order::of_plan(&plan).map_err(Failure::usage)?.into())
        }
    }
}

fn table(model: &Measurement, split: &Split) -> String {
    // Neighbours are told as one run, such as `a to c`.
    let runs = |blocks: &[usize]| {
        let name = |block: usize| &model.blocks[block].name;
        let run = |run: &[usize]| match *run {
            [first, .., last] => format!("{} to {}", name(first), name(last)),
            _ => name(run[0]).clone(),
        };
        Vec::from_iter(blocks.chunk_by(|one, next| one + 1 == *next).map(run)).join(", ")
    };
    let row = |(stage, part): (usize, &Part)| {
        vec![
            stage.to_string(),
            part.rank.to_string(),
            runs(&Vec::from_iter(part.blocks.clone())),
            ByteSize(split.peak_memory[part.rank].ceil() as u64).to_string(),
            runs(&part.recomputed),
        ]
    };
    let header = ["STAGE", "RANK", "BLOCKS", "RANK'S PEAK", "RECOMPUTED"].map(String::from);
    let rows = split.stages.iter().enumerate().map(row);
    output::table([header.to_vec()].into_iter().chain(rows)).trim_fmt()
}
