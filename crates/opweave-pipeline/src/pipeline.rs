//! A named schedule at a given size, or an order that is given.

use opweave_graph::{Graph, MAX_TASKS, Transport};
use opweave_text::Fault;

use crate::order::{self, Size};
use crate::{Error, Named, Order, Pass, Stage, copies};

/// A named schedule for some ranks and microbatches. Nothing is checked until it is used.
#[derive(Clone, Debug)]
pub struct Pipeline {
    rows: Rows,
    copies: usize,
    stages: Vec<Stage>,
    /// Whether the one entry of `stages` is the whole model.
    is_whole: bool,
    transport: Transport,
    latency: f64,
    bandwidth: Option<f64>,
    memory_limit: Option<f64>,
}

#[derive(Clone, Debug)]
enum Rows {
    Named(Named, Size),
    Given(Order),
}

impl Pipeline {
    /// With one stage on each rank, or two where the schedule is made for several.
    pub fn new(schedule: Named, ranks: usize, microbatches: usize) -> Self {
        let chunks = schedule.fixed_chunks().unwrap_or(2);
        let size = Size {
            ranks,
            microbatches,
            chunks,
        };
        Self::of(Rows::Named(schedule, size))
    }

    /// With the ranks, stages and microbatches of `order`.
    pub fn in_order(order: Order) -> Self {
        Self::of(Rows::Given(order))
    }

    fn of(rows: Rows) -> Self {
        Self {
            rows,
            copies: 1,
            stages: vec![Stage::default()],
            is_whole: false,
            transport: Transport::Host,
            latency: 0.0,
            bandwidth: None,
            memory_limit: None,
        }
    }

    /// Sets the number of stages on each rank of a named schedule.
    #[must_use]
    pub fn chunks(mut self, chunks: usize) -> Self {
        if let Rows::Named(_, size) = &mut self.rows {
            size.chunks = chunks;
        }
        self
    }

    /// Makes the graph one of so many copies of the pipeline, each with all its ranks and microbatches.
    ///
    /// Copy `c` has rank `r × copies + c` for each rank `r` of one pipeline, and its microbatches are
    /// numbered likewise. Once its gradients of stage `s` are whole, its task `sRc` adds them up
    /// with the other copies', in an all-reduce.
    #[must_use]
    pub fn data_parallel(mut self, copies: usize) -> Self {
        self.copies = copies;
        self
    }

    /// Sets costs and memory: one [`Stage`] for all, or one for each in the model's order.
    #[must_use]
    pub fn stages(mut self, stages: impl IntoIterator<Item = Stage>) -> Self {
        (self.stages, self.is_whole) = (stages.into_iter().collect(), false);
        self
    }

    /// Sets costs and memory for the whole model, which the stages share evenly. So schedules with
    /// different numbers of stages run the same model.
    #[must_use]
    pub fn whole_model(mut self, model: Stage) -> Self {
        (self.stages, self.is_whole) = (vec![model], true);
        self
    }

    /// Sets how values cross between ranks, in place of `host`.
    #[must_use]
    pub fn transport(mut self, transport: Transport) -> Self {
        self.transport = transport;
        self
    }

    /// Sets how long a transfer takes.
    #[must_use]
    pub fn latency(mut self, latency: f64) -> Self {
        self.latency = latency;
        self
    }

    /// Sets how much of a stage's output crosses in one unit of time, on top of the latency.
    #[must_use]
    pub fn bandwidth(mut self, bandwidth: f64) -> Self {
        self.bandwidth = Some(bandwidth);
        self
    }

    /// Sets the most memory that a rank may hold.
    #[must_use]
    pub fn memory_limit(mut self, limit: f64) -> Self {
        self.memory_limit = Some(limit);
        self
    }

    /// The schedule as a graph, with tasks named as [`Action`](crate::Action)s and actors `rank0`, `rank1`, ….
    ///
    /// F takes the value of the stage before. B and I take the value of their own F, and then the
    /// gradient from the stage after. W takes the value of its I.
    ///
    /// # Errors
    ///
    /// A size that the schedule cannot have or that is past the limit, the wrong number of
    /// [`Stage`]s, or a cost or an amount of memory that is negative or not finite.
    pub fn graph(&self) -> Result<Graph, Error> {
        if self.copies == 0 {
            return Err(Error::new("a pipeline needs at least one copy"));
        }
        let (rows, count) = match &self.rows {
            &Rows::Named(schedule, size) => {
                self.check_size(schedule, size)?;
                (order::rows(schedule, size), size.ranks * size.chunks)
            }
            Rows::Given(order) => (order.rows.clone(), order.stages()),
        };
        let given = self.stages.len();
        if given != 1 && given != count {
            let message = format!(
                "costs or memory are given for {given} stages, but the pipeline has {count}"
            );
            let hint = "give one value for all stages, or one for each";
            return Err(Error(Fault::new(message).with_hint(hint)));
        }
        if let Some(stage) = self
            .stages
            .iter()
            .position(|stage| stage.holds_negative_memory())
        {
            return Err(Error::new(format_args!(
                "stage {stage} holds a negative amount of memory"
            )));
        }
        let tasks = rows.iter().map(Vec::len).sum::<usize>() + count * usize::from(self.copies > 1);
        check_task_count(tasks.saturating_mul(self.copies))?;
        let has_halves = rows.iter().flatten().any(|one| one.pass == Pass::Input);
        if has_halves && self.stages.iter().any(|stage| stage.half_exceeds_whole()) {
            return Err(Error::new(
                "the input's or the weights' gradient costs more than the whole backward pass",
            ));
        }
        let parts = if self.is_whole { count } else { 1 };
        let stage = |stage: usize| self.stages[stage % given].share(parts);
        let mut builder = copies::builder(&rows, self.copies, stage);
        builder.transport(self.transport).latency(self.latency);
        if let Some(bandwidth) = self.bandwidth {
            builder.bandwidth(bandwidth);
        }
        if let Some(limit) = self.memory_limit {
            builder.memory_limit(limit);
        }
        builder.build().map_err(|error| Error(error.into()))
    }

    fn check_size(&self, schedule: Named, size: Size) -> Result<(), Error> {
        let Size {
            ranks,
            microbatches,
            chunks,
        } = size;
        for (count, what) in [
            (ranks, "rank"),
            (microbatches, "microbatch"),
            (chunks, "chunk"),
        ] {
            if count == 0 {
                return Err(Error::new(format_args!(
                    "a pipeline needs at least one {what}"
                )));
            }
        }
        if let Some(fixed) = schedule.fixed_chunks().filter(|&fixed| fixed != chunks) {
            let holds = if fixed == 1 {
                "one chunk"
            } else {
                "two chunks"
            };
            let message = format!("{schedule} has {holds} on each rank, not {chunks}");
            let hint = "interleaved-1f1b, looped-bfs and interleaved-zero-bubble take any number";
            return Err(Error(Fault::new(message).with_hint(hint)));
        }
        // The least there can be, since each has a forward and a backward pass.
        check_task_count(
            [ranks, microbatches, chunks, self.copies]
                .into_iter()
                .fold(2, usize::saturating_mul),
        )
    }
}

fn check_task_count(tasks: usize) -> Result<(), Error> {
    if tasks > MAX_TASKS {
        return Err(Error::new(format_args!(
            "the pipeline would have more than the limit of {MAX_TASKS} tasks"
        )));
    }
    Ok(())
}
