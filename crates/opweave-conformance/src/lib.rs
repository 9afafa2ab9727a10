//! One suite of behaviour that every backend must show, for its own tests to run.
//!
//! The workers are `/bin/sh` scripts that busybox can run. A job has at most four replicas, and
//! asks for no resources.
//!
//! ```no_run
//! use opweave_conformance::{Feature, Suite};
//! use opweave_launch::Launcher;
//!
//! async fn conforms(launcher: impl Launcher) {
//!     let suite = Suite::new(launcher, "/tmp/scratch")
//!         .adapt(|job| job.roles.iter_mut().for_each(|role| role.image = Some("busybox".into())))
//!         .without(Feature::ResultFile);
//!     let report = suite.run().await;
//!     assert!(report.passed(), "{report}");
//! }
//! ```

mod case;
mod code;
mod endings;
mod lifecycle;
mod restarts;
mod services;
mod signals;
mod worker;
mod workers;

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, stream};
use opweave_job::{Config, JobId, JobSpec};
use tokio::time::Instant;

use self::case::{Case, Verdict};
use opweave_launch::{Launcher, Launchers};

/// What a backend may lack for good reason. Its docs should say so.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Feature {
    /// `OPWEAVE_RESULT_FILE`. Without it, the variable must be unset.
    ResultFile,
    /// `secret_env`. Without it, a job that has any must be refused.
    SecretEnv,
    /// Jobs of more than one role. Without them, such a job must be refused.
    SeveralRoles,
    /// Standard error kept apart from standard output.
    SeparateStreams,
    /// Logs that keep any bytes, not just lines of text.
    BinaryLogs,
    /// Logs that can still be read after a job was stopped.
    LogsAfterStop,
    /// SIGKILL after a grace period of the caller's choice.
    ChosenGrace,
    /// Finding a job of which this machine has no record.
    AttachById,
    /// Several `workers` in a replica, and SIGTERM in stages. A launcher that does not
    /// [run workers](Launcher::runs_workers) lacks this without saying so.
    Workers,
    /// Sending the workers SIGUSR1 and SIGUSR2.
    UserSignals,
    /// `code`. Without it, a job that has any must be refused. A launcher that does not
    /// [ship code](Launcher::ships_code) lacks this without saying so.
    Code,
    /// `stall_timeout`. A launcher that does not [see activity](Launcher::sees_activity) lacks this
    /// without saying so.
    Stalls,
    /// Restarting a detached job. It takes a backend that does so itself, or a [`Suite::keeper`].
    DetachedRestarts,
    /// A role's `service`. A launcher that does not [run services](Launcher::runs_services) lacks
    /// this without saying so.
    Services,
}

type Test = for<'a> fn(&'a Case<'a>) -> BoxFuture<'a, Verdict>;
type Leftovers = dyn Fn(JobId) -> BoxFuture<'static, Vec<String>> + Send + Sync;

macro_rules! cases {
    ($($module:ident::$name:ident),* $(,)?) => {
        &[$((stringify!($name), |case| $module::$name(case).boxed())),*]
    };
}

const CASES: &[(&str, Test)] = cases![
    worker::text_arrives_byte_for_byte,
    worker::odd_and_long_names_work,
    worker::each_worker_is_told_its_place,
    worker::secrets_reach_only_the_worker,
    worker::logs_are_whole_and_in_order,
    worker::logs_keep_any_bytes,
    workers::workers_have_torchruns_numbers,
    workers::workers_output_is_kept_apart,
    workers::the_first_worker_to_fail_is_named,
    services::a_service_is_outside_the_gang_and_ends_with_it,
    services::a_failed_service_fails_the_attempt,
    services::a_service_hides_no_stall,
    signals::sigterm_reaches_a_worker_before_its_children,
    signals::a_trainer_behind_a_script_can_save,
    signals::what_a_worker_leaves_gets_sigterm,
    signals::the_grace_period_holds_at_the_timeout,
    signals::user_signals_reach_every_worker,
    endings::the_first_failure_stops_the_gang,
    endings::success_needs_every_replica,
    endings::exit_137_is_not_out_of_memory,
    endings::the_result_file_beats_the_exit_status,
    endings::a_missing_program_fails,
    endings::a_timeout_ends_the_job,
    endings::a_retry_restarts_the_job,
    lifecycle::a_dry_run_or_a_refusal_creates_nothing,
    lifecycle::cancel_gives_time_to_save,
    lifecycle::cancel_kills_after_the_grace_period,
    lifecycle::cancel_during_launch_leaves_nothing,
    lifecycle::another_client_can_attach,
    lifecycle::a_detached_job_is_found_again,
    code::code_arrives_as_it_was_at_the_launch,
    restarts::a_detached_gang_restarts_after_a_crash,
    restarts::a_detached_gang_stops_restarting,
    restarts::a_detached_gang_is_carried_over_its_timeout,
    restarts::a_silent_attempt_is_restarted_and_a_progress_bar_is_not,
];

/// The suite, set up for one launcher.
pub struct Suite {
    launchers: Launchers,
    keeper: Option<Vec<OsString>>,
    backend: String,
    scratch: PathBuf,
    adapt: Box<dyn Fn(&mut JobSpec) + Send + Sync>,
    leftovers: Option<Box<Leftovers>>,
    lacks: Vec<Feature>,
    patience: Duration,
    at_once: usize,
    only: String,
}

impl Suite {
    /// `scratch` is an empty folder for the job records.
    pub fn new(launcher: impl Launcher, scratch: impl Into<PathBuf>) -> Self {
        let lacks = [
            (!launcher.runs_workers()).then_some(Feature::Workers),
            (!launcher.runs_services()).then_some(Feature::Services),
            (!launcher.ships_code()).then_some(Feature::Code),
            (!launcher.sees_activity()).then_some(Feature::Stalls),
        ];
        Self {
            backend: launcher.backend().to_owned(),
            lacks: lacks.into_iter().flatten().collect(),
            keeper: None,
            launchers: Launchers::new().register(launcher),
            scratch: scratch.into(),
            adapt: Box::new(|_| {}),
            leftovers: None,
            patience: Duration::from_secs(180),
            at_once: 4,
            only: String::new(),
        }
    }

    /// Has every job given what the backend needs, such as an image, a queue or settings.
    #[must_use]
    pub fn adapt(mut self, adapt: impl Fn(&mut JobSpec) + Send + Sync + 'static) -> Self {
        self.adapt = Box::new(adapt);
        self
    }

    /// Sets the settings files, which are all that a client has to find a job by its id alone.
    #[must_use]
    pub fn config(mut self, config: Config) -> Self {
        self.launchers = self.launchers.config(config);
        self
    }

    /// Sets the [keeper](Launchers::keeper) for detached jobs that the backend does not restart.
    #[must_use]
    pub fn keeper(mut self, command: impl IntoIterator<Item: Into<OsString>>) -> Self {
        self.keeper = Some(command.into_iter().map(Into::into).collect());
        self
    }

    /// Declares that the backend lacks `feature`.
    #[must_use]
    pub fn without(mut self, feature: Feature) -> Self {
        self.lacks.push(feature);
        self
    }

    /// Sets how to ask the backend itself what is left of a job. After each job is removed, this is
    /// asked until it names nothing.
    #[must_use]
    pub fn leftovers<F>(mut self, find: impl Fn(JobId) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Vec<String>> + Send + 'static,
    {
        self.leftovers = Some(Box::new(move |id| find(id).boxed()));
        self
    }

    /// Sets how long one case may take: 3 minutes by default.
    #[must_use]
    pub fn patience(mut self, limit: Duration) -> Self {
        self.patience = limit;
        self
    }

    /// Sets how many cases run at once: 4 by default.
    #[must_use]
    pub fn at_once(mut self, cases: usize) -> Self {
        self.at_once = cases.max(1);
        self
    }

    /// Runs only the cases whose names contain `text`.
    #[must_use]
    pub fn only(mut self, text: impl Into<String>) -> Self {
        self.only = text.into();
        self
    }

    /// Runs the cases. Each cancels and removes its jobs, whether or not it passes.
    pub async fn run(&self) -> Report {
        let chosen = CASES.iter().filter(|(name, _)| name.contains(&self.only));
        let runs: Vec<_> = chosen
            .map(|&(name, test)| self.run_case(name, test))
            .collect();
        let rows = stream::iter(runs)
            .buffer_unordered(self.at_once)
            .collect()
            .await;
        Report { rows }
    }

    async fn run_case(&self, name: &'static str, test: Test) -> Row {
        let (case, began) = (Case::new(self, name), Instant::now());
        let verdict = match tokio::time::timeout(self.patience, test(&case)).await {
            Ok(verdict) => verdict,
            Err(_) => Err(format!("no end after {:?}; {}", self.patience, case.jobs_now()).into()),
        };
        let cleared = case.clear_up().await;
        Row {
            name,
            took: began.elapsed(),
            verdict: verdict
                .and_then(|passed| cleared.map(|()| passed))
                .map_err(Arc::from),
        }
    }
}

impl fmt::Debug for Suite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Suite")
            .field("backend", &self.backend)
            .field("lacks", &self.lacks)
            .finish_non_exhaustive()
    }
}

/// How each case went. It prints a line for each.
#[derive(Clone, Debug)]
#[must_use = "a failed case shows only here"]
pub struct Report {
    rows: Vec<Row>,
}

#[derive(Clone, Debug)]
struct Row {
    name: &'static str,
    took: Duration,
    verdict: Result<case::Passed, Arc<dyn std::error::Error + Send + Sync>>,
}

impl Report {
    /// Whether some case ran, and none failed.
    pub fn passed(&self) -> bool {
        self.rows
            .iter()
            .any(|row| matches!(row.verdict, Ok(case::Passed::Fully)))
            && self.failures().is_empty()
    }

    /// The names of the cases that failed.
    pub fn failures(&self) -> Vec<&str> {
        self.rows
            .iter()
            .filter(|row| row.verdict.is_err())
            .map(|row| row.name)
            .collect()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.rows.iter().try_for_each(
            |Row {
                 name,
                 took,
                 verdict,
             }| match verdict {
                Ok(case::Passed::Fully) => writeln!(f, "ok      {name} ({took:.1?})"),
                Ok(case::Passed::Lacking(feature)) => {
                    writeln!(f, "skipped {name}: the backend lacks {feature:?}")
                }
                Err(why) => writeln!(f, "FAILED  {name} ({took:.1?}): {why}"),
            },
        )
    }
}
