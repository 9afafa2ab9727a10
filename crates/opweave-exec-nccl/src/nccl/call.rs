//! What NCCL is asked to do with each tensor.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr;

use opweave_tensor::{DType, Error, Layout, Result};
use opweave_transport::device::{CollectiveKind, ReduceOp};

use super::api::{cudaStream_t, ncclComm_t, ncclDataType_t as Type, ncclRedOp_t as Op};
use super::library::Library;

/// What to do with the tensors of one value. Ranks are positions in the communicator.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Work {
    Send {
        to: usize,
    },
    Receive {
        from: usize,
    },
    /// Both in one group, which is the only way for a rank to send to itself.
    Swap {
        with: usize,
    },
    Collective {
        kind: CollectiveKind,
        op: ReduceOp,
        root: usize,
    },
}

/// Some memory on the GPU.
#[derive(Clone, Copy, Default)]
pub(super) struct Span {
    pub(super) address: u64,
    pub(super) len: usize,
}

/// One of NCCL's functions, with all its arguments but the communicator and the stream.
pub(super) struct Call {
    function: Function,
    from: Span,
    into: Span,
}

enum Function {
    Send(c_int),
    Receive(c_int),
    AllReduce(Reduction),
    ReduceScatter(Reduction),
    AllGather,
    Broadcast(c_int),
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Reduction {
    dtype: Type,
    /// The size of a `dtype`.
    size: usize,
    op: Op,
}

impl Work {
    /// The calls that make `outputs` of `inputs`, as member `me` of `members`. None of them
    /// reaches past its spans. Empty tensors need no call, on any member.
    pub(super) fn calls(
        self,
        (me, members): (usize, usize),
        inputs: &[Span],
        outputs: &[Span],
        layouts: &[Layout],
    ) -> Result<Vec<Call>> {
        let nothing = Span::default();
        let sends = |to: usize| {
            inputs.iter().map(move |&from| Call {
                function: Function::Send(to as c_int),
                from,
                into: nothing,
            })
        };
        let receives = |from: usize| {
            outputs.iter().map(move |&into| Call {
                function: Function::Receive(from as c_int),
                from: nothing,
                into,
            })
        };
        let mut calls: Vec<_> = match self {
            Self::Send { to } => sends(to).collect(),
            Self::Receive { from } => receives(from).collect(),
            Self::Swap { with } => sends(with).chain(receives(with)).collect(),
            Self::Collective { kind, op, root } => {
                // NCCL reads only the root's input, but wants an address from all.
                let inputs = if kind == CollectiveKind::Broadcast && me != root {
                    outputs
                } else {
                    inputs
                };
                let misfit = || {
                    Error::usage(format_args!(
                        "the tensors given to the {kind} do not fit its results"
                    ))
                };
                if inputs.len() != outputs.len() {
                    return Err(misfit());
                }
                let call = |((&from, &into), layout): ((&Span, &Span), &Layout)| {
                    let reduction = || Reduction::of(layout.dtype(), op);
                    let (function, fits) = match kind {
                        CollectiveKind::AllReduce => {
                            (Function::AllReduce(reduction()?), from.len == into.len)
                        }
                        CollectiveKind::ReduceScatter => (
                            Function::ReduceScatter(reduction()?),
                            Some(from.len) == into.len.checked_mul(members),
                        ),
                        CollectiveKind::AllGather => (
                            Function::AllGather,
                            from.len.checked_mul(members) == Some(into.len),
                        ),
                        CollectiveKind::Broadcast => {
                            (Function::Broadcast(root as c_int), from.len == into.len)
                        }
                        _ => return Err(Error::usage(format_args!("NCCL has no {kind}"))),
                    };
                    fits.then_some(Call {
                        function,
                        from,
                        into,
                    })
                    .ok_or_else(misfit)
                };
                inputs
                    .iter()
                    .zip(outputs)
                    .zip(layouts)
                    .map(call)
                    .collect::<Result<_>>()?
            }
        };
        calls.retain(|call| call.from.len != 0 || call.into.len != 0);
        Ok(calls)
    }
}

impl Call {
    /// Adds the call to the open group. What is only moved goes as bytes, so any type can.
    ///
    /// # Safety
    ///
    /// `comm` is alive and ready, and the call's spans stay allocated until `stream` has passed it.
    pub(super) unsafe fn make(
        &self,
        library: Library,
        comm: ncclComm_t,
        stream: cudaStream_t,
    ) -> Result<()> {
        let [from, into] = [self.from, self.into]
            .map(|span| ptr::without_provenance_mut::<c_void>(span.address as usize));
        let (api, byte, sent, received) =
            (library.api, Type::ncclUint8, self.from.len, self.into.len);
        // SAFETY: `Work::calls` has checked that these counts stay within the spans, and the
        // caller keeps those and the communicator alive.
        let (name, code) = unsafe {
            match self.function {
                Function::Send(to) => (
                    "ncclSend",
                    (api.ncclSend)(from, sent, byte, to, comm, stream),
                ),
                Function::Receive(peer) => (
                    "ncclRecv",
                    (api.ncclRecv)(into, received, byte, peer, comm, stream),
                ),
                Function::AllReduce(Reduction { dtype, size, op }) => (
                    "ncclAllReduce",
                    (api.ncclAllReduce)(from, into, received / size, dtype, op, comm, stream),
                ),
                Function::ReduceScatter(Reduction { dtype, size, op }) => (
                    "ncclReduceScatter",
                    (api.ncclReduceScatter)(from, into, received / size, dtype, op, comm, stream),
                ),
                Function::AllGather => (
                    "ncclAllGather",
                    (api.ncclAllGather)(from, into, sent, byte, comm, stream),
                ),
                Function::Broadcast(root) => (
                    "ncclBroadcast",
                    (api.ncclBroadcast)(from, into, received, byte, root, comm, stream),
                ),
            }
        };
        library.check(name, code)
    }
}

impl Reduction {
    /// NCCL has no booleans or complex numbers. They reduce as on the host. What NCCL would reduce
    /// otherwise than the host does, the executor only has it gather.
    fn of(dtype: DType, op: ReduceOp) -> Result<Self> {
        let refused = || Error::usage(format_args!("NCCL cannot take the `{op}` of {dtype}"));
        let (element, op) = match (dtype, op) {
            (DType::Bool, ReduceOp::Sum | ReduceOp::Max) => (DType::U8, ReduceOp::Max),
            (DType::Bool, ReduceOp::Prod | ReduceOp::Min) => (DType::U8, ReduceOp::Min),
            (DType::Complex64, ReduceOp::Sum | ReduceOp::Avg) => (DType::F32, op),
            (DType::Complex128, ReduceOp::Sum | ReduceOp::Avg) => (DType::F64, op),
            same => same,
        };
        let dtype = match element {
            DType::U8 => Type::ncclUint8,
            DType::U32 => Type::ncclUint32,
            DType::U64 => Type::ncclUint64,
            DType::I8 => Type::ncclInt8,
            DType::I32 => Type::ncclInt32,
            DType::I64 => Type::ncclInt64,
            DType::F16 => Type::ncclFloat16,
            DType::BF16 => Type::ncclBfloat16,
            DType::F32 => Type::ncclFloat32,
            DType::F64 => Type::ncclFloat64,
            _ => return Err(refused()),
        };
        let op = match op {
            ReduceOp::Sum => Op::ncclSum,
            ReduceOp::Prod => Op::ncclProd,
            ReduceOp::Min => Op::ncclMin,
            ReduceOp::Max => Op::ncclMax,
            ReduceOp::Avg => Op::ncclAvg,
            _ => return Err(refused()),
        };
        Ok(Self {
            dtype,
            size: element.size(),
            op,
        })
    }
}
