//! A local attempt as the supervisor sees it: one that this process started, or another's.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use opweave_backend::{
    Activity, Error, Exit, Facts, Failure, Locator, LogQuery, LogStream, Outcome, Progress,
    RESULT_FILE_VAR, ReplicaState, Result, Run, UserSignal, async_trait,
};
use opweave_job::Reason;
use rustix::process::Signal;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::sleep;

use crate::gang::{Gang, Gpus};
use crate::guard::{self, Event, Guard, Order, kill_marked};
use crate::log::Log;

/// How often a waiting job asks for its GPUs.
const GPU_INTERVAL: Duration = Duration::from_millis(200);

/// How often it checks on the jobs that hold them, which may mean asking Docker.
const RECLAIM_INTERVAL: Duration = Duration::from_secs(1);
/// How often processes that have no supervisor, or no guard, are looked for.
const ORPHAN_INTERVAL: Duration = Duration::from_millis(20);

/// An attempt that a task of this process looks after. Dropping it kills the workers.
pub(crate) struct Started {
    dir: PathBuf,
    is_joined: bool,
    news: Arc<News>,
    orders: mpsc::UnboundedSender<Order>,
}

struct News {
    progress: watch::Sender<Progress>,
    lost_output: OnceLock<String>,
    changed: Notify,
}

impl News {
    fn set(&self, progress: Progress) {
        if self.progress.send_replace(progress.clone()) != progress {
            self.changed.notify_one();
        }
    }
}

impl Started {
    /// Starts the workers now if their GPUs are free, so that a failure to is the launch's error.
    pub(crate) async fn new(mut gang: Gang) -> Result<Self> {
        let (guard, progress) = match gang.take_gpus()? {
            Gpus::Ready(gpus) => (Some(gang.start(gpus).await?), Progress::Running),
            Gpus::Busy(why) => (None, Progress::Queued(why)),
        };
        let (orders, mut received) = mpsc::unbounded_channel();
        let news = Arc::new(News {
            progress: watch::Sender::new(progress),
            lost_output: OnceLock::new(),
            changed: Notify::new(),
        });
        let started = Self {
            dir: gang.launch.attempt().dir().to_owned(),
            is_joined: gang.outer.is_some(),
            news: news.clone(),
            orders,
        };
        tokio::spawn(async move {
            let guard = match guard {
                Some(guard) => Ok(guard),
                None => start_in_turn(&mut gang, &news, &mut received).await,
            };
            let end = match guard {
                Ok(guard) => attend(&gang, guard, &news, &mut received).await,
                Err(outcome) => Progress::Ended(outcome),
            };
            drop(gang);
            news.set(end);
        });
        Ok(started)
    }
}

async fn start_in_turn(
    gang: &mut Gang,
    news: &News,
    orders: &mut mpsc::UnboundedReceiver<Order>,
) -> Result<Guard, Outcome> {
    let never_started = |error| Outcome::Failed(Failure::new(Reason::NeverStarted, error));
    let reclaim = async {
        loop {
            gang.reclaim_gpus().await;
            sleep(RECLAIM_INTERVAL).await;
        }
    };
    let take = async {
        loop {
            sleep(GPU_INTERVAL).await;
            match gang.take_gpus() {
                Ok(Gpus::Ready(gpus)) => return Ok(gpus),
                Ok(Gpus::Busy(why)) => news.set(Progress::Queued(why)),
                Err(error) => return Err(error),
            }
        }
    };
    let gpus = tokio::select! {
        biased;
        _ = orders.recv() => return Err(Outcome::Cancelled),
        gpus = take => gpus.map_err(never_started)?,
        never = reclaim => never,
    };
    let guard = gang.start(gpus).await.map_err(never_started)?;
    news.set(Progress::Running);
    Ok(guard)
}

/// Passes orders to the guard and its events to the supervisor, until no process is left.
async fn attend(
    gang: &Gang,
    mut guard: Guard,
    news: &News,
    orders: &mut mpsc::UnboundedReceiver<Order>,
) -> Progress {
    let job = gang.launch.attempt().job();
    let (workers, all) = (job.world_size() as usize, job.rank_count() as usize);
    let mut facts = Facts::new(vec![ReplicaState::Running; workers]);
    facts.services = vec![ReplicaState::Running; all - workers];
    // The guard stays until all that the workers started has gone too.
    facts.lingers = true;
    let (mut exits, mut is_done) = (0, false);
    loop {
        let event = tokio::select! {
            biased;
            event = guard.event() => event,
            order = orders.recv() => {
                let Some(order) = order else {
                    return Progress::Ended(Outcome::Cancelled);
                };
                guard.order(order);
                if !facts.gang_has_succeeded() && facts.suspects().is_empty() {
                    facts.stopped.get_or_insert(Outcome::Cancelled);
                }
                continue;
            }
        };
        let (index, exit) = match event {
            Some(Event::Exited { index, code }) => (index, Exit::Code(code)),
            Some(Event::Signalled { index, signal }) => (index, Exit::Signal(signal)),
            Some(Event::CannotLog { errno }) => {
                let cause = io::Error::from_raw_os_error(errno);
                let lost = format!("some output is lost, since the log cannot be written: {cause}");
                gang.launch.warn(news.lost_output.get_or_init(|| lost));
                news.changed.notify_one();
                continue;
            }
            Some(Event::TimedOut) => {
                let failure = Failure::new(Reason::TimedOut, "ran past its timeout");
                // An outcome that came first stands.
                if !facts.gang_has_succeeded() && facts.suspects().is_empty() {
                    facts.stopped = Some(Outcome::Failed(failure));
                }
                continue;
            }
            Some(event) => {
                is_done = matches!(event, Event::Done);
                continue;
            }
            None => break,
        };
        exits += 1;
        let (at, nth) = (i64::try_from(exits).ok(), index as usize);
        if let Some(state) = (facts.replicas.iter_mut().chain(&mut facts.services)).nth(nth) {
            *state = ReplicaState::ended(gang.failure(index, exit), at);
        }
        if nth < workers {
            facts.gang_ended = at;
        }
        news.set(facts.verdict());
    }
    if !is_done || exits < all {
        sweep(gang.launch.attempt().dir()).await;
        for states in [&mut facts.replicas, &mut facts.services] {
            states.retain(|state| *state != ReplicaState::Running);
        }
        facts.replicas.push(ReplicaState::Stopped);
        let message = "the process that guarded the workers was killed, and they with it";
        facts.unexplained = Some(Failure::new(Reason::Lost, message));
    }
    facts.lingers = false;
    facts.verdict()
}

/// Kills what a killed guard has left: the workers die with it, but their children do not.
async fn sweep(dir: &Path) {
    let mark = [
        RESULT_FILE_VAR.as_bytes(),
        b"=",
        dir.as_os_str().as_bytes(),
        b"/",
    ]
    .concat();
    while kill_marked(&mark) {
        sleep(ORPHAN_INTERVAL).await;
    }
}

fn signal_workers(dir: &Path, signal: UserSignal) -> Result<()> {
    if !Log::of(dir).has_writer()? {
        return Ok(());
    }
    let number = match signal {
        UserSignal::Usr1 => Signal::USR1,
        UserSignal::Usr2 => Signal::USR2,
    };
    guard::signal(dir, number)
        .map_err(|cause| Error::cannot(format_args!("send the workers {signal}"), cause))
}

/// The attempt's folder is all that is needed to find it.
fn locator() -> Locator {
    Locator::new(&crate::BACKEND)
}

#[async_trait]
impl Run for Started {
    fn locator(&self) -> Locator {
        locator()
    }

    async fn poll(&self) -> Result<Progress> {
        Ok(self.news.progress.borrow().clone())
    }

    async fn changed(&self) {
        self.news.changed.notified().await;
    }

    async fn signal(&self, signal: UserSignal) -> Result<()> {
        signal_workers(&self.dir, signal)
    }

    async fn terminate(&self, grace: Duration) -> Result<()> {
        // Nobody takes orders once the attempt has ended.
        let _ = self.orders.send(if grace.is_zero() {
            Order::Kill
        } else {
            Order::Terminate
        });
        Ok(())
    }

    async fn activity(&self) -> Result<Activity> {
        Ok(Log::of(&self.dir).activity())
    }

    async fn logs(&self, query: LogQuery) -> Result<LogStream> {
        Log::of(&self.dir).read(query, self.is_joined)
    }

    fn lost_output(&self) -> Option<String> {
        self.news.lost_output.get().cloned()
    }

    /// All that it leaves is in the job's folder.
    async fn remove(&self) -> Result<()> {
        Ok(())
    }
}

/// An attempt that another process started. Its log can always be read. It is polled only once that
/// process has died, and then its guard is already killing it.
pub(crate) struct Orphan {
    dir: PathBuf,
}

impl Orphan {
    pub(crate) fn new(dir: &Path) -> Self {
        Self {
            dir: dir.to_owned(),
        }
    }
}

#[async_trait]
impl Run for Orphan {
    fn locator(&self) -> Locator {
        locator()
    }

    async fn poll(&self) -> Result<Progress> {
        let message = "the process that supervised the job ended first, and its workers with it";
        let mut facts = Facts::default();
        facts.stopped = Some(Outcome::Failed(Failure::new(Reason::Lost, message)));
        facts.lingers = Log::of(&self.dir).has_writer()?;
        Ok(facts.verdict())
    }

    async fn changed(&self) {
        sleep(ORPHAN_INTERVAL).await;
    }

    async fn signal(&self, signal: UserSignal) -> Result<()> {
        signal_workers(&self.dir, signal)
    }

    async fn terminate(&self, _grace: Duration) -> Result<()> {
        Ok(())
    }

    async fn activity(&self) -> Result<Activity> {
        Ok(Log::of(&self.dir).activity())
    }

    async fn logs(&self, query: LogQuery) -> Result<LogStream> {
        Log::of(&self.dir).read(query, false)
    }

    async fn finish(&self) -> Result<()> {
        sweep(&self.dir).await;
        Ok(())
    }

    async fn remove(&self) -> Result<()> {
        Ok(())
    }
}
