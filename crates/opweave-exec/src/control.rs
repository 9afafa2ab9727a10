//! What ranks tell each other about their runs, outside the lanes.

use std::collections::BTreeMap;
use std::time::Duration;

use opweave_meet::{Meeting, wire};
use opweave_tensor::Result;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::program::Tag;

/// The first three are gathered from all ranks. The rest are requests, which a background thread
/// handles, and their responses.
#[derive(Serialize, Deserialize)]
pub(crate) enum Message {
    Proposal(Proposal),
    /// Whether a rank can run the plan that all have agreed on.
    Ready(Result<()>),
    /// A device transport's set-up data, or recorded times.
    Data(ByteBuf),
    /// What a rank's actors are doing, as far as it bears on this run.
    GetReport(u64),
    Report(String),
    GetTime,
    Time(i64),
    /// What keeps a rank from sending this.
    GetBlocker(Awaited),
    Blocker(Blocked),
    /// This run's caller has gone, and work in flight is to be dropped.
    Stop(u64),
    GetDoing,
    /// What a rank is busy with, unless it waits for another.
    Doing(Option<String>),
}

/// One rank's view of a run that is to start.
#[derive(Serialize, Deserialize)]
pub(crate) struct Proposal {
    pub(crate) role: Role,
    pub(crate) plan: String,
    pub(crate) places: BTreeMap<String, usize>,
    pub(crate) in_flight: usize,
    pub(crate) record: bool,
    pub(crate) emulate: bool,
    pub(crate) pool_limit: usize,
    pub(crate) transports: Vec<String>,
    /// The same for ranks under one running kernel.
    pub(crate) host: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Role {
    InStep,
    Drive,
    Serve,
}

/// One wait of one of `rank`'s threads.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Blocked {
    pub(crate) rank: usize,
    pub(crate) awaited: Awaited,
}

/// What a thread waits for from rank `from`.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Awaited {
    pub(crate) from: usize,
    pub(crate) run: u64,
    pub(crate) what: What,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum What {
    /// A part of the run's gather with this number, from 0.
    Gather(u64),
    /// A message on the lane to party `to`, in a run in step.
    Message { execution: u64, to: usize, tag: Tag },
}

impl Message {
    /// Sends this request to each of `ranks`, and returns the responses that come within `timeout`.
    pub(crate) fn ask(
        &self,
        meeting: &Meeting,
        ranks: &[usize],
        timeout: Duration,
    ) -> Vec<Option<Self>> {
        let responses = meeting.ask(ranks, &wire::encode(self), timeout);
        let decode = |bytes: Option<Vec<u8>>| wire::decode(&bytes?);
        responses.into_iter().map(decode).collect()
    }
}
