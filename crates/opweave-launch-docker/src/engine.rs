//! A connection to one engine, shared by all the jobs that this process follows there.
//!
//! However many those are, there is one stream of events and one listing of containers at a time.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};
use std::{io, iter};

use bollard::errors::Error as Fault;
use bollard::query_parameters::{EventsOptions, ListContainersOptions};
use bollard::{API_DEFAULT_VERSION, Docker};
use futures::StreamExt;
use opweave_backend::calls::{backoff, log_retry, muted, retry_when, traced};
use opweave_backend::{Batcher, Error, ErrorKind, Result};
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use crate::container::{self, Container};
use crate::podman::{self, Podman};
use crate::{host, login};

/// How long the engine may take to begin an answer.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);
/// The same for the first request, which asks only for its version.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// The least time between two listings.
const LIST_INTERVAL: Duration = Duration::from_millis(100);
/// How often a listing is tried again when a container that it held has gone meanwhile.
const LIST_RETRIES: usize = 9;
/// How many attempts one listing asks for, all in its URL.
const MAX_LISTED: usize = 200;
/// How often to look when no event comes, in case one was missed.
const QUIET_INTERVAL: Duration = Duration::from_secs(2);
/// The pause before a broken stream is opened again.
pub(crate) const RECONNECT_PAUSE: Duration = Duration::from_secs(1);
/// How many of a job's containers are made, signalled or deleted at once.
pub(crate) const AT_ONCE: usize = 8;

#[derive(Debug)]
pub(crate) struct Engine {
    pub(crate) host: String,
    pub(crate) api: Docker,
    pub(crate) podman: Option<Podman>,
    attempts: Batcher<String, Vec<Container>>,
    news: watch::Sender<()>,
    listener: OnceLock<AbortHandle>,
}

/// Tells whether anything has happened since it was last [cleared](News::clear).
#[derive(Clone, Debug)]
pub(crate) struct News(watch::Receiver<()>);

impl Engine {
    pub(crate) async fn connect(host: &str) -> Result<Arc<Self>> {
        let seconds = REQUEST_TIMEOUT.as_secs();
        let client = if host::is_local(host) {
            Docker::connect_with_unix(host, seconds, API_DEFAULT_VERSION)
        } else {
            Docker::connect_with_http(host, seconds, API_DEFAULT_VERSION)
        };
        let negotiated = call("ask for the version", async {
            let client = client?;
            tokio::try_join!(client.clone().negotiate_version(), client.version())
        });
        let (api, version) = (timeout(CONNECT_TIMEOUT, negotiated).await)
            .unwrap_or(Err(Fault::RequestTimeoutError))
            .map_err(|fault| unreachable_engine(host, fault))?;
        let api = api.with_request_modifier(login::make_url_safe);
        let for_batches = api.clone();
        Ok(Arc::new(Self {
            host: host.to_owned(),
            attempts: Batcher::new(LIST_INTERVAL, MAX_LISTED, move |names: Vec<String>| {
                let patterns = names.iter().map(|name| container::name_pattern(name));
                by_attempt(for_batches.clone(), filter("name", patterns))
            }),
            api,
            podman: Podman::of(&version),
            news: watch::Sender::new(()),
            listener: OnceLock::new(),
        }))
    }

    /// The containers of the attempt called `name`.
    pub(crate) async fn containers(&self, name: &str) -> Result<Vec<Container>> {
        let found = self.attempts.get(name.to_owned()).await?;
        Ok(found.unwrap_or_default())
    }

    /// The containers that have `label`, which is `KEY` or `KEY=VALUE`, by their attempt's name.
    pub(crate) async fn labelled(&self, label: String) -> Result<HashMap<String, Vec<Container>>> {
        by_attempt(self.api.clone(), filter("label", [label])).await
    }

    pub(crate) fn news(&self) -> News {
        self.listener.get_or_init(|| {
            let listener = listen(self.api.clone(), self.news.clone(), SystemTime::now());
            tokio::spawn(listener).abort_handle()
        });
        News(self.news.subscribe())
    }

    /// Announces a change that the engine knows nothing of.
    pub(crate) fn announce(&self) {
        self.news.send_replace(());
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if let Some(listener) = self.listener.get() {
            listener.abort();
        }
    }
}

impl News {
    /// Call this before looking, so that what happens during the look is not missed.
    pub(crate) fn clear(&mut self) {
        self.0.mark_unchanged();
    }

    /// Returns when it is worth looking again.
    pub(crate) async fn wait(&mut self) {
        let _ = timeout(QUIET_INTERVAL, self.0.changed()).await;
    }
}

async fn listen(api: Docker, news: watch::Sender<()>, mut since: SystemTime) {
    let mut filters = filter("event", ["start", "die", "destroy"].map(str::to_owned));
    filters.extend(filter("label", [container::ATTEMPT.to_owned()]));
    loop {
        let seconds = since.duration_since(SystemTime::UNIX_EPOCH);
        let mut events = api.events(Some(EventsOptions {
            // The engine replays what happened while the stream was being opened.
            since: Some(seconds.unwrap_or_default().as_secs().to_string()),
            until: None,
            filters: Some(filters.clone()),
        }));
        while let Some(Ok(_)) = events.next().await {
            news.send_replace(());
        }
        since = SystemTime::now();
        log_retry("Docker's stream of events broke off", RECONNECT_PAUSE);
        sleep(RECONNECT_PAUSE).await;
    }
}

async fn by_attempt(
    api: Docker,
    filters: HashMap<String, Vec<String>>,
) -> Result<HashMap<String, Vec<Container>>> {
    let options = ListContainersOptions {
        all: true,
        filters: Some(filters),
        ..Default::default()
    };
    let list = || {
        call(
            "list containers",
            api.list_containers(Some(options.clone())),
        )
    };
    let pauses = backoff(LIST_INTERVAL, LIST_INTERVAL).with_max_times(LIST_RETRIES);
    let listed = retry_when(pauses, |fault| status(fault) == Some(404), list).await;
    let listed = listed.map_err(|fault| failed("list containers", &fault))?;
    let mut attempts = HashMap::<_, Vec<_>>::new();
    for container in listed.into_iter().filter_map(Container::of) {
        let attempt = attempts.entry(container.attempt.clone()).or_default();
        attempt.push(container);
    }
    Ok(attempts)
}

pub(crate) fn filter(
    key: &str,
    values: impl IntoIterator<Item = String>,
) -> HashMap<String, Vec<String>> {
    HashMap::from([(key.to_owned(), values.into_iter().collect())])
}

/// Logs one call to the engine.
pub(crate) async fn call<T>(
    to: &str,
    call: impl Future<Output = Result<T, Fault>>,
) -> Result<T, Fault> {
    traced(&format!("Docker: {to}"), muted(call)).await
}

/// The HTTP status, if the engine answered. For a container that is gone, it is always 404.
pub(crate) fn status(fault: &Fault) -> Option<u16> {
    match fault {
        Fault::DockerResponseServerError { message, .. } if podman::says_gone(message) => Some(404),
        Fault::DockerResponseServerError { status_code, .. } => Some(*status_code),
        _ => None,
    }
}

/// The error of a call about a job that has been launched.
pub(crate) fn failed(to: impl Display, fault: &Fault) -> Error {
    error(ErrorKind::Other, to, fault)
}

/// The error of a call on the way to starting a job.
pub(crate) fn refused(to: impl Display, fault: &Fault) -> Error {
    error(ErrorKind::NeverStarted, to, fault)
}

fn error(kind: ErrorKind, to: impl Display, fault: &Fault) -> Error {
    match fault {
        Fault::DockerResponseServerError { .. } | Fault::DockerStreamError { .. } => {
            Error::new(kind, format_args!("Docker cannot {to}: {}", cause(fault)))
        }
        _ => Error::unavailable(format_args!(
            "cannot reach the Docker engine to {to}: {}",
            cause(fault)
        )),
    }
}

fn unreachable_engine(host: &str, fault: Fault) -> Error {
    let message = format!(
        "cannot reach the Docker engine at {host}: {}",
        cause(&fault)
    );
    let io = innermost(&fault).downcast_ref::<io::Error>();
    let error = match io.map(io::Error::kind) {
        Some(io::ErrorKind::PermissionDenied) => Error::new(ErrorKind::Denied, message)
            .with_hint("join the `docker` group and log in again, or use rootless Docker"),
        _ => Error::unavailable(message).with_hint("start Docker, or point DOCKER_HOST at it"),
    };
    error.with_source(fault)
}

fn innermost(fault: &Fault) -> &(dyn std::error::Error + 'static) {
    let causes = iter::successors(Some(fault as &dyn std::error::Error), |cause| {
        cause.source()
    });
    causes.last().unwrap_or(fault)
}

/// The engine's own words, or else the innermost cause.
pub(crate) fn cause(fault: &Fault) -> String {
    match fault {
        Fault::DockerResponseServerError { message, .. }
        | Fault::DockerStreamError { error: message } => message.trim().to_owned(),
        Fault::SocketNotFoundError(_) => "there is no such socket".to_owned(),
        Fault::RequestTimeoutError => "it does not answer".to_owned(),
        _ => innermost(fault).to_string(),
    }
}
