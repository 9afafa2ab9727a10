//! Between the executor and the transport for GPU memory, which carries a plan's `nccl` edges.
//! It is not public API: it may change in any release.
//!
//! The executor does all that can be done on the host. Ahead of each transfer or collective, those
//! who take part exchange a header there: the layouts, or the error that takes the value's place.
//! So a [`Communicator`] is called
//!
//! - only once all who take part have come, and are about to make the matching call;
//! - only with tensors on a GPU, at least one, whose layouts agree. Tensors on the host travel
//!   with the header. A tensor may be empty;
//! - from one thread at a time, though not always the same one.
//!
//! Any error from it ends the job: the executor calls [`Communicator::abort`] and tells the other
//! ranks, whose [`Cancel`] then fails.

use std::any::Any;
use std::fmt;

use opweave_graph::{CollectiveKind, ReduceOp};

use crate::error::{BoxError, Result};
use crate::post::Post;
use crate::tensor::{Layout, Tensor};
pub use crate::watch::Cancel;

/// Memory on a GPU that holds one tensor, for as long as this value lives.
///
/// Its contents are complete when the tensor is made, unless the type is one that the
/// [`Communicator`] knows, by downcasting, how to wait for.
pub trait DeviceBuffer: Any + Send + Sync {
    /// The GPU's number among those that this process sees.
    fn device(&self) -> usize;

    /// The device address of the first byte.
    fn address(&self) -> u64;

    /// The size in bytes.
    fn byte_len(&self) -> usize;

    /// Copies all bytes to `host`, which is as long, and waits until they are there.
    fn copy_to_host(&self, host: &mut [u8]) -> Result<(), BoxError>;
}

/// A way to carry tensors between GPUs.
pub trait DeviceTransport: Send + Sync {
    /// Fails if this rank has no GPU or library to use. It is asked before any rank calls `open`,
    /// so its error is told to all and leaves the job usable.
    fn check(&self) -> Result<(), BoxError> {
        Ok(())
    }

    /// Sets up this rank's communicator for one run, and warms up every connection in `setup`.
    /// Every rank of the job calls this at the same time, if the plan uses NCCL at all. One that
    /// is not among [`DeviceSetup::ranks`] just takes part in the exchanges, and returns `None`.
    fn open(&self, setup: &DeviceSetup<'_>) -> Result<Option<Box<dyn Communicator>>, BoxError>;
}

/// Who will talk to whom in a run. The lists are the same, and in the same order, on every rank.
pub struct DeviceSetup<'a> {
    pub(crate) post: &'a Post<'a>,
    pub(crate) ranks: Vec<usize>,
    pub(crate) pairs: Vec<(usize, usize)>,
    pub(crate) groups: &'a [Vec<usize>],
}

impl DeviceSetup<'_> {
    /// This rank. All ranks here are the job's.
    pub fn rank(&self) -> usize {
        self.post.meeting().rank()
    }

    /// The ranks that use the transport, in ascending order. Each has one actor that does.
    pub fn ranks(&self) -> &[usize] {
        &self.ranks
    }

    /// Each sender and receiver between which something will be sent. Going through them in this
    /// order, as a warm-up must, cannot deadlock.
    pub fn pairs(&self) -> &[(usize, usize)] {
        &self.pairs
    }

    /// The members of each distinct collective, in the order in which their parts are laid out.
    pub fn groups(&self) -> &[Vec<usize>] {
        self.groups
    }

    /// Gives `mine` to all ranks of the job, and returns each one's, such as NCCL's unique ids.
    /// Every rank must make the same number of calls.
    pub fn exchange(&self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.post.gather(mine)
    }

    /// What to poll while waiting.
    pub fn cancel(&self) -> Cancel<'_> {
        self.post.cancel()
    }
}

/// One rank's connections for one run. Each call blocks until its work on the GPU is complete,
/// polling `cancel` and returning its error.
pub trait Communicator: Send {
    /// Sends `tensors` to rank `to`.
    fn send(&mut self, to: usize, tensors: &[Tensor], cancel: &Cancel<'_>) -> Result<(), BoxError>;

    /// Receives one new tensor for each of `layouts` from rank `from`.
    fn receive(
        &mut self,
        from: usize,
        layouts: &[Layout],
        cancel: &Cancel<'_>,
    ) -> Result<Vec<Tensor>, BoxError>;

    /// Runs `collective` on each of `tensors`, and returns one tensor for each of its `results`.
    /// In a broadcast, only the root has `tensors`.
    fn collective(
        &mut self,
        collective: &DeviceCollective<'_>,
        tensors: &[Tensor],
        cancel: &Cancel<'_>,
    ) -> Result<Vec<Tensor>, BoxError>;

    /// Ends a run that went well. Other ranks may do so much later, or have done so already.
    fn close(self: Box<Self>, cancel: &Cancel<'_>) -> Result<(), BoxError>;

    /// Ends a run at once, without waiting for any other rank.
    fn abort(self: Box<Self>);
}

/// One call of a collective.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DeviceCollective<'a> {
    /// Which collective it is.
    pub kind: CollectiveKind,
    /// How it reduces, if it does.
    pub op: ReduceOp,
    /// Its members, as an index into [`DeviceSetup::groups`].
    pub group: usize,
    /// The root of a broadcast, as a position in the group.
    pub root: usize,
    /// What this rank gets.
    pub results: &'a [Layout],
}

impl fmt::Debug for DeviceSetup<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceSetup")
            .field("pairs", &self.pairs)
            .field("groups", &self.groups)
            .finish_non_exhaustive()
    }
}
