//! For a transport of GPU memory, which carries a plan's `nccl` edges.
//!
//! The executor does all that can be done on the host. Ahead of each transfer or collective, those
//! who take part exchange a header there: the layouts, or the error that takes the value's place.
//! So a [`Communicator`] is called
//!
//! - only once all who take part have come, and are about to make the matching call;
//! - only with tensors on a GPU, at least one, whose layouts agree. Tensors on the host travel
//!   with the header. A tensor may be empty;
//! - from one thread at a time, though not always the same one, and in an order that all ranks
//!   share, also from one run to the next.
//!
//! Any error from it ends the job: the executor tells the other ranks, whose [`Cancel`] then fails.

use std::time::Duration;

pub use opweave_graph::{CollectiveKind, ReduceOp};
use opweave_tensor::{BoxError, Layout, Tensor};

use crate::peers::{Cancel, Peers};

/// A way to carry tensors between GPUs.
pub trait DeviceTransport: Send + Sync {
    /// Fails if this rank has no GPU or library to use. It is asked before any rank connects, so
    /// its error is told to all and leaves the job usable.
    fn check(&self) -> Result<(), BoxError> {
        Ok(())
    }

    /// The communicator for all of one rank's runs. It needs no GPU until it is connected.
    fn open(&self) -> Box<dyn Communicator>;

    /// Whether the process has begun to use a GPU, through this transport or not.
    fn is_in_use(&self) -> bool {
        false
    }

    /// Waits for all kernels that have been queued, so that a recorded time is that of the work.
    fn synchronize(&self) -> Result<(), BoxError> {
        Ok(())
    }
}

/// Who will talk to whom in a run. The lists are the same, and in the same order, on every rank.
#[derive(Debug, Default)]
pub struct Topology {
    /// The ranks that use the transport, in ascending order. Each has one actor that does.
    pub ranks: Vec<usize>,
    /// Each sender and receiver between which something will be sent. Going through them in this
    /// order, as a warm-up must, cannot deadlock.
    pub pairs: Vec<(usize, usize)>,
    /// The members of each distinct collective, in the order in which their parts are laid out.
    pub groups: Vec<Vec<usize>>,
}

/// One rank's connections, for the whole job.
///
/// A transfer may still be under way when its call returns. Whatever reads its results waits for
/// them, but they are garbage if the job ends first. So the communicator must not break a transfer
/// off until the other ranks know that the job is over.
///
/// An error of the kind `Task` is a fault in one of the user's kernels. Dropping the communicator
/// without [`close`](Self::close) aborts it.
pub trait Communicator: Send {
    /// Makes and warms up those connections of `topology` that earlier runs have not. Every rank of
    /// the job calls this at the same time, also one that is not among [`Topology::ranks`].
    fn connect(&mut self, topology: &Topology, peers: &dyn Peers) -> Result<(), BoxError>;

    /// Sends `tensors` to rank `to`.
    fn send(&mut self, to: usize, tensors: &[Tensor], wait: Patience<'_>) -> Result<(), BoxError>;

    /// Receives one new tensor for each of `layouts` from rank `from`.
    fn receive(
        &mut self,
        from: usize,
        layouts: &[Layout],
        wait: Patience<'_>,
    ) -> Result<Vec<Tensor>, BoxError>;

    /// Runs `collective` on each of `tensors`, and returns one tensor for each of its `results`.
    /// In a broadcast, only the root has `tensors`.
    fn collective(
        &mut self,
        collective: &DeviceCollective<'_>,
        tensors: &[Tensor],
        wait: Patience<'_>,
    ) -> Result<Vec<Tensor>, BoxError>;

    /// Waits until no transfer is under way.
    fn drain(&mut self, cancel: Cancel<'_>) -> Result<(), BoxError>;

    /// Copies a tensor from the host to this rank's GPU.
    fn upload(&mut self, tensor: &Tensor) -> Result<Tensor, BoxError>;

    /// Gives back the memory that was kept for a run which has now closed.
    fn trim(&mut self) {}

    /// Ends a job that went well. Other ranks may do so much later, or have done so already.
    fn close(&mut self);
}

/// What ends a transfer that does not finish.
#[derive(Clone, Copy)]
#[allow(missing_debug_implementations)]
pub struct Patience<'a> {
    /// Polled for as long as the call waits.
    pub cancel: Cancel<'a>,
    /// How long the transfer may go on after the call has returned.
    pub timeout: Option<Duration>,
}

/// One call of a collective.
#[derive(Clone, Copy, Debug)]
pub struct DeviceCollective<'a> {
    /// Which collective it is.
    pub kind: CollectiveKind,
    /// How it reduces, if it does.
    pub op: ReduceOp,
    /// Its members: one of [`Topology::groups`].
    pub group: &'a [usize],
    /// The root of a broadcast, as a position in the group.
    pub root: usize,
    /// What this rank gets.
    pub results: &'a [Layout],
}
