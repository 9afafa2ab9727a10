//! What each test starts with: a stand-in, and launchers that talk to it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::TryStreamExt;
use opweave_conformance::{Feature, Suite};
use opweave_job::{Config, JobSpec, Role, Status};
use opweave_launch::{JobHandle, Launchers, LogQuery, Notice};
use opweave_launch_aws_batch::AwsBatchLauncher;
use opweave_text::Source;
use tempfile::TempDir;

use crate::stand_in::StandIn;

/// Long enough for an overloaded machine.
const PATIENCE: Duration = Duration::from_secs(120);

/// The stand-in answers in milliseconds, so it is asked as often.
const SETTINGS: &str = r#"
on = "aws-batch"
[aws-batch]
user = "ada"
poll_interval = "80ms"
retry_delay = "5ms"
log_interval = "1ms"
log_delay = "200ms"
"#;

pub(crate) struct World {
    pub(crate) aws: StandIn,
    pub(crate) launchers: Launchers,
    warnings: Arc<Mutex<Vec<String>>>,
    progress: Arc<Mutex<Vec<String>>>,
    pub(crate) dir: TempDir,
}

pub(crate) fn source(name: &str, text: &str) -> Source {
    Source::from_bytes(name, text).unwrap()
}

pub(crate) fn config() -> Config {
    Config::default()
        .then_file(&source("opweave.toml", SETTINGS))
        .unwrap()
}

/// `replicas` copies of a shell script.
pub(crate) fn script(replicas: u32, text: &str) -> Role {
    Role::new(["sh", "-c", text])
        .replicas(replicas)
        .image("trainer")
}

pub(crate) fn job(replicas: u32, text: &str) -> JobSpec {
    JobSpec::new(script(replicas, text)).queue("main")
}

/// `job` with these keys in its `[aws-batch]` table.
pub(crate) fn with(mut job: JobSpec, keys: serde_json::Value) -> JobSpec {
    for (key, value) in keys.as_object().unwrap() {
        job.settings.set("aws-batch", key, value).unwrap();
    }
    job
}

impl World {
    /// With one queue, `main`.
    pub(crate) fn new() -> Self {
        let (aws, dir) = (StandIn::start(), TempDir::new().unwrap());
        aws.state().add_queue("main", "EC2", &["c5.4xlarge"], 4096);
        let warnings = Arc::<Mutex<Vec<String>>>::default();
        let progress = Arc::<Mutex<Vec<String>>>::default();
        let (heard, shown) = (Arc::clone(&warnings), Arc::clone(&progress));
        let launchers = Launchers::new()
            .register(AwsBatchLauncher::with_config(aws.config()))
            .config(config())
            .state_dir(dir.path().join("here"))
            .on_notice(move |notice| match notice {
                Notice::Warning(text) | Notice::Advice(text) => heard.lock().unwrap().push(text),
                Notice::Progress(text) => shown.lock().unwrap().push(text),
                _ => {}
            });
        Self {
            aws,
            launchers,
            warnings,
            progress,
            dir,
        }
    }

    /// The same account, seen from a machine with no records.
    pub(crate) fn elsewhere(&self) -> Launchers {
        let dir = TempDir::new_in(&self.dir).unwrap().keep();
        self.launchers.clone().state_dir(dir)
    }

    pub(crate) fn warnings(&self) -> String {
        self.warnings.lock().unwrap().join("\n")
    }

    #[allow(dead_code, reason = "only the `moto` suite uploads")]
    pub(crate) fn progress(&self) -> String {
        self.progress.lock().unwrap().join("\n")
    }

    pub(crate) async fn launch(&self, job: JobSpec) -> JobHandle {
        self.launchers.launch(job).await.unwrap()
    }

    pub(crate) async fn run(&self, job: JobSpec) -> Status {
        wait(&self.launch(job).await).await
    }

    /// The error of a launch that must fail without a job being made.
    pub(crate) async fn refusal(&self, job: JobSpec) -> String {
        let before = self.aws.state().submitted().len();
        let error = self.launchers.launch(job).await.unwrap_err();
        assert_eq!(self.aws.state().submitted().len(), before);
        error.to_string()
    }

    pub(crate) async fn dry_run(&self, job: JobSpec) -> serde_json::Value {
        serde_json::from_str(&self.launchers.dry_run(job).await.unwrap()).unwrap()
    }
}

pub(crate) async fn wait(handle: &JobHandle) -> Status {
    tokio::time::timeout(PATIENCE, handle.wait())
        .await
        .unwrap()
        .unwrap()
}

pub(crate) async fn until(mut holds: impl AsyncFnMut() -> bool) {
    let waiting = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(PATIENCE, waiting).await.unwrap();
}

/// Each rank's whole output.
pub(crate) async fn output(handle: &JobHandle) -> BTreeMap<u32, String> {
    let mut chunks = handle.logs(LogQuery::default().follow());
    let mut all = BTreeMap::<_, String>::new();
    while let Some(chunk) = tokio::time::timeout(PATIENCE, chunks.try_next())
        .await
        .unwrap()
        .unwrap()
    {
        *all.entry(chunk.rank).or_default() += str::from_utf8(&chunk.bytes).unwrap();
    }
    all
}

#[track_caller]
pub(crate) fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "`{part}` is not in:\n{text}");
}

/// The conformance suite, for jobs with these `keys` in their `[aws-batch]` table.
pub(crate) fn suite(world: &Arc<World>, keys: serde_json::Value) -> Suite {
    let launcher = AwsBatchLauncher::with_config(world.aws.config());
    let seen = Arc::clone(world);
    Suite::new(launcher, world.dir.path())
        .config(config())
        .adapt(move |job| {
            *job = with(job.clone(), keys.clone()).queue("ma*");
            for role in &mut job.roles {
                role.image = Some("trainer".into());
            }
        })
        .leftovers(move |id| std::future::ready(seen.aws.state().unfinished(&id.to_string())))
        .without(Feature::ResultFile)
        .without(Feature::SecretEnv)
        .without(Feature::SeparateStreams)
        .without(Feature::BinaryLogs)
        .without(Feature::ChosenGrace)
        .without(Feature::UserSignals)
        .at_once(8)
}
