//! The executor's half of the contract with a device transport, against a strict stand-in whose
//! "GPU" is the heap.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use opweave_exec::{Actor, BoxError, DType, ErrorKind, Job, Layout, Tensor, Value};
use opweave_graph::{Collective, CollectiveKind, Transport};
use opweave_tensor::DeviceBuffer;
use opweave_transport::device::{
    Communicator, DeviceCollective, DeviceTransport, Patience, Topology,
};
use opweave_transport::{Cancel, Peers};

use crate::common::*;

struct Buffer(Tensor);

impl DeviceBuffer for Buffer {
    fn device(&self) -> usize {
        0
    }

    fn address(&self) -> u64 {
        self.0.bytes().unwrap().as_ptr() as u64
    }

    fn byte_len(&self) -> usize {
        self.0.layout().byte_len()
    }

    fn copy_to_host(&self, host: &mut [u8]) -> Result<(), BoxError> {
        host.copy_from_slice(self.0.bytes()?);
        Ok(())
    }
}

fn on_gpu(number: i64) -> Tensor {
    Tensor::on_device(DType::I64, &[], Arc::new(Buffer(Tensor::scalar(number)))).unwrap()
}

type Wires = HashMap<(usize, usize), Vec<Tensor>>;

#[derive(Clone, Default)]
struct StandIn {
    /// What is on offer from one rank to another. A send lasts until it has been taken.
    wires: Arc<Mutex<Wires>>,
    closed: Counter,
    aborted: Counter,
    /// Whether this is a communicator that has not been closed.
    is_open: bool,
    rank: usize,
}

impl DeviceTransport for StandIn {
    fn open(&self) -> Box<dyn Communicator> {
        Box::new(self.clone())
    }
}

impl StandIn {
    fn poll<T>(
        &self,
        cancel: Cancel<'_>,
        mut look: impl FnMut(&mut Wires) -> Option<T>,
    ) -> Result<T, BoxError> {
        loop {
            if let Some(found) = look(&mut self.wires.lock().unwrap()) {
                return Ok(found);
            }
            cancel()?;
            thread::sleep(Duration::from_micros(100));
        }
    }
}

impl Communicator for StandIn {
    fn connect(&mut self, topology: &Topology, peers: &dyn Peers) -> Result<(), BoxError> {
        let ids = peers.exchange(&[peers.rank() as u8])?;
        assert!(ids.iter().enumerate().all(|(rank, id)| *id == [rank as u8]));
        self.rank = peers.rank();
        self.is_open |= topology.ranks.contains(&self.rank);
        Ok(())
    }

    fn send(&mut self, to: usize, tensors: &[Tensor], wait: Patience<'_>) -> Result<(), BoxError> {
        assert!(
            !tensors.is_empty()
                && tensors
                    .iter()
                    .all(|tensor| tensor.device_buffer().is_some())
        );
        if tensors[0].to_host()?.item::<i64>()? == 13 {
            return Err("the GPU fell off the bus".into());
        }
        self.wires
            .lock()
            .unwrap()
            .insert((self.rank, to), tensors.to_vec());
        self.poll(wait.cancel, |wires| {
            (!wires.contains_key(&(self.rank, to))).then_some(())
        })
    }

    fn receive(
        &mut self,
        from: usize,
        _: &[Layout],
        wait: Patience<'_>,
    ) -> Result<Vec<Tensor>, BoxError> {
        self.poll(wait.cancel, |wires| wires.remove(&(from, self.rank)))
    }

    /// An all-reduce of one number between two members.
    fn collective(
        &mut self,
        call: &DeviceCollective<'_>,
        tensors: &[Tensor],
        wait: Patience<'_>,
    ) -> Result<Vec<Tensor>, BoxError> {
        let other = *call.group.iter().find(|&&rank| rank != self.rank).unwrap();
        let mut theirs = Vec::new();
        for sending in [self.rank < other, self.rank > other] {
            if sending {
                self.send(other, tensors, wait)?
            } else {
                theirs = self.receive(other, &[], wait)?
            }
        }
        Ok(vec![on_gpu(
            tensors[0].to_host()?.item::<i64>()? + theirs[0].to_host()?.item::<i64>()?,
        )])
    }

    fn drain(&mut self, _: Cancel<'_>) -> Result<(), BoxError> {
        Ok(())
    }

    fn upload(&mut self, tensor: &Tensor) -> Result<Tensor, BoxError> {
        Ok(on_gpu(tensor.item()?))
    }

    fn close(&mut self) {
        if std::mem::take(&mut self.is_open) {
            self.closed.raise();
        }
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        if self.is_open {
            self.aborted.raise();
        }
    }
}

/// Passes on its input. An execution's input of no tensors fails the first task.
fn relay() -> Actor<'static, ()> {
    Actor::new(()).tasks(|(), task| match task.inputs().next() {
        None if task.argument().is_empty() => Err("nothing to send".into()),
        input => Ok(input.unwrap_or(task.argument()).clone()),
    })
}

/// Each tensor's number, and whether it is on the GPU.
fn seen(value: &Value) -> Vec<(i64, bool)> {
    value
        .iter()
        .map(|tensor| {
            (
                tensor.to_host().unwrap().item().unwrap(),
                tensor.gpu().is_some(),
            )
        })
        .collect()
}

fn with(device: &StandIn) -> opweave_exec::JobBuilder {
    Job::builder().emulate_nccl(false).device(device.clone())
}

#[test]
fn tensors_stay_where_they_are_and_errors_travel_in_the_header() {
    let (plan, device) = (
        plan(
            graph("a@A b@B<a c@C")
                .transport(Transport::Nccl)
                .output("b"),
        ),
        StandIn::default(),
    );
    on_ranks(with(&device), 3, |job| {
        let mut run = job.run(&plan).timeout(AGES).in_step(relay()).unwrap();
        for value in [
            Value::from([on_gpu(1), number(2), on_gpu(3)]),
            Value::new(),
            number(4).into(),
            on_gpu(5).into(),
        ] {
            match run.step(value.clone()) {
                Ok(outputs) => assert!(
                    !value.is_empty() && outputs.iter().all(|output| seen(output) == seen(&value))
                ),
                Err(error) => assert!(value.is_empty() && error.kind() == ErrorKind::Task),
            }
        }
    });
    assert_eq!((device.closed.get(), device.aborted.get()), (2, 0));
}

#[test]
fn a_collective_is_entered_by_all_members_or_by_none() {
    let mut graph = graph("a@A b@B");
    let plan = plan(
        graph
            .transport(Transport::Nccl)
            .collective(Collective::new(CollectiveKind::AllReduce, ["a", "b"]))
            .output("a")
            .output("b"),
    );
    on_ranks(with(&StandIn::default()), 2, |job| {
        let mut run = job.run(&plan).timeout(AGES).in_step(relay()).unwrap();
        let mut step = |values: [Value; 2]| run.step(values[job.rank()].clone());
        assert_says(
            &step([on_gpu(1).into(), Value::new()]).unwrap_err(),
            &["nothing to send"],
        );
        assert_says(
            &step([on_gpu(1).into(), number(1).into()]).unwrap_err(),
            &["`a` gave int64[] on a GPU, but `b` gave int64[]"],
        );
        let sums = step([
            [number(1), on_gpu(10)].into(),
            [number(2), on_gpu(20)].into(),
        ])
        .unwrap();
        assert_eq!(seen(&sums[0]), [(3, false), (30, true)]);
    });
}

#[test]
fn a_device_error_aborts_every_rank_with_its_cause() {
    let (plan, device) = (
        plan(graph("a@A b@B<a c@C<b").transport(Transport::Nccl)),
        StandIn::default(),
    );
    let started = Counter::default();
    on_ranks(with(&device), 3, |job| {
        let mut run = job.run(&plan).in_step(relay()).unwrap();
        started.raise();
        started.wait_for(3);
        let error = run.step(on_gpu(13)).unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::Lost, Some(0)));
        assert_eq!(
            error.to_string(),
            "NCCL failed on rank 0: the GPU fell off the bus"
        );
    });
    assert_eq!((device.closed.get(), device.aborted.get()), (0, 3));
}

#[test]
fn a_run_is_refused_while_another_is_under_way() {
    let plan = plan(graph("a@A b@B<a").transport(Transport::Nccl).output("b"));
    let refused = Counter::default();
    on_ranks(with(&StandIn::default()), 2, |job| {
        let [mut first, mut second] = [(); 2].map(|()| job.run(&plan).in_step(relay()).unwrap());
        let outputs = if job.rank() == 0 {
            refused.wait_for(1);
            first.step(on_gpu(1))
        } else {
            first.set_timeout(Duration::from_millis(1));
            assert_eq!(first.step(()).unwrap_err().kind(), ErrorKind::Timeout);
            // It would take the first run's tensor for its own.
            let error = second.step(()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Usage);
            assert_says(&error, &["another plan that uses NCCL is under way"]);
            refused.raise();
            first.set_timeout(None);
            first.resume()
        };
        let both = [outputs.unwrap(), second.step(on_gpu(2)).unwrap()];
        let got = Vec::from_iter(both.iter().flat_map(|all| all.iter()).flat_map(seen));
        assert_eq!(got, &[(1, true), (2, true)][..2 * job.rank()]);
    });
}

#[test]
fn a_task_may_step_another_run() {
    let plan = plan(graph("a@A b@B<a").transport(Transport::Nccl).output("b"));
    on_ranks(with(&StandIn::default()), 2, |job| {
        let mut inner = job.run(&plan).in_step(relay()).unwrap();
        let both = crate::common::plan(graph("a@A b@B c@B<a").transport(Transport::Nccl));
        let actor = Actor::new(Vec::new()).tasks(|got, task| {
            if task.name() != "c" {
                got.extend(inner.step(on_gpu(3))?.iter().flat_map(seen));
            }
            got.extend(task.inputs().flat_map(seen));
            Ok(on_gpu(4))
        });
        let mut outer = job.run(&both).in_step(actor).unwrap();
        outer.step(()).unwrap();
        assert_eq!(outer.state(), &[(3, true), (4, true)][..2 * job.rank()]);
    });
}

#[test]
fn a_host_edge_brings_a_tensor_down_from_the_gpu() {
    let plan = plan(graph("a@A b@B<a").output("b"));
    on_each_transport(2, |job, ()| {
        let outputs = job
            .run(&plan)
            .in_step(relay())
            .unwrap()
            .step(on_gpu(8))
            .unwrap();
        assert_eq!(
            outputs.iter().flat_map(seen).collect::<Vec<_>>(),
            &[(8, false)][..job.rank()]
        );
    });
}

#[test]
fn two_actors_of_one_process_cannot_share_nccl() {
    let plan = plan(graph("a@A b@B<a").transport(Transport::Nccl));
    let job = with(&StandIn::default()).alone().unwrap();
    assert_says(
        &job.run(&plan).drive(|_| relay()).unwrap_err(),
        &["`A`", "`B`", "share a process"],
    );
}
