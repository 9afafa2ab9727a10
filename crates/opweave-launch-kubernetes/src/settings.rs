//! The `[kubernetes]` table.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use opweave_backend::support::{duration, setting_fault};
use opweave_backend::{Error, Result};
use opweave_bucket::Address;
use opweave_job::{Settings, Size};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::render::overlay;
use crate::{BACKEND, marks};

/// Long enough for the kubelet to try a second time.
pub(crate) const DEFAULT_ERROR_TIMEOUT: Duration = Duration::from_secs(20);
const DEFAULT_REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Table {
    /// By default, `$KUBECONFIG`, or else `~/.kube/config`.
    pub(crate) kubeconfig: Option<PathBuf>,
    /// By default, the current context.
    pub(crate) context: Option<String>,
    /// By default, the context's.
    pub(crate) namespace: Option<String>,
    /// The pods' service account.
    pub(crate) service_account: Option<String>,
    /// The pods' priority class.
    pub(crate) priority_class: Option<String>,
    /// `always`, `if-not-present` or `never`.
    pub(crate) pull_policy: Option<PullPolicy>,
    /// A list of Secrets with registry logins.
    pub(crate) pull_secrets: Vec<String>,
    /// The labels that a node must have.
    pub(crate) node_selector: BTreeMap<String, String>,
    /// A list of tolerations, as in a pod spec.
    pub(crate) tolerations: Vec<Toleration>,
    /// Set on every object.
    pub(crate) labels: BTreeMap<String, String>,
    /// Set on every object.
    pub(crate) annotations: BTreeMap<String, String>,
    /// The resource that `gpus` requests.
    pub(crate) gpu_resource: String,
    /// The size of `/dev/shm`. By default, `memory`, or else the node's.
    #[cfg_attr(test, schemars(with = "Option<opweave_schemas::Size>"))]
    pub(crate) shm_size: Option<Size>,
    /// Where large `code` is uploaded: `s3://BUCKET/FOLDER`.
    #[cfg_attr(test, schemars(with = "Option<String>"))]
    pub(crate) bucket: Option<Address>,
    /// Whether a shell script starts the workers. By default, only where needed.
    pub(crate) shell: Option<bool>,
    /// How long a pod may keep failing to start.
    #[serde(deserialize_with = "duration")]
    #[cfg_attr(test, schemars(with = "opweave_schemas::Time", extend("default" = format!("{DEFAULT_ERROR_TIMEOUT:?}"))))]
    pub(crate) error_timeout: Duration,
    /// How long the API server may take to answer.
    #[serde(deserialize_with = "duration")]
    #[cfg_attr(test, schemars(with = "opweave_schemas::Time", extend("default" = format!("{DEFAULT_REQUEST_TIMEOUT:?}"))))]
    pub(crate) request_timeout: Duration,
    /// Merged into the pod template.
    pub(crate) pod: Map<String, Value>,
}

// Read in the spelling of opweave's files or of Kubernetes', and written in the latter.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all(deserialize = "kebab-case"))]
pub(crate) enum PullPolicy {
    #[serde(alias = "Always")]
    Always,
    #[serde(alias = "IfNotPresent", alias = "missing")]
    IfNotPresent,
    #[serde(alias = "Never")]
    Never,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Toleration {
    key: Option<String>,
    operator: Option<String>,
    value: Option<String>,
    effect: Option<String>,
    #[serde(alias = "toleration_seconds")]
    toleration_seconds: Option<i64>,
}

impl Table {
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
        let table: Self = settings.get(BACKEND)?;
        let fault = table.fault().map(|(key, why)| (key, Error::invalid(why)));
        match fault.or_else(|| Some(("pod", overlay::fault(&table.pod)?))) {
            Some((key, error)) => Err(setting_fault(settings, BACKEND, key, &error)),
            None => Ok(table),
        }
    }

    /// The first key with a value that no cluster would take, and why.
    fn fault(&self) -> Option<(&'static str, String)> {
        let bad_name = |key, name: &str| {
            let rule = "names are made of `a-z`, `0-9` and `-`";
            Some((key, format!("`{key}` cannot be `{name}`: {rule}")))
        };
        if let Some(name) = &self.namespace
            && !marks::is_dns_label(name)
        {
            return bad_name("namespace", name);
        }
        let objects = [
            ("service_account", self.service_account.as_slice()),
            ("priority_class", self.priority_class.as_slice()),
            ("pull_secrets", self.pull_secrets.as_slice()),
        ];
        for (key, names) in objects {
            if let Some(name) = names.iter().find(|name| !marks::is_object_name(name)) {
                return bad_name(key, name);
            }
        }
        for (key, map) in [("labels", &self.labels), ("annotations", &self.annotations)] {
            if let Some(name) = map.keys().find(|name| overlay::is_reserved(name)) {
                return Some((key, format!("`{name}` in `{key}` is set by opweave")));
            }
        }
        if !self.gpu_resource.contains('/') {
            let message = "`gpu_resource` is the name of a resource, such as `amd.com/gpu`";
            return Some(("gpu_resource", message.to_owned()));
        }
        let is_zero = self.request_timeout.is_zero();
        is_zero.then(|| ("request_timeout", "`request_timeout` is 0".to_owned()))
    }
}

impl Default for Table {
    fn default() -> Self {
        Self {
            kubeconfig: None,
            context: None,
            namespace: None,
            service_account: None,
            priority_class: None,
            pull_policy: None,
            pull_secrets: Vec::new(),
            node_selector: BTreeMap::new(),
            tolerations: Vec::new(),
            labels: BTreeMap::new(),
            annotations: BTreeMap::new(),
            gpu_resource: "nvidia.com/gpu".to_owned(),
            shm_size: None,
            bucket: None,
            shell: None,
            error_timeout: DEFAULT_ERROR_TIMEOUT,
            request_timeout: DEFAULT_REQUEST_TIMEOUT,
            pod: Map::new(),
        }
    }
}

impl Toleration {
    /// Tolerates the taint that keeps pods which do not ask for `resource` off its nodes.
    pub(crate) fn of_resource(resource: &str) -> Self {
        Self {
            key: Some(resource.to_owned()),
            operator: Some("Exists".to_owned()),
            effect: Some("NoSchedule".to_owned()),
            ..Self::default()
        }
    }
}

#[test]
fn the_schema_is_published() {
    opweave_schemas::assert_backend_published::<Table>(BACKEND);
}
