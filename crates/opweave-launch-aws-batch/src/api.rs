//! The calls that several modules make. The SDK pages them, and makes them again.

use std::error::Error as StdError;

use aws_sdk_batch::config::http::HttpResponse;
use aws_sdk_batch::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_batch::operation::list_jobs::builders::ListJobsFluentBuilder;
use aws_sdk_batch::types::{ComputeEnvironmentDetail, JobDetail, JobQueueDetail, JobSummary};
use opweave_backend::calls::{retry_when, traced};
use opweave_bucket::muted;

use crate::fault::{Cause, Fault};
use crate::options::Timing;
use crate::retries;

/// The most names or ids that a `Describe` call takes.
pub(crate) const MAX_NAMES: usize = 100;
/// How many calls one command has in flight in one region.
pub(crate) const PARALLEL_CALLS: usize = 8;

pub(crate) type Answer<T> = Result<T, Fault>;

#[derive(Clone)]
pub(crate) struct Api {
    pub(crate) region: String,
    pub(crate) timing: Timing,
    pub(crate) batch: aws_sdk_batch::Client,
    /// Without the SDK's retries, for [`Api::call_while`].
    pub(crate) batch_once: aws_sdk_batch::Client,
    pub(crate) logs: aws_sdk_cloudwatchlogs::Client,
}

impl Api {
    /// `action` is the call's name in IAM.
    pub(crate) fn call<T, E: ProvideErrorMetadata + StdError + 'static>(
        &self,
        action: &'static str,
        sent: impl Future<Output = Result<T, SdkError<E, HttpResponse>>>,
    ) -> impl Future<Output = Answer<T>> {
        // The SDK's futures are large, and these are held many at a time.
        let sent = Box::pin(muted(sent));
        async move {
            let answer = async { sent.await.map_err(|e| Fault::new(action, &self.region, &e)) };
            traced(&format!("AWS: {action} in {}", self.region), answer).await
        }
    }

    /// Makes a call that the SDK must not repeat, and repeats it while `again` holds of its failure.
    pub(crate) async fn call_while<T, E, F>(
        &self,
        action: &'static str,
        again: fn(&Fault) -> bool,
        send: impl Fn() -> F,
    ) -> Answer<T>
    where
        F: Future<Output = Result<T, SdkError<E, HttpResponse>>>,
        E: ProvideErrorMetadata + StdError + 'static,
    {
        let mut tries = 0;
        let again = |fault: &Fault| {
            tries += 1;
            again(fault) && tries < retries::most_tries(fault.cause == Cause::Throttled)
        };
        retry_when(retries::pauses(self.timing), again, || {
            self.call(action, send())
        })
        .await
    }

    /// The queue with this name or ARN, or every queue.
    pub(crate) async fn describe_queues(&self, name: Option<&str>) -> Answer<Vec<JobQueueDetail>> {
        let request = self.batch.describe_job_queues();
        let request = request.set_job_queues(name.map(|name| vec![name.to_owned()]));
        let queues = request.into_paginator().items().send().try_collect();
        self.call("batch:DescribeJobQueues", queues).await
    }

    pub(crate) async fn describe_environments(
        &self,
        names: &[String],
    ) -> Answer<Vec<ComputeEnvironmentDetail>> {
        let mut all = Vec::new();
        for names in names.chunks(MAX_NAMES) {
            let request = self.batch.describe_compute_environments();
            let request = request.set_compute_environments(Some(names.to_vec()));
            let found = request.into_paginator().items().send().try_collect();
            all.extend(
                self.call("batch:DescribeComputeEnvironments", found)
                    .await?,
            );
        }
        Ok(all)
    }

    pub(crate) async fn describe_jobs(&self, ids: &[String]) -> Answer<Vec<JobDetail>> {
        let mut all = Vec::new();
        for ids in ids.chunks(MAX_NAMES) {
            let request = self.batch.describe_jobs().set_jobs(Some(ids.to_vec()));
            let answer = self.call("batch:DescribeJobs", request.send()).await?;
            all.extend(answer.jobs.unwrap_or_default());
        }
        Ok(all)
    }

    /// Follows the pages of `request` until it has about `enough` jobs.
    pub(crate) async fn list_jobs(
        &self,
        request: ListJobsFluentBuilder,
        enough: usize,
    ) -> Answer<Vec<JobSummary>> {
        let (mut pages, mut jobs) = (request.into_paginator().send(), Vec::new());
        let listing = async {
            while jobs.len() < enough
                && let Some(page) = pages.try_next().await?
            {
                jobs.extend(page.job_summary_list.unwrap_or_default());
            }
            Ok(jobs)
        };
        self.call("batch:ListJobs", listing).await
    }
}

/// The name that ends an ARN, or a name as it is.
pub(crate) fn name_in(arn: &str) -> &str {
    arn.rsplit('/').next().unwrap_or(arn)
}
