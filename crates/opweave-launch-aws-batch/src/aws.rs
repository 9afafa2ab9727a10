//! The SDK's clients, one set for each region.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, SdkConfig};
use aws_sdk_batch::types::JobDetail;
use opweave_backend::{Batcher, Error, ErrorKind, Result};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::api::{Api, MAX_NAMES};
use crate::options::{Options, Timing};
use crate::retries::{Tries, no_quota};

/// The most `DescribeJobs` calls in one poll interval, however many jobs are followed.
const CALLS_PER_POLL: u32 = 8;
/// A turn to read logs that is this much overdue has been missed.
const MISSED_TURN: Duration = Duration::from_millis(100);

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
    /// For the bucket.
    pub(crate) config: SdkConfig,
    /// Every followed job is described through this.
    pub(crate) jobs: Batcher<String, Arc<JobDetail>>,
    /// By name, the ARNs of the definitions in recent use, and since when. It is held while one is
    /// looked up and registered, so that equal jobs share it.
    pub(crate) definitions: Mutex<HashMap<String, (String, Instant)>>,
    next_log_read: parking_lot::Mutex<Instant>,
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
            // The SDK would send SubmitJob again after a timeout, and so run a job twice. So only a
            // client with `Tries` repeats a call.
            .retry_config(RetryConfig::disabled())
            .timeout_config(timeouts.build())
            .build();
        let batch = aws_sdk_batch::config::Builder::from(&config);
        let batch = batch.interceptor(Tries(timing)).retry_partition(no_quota());
        let logs = aws_sdk_cloudwatchlogs::config::Builder::from(&config);
        let logs = logs.interceptor(Tries(timing)).retry_partition(no_quota());
        let api = Api {
            region: name.to_owned(),
            timing,
            batch: aws_sdk_batch::Client::from_conf(batch.build()),
            batch_once: aws_sdk_batch::Client::new(&config),
            logs: aws_sdk_cloudwatchlogs::Client::from_conf(logs.build()),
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
            config,
            jobs: Batcher::new(timing.poll_interval / CALLS_PER_POLL, MAX_NAMES, fetch),
            definitions: Mutex::default(),
            next_log_read: Instant::now().into(),
        }
    }

    /// Waits for a turn to read logs. It holds no lock meanwhile, since its reader may pause.
    pub(crate) async fn pace_log_read(&self) {
        let interval = self.api.timing.log_interval;
        loop {
            let turn = {
                let mut next = self.next_log_read.lock();
                let turn = Instant::now().max(*next);
                *next = turn + interval;
                turn
            };
            sleep_until(turn).await;
            // After such a pause, the turns of all the job's ranks would come at once.
            if turn.elapsed() < interval.max(MISSED_TURN) {
                return;
            }
        }
    }
}
