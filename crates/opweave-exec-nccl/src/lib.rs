//! Carries tensors between GPUs over NCCL.
//!
//! [`Nccl`] is the transport for a plan's `nccl` edges and collectives, and a [`Gpu`] puts tensors
//! where it can send them. CUDA and NCCL are found when first needed, so this builds and starts
//! without either, and a missing one is an error.
//!
//! **This has not run on a GPU.** It is tested against a strict stand-in for both libraries, and
//! its bindings are checked against NCCL's own library and header.
//!
//! ```no_run
//! use opweave_exec::{Actor, Job, Tensor};
//! use opweave_exec_nccl::{Gpu, Nccl};
//! use opweave_graph::{Graph, Task, Transport};
//!
//! let graph = Graph::builder()
//!     .transport(Transport::Nccl)
//!     .task(Task::new("make", "A"))
//!     .task(Task::new("read", "B").input("make"))
//!     .output("read")
//!     .build()?;
//! let actor = Actor::new(Gpu::local()?)
//!     .task("make", |gpu, _| Ok(gpu.upload(&Tensor::from(vec![1.0f32; 1024]))?))
//!     .task("read", |_, task| Ok(task.input(0)?.tensor()?.to_host()?));
//!
//! // `opweave::exec::join` does this, with the host's transports as well.
//! let job = Job::builder().transport(opweave_exec_tcp::Tcp::default()).device(Nccl::new()).join()?;
//! job.run(&opweave_schedule::plan(&graph)?).in_step(actor)?.step(())?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod allocator;
mod communicator;
mod gpu;
mod groups;
mod nccl;
mod poll;
mod self_test;
mod transport;

pub use allocator::Allocator;
pub use gpu::Gpu;
pub use opweave_tensor::Error;
pub use transport::Nccl;
