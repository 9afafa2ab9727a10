//! Runs each of NCCL's operations in a communicator of one.

use std::time::Duration;

use opweave_tensor::{BoxError, Tensor};
use opweave_transport::device::{CollectiveKind, Patience, ReduceOp};

use crate::nccl::{Library, Session, Work};
use crate::poll;

/// NCCL's first start in a process loads its kernels, which can take many seconds.
const TIMEOUT: Duration = Duration::from_secs(120);

pub(crate) fn run(library: Library, session: &mut Session) -> Result<(), BoxError> {
    let cancel = poll::within(TIMEOUT);
    let comm = session.join(library.new_id()?, 0, 1, &cancel)?;
    let wait = Patience {
        cancel: &cancel,
        timeout: None,
    };
    let kinds = [
        CollectiveKind::AllReduce,
        CollectiveKind::AllGather,
        CollectiveKind::ReduceScatter,
        CollectiveKind::Broadcast,
    ];
    let (op, root) = (ReduceOp::Sum, 0);
    let mut rounds = vec![("transfer".to_owned(), Work::Swap { with: 0 })];
    rounds.extend(kinds.map(|kind| (kind.to_string(), Work::Collective { kind, op, root })));
    for (round, (name, work)) in rounds.into_iter().enumerate() {
        // Memory is reused, so each round has numbers of its own.
        let sent = Tensor::from(Vec::from_iter((0..4096).map(|n| (n + round) as f32)));
        let input = session.gpu().upload(&sent)?;
        let results = session.run(comm, work, &[input], &[sent.layout().clone()], wait)?;
        session.drain(&cancel)?;
        if results.first().map(Tensor::to_host).transpose()? != Some(sent) {
            return Err(
                format!("NCCL's {name} changed a tensor that it should only have copied").into(),
            );
        }
    }
    Ok(())
}
