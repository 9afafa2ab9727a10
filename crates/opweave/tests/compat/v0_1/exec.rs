//! Executing plans.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use opweave::exec::transport::{
    ALWAYS_FITS, Opened, Received, Receiver, Sender, Transport, Watch, Wiring,
};
use opweave::exec::{
    self, Actor, BoxError, Caller, Context, DType, Element, Error, ErrorKind, InStep, Job,
    JobBuilder, Layout, Outputs, Pending, Run, SharedMemory, Tcp, Tensor, TensorMut, Value,
};
use opweave::graph::{self, Collective, CollectiveKind, Graph, Task};
use opweave::schedule::{self, Plan};

type Outcome<T = ()> = Result<T, BoxError>;

const AGES: Duration = Duration::from_secs(120);

/// `A` doubles the input, and `B` keeps a running total of that.
fn relay(transport: graph::Transport) -> Outcome<Plan> {
    let graph = Graph::builder()
        .transport(transport)
        .task(Task::new("double", "A").takes_input())
        .task(Task::new("total", "B").input("double"))
        .output("total")
        .build()?;
    Ok(schedule::plan(&graph)?)
}

fn relay_actor() -> Actor<'static, i64> {
    Actor::new(0)
        .task("double", |_, task: &Context<'_>| {
            let number = task.argument().tensor()?.item::<i64>()?;
            let mut output = task.output(DType::I64, &[1])?;
            output.as_mut_slice::<i64>()?[0] = number.checked_mul(2).ok_or("too large")?;
            Ok(output)
        })
        .tasks(|total, task| {
            assert_eq!((task.name(), task.actor()), ("total", "B"));
            assert_eq!(task.inputs().len(), 1);
            *total += task.input(0)?.tensor()?.item::<i64>()?;
            Ok([Tensor::scalar(*total), Tensor::scalar(task.execution())])
        })
}

fn total(outputs: &Outputs) -> Outcome<i64> {
    Ok(outputs[0][0].item()?)
}

fn on_threads<T: Send>(ranks: Vec<T>, rank: impl Fn(T) -> Outcome + Sync) -> Outcome {
    thread::scope(|scope| {
        let threads = Vec::from_iter(ranks.into_iter().map(|one| scope.spawn(|| rank(one))));
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().map_err(|_| "a rank panicked")?)
    })
}

/// Two steps of the relay, which must go over `transport`.
fn step_twice(job: &Job, plan: &Plan, transport: &str) -> Outcome {
    let run: Run = job.run(plan).in_flight(2).timeout(AGES);
    let mut run: InStep<'_, i64> = run.in_step(relay_actor())?;
    assert_eq!(run.transport_to(["B", "A"][job.rank()]), Some(transport));
    run.step(Tensor::scalar(1i64))?;
    *run.state_mut() += 100;
    let outputs = run.step(Tensor::scalar(2i64))?;
    assert_eq!(outputs.len(), job.rank());
    if job.rank() == 1 {
        assert_eq!((total(&outputs)?, outputs[0][1].item()?), (106, 1u64));
        assert_eq!((*run.state(), run.into_state()), (106, 106));
    }
    Ok(job.check()?)
}

#[test]
fn in_step_over_each_transport() -> Outcome {
    let builders: [(JobBuilder, &str); 4] = [
        (Job::builder(), "thread"),
        (Job::builder().transport(SharedMemory::default()), "shm"),
        (Job::builder().transport(Tcp::default()), "tcp"),
        (exec::builder().pool_limit(1 << 20), "shm"),
    ];
    for (builder, name) in builders {
        on_threads(builder.emulate_nccl(true).threads(2)?, |job| {
            step_twice(&job, &relay(graph::Transport::Host)?, name)?;
            step_twice(&job, &relay(graph::Transport::Nccl)?, name)
        })?;
    }
    Ok(())
}

#[test]
fn ranks_join_by_their_variables() -> Outcome {
    let _by_the_environment: fn() -> Result<Job, Error> = exec::join;
    let _the_same: fn(JobBuilder) -> Result<Job, Error> = JobBuilder::join;
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    on_threads(vec!["0", "1"], |rank| {
        let (port, id) = (port.to_string(), std::process::id().to_string());
        let variables = HashMap::from([
            ("RANK", rank),
            ("WORLD_SIZE", "2"),
            ("MASTER_ADDR", "127.0.0.1"),
            ("MASTER_PORT", &port),
            ("OPWEAVE_JOB_ID", &id),
            ("OPWEAVE_JOB_TOKEN", "a secret"),
            ("OPWEAVE_HOST_TRANSPORT", "tcp"),
        ]);
        let job = exec::builder()
            .join_timeout(AGES)
            .link_timeout(AGES)
            .join_with(|name| variables.get(name).map(ToString::to_string))?;
        assert_eq!((job.rank().to_string(), job.world_size()), (rank.into(), 2));
        assert_eq!(job.warning(), None);
        step_twice(&job, &relay(graph::Transport::Host)?, "tcp")
    })
}

#[test]
fn driven_by_a_caller() -> Outcome {
    let plan = relay(graph::Transport::Host)?;
    on_threads(Job::threads(2)?, |job| {
        let run = job.run(&plan).place("A", 1).place("B", 1);
        if job.rank() == 1 {
            return Ok(run.serve(|_name| relay_actor())?);
        }
        let caller: Caller = run.drive(|_name| relay_actor())?;
        assert_eq!(caller.transport_to("A"), Some("thread"));
        assert_eq!(total(&caller.call(Tensor::scalar(1i64))?)?, 2);

        let mut input: TensorMut = caller.input(DType::I64, &[])?;
        input.bytes_mut().copy_from_slice(&2i64.to_le_bytes());
        let mut second: Pending = caller.submit(input)?;
        let third = caller.submit(Tensor::scalar(3i64))?;
        assert_eq!(third.execution(), 2);
        assert_eq!(total(&third.get()?)?, 12);
        assert_eq!(total(&second.wait(AGES)?)?, 6);

        let fourth = async { caller.submit_async(Tensor::scalar(4i64)).await?.await };
        assert_eq!(total(&futures::executor::block_on(fourth)?)?, 20);
        caller.close()?;
        let closed = caller.call(()).err().map(|error| error.kind());
        assert_eq!(closed, Some(ErrorKind::Closed));
        Ok(())
    })
}

#[test]
fn collectives() -> Outcome {
    let cases = [
        (CollectiveKind::AllReduce, [&[3f32, 6.][..], &[3., 6.]]),
        (CollectiveKind::AllGather, [&[1., 2., 2., 4.]; 2]),
        (CollectiveKind::ReduceScatter, [&[3.], &[6.]]),
        (CollectiveKind::Broadcast, [&[1., 2.]; 2]),
    ];
    on_threads(Job::threads(2)?, |job| {
        for (kind, expected) in cases {
            let graph = Graph::builder()
                .task(Task::new("left", "A").takes_input())
                .task(Task::new("right", "B").takes_input())
                .collective(Collective::new(kind, ["left", "right"]))
                .output("left")
                .output("right")
                .build()?;
            let actor = Actor::new(()).tasks(|(), task| {
                assert_eq!(graph.task(task.id()).name(), task.name());
                Ok(task.argument().clone())
            });
            let mut run = job.run(&schedule::plan(&graph)?).in_step(actor)?;
            let own = job.rank() as f32 + 1.;
            let outputs = run.step(Tensor::from(vec![own, 2. * own]))?;
            assert_eq!(
                outputs[0].tensor()?.as_slice::<f32>()?,
                expected[job.rank()]
            );
        }
        Ok(())
    })
}

#[test]
fn a_failure_says_where_and_the_next_execution_works() -> Outcome {
    let plan = relay(graph::Transport::Host)?;
    on_threads(Job::threads(2)?, |job| {
        let mut run = job.run(&plan).in_step(relay_actor())?;
        let error = run.step(Tensor::scalar(i64::MAX)).err().ok_or("it works")?;
        assert_eq!((error.kind(), error.rank()), (ErrorKind::Task, Some(0)));
        assert_eq!((error.task(), error.actor()), (Some("double"), Some("A")));
        assert!(error.to_string().contains("too large"));
        assert_eq!(error.task_error().is_some(), job.rank() == 0);
        run.step(Tensor::scalar(1i64))?;

        let refused = |run: Run| run.in_step(relay_actor()).err().map(|error| error.kind());
        let elsewhere = job.run(&plan).place("A", job.rank());
        assert_eq!(refused(elsewhere), Some(ErrorKind::Mismatch));
        assert_eq!(refused(job.run(&plan).in_flight(0)), Some(ErrorKind::Usage));
        Ok(())
    })?;
    let _other_kinds = [ErrorKind::Join, ErrorKind::Limit, ErrorKind::Lost];
    Ok(())
}

#[test]
fn a_wait_is_given_up_and_resumed() -> Outcome {
    let (plan, together) = (relay(graph::Transport::Host)?, Barrier::new(2));
    let pressed = Arc::new(AtomicBool::new(false));
    let asked = Arc::clone(&pressed);
    let builder = Job::builder().interrupt(move || asked.swap(false, Ordering::SeqCst));
    on_threads(builder.threads(2)?, |job| {
        let mut run = job.run(&plan).in_step(relay_actor())?;
        together.wait();
        if job.rank() == 0 {
            together.wait();
            return Ok(run.step(Tensor::scalar(4i64)).map(drop)?);
        }
        run.set_timeout(Duration::from_millis(1));
        let timed_out = run.step(()).err().map(|error| error.kind());
        run.set_timeout(None);
        pressed.store(true, Ordering::SeqCst);
        let interrupted = run.resume().err().map(|error| error.kind());
        together.wait();
        assert_eq!(timed_out, Some(ErrorKind::Timeout));
        assert_eq!(interrupted, Some(ErrorKind::Interrupted));
        assert_eq!(total(&run.resume()?)?, 8);
        Ok(())
    })
}

#[test]
fn a_run_records_its_times() -> Outcome {
    let plan = relay(graph::Transport::Host)?;
    let alone = Job::alone()?;
    let caller = alone.run(&plan).record(true).drive(|_| relay_actor())?;
    caller.call(Tensor::scalar(1i64))?;
    assert_eq!(caller.timing()?.costed_graph()?.task_count(), 2);
    assert_eq!(Job::builder().alone()?.world_size(), 1);

    on_threads(Job::threads(2)?, |job| {
        let mut run = job.run(&plan).record(true).in_step(relay_actor())?;
        run.step(Tensor::scalar(1i64))?;
        let picture = opweave::timeline::Timeline::of_run(run.timing()?).to_svg();
        assert!(picture.contains("<svg"));
        Ok(())
    })
}

#[test]
fn tensors_and_values() -> Outcome {
    let tensor = Tensor::new(vec![1u16, 2, 3, 4], &[2, 2])?;
    let bytes = [1, 0, 2, 0, 3, 0, 4, 0];
    assert_eq!(tensor, Tensor::from_slice(&[1u16, 2, 3, 4], &[2, 2])?);
    assert_eq!(tensor, Tensor::from_bytes(DType::U16, &[2, 2], &bytes)?);
    assert_eq!(tensor, Tensor::from_owner(DType::U16, &[2, 2], bytes)?);
    assert_eq!((tensor.dtype(), tensor.shape()), (u16::DTYPE, &[2, 2][..]));
    assert_eq!((tensor.bytes()?, tensor.gpu()), (&bytes[..], None));
    assert_eq!(tensor.to_host()?, tensor);
    assert!(tensor.as_slice::<f32>().is_err() && tensor.item::<u16>().is_err());

    let layout = Layout::new(DType::U16, &[2, 2])?;
    assert_eq!(tensor.layout(), &layout);
    assert_eq!((layout.elements(), layout.byte_len()), (4, 8));
    assert_eq!((layout.dtype(), layout.shape()), (DType::U16, &[2, 2][..]));
    let mut zeros = TensorMut::zeros(DType::U16, &[2, 2])?;
    assert_eq!(zeros.layout(), &layout);
    zeros.as_mut_slice::<u16>()?[3] = 9;
    assert_eq!(zeros.freeze().as_slice::<u16>()?, [0, 0, 0, 9]);

    let mut value = Value::new();
    assert_eq!((&value, &Value::from(None)), (&().into(), &value));
    value.push(tensor.clone());
    assert_eq!(value, Value::from(vec![tensor.clone()]));
    assert_eq!(value, Value::from_iter((&value).into_iter().cloned()));
    assert_eq!(Vec::from(value), [tensor]);
    assert_eq!(Vec::<Value>::from(Outputs::default()), []);

    let types = [
        (DType::Bool, "bool", 1),
        (DType::U8, "uint8", 1),
        (DType::U16, "uint16", 2),
        (DType::U32, "uint32", 4),
        (DType::U64, "uint64", 8),
        (DType::I8, "int8", 1),
        (DType::I16, "int16", 2),
        (DType::I32, "int32", 4),
        (DType::I64, "int64", 8),
        (DType::F16, "float16", 2),
        (DType::BF16, "bfloat16", 2),
        (DType::F32, "float32", 4),
        (DType::F64, "float64", 8),
        (DType::F8E4M3, "float8_e4m3fn", 1),
        (DType::F8E5M2, "float8_e5m2", 1),
        (DType::Complex64, "complex64", 8),
        (DType::Complex128, "complex128", 16),
    ];
    for (dtype, name, size) in types {
        assert_eq!((dtype.name(), dtype.size()), (name, size));
        assert_eq!(DType::from_name(name), Some(dtype));
    }
    Ok(())
}

/// A transport for values of at most one `i64`, each sent as three words.
struct Words;

struct End(TcpStream, Watch);

const MESSAGE: usize = 24;
const CLOSED: u64 = u64::MAX;

fn broken(cause: io::Error) -> Error {
    Error::new(ErrorKind::Lost, cause)
}

impl Transport for Words {
    fn name(&self) -> &'static str {
        "words"
    }

    fn open(&self, wiring: &Wiring<'_>) -> Result<Opened, Error> {
        assert!(wiring.pool_limit() > ALWAYS_FITS);
        for peer in wiring.peers() {
            wiring.tell(peer, &[wiring.rank() as u8])?;
            assert_eq!(wiring.hear(peer)?, [peer as u8]);
        }
        let mut opened = Opened::default();
        for lane in wiring.lanes().iter().filter(|lane| lane.is_outgoing()) {
            assert!(lane.depth() > 0 && lane.peer() != wiring.rank());
            let number = lane.id() as u8;
            opened.sender(lane, End(wiring.connect(lane, number)?, wiring.watch()));
        }
        for lane in wiring.lanes().iter().filter(|lane| !lane.is_outgoing()) {
            let number = lane.id() as u8;
            opened.receiver(lane, End(wiring.accept(lane, number)?, wiring.watch()));
        }
        Ok(opened)
    }
}

impl End {
    /// The reader may have gone, which is no error.
    fn put(&mut self, words: [u64; 3]) {
        let _ = self.0.write_all(&words.map(u64::to_le_bytes).concat());
    }
}

impl Sender for End {
    fn send(&mut self, stamp: u64, tensors: &[Tensor]) -> Result<(), Error> {
        let number = tensors.first().map_or(Ok(0), Tensor::item::<i64>)?;
        self.put([stamp, tensors.len() as u64, number as u64]);
        Ok(())
    }

    fn close(&mut self) {
        self.put([0, CLOSED, 0]);
    }
}

impl Receiver for End {
    fn receive(&mut self, patience: Duration, value: &mut Value) -> Result<Received, Error> {
        assert!(!self.1.is_over());
        let patience = patience.max(Duration::from_millis(1));
        self.0.set_read_timeout(Some(patience)).map_err(broken)?;
        let mut bytes = [0; MESSAGE];
        if self.0.peek(&mut bytes).ok() != Some(MESSAGE) {
            return Ok(Received::Nothing);
        }
        self.0.read_exact(&mut bytes).map_err(broken)?;
        let word = |place: usize| u64::from_le_bytes(bytes.as_chunks().0[place]);
        match word(1) {
            CLOSED => return Ok(Received::Closed),
            0 => {}
            _ => value.push(Tensor::scalar(word(2) as i64)),
        }
        Ok(Received::Message(word(0)))
    }
}

#[test]
fn a_transport_of_ones_own() -> Outcome {
    on_threads(Job::builder().transport(Words).threads(2)?, |job| {
        step_twice(&job, &relay(graph::Transport::Host)?, "words")
    })
}

/// What can be run without a GPU, and the signatures of the rest.
#[cfg(feature = "nccl")]
#[test]
fn nccl() -> Outcome {
    use opweave::exec::nccl::{self, Gpu, Nccl};

    type Done<T> = Result<T, nccl::Error>;
    let _: fn(usize) -> Done<Gpu> = Gpu::new;
    let _: fn() -> Done<Gpu> = Gpu::local;
    let _: fn(Gpu) -> usize = Gpu::index;
    let _: fn(Gpu, &Tensor) -> Done<Tensor> = Gpu::upload;
    let _: unsafe fn(Gpu, &Layout, u64, usize, Vec<u8>) -> Done<Tensor> = Gpu::adopt;
    let _: unsafe fn(Gpu, &Tensor, usize) -> Done<u64> = Gpu::address;
    let _: fn(&Nccl) -> Done<()> = Nccl::self_test;

    let transport = Nccl::new()
        .gpu(0)
        .search(["/no/such/packages"])
        .library("/no/such/libnccl.so.2")
        .close_timeout(AGES);
    let error = transport.version().err().ok_or("it loads")?;
    assert!(error.to_string().contains("/no/such/libnccl.so.2"));
    on_threads(Job::builder().device(transport).threads(2)?, |job| {
        step_twice(&job, &relay(graph::Transport::Host)?, "thread")
    })
}
