//! Launching jobs, and their records.

#![allow(clippy::unwrap_used, reason = "a test's helpers")]

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use opweave::job::{JobId, JobSpec, Reason, Role, State, Status};
use opweave::launch::backend::{
    Attach, Attempt, Detached, Exit, Failure, Launch, Locator, Outcome, Placement, Progress, Run,
    async_trait, meeting_env,
};
use opweave::launch::conformance::{Feature, Suite};
use opweave::launch::{
    Error, ErrorKind, Hook, JobHandle, Launcher, Launchers, Listing, LocalLauncher, LogChunk,
    LogQuery, LogStream, Notice, QueueQuery, Result, Stream, launchers,
};
use opweave::select::{Environment, InstanceType, JobQueue};
use tempfile::TempDir;

fn sh(script: &str) -> Role {
    Role::new(["sh", "-c", script])
}

fn machine() -> (TempDir, Launchers) {
    let state = TempDir::new().unwrap();
    let launchers = launchers().state_dir(state.path());
    (state, launchers)
}

async fn output(job: &JobHandle, rank: u32, stream: Stream) -> Vec<u8> {
    let (mut logs, mut bytes) = (
        job.logs(LogQuery::default().rank(rank).follow()),
        Vec::new(),
    );
    while let Some(chunk) = logs.next().await {
        let chunk = chunk.unwrap();
        if chunk.stream == stream {
            bytes.extend(chunk.bytes);
        }
    }
    bytes
}

#[test]
fn a_job_runs_without_a_runtime() {
    let (state, launchers) = machine();
    let printed = state.path().join("printed");
    let job = JobSpec::new(sh("[ $RANK = 0 ] || echo $RANK of $WORLD_SIZE").replicas(2));
    let status = launchers.run(job, File::create(&printed).unwrap(), std::io::sink());
    assert_eq!(status.unwrap().state, State::Succeeded);
    assert_eq!(fs::read_to_string(printed).unwrap(), "[1] 1 of 2\n");

    let refused = opweave::launch::run(JobSpec::new(sh("true")).on("nowhere"));
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Invalid);
}

#[tokio::test]
async fn a_failure_is_followed_and_explained() {
    let (_state, launchers) = machine();
    let job = JobSpec::new(sh("[ $RANK = 0 ] || { echo no data >&2; exit 3; }").replicas(2));
    assert!(
        launchers
            .dry_run(job.clone())
            .await
            .unwrap()
            .contains("no data")
    );
    let job = launchers.launch(job.retries(1)).await.unwrap();
    let status = job.follow(std::io::sink(), std::io::sink()).await.unwrap();
    assert_eq!(
        (
            status.reason,
            status.failed_rank,
            status.exit_code,
            status.attempt
        ),
        (Some(Reason::Exited), Some(1), Some(3), 2)
    );
    assert_eq!(job.last_lines(1, 5).await.unwrap(), ["no data"]);
    assert_eq!(job.changes().next().await, Some(Ok(status)));
}

#[tokio::test]
async fn a_job_is_found_cancelled_and_removed() {
    let (_state, launchers) = machine();
    let job = JobSpec::new(Role::new(["sleep", "600"])).named("night shift");
    let job = launchers
        .launch_until(job, std::future::pending())
        .await
        .unwrap();
    let id: JobId = job.id().to_string().parse().unwrap();
    let attached = launchers.attach(&id).await.unwrap();
    assert_eq!(attached.poll().await.unwrap().state, State::Running);
    assert_eq!(attached.spec().unwrap().on.as_deref(), Some("local"));

    let found = launchers.find("night shift").await.unwrap();
    let status = found.terminate(Some(Duration::from_secs(1))).await.unwrap();
    assert_eq!(status.state, State::Cancelled);
    assert_eq!(
        launchers.list(None).await.unwrap(),
        [job.wait().await.unwrap()]
    );
    found.remove().await.unwrap();
    assert_eq!(
        launchers.attach(&id).await.unwrap_err().kind(),
        ErrorKind::NotFound
    );
}

struct Policy(Arc<Mutex<Vec<bool>>>);

#[async_trait]
impl Hook for Policy {
    async fn before_launch(&self, job: &mut JobSpec) -> Result<()> {
        job.roles[0].env.insert("TEAM".into(), "speech".into());
        match job.name {
            Some(_) => Ok(()),
            None => Err(Error::invalid("the job has no name").with_hint("name it")),
        }
    }

    async fn after_launch(&self, _: &JobSpec, outcome: Result<&JobId, &Error>) {
        self.0.lock().unwrap().push(outcome.is_ok());
    }
}

#[tokio::test]
async fn a_hook_changes_or_refuses_a_job() {
    let ((_state, launchers), launched) = (machine(), Arc::default());
    let launchers = launchers.hook(Policy(Arc::clone(&launched)));
    let job = JobSpec::new(sh("echo $TEAM"));
    let refusal = launchers.launch(job.clone()).await.unwrap_err();
    assert_eq!(refusal.to_string(), "the job has no name\nhint: name it");
    let job = launchers.launch(job.named("train")).await.unwrap();
    assert_eq!(output(&job, 0, Stream::Stdout).await, b"speech\n");
    assert_eq!(*launched.lock().unwrap(), [true]);
}

/// A backend whose attempts print a few variables, and of which only a second one succeeds.
struct Farm;

/// The attempt's number, and what it prints.
struct FarmRun(u32, String);

#[async_trait]
impl Launcher for Farm {
    fn backend(&self) -> &str {
        "farm"
    }

    fn accepts(&self, job: &JobSpec) -> Result<()> {
        let table: BTreeMap<String, String> = job.settings.get("farm")?;
        match table.keys().find(|key| *key != "site") {
            Some(key) => Err(Error::invalid(format!("unknown key `{key}`"))),
            None => Ok(()),
        }
    }

    fn has_queues(&self) -> bool {
        true
    }

    fn detached(&self, _: &JobSpec) -> Detached {
        Detached::default().gang_stop(true).timeout(true)
    }

    async fn queues(&self, _: &QueueQuery) -> Result<Listing> {
        let queue = |name, gpus| {
            let host = InstanceType::new("host", 8, 4096).with_gpus(gpus);
            JobQueue::new(name)
                .with_environment(Environment::new(name, 64).with_instance_type(host))
        };
        Ok(Listing::new(vec![queue("gpu-a", 1), queue("gpu-b", 8)]))
    }

    async fn place(&self, _: &JobSpec, _: Option<&JobQueue>) -> Result<Placement> {
        let placement = Placement::default().scope("east").setting("site", "east");
        Ok(placement.details(&"head-node"))
    }

    fn render(&self, attempt: &Attempt) -> Result<String> {
        let mut env = meeting_env(&attempt.details::<String>().unwrap(), 1, 2);
        env.extend(attempt.rank_env(&attempt.job().replicas().next().unwrap()));
        let name = attempt.job().name_or_default();
        Ok(format!(
            "{name} {} {}\n",
            env["MASTER_ADDR"], env["OPWEAVE_ATTEMPT"]
        ))
    }

    async fn launch(&self, launch: &Launch) -> Result<Box<dyn Run>> {
        launch.check_cancelled()?;
        assert_eq!(launch.secret_env(0)["OPWEAVE_JOB_TOKEN"], launch.token());
        let attempt = launch.attempt();
        Ok(Box::new(FarmRun(attempt.number(), self.render(attempt)?)))
    }

    async fn attach(&self, target: &Attach) -> Result<Box<dyn Run>> {
        let missing = Error::new(ErrorKind::NotFound, target.name());
        let (number, printed) = target.locator().ok_or(missing)?.parse()?;
        Ok(Box::new(FarmRun(number, printed)))
    }
}

#[async_trait]
impl Run for FarmRun {
    fn locator(&self) -> Locator {
        Locator::new(&(self.0, &self.1))
    }

    async fn poll(&self) -> Result<Progress> {
        let exit = Exit::from_status(if self.0 == 2 { 0 } else { 137 });
        let outcome = Failure::of_replica(0, exit, b"").map_or(Outcome::Succeeded, Outcome::Failed);
        Ok(Progress::Ended(outcome))
    }

    async fn terminate(&self, _: Duration) -> Result<()> {
        Ok(())
    }

    async fn logs(&self, _: LogQuery) -> Result<LogStream> {
        Ok(LogStream::from_iter([LogChunk::new(
            0,
            Stream::Stdout,
            self.1.as_str(),
        )]))
    }

    async fn remove(&self) -> Result<()> {
        Ok(())
    }
}

#[tokio::test]
async fn a_launcher_of_ones_own_gets_queues_retries_and_records() {
    let ((_state, launchers), warnings) = (machine(), Arc::new(Mutex::new(Vec::new())));
    let heard = Arc::clone(&warnings);
    let launchers = launchers.register(Farm).on_notice(move |notice| {
        if let Notice::Warning(text) = notice {
            heard.lock().unwrap().push(text);
        }
    });
    let listing = launchers
        .queues("farm", QueueQuery::new("*"))
        .await
        .unwrap();
    assert_eq!(listing.queues.len(), 2);

    let spec = JobSpec::new(Role::new(["train"]).gpus(4))
        .on("farm")
        .queue("gpu-*");
    let job = launchers.launch(spec.clone().retries(1)).await.unwrap();
    let status = job.wait().await.unwrap();
    assert_eq!(
        (status.state, status.queue.as_deref()),
        (State::Succeeded, Some("gpu-b"))
    );
    assert_eq!(job.id().scope(), Some("east"));
    assert_eq!(warnings.lock().unwrap().len(), 1);
    let later = launchers.attach(job.id()).await.unwrap();
    assert_eq!(
        output(&later, 0, Stream::Stdout).await,
        b"train head-node 1\ntrain head-node 2\n"
    );

    let id = launchers.detach(spec).await.unwrap();
    let status = launchers.attach(&id).await.unwrap().wait().await.unwrap();
    assert_eq!(
        (status.reason, status.exit_code),
        (Some(Reason::Signalled), Some(137))
    );
}

#[tokio::test]
async fn the_conformance_suite_runs_on_any_launcher() {
    let scratch = TempDir::new().unwrap();
    let suite = Suite::new(LocalLauncher::new(), scratch.path()).without(Feature::AttachById);
    let report = suite.only("byte_for_byte").run().await;
    assert!(report.passed(), "{report}");
    let report = Suite::new(Farm, scratch.path())
        .only("byte_for_byte")
        .run()
        .await;
    assert_eq!(report.failures().len(), 1);
}

/// A copy of the stored state folder, with its GPU ledger as this host's.
fn stored_state() -> (TempDir, Launchers) {
    fn copy(from: &Path, to: &Path) {
        fs::create_dir_all(to).unwrap();
        for entry in fs::read_dir(from).unwrap().map(|entry| entry.unwrap()) {
            match entry.path().is_dir() {
                true => copy(&entry.path(), &to.join(entry.file_name())),
                false => drop(fs::copy(entry.path(), to.join(entry.file_name())).unwrap()),
            }
        }
    }
    let (state, launchers) = machine();
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/compat/v0_1/stored/state");
    let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let host = host.replace(
        |c: char| !c.is_ascii_alphanumeric() && !"-.".contains(c),
        "",
    );
    copy(&stored.join("jobs"), &state.path().join("jobs"));
    copy(
        &stored.join("gpus/on-host"),
        &state.path().join(format!("gpus/on-{host}")),
    );
    (state, launchers)
}

#[tokio::test]
async fn a_stored_job_opens_whole() {
    let (_state, launchers) = stored_state();
    let job = launchers.find("train").await.unwrap();
    let mut status = Status::new(job.id().clone(), "train", State::Failed);
    (status.queue, status.attempt) = (Some("local".into()), 2);
    (status.reason, status.exit_code, status.failed_rank) =
        (Some(Reason::Exited), Some(7), Some(1));
    status.message = Some("rank 1 reported 7: the loss is NaN".into());
    assert_eq!(launchers.list(None).await.unwrap(), [status]);

    let role = Role::new(["sh", "train.sh"])
        .replicas(2)
        .gpus(1)
        .env("LR", "3e-4")
        .secret_env("HF_TOKEN");
    let spec = JobSpec::new(role).named("train").on("local").retries(1);
    let spec = spec
        .timeout(Duration::from_secs(12 * 3600))
        .grace(Duration::from_secs(30));
    assert_eq!(job.spec(), Some(&spec));

    assert_eq!(
        output(&job, 0, Stream::Stdout).await,
        b"attempt 1 \xff\nattempt 2 \xff\n"
    );
    assert_eq!(output(&job, 1, Stream::Stderr).await, b"no luck\nno luck\n");
    job.remove().await.unwrap();
    assert_eq!(launchers.list(None).await.unwrap(), []);
}

#[tokio::test]
async fn a_stored_ledger_keeps_what_a_container_holds() {
    // GPUs 0 and 1 are a container's. The process that held 2 is gone, and 3's reservation is over.
    let (_state, launchers) = stored_state();
    let launchers = launchers.register(LocalLauncher::new().with_gpus(["0", "1", "2", "3"]));
    let job = JobSpec::new(sh("echo $CUDA_VISIBLE_DEVICES").gpus(2));
    let job = launchers.launch(job).await.unwrap();
    assert_eq!(output(&job, 0, Stream::Stdout).await, b"2,3\n");
}
