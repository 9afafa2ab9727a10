//! The keeper: a process that supervises jobs, in a session of its own.
//!
//! Client and keeper talk in lines of JSON over the keeper's standard input and output. The keeper
//! inherits the client's environment and working directory. If its input closes before the client
//! has said [`Order::Detach`], the client was killed or has given up, and the keeper cancels the
//! job. Its standard error is a lone worker's input, since a child is given no fourth descriptor.
//! All else goes through the job's record.
//!
//! A keeper may instead attach to a cluster's job that has been detached. That one it never cancels.
//! Or it may launch and supervise many jobs in turn, of which it cancels those on this machine.

mod client;
mod serve;

use opweave_backend::Env;
use opweave_job::{JobId, JobSpec};
use opweave_store::Record;
use serde::{Deserialize, Serialize};

use crate::{Error, Notice};

/// From client to keeper. A later release's keeper must understand these.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Order {
    /// Before any other, if the client was given values for `secret_env`. In the keeper's
    /// environment, every local worker would inherit them.
    Secrets(Env),
    /// The folder goes as bytes, since a path need not be text.
    Launch {
        job: Box<JobSpec>,
        state_dir: Vec<u8>,
        #[serde(default)]
        like: Option<JobId>,
    },
    Detach,
    /// In the place of `Launch`.
    Attach {
        id: JobId,
        state_dir: Vec<u8>,
    },
    /// Likewise: take over the holder of this name, and launch its jobs.
    Hold {
        name: String,
        ids: Vec<JobId>,
        state_dir: Vec<u8>,
        is_detached: bool,
    },
}

/// From keeper to client, which passes over what it does not know.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Report {
    Notice(Notice),
    Launched(JobId),
    Failed(Error),
    /// The keeper has the holder.
    Holding,
    /// It has launched all that need not wait.
    Settled,
    /// The record has changed.
    Changed,
    /// The record, just before `Launched`, for a client that may not be able to read it.
    Created(Box<Record>),
    /// The record with an outcome that could not be written.
    Ended(Box<Record>),
    /// A line of the keeper's log.
    Log(String),
}
