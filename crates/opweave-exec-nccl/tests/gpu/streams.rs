//! Workers that have memory, streams and slow kernels of their own, as PyTorch has.
//!
//! No task here synchronizes: every stream is held back only by the tensors that it uses. On a GPU
//! a missing wait gives wrong bytes, since the kernel before it is slow. The stand-in names it.

use std::env;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use cudarc::driver::result::ctx;
use opweave_exec::{Actor, DType, Layout, Tensor};
use opweave_exec_nccl::{Allocator, Gpu, Nccl};
use opweave_graph::{ActorId, Collective, CollectiveKind, Graph, Task, TaskId, Transport};
use opweave_pipeline::{Named, Pipeline};
use opweave_schedule::{Op, plan};

use crate::Outcome;
use crate::kernels::{Behind, Hoard, LEN, Memory, SLOW, Stream, streams};
use crate::ranks::RUN_AHEAD;
use crate::twin::join;
use crate::workers::{on_nccl, one_edge};

/// Holds a stream up until the host opens it. That orders the two without a clock.
#[derive(Clone, Default)]
struct Gate(Arc<OnceLock<()>>);

impl Gate {
    fn put_in(&self, stream: Stream) -> Outcome {
        let gate = self.clone();
        stream.run(move || *gate.0.wait())
    }

    fn open(&self) {
        self.0.get_or_init(|| ());
    }
}

/// A slow kernel comes before each write and each read, on the default stream and on another.
pub(crate) fn other_streams() -> Outcome {
    let (job, gpu) = (join(Nccl::new())?, Gpu::local()?);
    gpu.upload(&Tensor::scalar(0u8))?;
    assert_eq!(ctx::get_current()?, None, "a context was left current");
    let both = streams(gpu)?;

    let copy = |tensor: &Tensor, stream: Stream| {
        let copy = Memory::filled(0xff, stream)?;
        stream.dawdle()?;
        copy.copy(gpu, tensor, 0, LEN)?;
        copy.into_tensor(gpu)
    };
    let actor = Actor::new(Vec::new())
        .task("a", |_, task| {
            let turn = task.execution() as usize;
            both[turn % 2].dawdle()?;
            let memory = Memory::filled(turn as u8, both[turn % 2])?;
            copy(&memory.into_tensor(gpu)?, both[1 - turn % 2])
        })
        .task("b", |kept, task| {
            let stream = both[task.execution() as usize / 2];
            kept.push(copy(task.input(0)?.tensor()?, stream)?);
            Ok(())
        });
    let mut run = job.run(&plan(&one_edge()?)?).in_step(actor)?;
    for _ in 0..4 {
        run.step(())?;
    }
    assert_eq!(run.state().len(), 4 * job.rank());
    for (execution, tensor) in run.state().iter().enumerate() {
        assert!(tensor.to_host()?.bytes()? == vec![execution as u8; LEN]);
    }

    let layout = Layout::new(DType::F32, &[1])?;
    for (address, stream, why) in [
        (0, 0, "at address 0x0"),
        (0x1002, 0, "at address 0x1002"),
        (0x1000, 2, "per-thread"),
    ] {
        #[allow(unsafe_code)]
        // SAFETY: each is refused before anything is touched.
        let error = unsafe { gpu.adopt(&layout, address, stream, ()) }.unwrap_err();
        assert!(error.to_string().contains(why), "{error}");
    }
    Ok(())
}

/// 1F1B with slow kernels. Each value is its task's number, and the start of each of its inputs.
///
/// With `GATED`, rank 0's first kernel waits until the host is in the task after the first
/// transfer. So the run ends only if the host does go on while that transfer is unfinished.
pub(crate) fn slow_stages() -> Outcome {
    static FINISHED: AtomicUsize = AtomicUsize::new(0);
    let gpu = Gpu::local()?;
    let both = streams(gpu)?;
    let job = join(Nccl::new().allocator(Behind(|_: &Layout| Stream(0).dawdle())))?;
    let pipeline = Pipeline::new(Named::OneForwardOneBackward, job.world_size(), 4);
    let graph = pipeline.transport(Transport::Nccl).graph()?;
    let (plan, gate) = (plan(&graph)?, Gate::default());
    let ops = plan.ops(ActorId::from_index(job.rank()));
    let bound: usize = env::var(RUN_AHEAD)?.parse()?;
    let is_gated = env::var_os("GATED").is_some() && job.rank() == 0;

    let actor = Actor::new(Vec::new()).tasks(|made, task| {
        let is_this = |op: &&Op| **op == Op::Compute { task: task.id() };
        let before = ops.iter().take_while(|op| !is_this(op));
        let sent = before.filter(|op| matches!(op, Op::Write { .. })).count();
        let stream = both[made.len() % 2];
        assert!(FINISHED.load(SeqCst) + bound >= sent, "past the bound");
        if is_gated && made.is_empty() {
            gate.put_in(stream)?;
        }
        // A step's first and last kernels give even a slow host the time to get too far ahead.
        let is_at_an_end = [0, 7].contains(&made.len());
        (0..if is_at_an_end { 20 } else { 1 }).try_for_each(|_| stream.dawdle())?;
        stream.run(|| _ = FINISHED.fetch_add(1, SeqCst))?;
        let memory = Memory::filled(mark(task.id(), task.execution()), stream)?;
        for (nth, input) in task.inputs().enumerate() {
            memory.copy(gpu, input.tensor()?, 1 + nth * PART, PART)?;
        }
        if is_gated && sent > 0 && gate.0.get().is_none() {
            println!("queued {} before the transfer had finished", task.name());
            gate.open();
        }
        let tensor = memory.into_tensor(gpu)?;
        made.push((task.id(), task.execution(), tensor.clone()));
        Ok(tensor)
    });
    let mut run = job.run(&plan).in_step(actor)?;
    for _ in 0..2 {
        run.step(())?;
        // The last stage sends what each of its backward passes makes.
        let is_last = job.rank() + 1 == job.world_size();
        let has_ended = FINISHED.load(SeqCst) == run.state().len();
        assert!(has_ended || !is_last, "the step left a transfer unfinished");
    }
    let mut digest = DefaultHasher::new();
    for (task, execution, tensor) in run.state() {
        let got = tensor.to_host()?;
        assert!(got.bytes()? == expected(&graph, *task, *execution));
        got.bytes()?.hash(&mut digest);
    }
    println!("results: {} {:x}", run.state().len(), digest.finish());
    Ok(())
}

const PART: usize = LEN / 3;

fn mark(task: TaskId, execution: u64) -> u8 {
    (task.index() * 2) as u8 + execution as u8
}

fn expected(graph: &Graph, task: TaskId, execution: u64) -> Vec<u8> {
    let mut bytes = vec![mark(task, execution); LEN];
    for (nth, &input) in graph.task(task).inputs().iter().enumerate() {
        bytes[1 + nth * PART..][..PART].copy_from_slice(&expected(graph, input, execution)[..PART]);
    }
    bytes
}

/// One transfer in which each wait is needed: a gate keeps the host from seeing it end early.
pub(crate) fn every_wait() -> Outcome {
    let (gpu, gate) = (Gpu::local()?, Gate::default());
    let ([default, other], shut) = (streams(gpu)?, gate.clone());
    let job = join(Nccl::new().allocator(Behind(
        move |layout: &Layout| match layout.byte_len() {
            LEN => shut.put_in(default),
            _ => Ok(()),
        },
    )))?;
    let actor = Actor::new(None)
        .task("a", |_, _| Memory::filled(7, other)?.into_tensor(gpu))
        .task("b", |kept, task| {
            let copy = Memory::filled(0, other)?;
            copy.copy(gpu, task.input(0)?.tensor()?, 0, LEN)?;
            *kept = Some(copy.into_tensor(gpu)?);
            gate.open();
            Ok(())
        });
    let mut run = job.run(&plan(&one_edge()?)?).in_step(actor)?;
    run.step(())?;
    if let Some(kept) = run.state() {
        assert!(kept.to_host()?.bytes()? == vec![7; LEN]);
    }
    Ok(())
}

/// A task that only queues a slow kernel is recorded with its time, with NCCL and without.
pub(crate) fn recorded() -> Outcome {
    let (job, gpu) = (join(Nccl::new())?, Gpu::local()?);
    let [_, other] = streams(gpu)?;
    for transport in [Transport::Host, Transport::Nccl] {
        let plan = plan(&one_edge()?.to_builder().transport(transport).build()?)?;
        let actor = Actor::new(()).tasks(|_, _| {
            other.dawdle()?;
            Memory::filled(1, other)?.into_tensor(gpu)
        });
        let mut run = job.run(&plan).record(true).in_step(actor)?;
        run.step(())?;
        let timing = run.timing()?;
        for actor in plan.graph().actors() {
            let mut spans = timing.spans(actor).iter();
            let span = spans
                .find(|span| matches!(span.op, Op::Compute { .. }))
                .unwrap();
            assert!(span.end - span.start >= SLOW.as_micros() as f64, "{span:?}");
        }
    }
    Ok(())
}

/// A cache takes all free memory before each run starts, and before each step.
pub(crate) fn full_memory() -> Outcome {
    let (gpu, hoard) = (Gpu::local()?, Hoard::default());
    streams(gpu)?;
    let job = join(match env::var_os("OWN_POOL") {
        Some(_) => Nccl::new(),
        None => Nccl::new().allocator(hoard.clone()),
    })?;
    let ones = gpu.upload(&Tensor::from(vec![1u8; LEN]))?;
    let mut sum = on_nccl();
    sum.task(Task::new("a", "A")).task(Task::new("b", "B"));
    sum.collective(Collective::new(CollectiveKind::AllReduce, ["b", "a"]));
    for (graph, wanted) in [(one_edge()?.to_builder(), 1), (sum, 2)] {
        let plan = plan(&{ graph }.output("b").build()?)?;
        let actor = Actor::new(()).tasks(|_, task| {
            let input = task.inputs().next().cloned();
            Ok(input.unwrap_or_else(|| ones.clone().into()))
        });
        if wanted == 2 {
            hoard.take_all();
        }
        let mut run = job.run(&plan).in_step(actor)?;
        hoard.take_all();
        let outputs = run.step(()).inspect_err(|_| drop(hoard.trim(gpu)))?;
        for tensor in outputs.iter().flatten() {
            assert!(tensor.to_host()?.bytes()? == vec![wanted; LEN]);
        }
    }
    hoard.trim(gpu)
}

/// The stand-in makes any kernel fail.
pub(crate) fn faulty_kernel() -> Outcome {
    let (job, gpu) = (join(Nccl::new())?, Gpu::local()?);
    let [default, _] = streams(gpu)?;
    let actor = Actor::new(()).tasks(|_, _| Memory::filled(1, default)?.into_tensor(gpu));
    job.run(&plan(&one_edge()?)?).in_step(actor)?.step(())?;
    Ok(())
}
