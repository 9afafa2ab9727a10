//! Finds jobs again, also those of which this machine has no record.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use aws_sdk_batch::types::{JobDetail, JobSummary, KeyValuesPair};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use opweave_backend::{Attach, Error, ErrorKind, Result, Run};
use opweave_job::{JobId, Settings, Status};
use opweave_select::is_pattern;
use tokio::time::{Instant, sleep};

use crate::api::{Answer, Api, PARALLEL_CALLS, name_in};
use crate::aws::{Aws, Region};
use crate::clock::since;
use crate::fault::Cause;
use crate::options::{BACKEND, Options};
use crate::request::{
    self, CLAIM_PARAMETER, DEFINITION_PREFIX, ID_TAG, NAME_TAG, RELAUNCH_PARAMETER, REMOVED_TAG,
    USER_TAG,
};
use crate::run::{BatchRun, Spot};

/// How many of each queue's newest jobs a search looks at.
const MAX_SEARCHED: usize = 1000;

pub(crate) async fn attach(aws: &Aws, target: &Attach) -> Result<BatchRun> {
    let options = Options::read(target.settings())?;
    if let Some(locator) = target.locator() {
        let spot: Spot = locator.parse()?;
        return Ok(BatchRun::new(
            aws.region(&options, &spot.region).await?,
            spot,
        ));
    }
    // Failover may have taken the job out of the region in its id.
    let first = target.id().scope_on(BACKEND).map(str::to_owned);
    let names: Vec<_> = first.into_iter().chain(options.regions()).collect();
    let queue = target.job().and_then(|job| job.queue.as_deref());
    let queue = queue.or(target.settings().queue(BACKEND));
    let wildcard = if target.job().is_some() { "" } else { "*" };
    let filter = filter("JOB_NAME", format!("{}{wildcard}", target.name()));

    let found = search(aws.regions(&options, &names).await?, queue, &filter).await?;
    let mut newest = newest_attempts(found);
    let found = newest
        .remove(target.id())
        .map(|(region, job)| run_of(region, &job));
    found.ok_or_else(|| {
        let message = format!("AWS Batch has no job {}", target.id());
        Error::new(ErrorKind::NotFound, message)
    })
}

pub(crate) async fn list(aws: &Aws, settings: &Settings) -> Result<Vec<Status>> {
    let options = Options::read(settings)?;
    let filter = filter("JOB_DEFINITION", format!("{DEFINITION_PREFIX}*"));
    let regions = aws.regions(&options, &[]).await?;
    let mut found = search(regions, settings.queue(BACKEND), &filter).await?;
    let user = request::user(&options);
    found.retain(|(_, job)| tag(job, USER_TAG) == user.as_deref());
    let jobs = newest_attempts(found).into_iter();
    try_join_all(jobs.map(|(id, (region, job))| status(id, region, job))).await
}

/// The jobs in `queue` with exactly this name.
pub(crate) async fn jobs_named(api: &Api, queue: &str, name: &str) -> Answer<Vec<JobSummary>> {
    let request = api.batch.list_jobs().job_queue(queue);
    let request = request.filters(filter("JOB_NAME", name.to_owned()));
    let mut jobs = api.list_jobs(request, MAX_SEARCHED).await?;
    jobs.retain(|job| job.job_name() == Some(name));
    Ok(jobs)
}

fn filter(name: &str, value: String) -> KeyValuesPair {
    KeyValuesPair::builder().name(name).values(value).build()
}

type Found = (Arc<Region>, JobDetail);

/// Batch lists jobs only by queue. Without the right to list queues, `queue` alone is searched.
async fn search(
    regions: Vec<Arc<Region>>,
    queue: Option<&str>,
    filter: &KeyValuesPair,
) -> Answer<Vec<Found>> {
    let in_region = |region: Arc<Region>| async move {
        let api = &region.api;
        let queues: Vec<String> = match (api.describe_queues(None).await, queue) {
            (Err(fault), Some(name)) if fault.cause == Cause::Denied && !is_pattern(name) => {
                vec![name.to_owned()]
            }
            (answer, _) => answer?
                .into_iter()
                .filter_map(|q| q.job_queue_name)
                .collect(),
        };
        let list = |queue| {
            let request = api
                .batch
                .list_jobs()
                .job_queue(queue)
                .filters(filter.clone());
            api.list_jobs(request, MAX_SEARCHED)
        };
        let lists: Vec<_> = queues.into_iter().map(list).collect();
        let jobs = stream::iter(lists)
            .buffered(PARALLEL_CALLS)
            .try_concat()
            .await?;
        let jobs = describe_listed(api, jobs).await?.into_iter();
        Ok(Vec::from_iter(jobs.map(|job| (Arc::clone(&region), job))))
    };
    let found: Vec<Vec<Found>> = try_join_all(regions.into_iter().map(in_region)).await?;
    Ok(found.into_iter().flatten().collect())
}

/// A new job can be listed before it can be described, and is then asked for again.
async fn describe_listed(api: &Api, mut listed: Vec<JobSummary>) -> Answer<Vec<JobDetail>> {
    let (mut described, began) = (Vec::new(), Instant::now());
    loop {
        let ids: Vec<_> = listed.iter().filter_map(|job| job.job_id.clone()).collect();
        described.extend(api.describe_jobs(&ids).await?);
        let known: HashSet<_> = described.iter().map(JobDetail::job_id).collect();
        let is_new = |at| since(at).max(began.elapsed()) < api.timing.lookup_timeout;
        listed.retain(|job| !known.contains(&job.job_id()) && job.created_at().is_some_and(is_new));
        if listed.is_empty() {
            return Ok(described);
        }
        sleep(api.timing.poll_interval).await;
    }
}

/// Each job's last launch, unless the job was removed.
fn newest_attempts(mut found: Vec<Found>) -> BTreeMap<JobId, Found> {
    found.sort_by_key(|(_, job)| job.created_at());
    let with_id = |found: Found| Some((tag(&found.1, ID_TAG)?.parse().ok()?, found));
    let mut newest = BTreeMap::new();
    newest.extend(found.into_iter().filter_map(with_id));
    newest.retain(|_, (_, job)| tag(job, REMOVED_TAG).is_none());
    newest
}

fn tag<'a>(job: &'a JobDetail, key: &str) -> Option<&'a str> {
    job.tags()?.get(key).map(String::as_str)
}

fn run_of(region: Arc<Region>, job: &JobDetail) -> BatchRun {
    let parameter = |key| job.parameters().and_then(|all| all.get(key));
    let claim = parameter(CLAIM_PARAMETER);
    let spot = Spot {
        region: region.api.region.clone(),
        job_id: job.job_id().unwrap_or_default().to_owned(),
        submitted: job.created_at().unwrap_or(0),
        claim: claim.and_then(|text| serde_json::from_str(text).ok()),
    };
    let mut run = BatchRun::new(region, spot);
    run.name = tag(job, NAME_TAG).map(str::to_owned);
    run.relaunch = parameter(RELAUNCH_PARAMETER).and_then(|text| serde_json::from_str(text).ok());
    run
}

async fn status(id: JobId, region: Arc<Region>, job: JobDetail) -> Result<Status> {
    let run = run_of(region, &job);
    let name = run.job_name().unwrap_or_else(|| id.slug().to_owned());
    let mut status = run.poll().await?.status(id, name);
    status.queue = job.job_queue().map(name_in).map(str::to_owned);
    status.attempt = run.attempt().unwrap_or(1);
    Ok(status)
}
