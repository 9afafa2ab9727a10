//! What the ranks do.

use std::sync::Arc;
use std::time::Duration;
use std::{env, thread};

use half::{bf16, f16};
use opweave_exec::{Actor, Context, DType, ErrorKind, Tensor};
use opweave_exec_nccl::{Gpu, Nccl};
use opweave_graph::{Collective, CollectiveKind, Graph, GraphBuilder, ReduceOp, Task, Transport};
use opweave_pipeline::{Named, Pipeline};
use opweave_schedule::plan;
use opweave_tensor::DeviceBuffer;

use crate::streams::{
    every_wait, faulty_kernel, full_memory, other_streams, recorded, slow_stages,
};
use crate::twin::{PLANNED, compare, join};
use crate::{Outcome, named};

type Worker = (&'static str, fn() -> Outcome);

pub(crate) const ALL: &[Worker] = named![
    alone,
    pipeline,
    collectives,
    crossed,
    failing_task,
    other_streams,
    slow_stages,
    every_wait,
    recorded,
    full_memory,
    faulty_kernel,
    stuck_for_too_long,
    stuck_in_transfer,
    stuck_in_all_reduce,
    late_to_close,
    served,
    forking,
    without_nccl,
    on_another_gpu,
    version,
];

/// NCCL has buffers of its own, and only a larger transfer shows that the order is right.
const LARGE: usize = 129 << 20;

pub(crate) fn on_nccl() -> GraphBuilder {
    let mut builder = Graph::builder();
    builder.transport(Transport::Nccl);
    builder
}

pub(crate) fn one_edge() -> Outcome<Graph> {
    Ok(on_nccl()
        .task(Task::new("a", "A"))
        .task(Task::new("b", "B").input("a"))
        .build()?)
}

/// Each of two actors makes a value and reads the other's.
fn crossing() -> Outcome<Graph> {
    let mut graph = on_nccl();
    graph
        .task(Task::new("a0", "A"))
        .task(Task::new("a1", "A").input("b0"));
    graph
        .task(Task::new("b0", "B"))
        .task(Task::new("b1", "B").input("a0"));
    Ok(graph.build()?)
}

/// Whole numbers that depend on the task, the execution and every input.
fn mix(task: &Context<'_>, inputs: &[Tensor]) -> Outcome<Vec<(Tensor, bool)>> {
    let seed = 7 * task.id().index() + 3 * task.execution() as usize;
    let mut numbers: Vec<_> = (seed..seed + 1024).map(|number| number as f32).collect();
    for input in inputs {
        for (number, read) in numbers.iter_mut().zip(input.as_slice::<f32>()?) {
            *number = (*number * 3.0 + read) % 1021.0;
        }
    }
    Ok(vec![(Tensor::new(numbers, &[32, 32])?, true)])
}

fn version() -> Outcome {
    let folders = env::var_os("SEARCH").into_iter();
    println!("NCCL {}", Nccl::new().search(folders).version()?);
    Ok(())
}

fn alone() -> Outcome {
    let (nccl, gpu) = (Nccl::new(), Gpu::local()?);
    println!("NCCL {}", nccl.version()?);
    for len in [0, 1, 4097] {
        let tensor = Tensor::from(Vec::from_iter(0..len as i64));
        let there = gpu.upload(&tensor)?;
        assert!(there.bytes().is_err() && gpu.upload(&there)? == there);
        // On a thread that has never had a context.
        assert_eq!(
            thread::spawn(move || there.to_host()).join().unwrap()?,
            tensor
        );
    }
    assert!(
        Gpu::new(1000)
            .unwrap_err()
            .to_string()
            .contains("there is no GPU 1000")
    );
    Ok(nccl.self_test()?)
}

fn pipeline() -> Outcome {
    let job = join(Nccl::new())?;
    let pipeline = Pipeline::new(Named::OneForwardOneBackward, job.world_size(), 4);
    compare(&job, &pipeline.transport(Transport::Nccl).graph()?, 3, mix).map(drop)
}

/// Every kind and operation on every type, with the members in two orders and beside a transfer.
fn collectives() -> Outcome {
    use {CollectiveKind::*, ReduceOp::*};
    let job = join(Nccl::new())?;
    let (mut graph, size) = (on_nccl(), job.world_size());
    let reductions = [AllReduce, ReduceScatter]
        .into_iter()
        .flat_map(|kind| [Sum, Prod, Min, Max, Avg].map(|op| (kind, op)));
    let all =
        reductions.chain([AllGather, AllGather, Broadcast, Broadcast].map(|kind| (kind, Sum)));
    for (index, (kind, op)) in all.enumerate() {
        let mut names = Vec::new();
        for rank in 0..size {
            names.push(format!("{op} {kind} {index} {rank}"));
            graph
                .task(Task::new(&names[rank], format!("rank{rank}")))
                .output(&names[rank]);
        }
        if index % 2 == 1 {
            names = names.into_iter().rev().take(2).collect();
        }
        let collective = Collective::new(kind, &names);
        graph.collective(match kind {
            Broadcast => collective.root(&names[1]),
            AllGather => collective,
            _ => collective.op(op),
        });
    }
    graph
        .task(Task::new("first", "rank1"))
        .task(Task::new("second", "rank0").input("first"));
    compare(&job, &graph.build()?, 1, every_type).map(drop)
}

fn every_type(task: &Context<'_>, _: &[Tensor]) -> Outcome<Vec<(Tensor, bool)>> {
    let is = |op: ReduceOp| task.name().starts_with(op.as_str());
    // So small that no float is rounded, and such that a mean of two or three is whole.
    let (seed, step) = (task.id().index(), if is(ReduceOp::Avg) { 6 } else { 2 });
    let numbers =
        || (0..12).map(|index: usize| ((index + index / 3 * seed + seed) % 3 * step) as i8);
    let signed = || numbers().map(|number| number - 2);
    // Where NCCL's own arithmetic is not the host's.
    let has_nan = is(ReduceOp::Min) || is(ReduceOp::Max);
    let floats = || {
        numbers().map(|n| {
            if has_nan && n == 0 {
                f32::NAN
            } else {
                n.into()
            }
        })
    };
    macro_rules! bytes {
        ($numbers:ident, $convert:expr) => {
            $numbers()
                .map($convert)
                .flat_map(|number| number.to_le_bytes())
                .collect::<Vec<u8>>()
        };
    }
    let mut all = vec![
        (DType::U8, bytes!(numbers, |n| n as u8)),
        (DType::U32, bytes!(numbers, |n| n as u32)),
        (DType::U64, bytes!(numbers, |n| n as u64)),
        (DType::I32, bytes!(signed, i32::from)),
        (DType::I64, bytes!(signed, i64::from)),
        (DType::I8, bytes!(signed, |n| n)),
        (DType::U8, bytes!(numbers, |n| 200 + n as u8)),
        (DType::I64, bytes!(numbers, |n| i64::MIN + i64::from(n))),
        (DType::F16, bytes!(floats, f16::from_f32)),
        (DType::BF16, bytes!(floats, bf16::from_f32)),
        (DType::F32, bytes!(floats, f32::from)),
        (DType::F64, bytes!(floats, f64::from)),
    ];
    if is(ReduceOp::Sum) || is(ReduceOp::Avg) {
        all.push((DType::Complex64, bytes!(numbers, f32::from)));
        all.push((DType::Complex128, bytes!(numbers, f64::from)));
    }
    if !is(ReduceOp::Avg) {
        all.push((DType::Bool, bytes!(numbers, |n| u8::from(n != 0))));
    }
    if !task.name().contains("reduce") {
        all.push((DType::I16, bytes!(signed, i16::from)));
        all.push((DType::F8E4M3, bytes!(signed, |n| n)));
    }
    let tensor = |(dtype, bytes): (DType, Vec<u8>)| {
        Ok((
            Tensor::from_bytes(dtype, &[6, bytes.len() / dtype.size() / 6], &bytes)?,
            true,
        ))
    };
    let mut tensors = all.into_iter().map(tensor).collect::<Outcome<Vec<_>>>()?;
    tensors.insert(1, (Tensor::new(Vec::<f32>::new(), &[6, 0])?, true));
    tensors.insert(3, (Tensor::new(signed().collect(), &[12])?, false));
    Ok(tensors)
}

/// Sizes change between executions, and a tensor on the host lies between two on the GPU.
fn crossed() -> Outcome {
    let sized = |task: &Context<'_>, inputs: &[Tensor]| {
        let len = [0, 1000, LARGE, 1000][task.execution() as usize];
        let mut bytes = vec![task.id().index() as u8; if inputs.is_empty() { len } else { 0 }];
        bytes
            .iter_mut()
            .step_by(997)
            .zip(1usize..)
            .for_each(|(byte, count)| *byte ^= count as u8);
        Ok(vec![
            (bytes.into(), true),
            (Tensor::scalar(task.execution()), false),
            (Tensor::scalar(len as u64), true),
        ])
    };
    compare(&join(Nccl::new())?, &crossing()?, 4, sized).map(drop)
}

fn failing_task() -> Outcome {
    let flaky = |task: &Context<'_>, inputs: &[Tensor]| match (task.name(), task.execution()) {
        ("a0", 1) => Err(PLANNED.into()),
        _ => mix(task, inputs),
    };
    let places = compare(&join(Nccl::new())?, &crossing()?, 3, flaky)?;
    assert_eq!(
        places
            .iter()
            .filter(|place| place.contains(PLANNED))
            .count(),
        1
    );
    assert_eq!(places.last().unwrap(), "outputs");
    Ok(())
}

/// One rank closes its run, and then needs the other, which still has its own open.
fn late_to_close() -> Outcome {
    let job = join(Nccl::new())?;
    let actor = Actor::new(Gpu::local()?).tasks(|gpu, _| Ok(gpu.upload(&Tensor::scalar(1u32))?));
    let mut run = job.run(&plan(&one_edge()?)?).in_step(actor)?;
    run.step(())?;
    let kept = Some(run).filter(|_| job.rank() == 1);
    let on_host = Graph::builder()
        .task(Task::new("a", "A"))
        .task(Task::new("b", "B").input("a"))
        .build()?;
    job.run(&plan(&on_host)?)
        .in_step(Actor::new(()).tasks(|_, _| Ok(())))?
        .step(())?;
    drop(kept);
    compare(&job, &crossing()?, 1, mix).map(drop)
}

/// A child that drops its copy of the run, as a Python process does when it exits.
#[allow(unsafe_code)]
fn forking() -> Outcome {
    let actor = Actor::new(Gpu::local()?).tasks(|gpu, _| Ok(gpu.upload(&Tensor::scalar(1u32))?));
    let mut run = join(Nccl::new())?
        .run(&plan(&crossing()?)?)
        .in_step(actor)?;
    let mut status = -1;
    // SAFETY: the other threads are idle, and the child only drops the run before it ends.
    unsafe {
        match libc::fork() {
            0 => {
                drop(run);
                libc::_exit(0)
            }
            child => libc::waitpid(child, &raw mut status, 0),
        };
    }
    assert_eq!(status, 0);
    run.step(())?;
    Ok(())
}

/// Rank 0 only calls, so it needs no GPU.
fn served() -> Outcome {
    let mut graph = on_nccl();
    graph
        .task(Task::new("up", "A").takes_input())
        .task(Task::new("on", "B").input("up"))
        .output("on");
    let job = join(Nccl::new())?;
    let run = job.run(&plan(&graph.build()?)?);
    let actor = |_: &str| {
        Actor::new(())
            .task("up", |_, task| {
                Ok(Gpu::local()?.upload(task.argument().tensor()?)?)
            })
            .task("on", |_, task| Ok(task.input(0)?.clone()))
    };
    if job.rank() != 0 {
        return Ok(run.serve(actor)?);
    }
    let caller = run.drive(actor)?;
    let pending: Vec<_> = (0..20u32)
        .map(|number| caller.submit(Tensor::scalar(number)))
        .collect();
    for (number, pending) in (0..).zip(pending) {
        assert_eq!(pending?.get()?[0][0].item::<u32>()?, number);
    }
    Ok(())
}

/// The error must leave the job able to run a plan on the host.
fn without_nccl() -> Outcome {
    let (job, actor) = (join(Nccl::new())?, || Actor::new(()).tasks(|_, _| Ok(())));
    let error = job.run(&plan(&one_edge()?)?).in_step(actor()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Usage, "{error}");
    let on_host = crossing()?
        .to_builder()
        .transport(Transport::Host)
        .build()?;
    job.run(&plan(&on_host)?).in_step(actor())?.step(())?;
    Err(error.into())
}

fn on_another_gpu() -> Outcome {
    let job = join(Nccl::new().gpu(0))?;
    let actor = Actor::new(()).tasks(|_, _| Ok(Gpu::new(1)?.upload(&Tensor::scalar(1u8))?));
    job.run(&plan(&one_edge()?)?).in_step(actor)?.step(())?;
    Ok(())
}

fn stuck_in_transfer() -> Outcome {
    stuck(&one_edge()?, None)
}

fn stuck_for_too_long() -> Outcome {
    stuck(&one_edge()?, Some(Duration::from_millis(300)))
}

fn stuck_in_all_reduce() -> Outcome {
    let mut graph = crossing()?.to_builder();
    // In this order it has a communicator of its own, so two are aborted.
    graph.task(Task::new("a", "A")).task(Task::new("b", "B"));
    stuck(
        &graph
            .collective(Collective::new(CollectiveKind::AllReduce, ["b", "a"]))
            .build()?,
        None,
    )
}

/// Rank 0 announces task `a`'s value but never hands it to NCCL, so rank 1's kernel waits for it.
/// If rank 1 runs ahead, its task then waits in CUDA, where the executor cannot end the wait.
fn stuck(graph: &Graph, limit: Option<Duration>) -> Outcome {
    struct Never;

    impl DeviceBuffer for Never {
        fn device(&self) -> usize {
            0
        }

        fn address(&self) -> u64 {
            println!("stuck");
            loop {
                thread::park();
            }
        }

        fn byte_len(&self) -> usize {
            4096
        }

        fn copy_to_host(&self, _: &mut [u8]) -> Outcome {
            Err("it has no contents".into())
        }
    }

    let timeout = env::var("CLOSE_MILLISECONDS").map_or(Ok(10_000), |timeout| timeout.parse())?;
    let job = join(Nccl::new().close_timeout(Duration::from_millis(timeout)))?;
    let (gpu, ones) = (Gpu::local()?, Tensor::from(vec![1.0f32; 1024]));
    let actor = Actor::new(())
        .task("a", |_, _| {
            Ok(Tensor::on_device(DType::F32, &[1024], Arc::new(Never))?)
        })
        .tasks(|_, task| {
            for tensor in task.inputs().flatten() {
                println!("reading");
                tensor.to_host()?;
            }
            Ok(gpu.upload(&ones)?)
        });
    let mut run = job.run(&plan(graph)?).in_step(actor)?;
    run.set_timeout(limit.filter(|_| job.rank() == 1));
    let mut error = run.step(()).unwrap_err();
    while error.kind() == ErrorKind::Timeout {
        error = run.resume().unwrap_err();
    }
    println!("noticed");
    assert_eq!(
        (error.kind(), error.rank()),
        (ErrorKind::Lost, Some(limit.is_some().into())),
        "{error}"
    );
    // The abort leaves the GPU usable.
    assert_eq!(gpu.upload(&ones)?.to_host()?, ones);
    Err(error.into())
}
