//! A collective on the device, with the results that the host would give.
//!
//! NCCL sums integers in their own type before it divides, and its `min` and `max` drop a NaN. So
//! such tensors are only gathered on the device, and reduced on the host.

use opweave_graph::{CollectiveKind, ReduceOp};
use opweave_tensor::{BoxError, DType, Layout, Tensor, TensorMut};
use opweave_transport::device::{Communicator, DeviceCollective, Patience};

use super::reduce::reduce;
use crate::program::Membership;

impl Membership {
    /// Makes a tensor of each of `results` from this member's `own`.
    pub(in crate::engine) fn run_on(
        &self,
        device: &mut dyn Communicator,
        group: &[usize],
        own: &[Tensor],
        results: &[Layout],
        patience: Patience<'_>,
    ) -> Result<Vec<Tensor>, BoxError> {
        let call = DeviceCollective {
            kind: self.kind,
            op: self.op,
            group,
            root: self.root,
            results,
        };
        if !own.iter().any(|tensor| self.differs(tensor.dtype())) {
            return device.collective(&call, own, patience);
        }
        let mut computed = Vec::new();
        for (tensor, result) in own.chunks(1).zip(results.chunks(1)) {
            if self.differs(tensor[0].dtype()) {
                computed.push(self.by_host(device, call, &tensor[0], &result[0], patience)?);
            } else {
                let call = DeviceCollective {
                    results: result,
                    ..call
                };
                computed.extend(device.collective(&call, tensor, patience)?);
            }
        }
        Ok(computed)
    }

    fn differs(&self, dtype: DType) -> bool {
        use CollectiveKind::{AllReduce, ReduceScatter};
        use DType::{BF16, Complex64, Complex128, F16, F32, F64};
        let is_real = matches!(dtype, F16 | BF16 | F32 | F64);
        matches!(self.kind, AllReduce | ReduceScatter)
            && match self.op {
                ReduceOp::Min | ReduceOp::Max => is_real,
                ReduceOp::Avg => !is_real && !matches!(dtype, Complex64 | Complex128),
                _ => false,
            }
    }

    fn by_host(
        &self,
        device: &mut dyn Communicator,
        call: DeviceCollective<'_>,
        own: &Tensor,
        result: &Layout,
        patience: Patience<'_>,
    ) -> Result<Tensor, BoxError> {
        let (members, layout) = (self.members.len(), own.layout());
        let gather = DeviceCollective {
            kind: CollectiveKind::AllGather,
            results: &[Layout::new(own.dtype(), &[members, layout.elements()])?],
            ..call
        };
        let all = device.collective(&gather, std::slice::from_ref(own), patience)?;
        device.drain(patience.cancel)?;
        let all = all.first().ok_or("nothing was gathered")?.to_host()?;
        let (all, len) = (all.bytes()?, result.byte_len());
        let start = match self.kind {
            CollectiveKind::ReduceScatter => self.me * len,
            _ => 0,
        };
        let part = |member| all.get(member * layout.byte_len() + start..)?.get(..len);
        let parts: Option<Vec<_>> = (0..members).map(part).collect();
        let parts = parts.ok_or("too little was gathered")?;
        let mut reduced = TensorMut::zeros(result.dtype(), result.shape())?;
        reduce(result.dtype(), self.op, reduced.bytes_mut(), &parts)?;
        device.upload(&reduced.freeze())
    }
}
