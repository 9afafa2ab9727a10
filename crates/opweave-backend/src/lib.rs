//! What a backend implements: a [`Launcher`] that starts one attempt of a job, and the [`Run`] that
//! it returns.
//!
//! Everything else is done for it, the same way on every backend: checking the job, choosing the
//! queue, the id, secrets, records, stopping the gang, both time limits, retries, failover, putting
//! up with failed calls, and writing the outcome once.
//!
//! One attempt goes through these calls:
//!
//! ```text
//! accepts → queues → place → render                       a dry run ends here
//!                          ↘ launch → poll … (terminate) … poll → finish → remove
//! ```
//!
//! A later process joins in through [`Launcher::attach`].

mod activity;
mod attach;
mod attempt;
mod batcher;
pub mod calls;
mod code;
mod detached;
mod env;
mod error;
mod feed;
mod follow;
mod launch;
mod launcher;
mod locator;
mod logs;
mod mute;
mod notice;
mod progress;
mod queues;
mod relaunch;
mod restarts;
mod secrets;
pub mod shell;
pub mod support;
mod tagged;
mod verdict;

/// Put this on each `impl` of [`Launcher`] and [`Run`].
pub use async_trait::async_trait;
#[doc(hidden)]
pub use opweave_code::size;

pub use self::activity::{Activity, PROGRESS_FILE_VAR};
pub use self::attach::Attach;
pub use self::attempt::Attempt;
pub use self::batcher::Batcher;
pub use self::code::{CODE_VAR, CONTAINER_CODE, Code, workdir_in};
pub use self::detached::Detached;
pub use self::env::{
    Env, GANG_VARS, MASTER_PORT, OPWEAVE_PORT, RESULT_FILE_VAR, TOKEN_VAR, keep_out_of_gang,
    meeting_env,
};
pub use self::error::{Error, ErrorKind, Result};
pub use self::feed::Feed;
pub use self::follow::{LogSink, LogSource, Logs, follow, idle_pause};
pub use self::launch::{Client, Launch, Notifier};
pub use self::launcher::{Launcher, Run, UserSignal};
pub use self::locator::Locator;
pub use self::logs::{LogChunk, LogQuery, LogStream, Stream};
pub use self::notice::Notice;
pub use self::progress::{Exit, Failure, Outcome, Progress};
pub use self::queues::{Listing, Placement, QueueQuery, need};
pub use self::relaunch::Relaunch;
pub use self::restarts::Restarts;
pub use self::secrets::Secrets;
pub use self::verdict::{Facts, Fault, ReplicaState};
