//! Calling the communicator, and waiting for the GPU where the host must not run ahead of it.

use opweave_tensor::{BoxError, Error, ErrorKind, Layout, Result, Tensor};
use opweave_transport::device::{Communicator, Patience};

use super::Core;
use crate::program::Action;
use crate::rank::{Limits, Wait};

impl Core {
    /// Makes a call that is to give tensors of `layouts`. There is no way back from a failed one.
    pub(super) fn on_device(
        &self,
        limits: Limits,
        layouts: &[Layout],
        call: impl FnOnce(&mut dyn Communicator, Patience<'_>) -> Result<Vec<Tensor>, BoxError>,
    ) -> Result<Vec<Tensor>> {
        let wait = Wait::new(limits);
        let patience = Patience {
            cancel: &|| self.links.check(&wait),
            timeout: limits.timeout,
        };
        let outcome = match &self.turn {
            Some(turn) => turn.call(|device| call(device, patience)),
            None => Err("it has no communicator".into()),
        };
        let tensors = outcome.map_err(|cause| self.give_up(cause))?;
        if !tensors.iter().map(Tensor::layout).eq(layouts) {
            let cause = "the communicator returned other tensors than were asked for";
            return Err(self.give_up(cause.into()));
        }
        // A transfer also ends when another rank breaks it off.
        self.links.rank.meeting.check().map(|()| tensors)
    }

    pub(super) fn drain(&self, limits: Limits) -> Result<()> {
        let drained = self.on_device(limits, &[], |device, patience| {
            device.drain(patience.cancel).map(|()| Vec::new())
        });
        drained.map(drop)
    }

    /// Whether `action` reports to the caller, or brings tensors down from the GPU to send them.
    pub(super) fn hands_out_results(&self, action: &Action) -> bool {
        let slot = match action {
            Action::Report(..) => return true,
            Action::Write(transfer) => transfer.slot,
            Action::Offer(member) if member.group.is_none() => member.slot,
            _ => return false,
        };
        let mut tensors = self.slots[slot].value.iter();
        tensors.any(|tensor| tensor.device_buffer().is_some())
    }

    /// Makes the time of what `action` has queued its own, and not that of a later step.
    #[cold]
    pub(super) fn wait_for_kernels(&self, action: &Action, limits: Limits) -> Result<()> {
        match (action, &self.links.rank.options.device) {
            (Action::Compute(_), Some(transport)) => {
                transport.synchronize().map_err(|cause| self.give_up(cause))
            }
            _ if self.turn.is_some() => self.drain(limits),
            _ => Ok(()),
        }
    }

    #[cold]
    fn give_up(&self, cause: BoxError) -> Error {
        let (rank, me) = (&self.links.rank, self.links.rank.number());
        let is_kernel = cause.downcast_ref().map(Error::kind) == Some(ErrorKind::Task);
        let cause = Error::caused_by(ErrorKind::Lost, cause);
        if let Some(task) = self.last_task.filter(|_| is_kernel) {
            let task = self.links.config.describe_task(task);
            return rank.abort(cause.context(format_args!("a kernel failed in or before {task}")));
        }
        // NCCL often notices a dead peer before the meeting does, but cannot say which it is.
        let cause = cause.context(format_args!("NCCL failed on rank {me}"));
        rank.meeting.abort_after_grace(me, cause)
    }
}
