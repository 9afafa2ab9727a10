//! Calls to the API server, each with a time limit and an error that says what was being done.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use futures::AsyncBufRead;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::Resource;
use kube::api::{
    AttachParams, DeleteParams, ListParams, LogParams, Patch, PatchParams, PostParams,
};
use kube::core::Request;
use opweave_backend::calls::{muted, retry, traced};
use opweave_backend::{Error, ErrorKind, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Target;
use super::error::explain;
use super::login::Login;
use crate::marks;

const PAGE_SIZE: u32 = 500;

/// A built-in kind of object that lives in a namespace.
pub(crate) trait Kind:
    Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + DeserializeOwned
{
}

impl<K> Kind for K where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + Debug
        + DeserializeOwned
{
}

#[derive(Clone)]
pub(crate) struct Api {
    login: Arc<Login>,
    pub(crate) timeout: Duration,
}

#[derive(Deserialize)]
struct Page<T> {
    items: Vec<T>,
    metadata: kube::core::ListMeta,
}

impl Api {
    pub(super) async fn new(target: &Target, timeout: Duration) -> Result<Self> {
        let login = Arc::new(Login::new(target).await?);
        Ok(Self { login, timeout })
    }

    pub(crate) fn namespace(&self) -> &str {
        self.login.namespace()
    }

    /// The API server's host and port.
    pub(crate) fn server(&self) -> &str {
        &self.login.server
    }

    pub(super) fn of<K: Kind>(&self) -> kube::Api<K> {
        kube::Api::default_namespaced(self.login.client())
    }

    /// The objects that have `labels`.
    pub(crate) async fn list<K: Kind>(&self, labels: &str) -> Result<Vec<K>> {
        let params = ListParams::default().labels(labels);
        self.list_at(&self.path::<K>(), params).await
    }

    /// The objects that have `fields`.
    pub(crate) async fn list_where<K: Kind>(&self, fields: &str) -> Result<Vec<K>> {
        let params = ListParams::default().fields(fields);
        self.list_at(&self.path::<K>(), params).await
    }

    /// Every page of the collection at `path`.
    pub(crate) async fn list_at<T: DeserializeOwned>(
        &self,
        path: &str,
        params: ListParams,
    ) -> Result<Vec<T>> {
        let doing = format!("list {}", path.rsplit('/').next().unwrap_or(path));
        let mut params = params.limit(PAGE_SIZE);
        let mut items = Vec::new();
        loop {
            let request = Request::new(path).list(&params).map_err(Error::other)?;
            let client = self.login.client();
            let page: Page<T> = self.call(&doing, client.request(request)).await?;
            items.extend(page.items);
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(items);
            }
        }
    }

    /// Whether the cluster has the API `group`. Any user may ask.
    pub(crate) async fn serves(&self, group: &str) -> Result<bool> {
        let client = self.login.client();
        let all = client.list_api_groups();
        let all = self.call("list the cluster's APIs", all).await?;
        Ok(all.groups.iter().any(|it| it.name == group))
    }

    pub(crate) async fn namespace_labels(&self) -> Result<BTreeMap<String, String>> {
        let api = kube::Api::<Namespace>::all(self.login.client());
        let namespace = self.call("read the namespace", api.get(self.namespace()));
        Ok(namespace.await?.metadata.labels.unwrap_or_default())
    }

    /// The object as the cluster's webhooks would leave it, and their warnings. Creates nothing.
    pub(crate) async fn rehearse<K: Kind>(&self, manifest: &Value) -> Option<(K, String)> {
        let params = PostParams {
            dry_run: true,
            ..PostParams::default()
        };
        let body = manifest.to_string().into_bytes();
        let request = Request::new(self.path::<K>()).create(&params, body).ok()?;
        let ask = async {
            let answer = self.login.client().send(request.map(Into::into)).await?;
            let (head, body) = answer.into_parts();
            Ok((head, body.collect_bytes().await?))
        };
        let (head, body) = self.call("try out a launch", ask).await.ok()?;
        let warnings = head.headers.get_all("warning").iter();
        let warnings = warnings.filter_map(|it| it.to_str().ok()).collect();
        let object = serde_json::from_slice(&body).ok();
        Some((object.filter(|_| head.status.is_success())?, warnings))
    }

    /// Gives nothing if the object exists already, as it does when only the answer was lost.
    pub(crate) async fn create<K: Kind>(&self, manifest: &Value) -> Result<Option<K>> {
        let create = || async {
            let body = manifest.to_string().into_bytes();
            let request = Request::new(self.path::<K>()).create(&PostParams::default(), body);
            let mut request = request.map_err(kube::Error::BuildRequest)?;
            // Otherwise a misspelt field of an overlay is dropped in silence.
            let uri = format!("{}?fieldValidation=Strict", self.path::<K>()).parse();
            if let Ok(uri) = uri {
                *request.uri_mut() = uri;
            }
            match self.login.client().request(request).await {
                Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(None),
                other => other.map(Some),
            }
        };
        let name = manifest["metadata"]["name"].as_str().unwrap_or_default();
        self.change(&about::<K>("create", name), create).await
    }

    /// An object that is gone needs no change.
    pub(crate) async fn patch<K: Kind>(&self, name: &str, patch: &Value) -> Result<()> {
        let (api, params, patch) = (self.of::<K>(), PatchParams::default(), Patch::Merge(patch));
        let doing = about::<K>("change", name);
        unless_gone(
            self.change(&doing, || api.patch(name, &params, &patch))
                .await,
        )
    }

    /// Says whether there is such an object.
    pub(crate) async fn add_owner<K: Kind>(&self, name: &str, owner: &Value) -> Result<bool> {
        // Owners are merged by their ids, and only the object's metadata comes back.
        let patch =
            Patch::Strategic(serde_json::json!({ "metadata": { "ownerReferences": [owner] } }));
        let send = || async {
            let request = Request::new(self.path::<K>()).patch_metadata(
                name,
                &PatchParams::default(),
                &patch,
            );
            let request = request.map_err(kube::Error::BuildRequest)?;
            self.login.client().request::<Value>(request).await
        };
        match self.change(&about::<K>("change", name), send).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            answer => answer.map(|_| true),
        }
    }

    pub(crate) async fn delete<K: Kind>(&self, name: &str, params: &DeleteParams) -> Result<()> {
        let (api, doing) = (self.of::<K>(), about::<K>("delete", name));
        unless_gone(self.change(&doing, || api.delete(name, params)).await)
    }

    /// The output of a pod's container. Only the wait for its start has a time limit.
    pub(crate) async fn log(
        &self,
        pod: &str,
        params: &LogParams,
    ) -> Result<Pin<Box<dyn AsyncBufRead + Send>>> {
        let request = Request::new(self.path::<Pod>()).logs(pod, params);
        let client = self.login.client();
        let stream = client.request_stream(request.map_err(Error::other)?);
        let doing = about::<Pod>("read the output of", pod);
        Ok(Box::pin(self.call(&doing, stream).await?))
    }

    /// Runs `command` in a pod's worker container, once.
    pub(crate) async fn exec(&self, pod: &str, doing: &str, command: &[String]) -> Result<()> {
        let run = async {
            let params = AttachParams::default().container(marks::CONTAINER);
            let api = self.of::<Pod>();
            let mut process = api.exec(pod, command, &params.stderr(false)).await?;
            Ok(match process.take_status() {
                Some(status) => status.await,
                None => None,
            })
        };
        let status = self.call(doing, run).await?.unwrap_or_default();
        if status.status.as_deref() == Some("Success") {
            return Ok(());
        }
        let why = status.message.as_deref().unwrap_or("the connection broke");
        Err(Error::other(format_args!("cannot {doing}: {why}")))
    }

    fn path<K: Kind>(&self) -> String {
        K::url_path(&(), Some(self.namespace()))
    }

    /// Every change that is made can be made twice without harm.
    async fn change<T, F>(&self, doing: &str, send: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = kube::Result<T>>,
    {
        retry(|| self.call(doing, send())).await
    }

    async fn call<T>(&self, doing: &str, call: impl Future<Output = kube::Result<T>>) -> Result<T> {
        traced(&format!("Kubernetes: {doing}"), self.answer(doing, call)).await
    }

    async fn answer<T>(
        &self,
        doing: &str,
        call: impl Future<Output = kube::Result<T>>,
    ) -> Result<T> {
        match tokio::time::timeout(self.timeout, muted(call)).await {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(error)) => {
                if matches!(&error, kube::Error::Api(status) if status.code == 401) {
                    self.login.renew().await;
                }
                Err(explain(&error, doing, self.server()))
            }
            Err(_) => Err(Error::unavailable(format_args!(
                "cannot reach Kubernetes at {}: no answer within the `request_timeout` of {:?}",
                self.server(),
                self.timeout
            ))),
        }
    }
}

fn about<K: Kind>(verb: &str, name: &str) -> String {
    format!("{verb} the {} {name}", K::kind(&()))
}

fn unless_gone<T>(answer: Result<T>) -> Result<()> {
    match answer {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    }
}
