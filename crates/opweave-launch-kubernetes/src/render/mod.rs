//! An attempt as Kubernetes objects. Pure.
//!
//! They are plain JSON, so that an overlay may hold fields newer than this crate.
//!
//! The first role is one Indexed Job. Each replica of a later role is a Job of its own, because
//! Kubernetes cannot add an offset to a pod's index to make `RANK`.

pub(crate) mod overlay;
mod pod;
pub(crate) mod resources;
mod start;
#[cfg(test)]
mod tests;
mod volumes;

use std::collections::BTreeMap;
use std::time::Duration;

use opweave_backend::support::{pruned, role_fault};
use opweave_backend::{Attempt, Error, Launch, Relaunch, Restarts, Result};
use opweave_bucket::Claim;
use opweave_job::{JobSpec, Replica, Role};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub(crate) use self::start::{can_restart, goes_without_shell, signal_command};
use crate::settings::Table;
use crate::{code, marks};

/// Each replica after the first role is a Job of its own.
const MAX_LATER_REPLICAS: u32 = 1_000;

/// Refuses a job that has a key which Kubernetes cannot honour.
pub(crate) fn check(job: &JobSpec) -> Result<()> {
    let table = Table::read(&job.settings)?;
    if job.replica_count() - job.first_replica(1) > MAX_LATER_REPLICAS {
        let error = Error::invalid(format_args!(
            "the roles after the first have more `replicas` than the limit of {MAX_LATER_REPLICAS} on Kubernetes"
        ));
        return Err(error.with_hint("put the largest role first"));
    }
    // Each Job counts double, since a manifest makes a table of every variable.
    let jobs = |index, role: &Role| 2 * if index == 0 { 1 } else { role.replicas };
    job.check_copies(crate::BACKEND, jobs)?;
    for role in &job.roles {
        let fault = |error| role_fault(role, error);
        if role.image.is_none() {
            let error = fault(Error::invalid("it has no `image`, which Kubernetes needs"));
            return Err(error.with_hint("pass --image, or set `image` in the role"));
        }
        if let Some(folder) = role
            .workdir
            .as_ref()
            .filter(|path| !path.starts_with('/') && job.code.is_none())
        {
            return Err(fault(Error::invalid(format!(
                "`workdir` is `{folder}`, but must be an absolute path in the image"
            ))));
        }
        resources::limits(role, &table).map_err(fault)?;
        volumes::of_role(role, &table).map_err(fault)?;
        start::check(job, role, &table).map_err(fault)?;
    }
    Ok(())
}

/// Draws up the objects of one attempt.
pub(crate) struct Manifests<'a> {
    attempt: &'a Attempt,
    table: Table,
    user: &'a str,
    is_detached: bool,
    /// The link to an archive that is in a bucket.
    code_url: Option<String>,
}

/// What a dry run on the API server has shown.
#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) enum Details {
    MayNotLockMemory,
}

/// The replicas that one Job runs.
struct Group<'a> {
    first: Replica<'a>,
    replicas: u32,
}

impl<'a> Manifests<'a> {
    pub(crate) fn new(attempt: &'a Attempt, user: &'a str) -> Result<Self> {
        Ok(Self {
            table: Table::read(&attempt.job().settings)?,
            attempt,
            user,
            is_detached: false,
            code_url: None,
        })
    }

    /// The same for an attempt that no client will follow.
    pub(crate) fn detached(mut self, is_detached: bool) -> Self {
        self.is_detached = is_detached;
        self
    }

    /// The same for an attempt whose code is fetched from `url`.
    pub(crate) fn fetching(mut self, url: Option<String>) -> Self {
        self.code_url = url;
        self
    }

    /// The job's claim on its archive, if that is too large for the cluster.
    pub(crate) fn claim(&self) -> Option<Claim> {
        let is_large = self
            .attempt
            .code()
            .is_some_and(|it| it.archive.bytes > code::MAX_BYTES);
        Claim::of(
            self.table.bucket.as_ref().filter(|_| is_large)?,
            self.attempt,
        )
    }

    /// All but the Secret and the code, as a list that kubectl reads.
    pub(crate) fn list(&self) -> Result<Value> {
        let items: Vec<_> = self.jobs()?.into_iter().chain(self.service()).collect();
        Ok(json!({ "apiVersion": "v1", "kind": "List", "items": items }))
    }

    /// One Job for the first role, and one for each replica after that: Kubernetes cannot add an
    /// offset to a pod's index to make its `RANK`, and the image need not have a shell that could.
    pub(crate) fn jobs(&self) -> Result<Vec<Value>> {
        let replicas = self.attempt.job().replicas();
        let leaders = replicas.filter(|replica| replica.rank == 0 || replica.role_index > 0);
        let groups = leaders.map(|replica| Group {
            first: replica,
            replicas: match replica.rank {
                0 => replica.role.replicas,
                _ => 1,
            },
        });
        groups.map(|group| self.job(&group)).collect()
    }

    /// The headless Service that gives each pod a name. A lone replica needs none.
    pub(crate) fn service(&self) -> Option<Value> {
        let service = json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": self.metadata(self.attempt.name()),
            "spec": {
                "clusterIP": "None",
                "publishNotReadyAddresses": true,
                "selector": { marks::LAUNCH: self.attempt.name() },
            },
        });
        self.has_peers().then(|| pruned(service))
    }

    /// The job token, every role's `secret_env`, and the link to the code.
    pub(crate) fn secret(&self, launch: &Launch) -> Option<Value> {
        let roles = 0..self.attempt.job().roles.len();
        let values = roles.flat_map(|role_index| launch.secret_env(role_index));
        let data: BTreeMap<_, _> = values
            .chain(
                self.code_url
                    .clone()
                    .map(|url| (code::URL_VAR.to_owned(), url)),
            )
            .map(|(name, value)| (secret_key(&name), value))
            .collect();
        let is_needed = data.len() > usize::from(self.makes_token());
        let secret = json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": pruned(self.metadata(self.attempt.name())),
            "immutable": true,
            "stringData": data,
        });
        is_needed.then_some(secret)
    }

    fn job(&self, group: &Group<'_>) -> Result<Value> {
        let (attempt, job) = (self.attempt, self.attempt.job());
        let name = match group.first.rank {
            0 => attempt.name().to_owned(),
            rank => format!("{}-r{rank}", attempt.name()),
        };
        let queue = attempt.queue().map(|queue| &queue.name);
        // The Job's condition then names an evicted pod, which is itself deleted. But with a policy,
        // a deleted pod that exits with 0 is a success, so it takes the start-up program.
        let names_evictions = self.is_detached && self.has_start_up_program(group.first.role);
        let on_eviction = json!({ "action": "FailJob", "onPodConditions": [{ "type": "DisruptionTarget", "status": "True" }] });
        let mut manifest = json!({
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": self.metadata(&name),
            "spec": {
                "completionMode": "Indexed",
                "completions": group.replicas,
                "parallelism": group.replicas,
                // The first failure has the cluster delete the other pods.
                "backoffLimit": 0,
                // No pod is replaced, even once a client has lifted the limit above.
                "backoffLimitPerIndex": 0,
                "podFailurePolicy": names_evictions.then(|| json!({ "rules": [on_eviction] })),
                "suspend": queue.map(|_| true),
            },
        });
        if let Some(restarts) = self.restarts() {
            overlay::merge(&mut manifest["spec"], &restart_policy(restarts));
        }
        let own = json!({
            "labels": { marks::QUEUE: queue },
            "annotations": {
                marks::ID: attempt.id(),
                marks::NAME: job.name_or_default(),
                marks::ATTEMPT: attempt.number().to_string(),
                marks::WORLD_SIZE: job.rank_count().to_string(),
                marks::REPLICAS: group.replicas.to_string(),
                marks::RESTARTS: self.restarts().map(|it| json!(it).to_string()),
                marks::RELAUNCH: Relaunch::of(attempt).map(|it| json!(it).to_string()),
                marks::CODE: self.claim().map(|it| json!(it).to_string()),
                marks::ERROR_TIMEOUT: seconds(self.table.error_timeout).to_string(),
            },
        });
        overlay::merge(&mut manifest["metadata"], &own);
        overlay::merge(&mut manifest["metadata"]["annotations"], &group.numbering());
        let mut manifest = pruned(manifest);
        manifest["spec"]["template"] = self.template(group)?;
        Ok(manifest)
    }

    fn metadata(&self, name: &str) -> Value {
        json!({
            "name": name,
            "namespace": self.table.namespace.as_deref().or(self.attempt.id().scope_on(crate::BACKEND)),
            "labels": self.labels(),
            "annotations": self.table.annotations,
        })
    }

    fn labels(&self) -> BTreeMap<&str, &str> {
        let theirs = self.table.labels.iter();
        let theirs = theirs.map(|(key, value)| (key.as_str(), value.as_str()));
        let own = [
            (marks::MANAGED_BY, "opweave"),
            (marks::JOB, self.attempt.id().slug()),
            (marks::LAUNCH, self.attempt.name()),
            (marks::USER, self.user),
        ];
        theirs.chain(own).collect()
    }

    /// The name of the pod of a replica after the first role.
    fn later_host(&self, replica: &Replica<'_>) -> String {
        let name = self.attempt.name();
        format!("{name}-r{}-0.{name}", replica.rank)
    }

    fn has_peers(&self) -> bool {
        self.attempt.job().replica_count() > 1
    }
}

impl Group<'_> {
    /// The annotations that turn a completion index into ranks.
    fn numbering(&self) -> Value {
        let workers = self.first.role.worker_count();
        pruned(json!({
            marks::FIRST_RANK: self.first.rank.to_string(),
            marks::WORKERS: (workers > 1).then(|| workers.to_string()),
            marks::SERVICE: self.first.role.service.then_some("true"),
        }))
    }
}

/// Has a Job replace the pods that `pod/again.sh` ends with 220 or 222, and those that are evicted
/// or killed. Any other end fails it.
fn restart_policy(restarts: Restarts) -> Value {
    let on_codes = |action: &str, operator: &str, codes: &[i32]| {
        let codes =
            json!({ "containerName": marks::CONTAINER, "operator": operator, "values": codes });
        json!({ "action": action, "onExitCodes": codes })
    };
    let eviction = json!([{ "type": "DisruptionTarget", "status": "True" }]);
    json!({
        "backoffLimit": i32::MAX,
        "backoffLimitPerIndex": restarts.retries.min(i32::MAX.unsigned_abs()),
        "maxFailedIndexes": 0,
        "podFailurePolicy": { "rules": [
            { "action": "Ignore", "onPodConditions": eviction },
            on_codes("Ignore", "In", &[222]),
            on_codes("FailJob", "NotIn", &[137, 220]),
        ] },
    })
}

/// Kubernetes counts in whole seconds, and rounding down would cut a limit short.
pub(crate) fn seconds(duration: Duration) -> u32 {
    let whole = duration.as_millis().div_ceil(1000);
    u32::try_from(whole).map_or(MAX_SECONDS, |whole| whole.min(MAX_SECONDS))
}

/// The API server's limit on a deadline.
const MAX_SECONDS: u32 = i32::MAX.unsigned_abs();

/// A variable's key in the Secret, which allows fewer characters. No two names share a key.
fn secret_key(name: &str) -> String {
    let escape = |byte: u8| match byte {
        b'_' | b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' => char::from(byte).to_string(),
        _ => format!("-{byte:02x}"),
    };
    name.bytes().map(escape).collect()
}
