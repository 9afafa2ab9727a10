//! Creating an attempt's objects: all of them, or none.

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Secret, Service};
use kube::ResourceExt;
use opweave_backend::{Error, ErrorKind, Launch, Result};
use serde_json::{Value, json};

use super::{CALLS_AT_ONCE, call_all, remove};
use crate::cluster::{Api, Cluster};
use crate::render::Manifests;
use crate::{code, kueue, marks};

pub(crate) async fn create(
    cluster: &Cluster,
    manifests: &Manifests<'_>,
    launch: &Launch,
) -> Result<()> {
    let (api, name) = (&cluster.api, launch.attempt().name());
    let jobs = manifests.jobs()?;
    // From here on, whatever has this name is this launch's, to keep or to delete.
    let selector = marks::of_launch(name);
    let taken = tokio::select! {
        jobs = api.list::<Job>(&selector) => !jobs?.is_empty(),
        () = launch.cancelled() => return Err(Error::cancelled()),
    };
    if taken {
        return Err(Error::other(format_args!("the name {name} is taken")));
    }

    match create_all(api, jobs, manifests, launch).await {
        Ok(()) => Ok(()),
        Err(error) => Err(undo(cluster, name, error).await),
    }
}

/// Deletes the attempt called `name`, whose launch has failed with `error`.
pub(crate) async fn undo(cluster: &Cluster, name: &str, error: Error) -> Error {
    let (api, selector) = (&cluster.api, marks::of_launch(name));
    let error = match error.kind() {
        // It is the namespace that was not found.
        ErrorKind::NotFound => error.with_kind(ErrorKind::Invalid),
        _ => error,
    };
    // A user who may not create a kind of object may not delete it either, nor need to.
    match remove::remove(cluster, name).await {
        Err(failed) if failed.kind() != ErrorKind::Denied => error.with_hint(format_args!(
            "some of the job may be left; `kubectl delete job -n {} -l {selector}` removes it",
            api.namespace()
        )),
        _ => error,
    }
}

/// The first Job owns the rest, so deleting it by any means leaves nothing behind. No worker can
/// start before the Secret exists.
async fn create_all(
    api: &Api,
    jobs: Vec<Value>,
    manifests: &Manifests<'_>,
    launch: &Launch,
) -> Result<()> {
    let Some((first, others)) = jobs.split_first() else {
        return Ok(());
    };
    let name = launch.attempt().name();
    let owner = match api.create::<Job>(first).await? {
        Some(job) => Some(job),
        None => api.list(&marks::of_launch(name)).await?.pop(),
    };
    let owner = owner.ok_or_else(|| Error::other(format_args!("the name {name} is taken")))?;
    // Kueue's webhook may have put it in a queue that the job does not name.
    kueue::check_job(&owner)?;
    let owner =
        json!({ "apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": owner.uid() });
    let owned = |mut manifest: Value| {
        manifest["metadata"]["ownerReferences"] = json!([owner]);
        manifest
    };

    if let Some(service) = manifests.service() {
        api.create::<Service>(&owned(service)).await?;
    }
    launch.check_cancelled()?;
    if let Some(secret) = manifests.secret(launch) {
        api.create::<Secret>(&owned(secret)).await?;
    }
    // After the Secret, since this is slow, and a pod that misses its Secret waits long to try again.
    if let Some(code) = launch.attempt().code() {
        code::upload(api, code, &owner, launch).await?;
    }
    for jobs in others.chunks(CALLS_AT_ONCE) {
        launch.check_cancelled()?;
        let create = |job: Value| async move { api.create::<Job>(&job).await.map(drop) };
        call_all(jobs.iter().cloned().map(&owned).map(create).collect()).await?;
    }
    Ok(())
}
