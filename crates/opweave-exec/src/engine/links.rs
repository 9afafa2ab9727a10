//! One party's lanes, over which a failure travels in place of a value.

use std::sync::Arc;
use std::time::Duration;

use opweave_graph::TaskId;

use super::program::Tag;
use crate::error::{Error, ErrorKind, Result};
use crate::internal::{Heap, MAX_TENSORS, past_pool_limit};
use crate::job::Job;
use crate::setup::Stage;
use crate::tensor::{Layout, Tensor, TensorMut, Value};
use crate::transport::{ALWAYS_FITS, Received, Receiver, Sender, THREAD};

/// In a stamp, above the execution's low 32 bits and below the tag.
const FAILED: u64 = 1 << 32;
const TAG_SHIFT: u32 = 33;
/// The most of a failure's message that travels.
const LONGEST_FAILURE: usize = 64 << 10;
/// The kinds of failure that travel.
const KINDS: [ErrorKind; 3] = [ErrorKind::Task, ErrorKind::Limit, ErrorKind::Closed];

/// One party's lanes. Dropping them closes them.
pub(crate) struct Links {
    pub(crate) job: Job,
    pub(crate) stage: Arc<Stage>,
    pub(super) me: usize,
    /// By the party at the other end.
    ends: Vec<End>,
    heap: Heap,
}

#[derive(Default)]
pub(crate) struct End {
    pub(crate) sender: Option<Box<dyn Sender>>,
    pub(crate) receiver: Option<Box<dyn Receiver>>,
    transport: Option<&'static str>,
}

/// What a wait brought.
pub(crate) enum Arrival {
    Value(Tag),
    Failure(Tag, Error),
    /// The other party has closed the run, as this error says.
    Closed(Error),
    Nothing,
}

impl Links {
    pub(crate) fn new(job: Job, stage: Arc<Stage>, me: usize) -> Self {
        let ends = stage.ranks.iter().map(|_| End::default()).collect();
        Self {
            job,
            stage,
            me,
            ends,
            heap: Heap::default(),
        }
    }

    pub(crate) fn end(&mut self, party: usize, transport: &'static str) -> &mut End {
        self.ends[party].transport = Some(transport);
        &mut self.ends[party]
    }

    /// Moves the reading ends to links of their own, for another thread.
    pub(crate) fn split_off_receivers(&mut self) -> Self {
        let mut other = Self::new(self.job.clone(), Arc::clone(&self.stage), self.me);
        for (ours, theirs) in self.ends.iter_mut().zip(&mut other.ends) {
            theirs.receiver = ours.receiver.take();
        }
        other
    }

    pub(crate) fn transport_to(&self, actor: &str) -> Option<&'static str> {
        self.ends[self.stage.plan.graph().find_actor(actor)?.index()].transport
    }

    /// Room for a tensor that will be sent to `readers`.
    #[inline]
    pub(crate) fn tensor(&mut self, layout: Layout, readers: &[usize]) -> Result<TensorMut> {
        TensorMut::lent_by(layout, |len| {
            let limit = self.stage.pool_limit;
            let is_pooled = |&reader: &usize| self.ends[reader].transport != Some(THREAD);
            if len > limit.max(ALWAYS_FITS) && readers.iter().any(is_pooled) {
                return Err(past_pool_limit(len, 0, limit));
            }
            let lent = readers
                .iter()
                .find_map(|&reader| self.ends[reader].sender.as_mut()?.lend(len));
            lent.map_or_else(|| self.heap.lend(len), Ok)
        })
    }

    /// Sends a value or a failure. If the value cannot go, the reason goes in its place and is
    /// returned. An error means that the job is over.
    #[inline]
    pub(crate) fn send(
        &mut self,
        to: usize,
        tag: Tag,
        execution: u64,
        content: Result<&[Tensor], &Error>,
    ) -> Result<Option<Error>> {
        let stamp = u64::from(tag.0) << TAG_SHIFT | u64::from(execution as u32);
        let tensors = match content {
            Ok(tensors) => tensors,
            Err(failure) => return self.send_failure(to, stamp, failure).map(|()| None),
        };
        let sent = if tensors.len() > MAX_TENSORS {
            Err(Error::new(
                ErrorKind::Limit,
                format_args!("a value holds at most {MAX_TENSORS} tensors"),
            ))
        } else if tensors
            .iter()
            .all(|tensor| tensor.device_buffer().is_none())
        {
            self.put(to, stamp, tensors)
        } else {
            tensors
                .iter()
                .map(Tensor::to_host)
                .collect::<Result<Value>>()
                .and_then(|value| self.put(to, stamp, &value))
        };
        match sent {
            Ok(()) => Ok(None),
            Err(cause) => self.send_excuse(to, stamp, &cause).map(Some),
        }
    }

    /// Waits about `patience` for a message of `execution`. An error means that the job is over.
    #[inline]
    pub(crate) fn receive(
        &mut self,
        from: usize,
        execution: u64,
        patience: Duration,
        value: &mut Value,
    ) -> Result<Arrival> {
        let received = match &mut self.ends[from].receiver {
            Some(receiver) => receiver.receive(patience, value),
            None => Ok(Received::Closed),
        };
        match received {
            Ok(Received::Message(stamp)) if stamp as u32 == execution as u32 => {
                let tag = Tag((stamp >> TAG_SHIFT) as u32);
                if stamp & FAILED == 0 {
                    return Ok(Arrival::Value(tag));
                }
                let failure = self.decode_failure(&std::mem::take(value));
                failure
                    .map(|failure| Arrival::Failure(tag, failure))
                    .ok_or_else(|| self.out_of_turn(from))
            }
            Ok(Received::Message(_)) => Err(self.out_of_turn(from)),
            Ok(Received::Nothing) => Ok(Arrival::Nothing),
            Ok(Received::Closed) => self.closed_by(from, execution).map(Arrival::Closed),
            Err(cause) => Err(self.broken(from, &cause)),
        }
    }

    /// Tells the other parties that this one is done. After an alarm it tells them nothing, so
    /// that they hear of the cause and not of its fallout.
    pub(crate) fn close(&mut self) {
        let orderly = self.job.check().is_ok();
        for end in &mut self.ends {
            end.receiver = None;
            if let Some(mut sender) = end.sender.take().filter(|_| orderly) {
                sender.close();
            }
        }
    }

    #[cold]
    pub(crate) fn out_of_turn(&self, from: usize) -> Error {
        self.broken(
            from,
            &Error::new(
                ErrorKind::Lost,
                "it carried a message that the plan does not have",
            ),
        )
    }

    #[inline]
    fn put(&mut self, to: usize, stamp: u64, tensors: &[Tensor]) -> Result<()> {
        self.ends[to]
            .sender
            .as_mut()
            .map_or(Ok(()), |sender| sender.send(stamp, tensors))
    }

    #[cold]
    fn send_excuse(&mut self, to: usize, stamp: u64, cause: &Error) -> Result<Error> {
        if !KINDS.contains(&cause.kind()) {
            return Err(self.broken(to, cause));
        }
        let (me, other) = (self.stage.describe(self.me), self.stage.describe(to));
        let task = Tag((stamp >> TAG_SHIFT) as u32)
            .task()
            .map(|task| self.stage.plan.graph().task(task).name());
        let what = task.map_or_else(|| "a value".to_owned(), |task| format!("`{task}`"));
        let failure = Error::new(
            cause.kind(),
            format_args!("{me} cannot send {what} to {other}: {cause}"),
        );
        let failure = failure.at_rank(self.stage.ranks[self.me]);
        self.send_failure(to, stamp, &failure)?;
        Ok(failure)
    }

    #[cold]
    fn send_failure(&mut self, to: usize, stamp: u64, failure: &Error) -> Result<()> {
        let kind = KINDS
            .iter()
            .position(|&kind| kind == failure.kind())
            .unwrap_or(0) as u8;
        let task = failure
            .task()
            .and_then(|name| self.stage.plan.graph().find_task(name))
            .map(TaskId::index);
        let [task, rank] = [task, failure.rank()].map(|number| {
            number
                .map_or(u32::MAX, |number| number as u32)
                .to_le_bytes()
        });
        let bytes = [&[kind][..], &task, &rank, failure.to_string().as_bytes()].concat();
        let mut put = |most: usize| {
            self.put(
                to,
                stamp | FAILED,
                &[bytes[..most.min(bytes.len())].to_vec().into()],
            )
        };
        let sent = put(LONGEST_FAILURE).or_else(|cause| {
            if cause.kind() == ErrorKind::Limit {
                put(ALWAYS_FITS)
            } else {
                Err(cause)
            }
        });
        sent.map_err(|cause| self.broken(to, &cause))
    }

    #[cold]
    fn decode_failure(&self, value: &Value) -> Option<Error> {
        let (&kind, rest) = value.first()?.bytes().ok()?.split_first()?;
        let (task, rest) = rest.split_first_chunk()?;
        let (rank, message) = rest.split_first_chunk()?;
        let [task, rank] = [task, rank].map(|number| u32::from_le_bytes(*number) as usize);
        let failure = Error::new(
            *KINDS.get(usize::from(kind))?,
            String::from_utf8_lossy(message),
        );
        Some(match () {
            () if task < self.stage.plan.graph().task_count() => {
                self.stage.blame(TaskId::from_index(task), failure)
            }
            () if rank < self.job.world_size() => failure.at_rank(rank),
            () => failure,
        })
    }

    #[cold]
    fn closed_by(&self, party: usize, execution: u64) -> Result<Error> {
        self.job.check()?;
        let (me, other) = (self.stage.describe(self.me), self.stage.describe(party));
        let message = format_args!(
            "{other} has closed the run, but {me} waits for it in execution {execution}"
        );
        Ok(Error::new(ErrorKind::Closed, message).at_rank(self.stage.ranks[party]))
    }

    #[cold]
    fn broken(&self, party: usize, cause: &Error) -> Error {
        let (me, other) = (self.stage.describe(self.me), self.stage.describe(party));
        let message = format_args!("the lane between {me} and {other} broke: {cause}");
        self.job
            .meeting()
            .suspect(self.stage.ranks[party], message)
            .into()
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        if self.job.is_forked() {
            std::mem::forget(std::mem::take(&mut self.ends));
        }
        self.close();
    }
}
