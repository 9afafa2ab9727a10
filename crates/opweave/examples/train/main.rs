//! Trains a small character-level language model, split over processes as a 1F1B pipeline.
//!
//! ```text
//! cargo run --release -p opweave --example train -- [TEXT_FILE] [--ranks N] [--steps N]
//! ```
//!
//! Started by hand, the program picks a queue and launches copies of itself. Started with `RANK`
//! set, by that launch or by any other, it is a worker.

#![allow(clippy::print_stdout, clippy::print_stderr)]

mod model;

use std::env;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use futures::TryStreamExt;
use opweave::exec::{self, Actor, BoxError, Context, Tensor, Value};
use opweave::graph::{Graph, Task};
use opweave::job::{JobSpec, Role, Size, State};
use opweave::launch::{self, LocalLauncher, LogQuery, Stream};
use opweave::pipeline::{Action, Named, Pass, Pipeline};
use opweave::schedule::plan;
use opweave::select::{Direction, Order, Select};

use crate::model::{CONTEXT, LAYERS, Layer, Matrix, Text};

type Result<T> = std::result::Result<T, BoxError>;

const MICROBATCHES: usize = 8;
const SAMPLE_LENGTH: usize = 200;

/// Trains a small language model across processes.
#[derive(Parser)]
struct Args {
    /// The text to learn from
    #[arg(default_value = "README.md")]
    text_file: String,
    /// How many processes share the model's layers
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u32).range(1..=LAYERS as i64))]
    ranks: u32,
    /// How many batches to learn from
    #[arg(long, default_value_t = 60)]
    steps: usize,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let outcome = Text::read(&args.text_file).and_then(|text| match env::var_os("RANK") {
        None => launch(&args),
        Some(_) => work(&args, &text),
    });
    if let Err(error) = outcome {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

/// Picks a queue, runs the workers there, and shows their output.
#[tokio::main(flavor = "current_thread")]
async fn launch(args: &Args) -> Result<()> {
    let program = env::current_exe()?.display().to_string();
    let worker = Role::new([program].into_iter().chain(env::args().skip(1)));
    let job = JobSpec::new(worker.replicas(args.ranks).memory(Size::from_mib(64))).named("train");

    // This machine is the only queue here. On a cluster the same chain picks among many.
    let queue = vec![LocalLauncher::new().queue()]
        .get_matching("local*")
        .filter_resource(&launch::need(&job))
        .order_by(Order::FreeCapacity, Direction::Descending)
        .into_iter()
        .next()
        .ok_or("no queue can hold the job")?;
    eprintln!("training on queue {}", queue.name);

    let handle = launch::launchers().launch(job).await?;
    let mut output = handle.logs(LogQuery::default().follow());
    while let Some(chunk) = output.try_next().await? {
        match chunk.stream {
            Stream::Stdout => io::stdout().write_all(&chunk.bytes)?,
            Stream::Stderr => io::stderr().write_all(&chunk.bytes)?,
        }
    }
    let status = handle.wait().await?;
    handle.remove().await?;
    match status.state {
        State::Succeeded => Ok(()),
        _ => Err(status.to_string().into()),
    }
}

/// One rank's share of the model. Only the last knows the loss, so that one prints.
struct Stage<'t> {
    text: &'t Text,
    layers: Vec<Layer>,
    is_last: bool,
    loss: f32,
}

fn work(args: &Args, text: &Text) -> Result<()> {
    let job = exec::join()?;
    let (rank, ranks) = (job.rank(), job.world_size());
    let layers = (rank * LAYERS / ranks..(rank + 1) * LAYERS / ranks).map(|i| Layer::new(i, text));
    let stage = Stage {
        text,
        layers: layers.collect(),
        is_last: rank + 1 == ranks,
        loss: 0.0,
    };

    // Every rank makes the same plan, and runs its own part of it once for each step.
    let graph = Pipeline::new(Named::OneForwardOneBackward, ranks, MICROBATCHES).graph()?;
    let mut training = job
        .run(&plan(&graph)?)
        .in_step(Actor::new(stage).tasks(Stage::train))?;
    for step in 1..=args.steps {
        training.step(())?;
        let stage = training.state_mut();
        stage.layers.iter_mut().for_each(|layer| layer.update(step));
        if stage.is_last {
            println!("step {step} loss {:.6}", std::mem::take(&mut stage.loss));
        }
    }

    // Sampling is a second graph: the last rank's context goes round all the stages.
    let last = format!("rank{}", ranks - 1);
    let names: Vec<_> = (0..=ranks).map(|hop| format!("hop{hop}")).collect();
    let hops = (0..ranks).map(|r| Task::new(&names[r + 1], format!("rank{r}")).input(&names[r]));
    let graph = Graph::builder()
        .actors((0..ranks).map(|r| format!("rank{r}")))
        .task(Task::new("hop0", last).takes_input())
        .tasks(hops)
        .output(&names[ranks])
        .build()?;
    let actor = Actor::new(training.into_state())
        .task("hop0", |_, task| Ok(task.argument().clone()))
        .tasks(|stage, task| tensor(&stage.forward(matrix(task.input(0)?)?, false)));
    let mut sampling = job.run(&plan(&graph)?).in_step(actor)?;
    let mut sample: Vec<_> = text.codes.iter().copied().cycle().take(CONTEXT).collect();
    for start in 0..SAMPLE_LENGTH {
        let context = text.one_hot(1, |_, place| sample[sample.len() - CONTEXT + place]);
        for logits in sampling.step(tensor(&context)?)?.iter() {
            sample.push(model::draw(&matrix(logits)?, start));
        }
    }
    if sampling.state().is_last {
        println!(
            "sample:\n{}",
            String::from_iter(sample.iter().map(|&code| text.alphabet[code]))
        );
    }
    Ok(())
}

impl Stage<'_> {
    /// One task of the pipeline, such as `2F0`: stage 2's forward pass over microbatch 0.
    fn train(&mut self, task: &Context) -> Result<Tensor> {
        let action = Action::parse(task.name()).ok_or("not a pipeline's task")?;
        let microbatch = || {
            self.text
                .microbatch(task.execution() as usize * MICROBATCHES + action.microbatch)
        };
        // F gets the stage before's output. B gets the next stage's gradient, or the loss's.
        let received = task.inputs().last().map(matrix).transpose()?;
        let mut x = received.unwrap_or_else(|| microbatch().0);
        if action.pass == Pass::Backward {
            return tensor(
                &self
                    .layers
                    .iter_mut()
                    .rev()
                    .fold(x, |dy, layer| layer.backward(dy)),
            );
        }
        let targets = self.is_last.then(|| microbatch().1);
        x = self.forward(x, true);
        if let Some(targets) = targets {
            let loss;
            (loss, x) = model::loss(x, &targets);
            self.loss += loss / MICROBATCHES as f32;
        }
        tensor(&x)
    }

    fn forward(&mut self, x: Matrix, training: bool) -> Matrix {
        self.layers
            .iter_mut()
            .fold(x, |x, layer| layer.forward(x, training))
    }
}

fn tensor(matrix: &Matrix) -> Result<Tensor> {
    Ok(Tensor::new(
        matrix.iter().copied().collect(),
        matrix.shape(),
    )?)
}

fn matrix(value: &Value) -> Result<Matrix> {
    let tensor = value.tensor()?;
    Ok(
        ndarray::ArrayViewD::from_shape(tensor.shape(), tensor.as_slice()?)?
            .into_dimensionality()?
            .to_owned(),
    )
}
