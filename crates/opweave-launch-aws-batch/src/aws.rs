//! The SDK's clients, one set for each region, and the calls that several modules make.

use std::collections::HashMap;
use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;

use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, SdkConfig};
use aws_sdk_batch::config::http::HttpResponse;
use aws_sdk_batch::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_batch::operation::list_jobs::builders::ListJobsFluentBuilder;
use aws_sdk_batch::types::{ComputeEnvironmentDetail, JobDetail, JobQueueDetail, JobSummary};
use backon::{ExponentialBuilder, Retryable};
use opweave_launch::backend::Batcher;
use opweave_launch::{Error, ErrorKind, Result};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::fault::{Cause, Fault};
use crate::options::{Options, Timing};

/// The most names or ids that a `Describe` call takes.
pub(crate) const MAX_NAMES: usize = 100;
/// How many calls one command has in flight in one region.
pub(crate) const PARALLEL_CALLS: usize = 8;
const RETRIES: usize = 5;
/// A throttled call has certainly reached a working service, so it is worth more patience.
const THROTTLED_RETRIES: usize = 12;
/// The longest pause between tries, in units of the first.
const MAX_BACKOFF: u32 = 50;
/// The most `DescribeJobs` calls in one poll interval, however many jobs are followed.
const CALLS_PER_POLL: u32 = 8;

pub(crate) type Answer<T> = std::result::Result<T, Fault>;

#[derive(Default)]
pub(crate) struct Aws {
    given: Option<SdkConfig>,
    /// By profile.
    configs: Mutex<HashMap<Option<String>, SdkConfig>>,
    regions: Mutex<HashMap<RegionKey, Arc<Region>>>,
}

/// Profile, region and pace.
type RegionKey = (Option<String>, String, Timing);

pub(crate) struct Region {
    pub(crate) api: Api,
    /// Every followed job is described through this.
    pub(crate) jobs: Batcher<String, Arc<JobDetail>>,
    /// By name, the ARNs of the definitions in recent use, and since when. It is held while one is
    /// looked up and registered, so that equal jobs share it.
    pub(crate) definitions: Mutex<HashMap<String, (String, Instant)>>,
    next_log_read: Mutex<Instant>,
}

#[derive(Clone)]
pub(crate) struct Api {
    pub(crate) region: String,
    pub(crate) timing: Timing,
    pub(crate) batch: aws_sdk_batch::Client,
    pub(crate) logs: aws_sdk_cloudwatchlogs::Client,
}

impl Aws {
    pub(crate) fn with_config(config: SdkConfig) -> Self {
        Self {
            given: Some(config),
            ..Self::default()
        }
    }

    /// The regions in `wanted`, or else in the settings, or else in the AWS configuration.
    pub(crate) async fn regions(
        &self,
        options: &Options,
        wanted: &[String],
    ) -> Result<Vec<Arc<Region>>> {
        let mut names = wanted.to_vec();
        if names.is_empty() {
            names = options.regions();
        }
        if names.is_empty() {
            let config = self.config(options).await;
            names.extend(config.region().map(ToString::to_string));
        }
        if names.is_empty() {
            // Of one kind with missing credentials, so that a dry run goes on without it.
            let error = Error::new(ErrorKind::Denied, "no AWS region is set");
            return Err(error.with_hint("set AWS_REGION, or `region` in [aws-batch]"));
        }
        let mut regions: Vec<Arc<Region>> = Vec::new();
        for name in &names {
            if regions.iter().all(|region| region.api.region != *name) {
                regions.push(self.region(options, name).await?);
            }
        }
        Ok(regions)
    }

    pub(crate) async fn region(&self, options: &Options, name: &str) -> Result<Arc<Region>> {
        // The name becomes part of a host name.
        let is_part = |part: &str| {
            let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
            !part.is_empty() && part.chars().all(allowed)
        };
        if !name.split('-').all(is_part) {
            let message = format!("`{name}` is not an AWS region such as us-east-1");
            return Err(Error::invalid(message));
        }
        let config = self.config(options).await;
        let key = (options.profile.clone(), name.to_owned(), options.timing());
        let mut regions = self.regions.lock().await;
        let new = || Arc::new(Region::new(&config, name, options.timing()));
        Ok(Arc::clone(regions.entry(key).or_insert_with(new)))
    }

    async fn config(&self, options: &Options) -> SdkConfig {
        if let Some(config) = &self.given {
            return config.clone();
        }
        let mut configs = self.configs.lock().await;
        if let Some(config) = configs.get(&options.profile) {
            return config.clone();
        }
        let mut loader = aws_config::defaults(BehaviorVersion::latest());
        if let Some(profile) = &options.profile {
            loader = loader.profile_name(profile);
        }
        // Otherwise the SDK spends seconds asking the metadata service for a region.
        if let Some(region) = options.regions().into_iter().next() {
            loader = loader.region(aws_config::Region::new(region));
        }
        let config = loader.load().await;
        configs.insert(options.profile.clone(), config.clone());
        config
    }
}

/// Leaves out the configuration, which leads to credentials.
impl fmt::Debug for Aws {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Aws")
    }
}

impl Region {
    fn new(config: &SdkConfig, name: &str, timing: Timing) -> Self {
        let timeouts = TimeoutConfig::builder().operation_attempt_timeout(timing.call_timeout);
        let config = (config.to_builder())
            .behavior_version(BehaviorVersion::latest())
            .region(aws_config::Region::new(name.to_owned()))
            // The SDK would send SubmitJob again after a timeout, and so run a job twice.
            .retry_config(RetryConfig::disabled())
            .timeout_config(timeouts.build())
            .build();
        let api = Api {
            region: name.to_owned(),
            timing,
            batch: aws_sdk_batch::Client::new(&config),
            logs: aws_sdk_cloudwatchlogs::Client::new(&config),
        };
        let fetcher = api.clone();
        let fetch = move |ids: Vec<String>| {
            let api = fetcher.clone();
            async move {
                let jobs = api.describe_jobs(&ids).await?.into_iter();
                let by_id = jobs.filter_map(|job| Some((job.job_id.clone()?, Arc::new(job))));
                Ok(by_id.collect())
            }
        };
        Self {
            api,
            jobs: Batcher::new(timing.poll_interval / CALLS_PER_POLL, MAX_NAMES, fetch),
            definitions: Mutex::default(),
            next_log_read: Mutex::new(Instant::now()),
        }
    }

    /// Waits for a turn to read logs.
    pub(crate) async fn pace_log_read(&self) {
        let mut next = self.next_log_read.lock().await;
        sleep_until(*next).await;
        *next = Instant::now() + self.api.timing.log_interval;
    }
}

impl Api {
    /// Makes a call that is safe to repeat, backing off while it fails for a passing cause.
    pub(crate) async fn call<T, E, F>(
        &self,
        action: &'static str,
        send: impl Fn() -> F,
    ) -> Answer<T>
    where
        F: Future<Output = std::result::Result<T, SdkError<E, HttpResponse>>>,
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
        F: Future<Output = std::result::Result<T, SdkError<E, HttpResponse>>>,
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

/// The time as Batch gives it: milliseconds since 1970.
pub(crate) fn now_millis() -> i64 {
    let elapsed = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    i64::try_from(elapsed.as_millis()).unwrap_or(i64::MAX)
}

/// How long ago such a time was.
pub(crate) fn since(millis: i64) -> std::time::Duration {
    let elapsed = now_millis().saturating_sub(millis);
    std::time::Duration::from_millis(elapsed.try_into().unwrap_or(0))
}
