//! Launching and following jobs, on a runtime that goes on supervising them between calls.

use std::ffi::OsString;
use std::path::PathBuf;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, process};

use futures::channel::oneshot;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryStreamExt};
use opweave::job::{Config, JobId, JobSpec, Status};
use opweave::launch::{
    self, JobHandle, LogQuery, Many, Notice, QueueQuery, Stream::Stderr, Summary,
};
use opweave::text::Source;
use parking_lot::Mutex;
use pyo3::prelude::*;
use tokio::runtime::{self, Runtime};

use crate::errors::{of_launch, raise, usage};
use crate::select::Selection;
use crate::waiting::{Closable, seconds};

/// How often a wait looks for Ctrl-C.
const SIGNAL_CHECK: Duration = Duration::from_millis(25);

/// A status as JSON, and as a sentence.
type Report = (String, String);

/// The job as JSON, and whether each role has said how many GPUs it needs.
#[pyfunction]
pub(crate) fn read_job(path: PathBuf) -> PyResult<(String, Vec<bool>)> {
    let job = JobSpec::read(path).map_err(usage)?;
    let given = job
        .roles
        .iter()
        .map(|it| it.resources.given_gpus().is_some());
    Ok((serde_json::to_string(&job).map_err(usage)?, given.collect()))
}

pub(crate) fn parse_job(json: String) -> PyResult<JobSpec> {
    JobSpec::from_source(&Source::from_bytes("the job", json).map_err(usage)?).map_err(usage)
}

#[pyclass(frozen, module = "opweave._native")]
pub(crate) struct Launchers {
    launchers: launch::Launchers,
    warnings: Arc<Mutex<Vec<String>>>,
    /// What the last dry run would ship.
    files: Arc<Mutex<String>>,
}

#[pymethods]
impl Launchers {
    #[new]
    fn new(keeper: Vec<OsString>, profile: Option<&str>) -> PyResult<Self> {
        let config =
            Config::load().and_then(|it| profile.into_iter().try_fold(it, Config::profile));
        let warnings = Arc::<Mutex<Vec<_>>>::default();
        let files = Arc::<Mutex<String>>::default();
        let (heard, listed) = (Arc::clone(&warnings), Arc::clone(&files));
        let launchers = launch::launchers()
            .config(config.map_err(usage)?)
            .keeper(keeper)
            .on_notice(move |notice| match notice {
                Notice::Warning(text) | Notice::Advice(text) => heard.lock().push(text),
                Notice::Code(text) => *listed.lock() = text + "\n\n",
                _ => {}
            });
        Ok(Self {
            launchers,
            warnings,
            files,
        })
    }

    fn take_warnings(&self) -> Vec<String> {
        mem::take(&mut self.warnings.lock())
    }

    fn launch(&self, py: Python<'_>, job: String, detach: bool) -> PyResult<Handle> {
        launch_with(py, &self.launchers, parse_job(job)?, detach)
    }

    fn rerun(&self, py: Python<'_>, job: &Handle, detach: bool) -> PyResult<Handle> {
        let launchers = self.launchers.clone().like(job.0.id());
        launch_with(py, &launchers, job.0.recorded().map_err(of_launch)?, detach)
    }

    fn dry_run(&self, py: Python<'_>, job: String) -> PyResult<String> {
        let request = block_on(py, self.launchers.dry_run(parse_job(job)?), None)?;
        Ok(mem::take(&mut *self.files.lock()) + &request)
    }

    fn find(&self, py: Python<'_>, job: &str) -> PyResult<Handle> {
        block_on(py, self.launchers.find(job), None).map(Handle)
    }

    fn launch_all(&self, py: Python<'_>, job: String, detach: bool) -> PyResult<Vec<Handle>> {
        self.start_all(py, parse_job(job)?.into(), detach)
    }

    fn rerun_all(&self, py: Python<'_>, jobs: Vec<String>, detach: bool) -> PyResult<Vec<Handle>> {
        let ids = block_on(py, self.launchers.find_all(&jobs), None)?;
        self.start_all(py, ids.into(), detach)
    }

    fn find_all(&self, py: Python<'_>, jobs: Vec<String>) -> PyResult<Vec<Handle>> {
        self.handles(py, block_on(py, self.launchers.find_latest(&jobs), None)?)
    }

    fn wait_all(&self, py: Python<'_>, jobs: Vec<String>, timeout: Option<f64>) -> PyResult<()> {
        let wait = async {
            self.launchers
                .wait_all(&self.launchers.find_all(&jobs).await?)
                .await
        };
        block_on(py, wait, seconds(timeout)?).map(drop)
    }

    fn terminate_all(&self, py: Python<'_>, jobs: Vec<String>, grace: Option<f64>) -> PyResult<()> {
        let ids = block_on(py, self.launchers.find_all(&jobs), None)?;
        block_on(
            py,
            self.launchers.terminate_all(&ids, seconds(grace)?),
            None,
        )
        .map(drop)
    }

    fn list(&self, py: Python<'_>, backend: Option<&str>, pattern: &str) -> PyResult<Vec<Report>> {
        let jobs = block_on(py, self.launchers.summaries(backend, pattern), None)?;
        Ok(jobs.iter().map(report).collect())
    }

    fn rank(&self, py: Python<'_>, job: String) -> PyResult<Selection> {
        block_on(py, self.launchers.rank(&mut parse_job(job)?, None), None).map(Selection)
    }

    fn queues(
        &self,
        py: Python<'_>,
        backend: &str,
        pattern: &str,
        regions: Vec<String>,
    ) -> PyResult<Selection> {
        let mut query = QueueQuery::new(pattern);
        query.regions = regions;
        let listing = block_on(py, self.launchers.queues(backend, query), None)?;
        self.warnings.lock().extend(listing.warnings);
        Ok(Selection::of(listing.queues))
    }
}

impl Launchers {
    fn start_all(&self, py: Python<'_>, jobs: Many, detach: bool) -> PyResult<Vec<Handle>> {
        let (cancel, cancelled) = oneshot::channel::<()>();
        let mut start = pin!(self.launchers.start_all(jobs, detach, cancelled.map(drop)));
        match poll_until(py, start.as_mut(), None) {
            Ok(ids) => self.handles(py, ids.map_err(of_launch)?),
            Err(interrupt) => {
                drop(cancel);
                if let Ok(too_late) = poll_until(py, start, None)? {
                    block_on(py, self.launchers.terminate_all(&too_late, None), None)?;
                }
                Err(interrupt)
            }
        }
    }

    fn handles(&self, py: Python<'_>, ids: Vec<JobId>) -> PyResult<Vec<Handle>> {
        let handle = |id| block_on(py, self.launchers.attach(id), None).map(Handle);
        ids.iter().map(handle).collect()
    }
}

fn launch_with(
    py: Python<'_>,
    launchers: &launch::Launchers,
    job: JobSpec,
    detach: bool,
) -> PyResult<Handle> {
    let (cancel, cancelled) = oneshot::channel::<()>();
    let mut launch = pin!(async {
        if !detach {
            return launchers.launch_until(job, cancelled.map(drop)).await;
        }
        let id = launchers.detach_until(job, cancelled.map(drop)).await?;
        launchers.attach(&id).await
    });
    match poll_until(py, launch.as_mut(), None) {
        Ok(handle) => handle.map(Handle).map_err(of_launch),
        Err(interrupt) => {
            // Leave nothing behind, unless the user insists with a second Ctrl-C.
            drop(cancel);
            if let Ok(too_late) = poll_until(py, launch, None)? {
                block_on(py, too_late.terminate(None), None)?;
            }
            Err(interrupt)
        }
    }
}

#[pyclass(frozen, module = "opweave._native")]
pub(crate) struct Handle(JobHandle);

#[pymethods]
impl Handle {
    #[getter]
    fn id(&self) -> String {
        self.0.id().to_string()
    }

    #[getter]
    fn rank_count(&self) -> Option<u32> {
        self.0.spec().map(JobSpec::rank_count)
    }

    #[getter]
    fn services(&self) -> std::collections::BTreeMap<u32, String> {
        self.0
            .spec()
            .map(JobSpec::service_names)
            .unwrap_or_default()
    }

    fn poll(&self, py: Python<'_>) -> PyResult<Report> {
        block_on(py, self.0.poll(), None).map(|status| in_full(&self.0, status))
    }

    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Report> {
        block_on(py, self.0.wait(), seconds(timeout)?).map(|status| in_full(&self.0, status))
    }

    fn terminate(&self, py: Python<'_>, grace: Option<f64>) -> PyResult<Report> {
        block_on(py, self.0.terminate(seconds(grace)?), None).map(|status| in_full(&self.0, status))
    }

    fn signal(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        block_on(py, self.0.signal(name.parse().map_err(of_launch)?), None)
    }

    fn silence(&self, py: Python<'_>) -> PyResult<Option<f64>> {
        Ok(block_on(py, self.0.silence(), None)?.map(|it| it.as_secs_f64()))
    }

    fn remove(&self, py: Python<'_>, folder: bool) -> PyResult<()> {
        match folder {
            true => block_on(py, self.0.clone().remove_with_folder(), None),
            false => block_on(py, self.0.clone().remove(), None),
        }
    }

    fn changes(&self) -> PyResult<Stream> {
        let _within = runtime()?.enter();
        let job = self.0.clone();
        let changes = (self.0.changes()).map_ok(move |status| Item::Status(in_full(&job, status)));
        Ok(Stream(Closable::new(changes.boxed())))
    }

    fn logs(
        &self,
        rank: Option<u32>,
        attempt: Option<u32>,
        follow: bool,
        tail: Option<usize>,
    ) -> PyResult<Stream> {
        let _within = runtime()?.enter();
        let mut query = LogQuery::default();
        (query.rank, query.attempt, query.follow) = (rank, attempt, follow);
        query.tail = tail;
        let chunks = self
            .0
            .logs(query)
            .map_ok(|chunk| Item::Output(chunk.rank, chunk.stream == Stderr, chunk.bytes));
        Ok(Stream(Closable::new(chunks.boxed())))
    }
}

#[derive(IntoPyObject)]
enum Item {
    Status(Report),
    /// The rank, whether it wrote to stderr, and what.
    Output(u32, bool, Vec<u8>),
}

#[pyclass(frozen, module = "opweave._native")]
pub(crate) struct Stream(Closable<BoxStream<'static, launch::Result<Item>>>);

#[pymethods]
impl Stream {
    fn __iter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<Item>> {
        (self.0).borrow("the stream", |stream| block_on(py, stream.try_next(), None))
    }
}

fn report(job: &Summary) -> Report {
    (serde_json::json!(job).to_string(), job.status.to_string())
}

fn in_full(job: &JobHandle, status: Status) -> Report {
    let mut summary = job.summary();
    summary.status = status;
    report(&summary)
}

fn block_on<T: Send>(
    py: Python<'_>,
    future: impl Future<Output = launch::Result<T>> + Send,
    timeout: Option<Duration>,
) -> PyResult<T> {
    poll_until(py, pin!(future), timeout)?.map_err(of_launch)
}

/// Fails on Ctrl-C or at the timeout, and `future` can then be taken up again.
fn poll_until<T: Send>(
    py: Python<'_>,
    mut future: Pin<&mut (impl Future<Output = T> + Send)>,
    timeout: Option<Duration>,
) -> PyResult<T> {
    let (runtime, start) = (runtime()?, Instant::now());
    loop {
        let slice = async { tokio::time::timeout(SIGNAL_CHECK, future.as_mut()).await };
        if let Ok(output) = py.detach(|| runtime.block_on(slice)) {
            return Ok(output);
        }
        py.check_signals()?;
        if let Some(timeout) = timeout.filter(|&timeout| start.elapsed() >= timeout) {
            return Err(raise(
                "WaitTimeout",
                format!("the job has not ended after {timeout:?}"),
            ));
        }
    }
}

/// One for each process, since a fork leaves the worker thread behind.
fn runtime() -> PyResult<&'static Runtime> {
    static RUNTIME: Mutex<Option<(u32, &'static Runtime)>> = Mutex::new(None);
    let mut slot = RUNTIME.lock();
    if let Some((_, runtime)) = slot.filter(|&(owner, _)| owner == process::id()) {
        return Ok(runtime);
    }
    let runtime = runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()?;
    Ok(slot.insert((process::id(), Box::leak(Box::new(runtime)))).1)
}
