//! Registers a job's definition if need be, and submits the job at most once.
//!
//! SubmitJob has no idempotency token. If its answer is lost, the job is looked for by name until
//! `lookup_timeout`, and never sent again.

use std::sync::Arc;

use aws_sdk_batch::config::http::HttpRequest;
use opweave_backend::{Error, ErrorKind, Launch, Result};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::api::Api;
use crate::aws::{Aws, Region};
use crate::clock::now_millis;
use crate::fault::{Cause, Fault};
use crate::find::jobs_named;
use crate::options::Options;
use crate::place::Site;
use crate::request::{self, Request};
use crate::run::{BatchRun, Spot};

pub(crate) async fn submit(aws: &Aws, launch: &Launch) -> Result<BatchRun> {
    let attempt = launch.attempt();
    let site: Site = attempt.details().unwrap_or_default();
    let options = Options::read(&attempt.job().settings)?;
    let region = aws.region(&options, &site.region).await?;
    let api = &region.api;

    let claim = request::claim(attempt, &options);
    let (mut bucket, mut archive) = (None, None);
    if let Some(claim) = &claim {
        let opened = claim.open(Some(&region.config)).await?;
        (archive, bucket) = (Some(opened.url().await?), Some(opened));
    }
    let mut request = Request::new(attempt, Some(launch.token()), archive)?;
    request.submission["jobDefinition"] = definition_arn(&region, &request, launch).await?.into();
    launch.check_cancelled()?;
    if let Some(bucket) = &bucket {
        bucket.hold(&request.scripts, launch).await?;
    }

    let queue = attempt.queue_name().unwrap_or_default();
    let send = || {
        let call = api.batch_once.submit_job().customize();
        call.mutate_request(with_body(&request.submission)).send()
    };
    // SubmitJob has no idempotency token, so it is sent again only if it certainly did nothing.
    let did_nothing = |fault: &Fault| matches!(fault.cause, Cause::Throttled | Cause::Unreachable);
    let answer = api.call_while("batch:SubmitJob", did_nothing, send);
    let job_id = match answer.await.map(|answer| answer.job_id) {
        Ok(Some(id)) => id,
        Ok(None) => look_for(api, launch, queue, "SubmitJob gave no job id").await?,
        Err(fault) if fault.cause == Cause::Unanswered => {
            look_for(api, launch, queue, &fault.to_string()).await?
        }
        Err(fault) => {
            if let Some(bucket) = bucket {
                // The refusal is the error to report.
                let _ = bucket.release().await;
            }
            return Err(refusal(fault));
        }
    };
    let spot = Spot {
        region: site.region,
        job_id,
        submitted: now_millis(),
        claim,
    };
    Ok(BatchRun::new(Arc::clone(&region), spot))
}

/// The ARN of a revision, since a name alone would mean whichever is newest.
async fn definition_arn(region: &Region, request: &Request, launch: &Launch) -> Result<String> {
    let name = &request.definition_name;
    let mut recent = region.definitions.lock().await;
    // Long enough for a new one to show in look-ups. Later, it may have been deregistered.
    recent.retain(|_, (_, since)| since.elapsed() < region.api.timing.lookup_timeout);
    if let Some((arn, _)) = recent.get(name) {
        return Ok(arn.clone());
    }
    let arn = find_or_register(&region.api, request, launch).await?;
    recent.insert(name.clone(), (arn.clone(), Instant::now()));
    Ok(arn)
}

async fn find_or_register(api: &Api, request: &Request, launch: &Launch) -> Result<String> {
    let name = &request.definition_name;
    let lookup = api.batch.describe_job_definitions();
    let lookup = lookup.job_definition_name(name).status("ACTIVE");
    let found = lookup.into_paginator().items().send().try_collect();
    match api.call("batch:DescribeJobDefinitions", found).await {
        // The first revision is ours. A later one may be somebody's edit of it.
        Ok(found) => {
            let first = found.into_iter().min_by_key(|found| found.revision);
            if let Some(arn) = first.and_then(|first| first.job_definition_arn) {
                return Ok(arn);
            }
        }
        Err(fault) if fault.cause == Cause::Denied => {
            launch.warn(format_args!(
                "{fault}; so the job definition is registered anew"
            ));
        }
        Err(fault) => return Err(fault.into()),
    }
    let register = api.batch.register_job_definition().customize();
    let register = register.mutate_request(with_body(&request.definition));
    let answer = api.call("batch:RegisterJobDefinition", register.send());
    let arn = answer.await.map_err(refusal)?.job_definition_arn;
    arn.ok_or_else(|| Error::other("RegisterJobDefinition gave no ARN"))
}

/// Looks for a job whose submission may have arrived. Listings lag, so not finding it proves
/// nothing, and is no reason to submit it again.
async fn look_for(api: &Api, launch: &Launch, queue: &str, cause: &str) -> Result<String> {
    let name = launch.attempt().name();
    launch.progress(format_args!("{cause}; looking for the job"));
    let deadline = Instant::now() + api.timing.lookup_timeout;
    loop {
        match jobs_named(api, queue, name).await {
            Ok(jobs) => {
                if let Some(id) = jobs.into_iter().find_map(|job| job.job_id) {
                    return Ok(id);
                }
            }
            Err(fault) if fault.is_transient() => {}
            Err(_) => break,
        }
        if Instant::now() >= deadline {
            break;
        }
        sleep(api.timing.poll_interval).await;
    }
    let (id, region) = (launch.attempt().id(), &api.region);
    let error = Error::other(format_args!(
        "{cause}; job {name} may or may not be in queue {queue} in {region}, so it was not sent again"
    ));
    Err(error.with_hint(format_args!("`opweave status {id}` looks again")))
}

/// Has the SDK sign and send exactly what a dry run prints.
fn with_body(body: &Value) -> impl Fn(&mut HttpRequest) + use<> {
    let body = body.to_string();
    move |request| {
        request
            .headers_mut()
            .insert("content-length", body.len().to_string());
        *request.body_mut() = body.as_str().into();
    }
}

fn refusal(fault: Fault) -> Error {
    match fault.cause {
        Cause::Rejected => Error::new(ErrorKind::NeverStarted, fault),
        _ => fault.into(),
    }
}
