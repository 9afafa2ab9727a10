//! Runs a graph on the GPU and again on the CPU, and compares all that each task saw.

use std::thread;

use opweave_exec::{Actor, Context, Job, Tensor, Value};
use opweave_exec_nccl::{Gpu, Nccl};
use opweave_exec_tcp::Tcp;
use opweave_graph::Graph;
use opweave_schedule::Plan;

use crate::Outcome;

/// A task, given its inputs' tensors on the host. Each that it returns says whether it is for the GPU.
pub(crate) type Compute = fn(&Context<'_>, &[Tensor]) -> Outcome<Vec<(Tensor, bool)>>;

/// The only error that a task may have.
pub(crate) const PLANNED: &str = "as planned";

/// What happened on one rank: a place, and the tensors or the error there.
type Log = Vec<(String, Vec<Tensor>)>;

pub(crate) fn join(nccl: Nccl) -> Outcome<Job> {
    Ok(Job::builder()
        .transport(Tcp::default())
        .device(nccl)
        .join()?)
}

/// Returns the places in this rank's log.
pub(crate) fn compare(
    job: &Job,
    graph: &Graph,
    executions: usize,
    compute: Compute,
) -> Outcome<Vec<String>> {
    let (plan, gpu) = (opweave_schedule::plan(graph)?, Gpu::local()?);
    // Tensors are kept on the GPU until all executions have run, and must not change meanwhile.
    let got = run(job, &plan, executions, compute, Some(gpu))?;
    let twins = Job::builder()
        .emulate_nccl(true)
        .threads(job.world_size())?;
    let wanted = thread::scope(|scope| {
        let start = |twin| scope.spawn(|| run(&{ twin }, &plan, executions, compute, None));
        let mut threads: Vec<_> = twins.into_iter().map(start).collect();
        threads.swap_remove(job.rank()).join().unwrap()
    })?;

    assert_eq!(got.len(), wanted.len());
    for ((place, got), (same_place, wanted)) in got.iter().zip(&wanted) {
        assert_eq!(place, same_place);
        assert_eq!(&to_host(got)?, wanted, "{place}");
    }
    let mut tensors = got.iter().flat_map(|(_, tensors)| tensors);
    assert!(
        tensors.any(|tensor| tensor
            .device_buffer()
            .is_some_and(|buffer| buffer.device() == gpu.index())),
        "nothing came on the GPU"
    );
    Ok(got.into_iter().map(|(place, _)| place).collect())
}

fn run(
    job: &Job,
    plan: &Plan,
    executions: usize,
    compute: Compute,
    gpu: Option<Gpu>,
) -> Outcome<Log> {
    let actor = Actor::new(Log::new()).tasks(|log, task| {
        let inputs: Vec<_> = task.inputs().flatten().cloned().collect();
        let place = |(tensor, for_gpu): (Tensor, bool)| match gpu {
            Some(gpu) if for_gpu => gpu.upload(&tensor),
            _ => Ok(tensor),
        };
        let made = compute(task, &to_host(&inputs)?)?;
        log.push((
            format!("{} in execution {}", task.name(), task.execution()),
            inputs,
        ));
        Ok(made.into_iter().map(place).collect::<Result<Value, _>>()?)
    });
    let mut run = job.run(plan).in_step(actor)?;
    if gpu.is_some() {
        println!("started");
    }
    for _ in 0..executions {
        let entry = match run.step(()) {
            Ok(outputs) => (
                "outputs".to_owned(),
                outputs.iter().flatten().cloned().collect(),
            ),
            Err(error) if error.to_string().ends_with(PLANNED) => (error.to_string(), Vec::new()),
            Err(error) => return Err(error.into()),
        };
        run.state_mut().push(entry);
    }
    Ok(run.into_state())
}

fn to_host(tensors: &[Tensor]) -> Outcome<Vec<Tensor>> {
    Ok(tensors
        .iter()
        .map(Tensor::to_host)
        .collect::<Result<_, _>>()?)
}
