//! The calls that several modules make, with paging and back-off.

use std::error::Error as StdError;

use aws_sdk_batch::config::http::HttpResponse;
use aws_sdk_batch::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_batch::operation::list_jobs::builders::ListJobsFluentBuilder;
use aws_sdk_batch::types::{ComputeEnvironmentDetail, JobDetail, JobQueueDetail, JobSummary};
use backon::{ExponentialBuilder, Retryable};

use crate::fault::{Cause, Fault};
use crate::options::Timing;

/// The most names or ids that a `Describe` call takes.
pub(crate) const MAX_NAMES: usize = 100;
/// How many calls one command has in flight in one region.
pub(crate) const PARALLEL_CALLS: usize = 8;
const RETRIES: usize = 5;
/// A throttled call has certainly reached a working service, so it is worth more patience.
const THROTTLED_RETRIES: usize = 12;
/// The longest pause between tries, in units of the first.
const MAX_BACKOFF: u32 = 50;

pub(crate) type Answer<T> = Result<T, Fault>;

#[derive(Clone)]
pub(crate) struct Api {
    pub(crate) region: String,
    pub(crate) timing: Timing,
    pub(crate) batch: aws_sdk_batch::Client,
    pub(crate) logs: aws_sdk_cloudwatchlogs::Client,
}

impl Api {
    /// Makes a call that is safe to repeat, backing off while it fails for a passing cause.
    pub(crate) async fn call<T, E, F>(
        &self,
        action: &'static str,
        send: impl Fn() -> F,
    ) -> Answer<T>
    where
        F: Future<Output = Result<T, SdkError<E, HttpResponse>>>,
        E: ProvideErrorMetadata + StdError + 'static,
    {
        self.call_while(action, Fault::is_transient, send).await
    }

    /// Makes a call, and repeats it a few times while `again` holds of its failure.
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
        let backoff = ExponentialBuilder::new()
            .with_min_delay(self.timing.retry_delay)
            .with_max_delay(self.timing.retry_delay * MAX_BACKOFF)
            .with_max_times(THROTTLED_RETRIES)
            .with_jitter();
        let once = || {
            // The SDK's futures are large, and these are held many at a time.
            let sent = Box::pin(send());
            async move { sent.await.map_err(|e| Fault::new(action, &self.region, &e)) }
        };
        let mut failures = 0;
        let again = |fault: &Fault| {
            failures += usize::from(fault.cause != Cause::Throttled);
            failures <= RETRIES && again(fault)
        };
        once.retry(backoff).when(again).await
    }

    /// The queue with this name or ARN, or every queue.
    pub(crate) async fn describe_queues(&self, name: Option<&str>) -> Answer<Vec<JobQueueDetail>> {
        let request = self.batch.describe_job_queues();
        let request = &request.set_job_queues(name.map(|name| vec![name.to_owned()]));
        pages(usize::MAX, |token| async move {
            let send = || request.clone().set_next_token(token.clone()).send();
            let page = self.call("batch:DescribeJobQueues", send).await?;
            Ok((page.job_queues, page.next_token))
        })
        .await
    }

    pub(crate) async fn describe_environments(
        &self,
        names: &[String],
    ) -> Answer<Vec<ComputeEnvironmentDetail>> {
        let mut all = Vec::new();
        for names in names.chunks(MAX_NAMES) {
            let request = self.batch.describe_compute_environments();
            let request = &request.set_compute_environments(Some(names.to_vec()));
            let found = pages(usize::MAX, |token| async move {
                let send = || request.clone().set_next_token(token.clone()).send();
                let page = self.call("batch:DescribeComputeEnvironments", send).await?;
                Ok((page.compute_environments, page.next_token))
            });
            all.extend(found.await?);
        }
        Ok(all)
    }

    pub(crate) async fn describe_jobs(&self, ids: &[String]) -> Answer<Vec<JobDetail>> {
        let mut all = Vec::new();
        for ids in ids.chunks(MAX_NAMES) {
            let send = || {
                self.batch
                    .describe_jobs()
                    .set_jobs(Some(ids.to_vec()))
                    .send()
            };
            let answer = self.call("batch:DescribeJobs", send).await?;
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
        let request = &request;
        pages(enough, |token| async move {
            let send = || request.clone().set_next_token(token.clone()).send();
            let page = self.call("batch:ListJobs", send).await?;
            Ok((page.job_summary_list, page.next_token))
        })
        .await
    }
}

/// The SDK's own paginators cannot repeat a page that was throttled.
pub(crate) async fn pages<T, F>(enough: usize, page: impl Fn(Option<String>) -> F) -> Answer<Vec<T>>
where
    F: Future<Output = Answer<(Option<Vec<T>>, Option<String>)>>,
{
    let (mut all, mut token) = (Vec::new(), None);
    loop {
        let (items, next) = page(token.clone()).await?;
        all.extend(items.unwrap_or_default());
        let next = next.filter(|next| !next.is_empty());
        if next.is_none() || next == token || all.len() >= enough {
            return Ok(all);
        }
        token = next;
    }
}

/// The name that ends an ARN, or a name as it is.
pub(crate) fn name_in(arn: &str) -> &str {
    arn.rsplit('/').next().unwrap_or(arn)
}
