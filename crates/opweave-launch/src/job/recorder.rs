//! Writing the record of a job whose lease this process has.

use std::sync::Arc;

use opweave_store::{Lease, Record};
use tokio::sync::Semaphore;

use super::Job;
use crate::code::on_a_thread;
use crate::{Error, Result};

pub(super) struct Recorder {
    /// A write on another thread shares it, so that none lands after a successor's.
    lease: Arc<Lease>,
    saved: Record,
    /// Whether the last write failed.
    pub(super) is_behind: bool,
    /// The threads that wait for the disk, unless the caller's is to.
    pub(super) writers: Option<Arc<Semaphore>>,
}

impl Recorder {
    pub(super) fn new(lease: Lease, saved: Record) -> Self {
        Self {
            lease: Arc::new(lease),
            saved,
            is_behind: false,
            writers: None,
        }
    }

    /// Shows the record to handles, and to other processes. A full disk does not end supervision.
    pub(super) async fn save(&mut self, job: &Job, record: &Record, sync: bool) {
        if *record == self.saved {
            return;
        }
        let status = &record.status;
        tracing::debug!(
            "{}: attempt {} is {}",
            status.id,
            status.attempt,
            status.state
        );
        let written = self.write(record.clone(), sync).await;
        job.publish(record);
        let was_behind = std::mem::replace(&mut self.is_behind, written.is_err());
        match written {
            Ok(record) => self.saved = record,
            Err(_) if was_behind => {}
            Err(error) => job.context.warn(error),
        }
    }

    async fn write(&self, record: Record, sync: bool) -> Result<Record> {
        let lease = Arc::clone(&self.lease);
        let write = move || {
            match sync {
                true => lease.write(&record)?,
                false => lease.write_unsynced(&record)?,
            }
            Ok(record)
        };
        match self.writers.as_ref().filter(|_| sync) {
            Some(writers) => {
                let _turn = writers.acquire().await;
                on_a_thread(write).await
            }
            None => write(),
        }
    }

    /// Writes the record of a job that is still being created, and gives up the lease.
    pub(super) fn put_off(self, record: &Record) -> Result<()> {
        if *record != self.saved {
            self.lease.write_unsynced(record)?;
        }
        Ok(())
    }

    pub(super) fn into_lease(self) -> Result<Lease> {
        Arc::into_inner(self.lease).ok_or_else(|| Error::other("the record is being written"))
    }
}
