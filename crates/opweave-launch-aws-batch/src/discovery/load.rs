//! What one queue runs and what waits in it, from the best call that is allowed and there.
//!
//! Usage comes from `GetJobQueueSnapshot`, else from `ListJobs` and `DescribeJobs`, else from
//! `desiredvCpus`, which also counts idle hosts. The backlog comes from `ListJobs`, else from the
//! snapshot's first 100 jobs. Each fallback gives a warning.

use aws_sdk_batch::operation::get_job_queue_snapshot::GetJobQueueSnapshotOutput as Snapshot;
use aws_sdk_batch::types::{JobQueueDetail, JobStatus};

use super::jobs::{Jobs, is_vcpu};
use crate::api::{Answer, Api, name_in};
use crate::facts::is_stuck;
use crate::fault::{Cause, Fault};

/// A job that was submitted a moment ago is ahead of the next one too.
const WAITING: [JobStatus; 2] = [JobStatus::Submitted, JobStatus::Runnable];
const PLACED: [JobStatus; 2] = [JobStatus::Starting, JobStatus::Running];

#[derive(Default)]
pub(super) struct Load {
    /// The vCPUs of its placed jobs, if they could be found out.
    pub(super) used_vcpus: Option<u64>,
    pub(super) waiting_jobs: u64,
    pub(super) waiting_vcpus: u64,
    pub(super) blocked: Option<String>,
    /// What was done in place of a call, and that call's failure.
    pub(super) fallbacks: Vec<(&'static str, Fault)>,
}

impl Load {
    pub(super) async fn of(api: &Api, queue: &JobQueueDetail, with_backlog: bool) -> Self {
        let queue = queue.job_queue_name().unwrap_or_default();
        let mut load = Self::default();
        // Emulators answer this call with a server error every time, so only throttling is waited out.
        let throttled = |fault: &Fault| fault.cause == Cause::Throttled;
        let send = || {
            api.batch_once
                .get_job_queue_snapshot()
                .job_queue(queue)
                .send()
        };
        let snapshot = api.call_while("batch:GetJobQueueSnapshot", throttled, send);
        let snapshot = load.or_else(snapshot.await, "usage is added up from the running jobs");

        load.used_vcpus = snapshot.as_ref().and_then(used_vcpus);
        if load.used_vcpus.is_none() {
            let placed = async { Jobs::list(api, queue, PLACED).await?.vcpus(api).await };
            let instead = "desiredvCpus, which counts idle hosts too, stands in for usage";
            load.used_vcpus = load.or_else(placed.await, instead);
        }
        if with_backlog {
            load.add_backlog(api, queue, snapshot.as_ref()).await;
        }
        load
    }

    async fn add_backlog(&mut self, api: &Api, queue: &str, snapshot: Option<&Snapshot>) {
        let front = snapshot.and_then(Snapshot::front_of_queue);
        let front = front.map(|front| front.jobs()).unwrap_or_default();
        let jobs = Jobs::list(api, queue, WAITING).await;
        let Some(jobs) = self.or_else(jobs, "the backlog is known in part at best") else {
            self.waiting_jobs = front.len() as u64;
            return;
        };
        let front = front.iter().filter_map(|job| job.job_arn().map(name_in));
        let front: Vec<_> = front.filter(|id| !jobs.is_withdrawn(id)).collect();
        self.waiting_jobs = jobs.count().max(front.len() as u64);
        let sizes = jobs.vcpus(api).await;
        let sizes = self.or_else(sizes, "the sizes of waiting jobs are unknown");
        self.waiting_vcpus = sizes.unwrap_or(0);

        let reason = jobs.first_reason(api, front.first().copied()).await;
        let reason = self.or_else(reason, "it is unknown whether a queue is blocked");
        self.blocked = reason.flatten().filter(|reason| is_stuck(reason));
    }

    fn or_else<T>(&mut self, answer: Answer<T>, instead: &'static str) -> Option<T> {
        answer
            .map_err(|fault| self.fallbacks.push((instead, fault)))
            .ok()
    }
}

fn used_vcpus(snapshot: &Snapshot) -> Option<u64> {
    let usage = snapshot.queue_utilization()?.total_capacity_usage().iter();
    let usage = usage.filter(|usage| is_vcpu(usage.capacity_unit()));
    Some(usage.filter_map(|u| u.quantity()).sum::<f64>().ceil() as u64)
}
