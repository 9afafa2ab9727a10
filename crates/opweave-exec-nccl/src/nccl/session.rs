//! Gives NCCL its work, all on one stream, and runs ahead of it by a bounded number of calls.
//!
//! # Why running ahead cannot deadlock
//!
//! The checker has found one global order in which all of a plan's operations finish, even if each
//! blocks its actor. Each rank queues its own in that order, on one stream, and [`Session::run`]
//! returns only once NCCL has launched the kernel. On the GPU, an operation waits only for its peers
//! and for earlier work of its own rank. So the earliest unfinished operation can always run.
//!
//! The host may still wait: for room in the queue, or unseen in `cudaFree`, `.item()` or the lazy
//! loading of a kernel. Each such wait is only for operations that are already launched. At worst
//! that gives the blocking run, which is the one that was checked, and which a bound of 0 gives too.
//!
//! The executor drains the queue at the end of each execution, and lets one run execute at a time.
//! So the order goes on from one run to the next. A second stream would need a new argument.

#![allow(unsafe_code)]

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use opweave_tensor::{BoxError, Layout, Result, Tensor};
use opweave_transport::device::Patience;
use opweave_transport::{Cancel, Meeting};

use super::call::{Span, Work};
use super::library::{Id, Library};
use super::queue::Queue;
use super::watchdog::Watchdog;
use crate::allocator::Allocator;
use crate::gpu::{Buffer, Current, Gpu};
use crate::poll;

/// What a session is made with.
pub(crate) struct Setup {
    pub(crate) library: Library,
    pub(crate) gpu: Gpu,
    /// How many calls may be unfinished when one returns.
    pub(crate) run_ahead: usize,
    pub(crate) allocator: Option<Arc<dyn Allocator>>,
    pub(crate) close_timeout: Duration,
}

/// One rank's communicators. After an error, nothing is left to do but to drop it.
pub(crate) struct Session {
    setup: Setup,
    queue: Arc<Queue>,
    watchdog: Watchdog,
    /// For each communicator, this rank's position and the number of members.
    places: Vec<(usize, usize)>,
    /// The collectives that have run: the communicator, the work, and the bits in its size.
    known: HashSet<(usize, Work, Option<u32>)>,
}

impl Session {
    /// It is aborted once the job of `meeting` is over.
    pub(crate) fn new(setup: Setup, meeting: Option<Arc<Meeting>>) -> Result<Self> {
        let queue = Arc::new(Queue::new(setup.library, &setup.gpu.enter()?)?);
        Ok(Self {
            watchdog: Watchdog::start(&queue, setup.gpu, meeting, setup.close_timeout)?,
            setup,
            queue,
            places: Vec::new(),
            known: HashSet::new(),
        })
    }

    /// Becomes member `me` of `members` in a communicator, and returns its number in this session.
    pub(crate) fn join(
        &mut self,
        id: Id,
        me: usize,
        members: usize,
        cancel: Cancel<'_>,
    ) -> Result<usize, BoxError> {
        let (current, comms) = (self.gpu().enter()?, &self.queue.comms);
        let comm = comms.join(id, me, members, &current)?;
        self.places.push((me, members));
        poll::until(cancel, || comms.is_ready(comm, "setting up NCCL"))?;
        Ok(comm)
    }

    /// Queues `work` on `inputs`, and returns a new tensor for each of `results`.
    pub(crate) fn run(
        &mut self,
        comm: usize,
        work: Work,
        inputs: &[Tensor],
        results: &[Layout],
        Patience { cancel, timeout }: Patience<'_>,
    ) -> Result<Vec<Tensor>, BoxError> {
        let (gpu, stream) = (self.gpu(), self.queue.stream.get());
        let current = gpu.enter()?;
        let take = |layout| {
            self.take(layout, &current).or_else(|_| {
                // Earlier work may hold the memory that is missing.
                self.queue.shorten(0, &current, cancel)?;
                self.take(layout, &current)
            })
        };
        let outputs: Vec<_> = results.iter().map(take).collect::<Result<_, _>>()?;
        // NCCL picks a collective's algorithm by its size, and connects for each on first use.
        let size: usize = results.iter().map(Layout::byte_len).sum();
        if matches!(work, Work::Collective { .. })
            && self.known.insert((comm, work, size.checked_ilog2()))
        {
            self.make_room()?;
        }

        let Self { queue, .. } = &*self;
        queue.push(comm, [inputs, &outputs].concat());
        // An output waits too: its allocator may have given it out behind the last user's kernels.
        let span = |tensor: &Tensor| {
            let address = gpu.read_on(tensor, stream, &current)?;
            let len = tensor.layout().byte_len();
            Ok(Span { address, len })
        };
        let from = inputs.iter().map(span).collect::<Result<Vec<_>>>()?;
        let into = outputs.iter().map(span).collect::<Result<Vec<_>>>()?;
        let calls = work.calls(self.places[comm], &from, &into, results)?;
        // SAFETY: each earlier call has waited until the communicator was ready, or has failed and
        // so was the last. The queue keeps the memory until the stream has passed this point.
        unsafe { queue.comms.launch(comm, &calls, stream) }?;
        poll::until(cancel, || queue.comms.is_ready(comm, "starting a transfer"))?;

        let end = Arc::new(stream.record(&current)?);
        let buffers = outputs.iter().filter_map(Buffer::of);
        buffers.for_each(|buffer| buffer.complete_at(&end));
        queue.change_newest(|entry| entry.end = Some(end));
        queue.shorten(self.setup.run_ahead, &current, cancel)?;
        queue.change_newest(|entry| entry.limit = timeout.map(|limit| (Instant::now(), limit)));
        Ok(outputs)
    }

    /// Waits until all work has ended.
    pub(crate) fn drain(&self, cancel: Cancel<'_>) -> Result<(), BoxError> {
        if self.queue.is_empty() {
            return Ok(());
        }
        self.queue.shorten(0, &self.gpu().enter()?, cancel)
    }

    /// Frees cached memory, since NCCL takes what it needs for a new connection from the driver.
    pub(crate) fn make_room(&self) -> Result<(), BoxError> {
        let (gpu, allocator) = (self.gpu(), self.setup.allocator.as_ref());
        allocator.map_or(Ok(()), |allocator| allocator.trim(gpu))?;
        Ok(gpu.trim(&gpu.enter()?)?)
    }

    pub(crate) fn gpu(&self) -> Gpu {
        self.setup.gpu
    }

    /// Begins an orderly end, in the background.
    pub(crate) fn close(&mut self) {
        self.watchdog.close();
    }

    /// Unset memory for a result.
    fn take(&self, layout: &Layout, current: &Current) -> Result<Tensor, BoxError> {
        let (gpu, allocator) = (self.gpu(), self.setup.allocator.as_ref());
        let allocator = allocator.filter(|_| layout.byte_len() != 0);
        let Some(tensor) = allocator.map_or(Ok(None), |theirs| theirs.take(gpu, layout))? else {
            let buffer = Buffer::unset(gpu, layout, self.queue.stream.get(), current)?;
            return Ok(buffer.into_tensor(layout)?);
        };
        let is_new = tensor.device_buffer().map(Arc::strong_count) == Some(1);
        if !is_new || Buffer::of(&tensor).is_none() || tensor.layout() != layout {
            return Err(format!("the allocator did not adopt new memory for {layout}").into());
        }
        Ok(tensor)
    }
}
