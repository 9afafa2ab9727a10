//! `cargo xtask test`.
//!
//! Tests that need a server, root or Python are `#[ignore]`d and grouped in suites. Suite `NAME`
//! is the ignored tests of each test target called `NAME*`, and of each target's module `NAME`.
//! Suite `NAME-VERSION` is the same tests on another version of the server.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Mutex;
use std::thread;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};

use crate::programs::{self, Program};
use crate::servers::{Servers, offline, suites};
use crate::shell::{Run, cargo, timed};
use crate::workspace::{Target, Workspace};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Also run every suite that needs a server. Needs root; a missing server is a failure
    #[arg(long)]
    all: bool,
    /// Run only this suite, such as `docker`
    #[arg(long, value_name = "NAME", conflicts_with = "all")]
    suite: Vec<String>,
    #[command(flatten)]
    servers: Servers,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let mut chosen = suites()?;
    if let Some(name) = args.suite.iter().find(|name| !chosen.contains(name)) {
        bail!(
            "there is no suite `{name}`; there are {}",
            chosen.join(", ")
        );
    }
    chosen.retain(|name| args.all || args.suite.contains(name));
    let workspace = Workspace::load()?;
    let built = thread::scope(|scope| {
        // A suite whose server has failed here tries again in its turn, and reports that.
        scope.spawn(|| {
            chosen
                .iter()
                .for_each(|name| drop(args.servers.prepare(name)))
        });
        timed("building the tests", || build(args, &workspace, &chosen))
    });
    let programs = built.inspect_err(|_| {
        chosen.iter().for_each(|name| drop(args.servers.down(name)));
    })?;

    let mut failures = Vec::new();
    if args.suite.is_empty() {
        let mut ordinary = cargo("test --locked --workspace --no-fail-fast");
        failures.extend(offline(&mut ordinary).run().err());
    }
    let runner = Runner {
        servers: &args.servers,
        programs: &programs,
        target: &workspace.target_directory,
        is_alone: chosen.len() == 1,
        slurm: Mutex::default(),
    };
    for lanes in stages(&chosen) {
        failures.extend(runner.side_by_side(&lanes));
    }
    let failures: Vec<_> = failures.iter().map(|error| format!("{error:#}")).collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

/// Builds all that will run, and returns the programs that hold the `chosen` suites.
fn build(args: &Args, workspace: &Workspace, chosen: &[String]) -> Result<Vec<Program>> {
    let is_chosen = |target: &Target| chosen.iter().any(|suite| has_suite(target, suite));
    let mut words = "test --no-run".to_owned();
    if !args.suite.is_empty() {
        // The suites launch the training example.
        words = "build --examples".to_owned();
        let targets = workspace.packages.iter().flat_map(|one| &one.targets);
        let targets = targets.filter(|target| is_chosen(target));
        words.extend(targets.map(|target| format!(" --test={}", target.name)));
    }
    let mut programs = programs::build(&words)?;
    programs.retain(|program| is_chosen(&program.target));
    Ok(programs)
}

/// The name that a suite's tests go by.
fn tests_of(suite: &str) -> &str {
    suite.split('-').next().unwrap_or(suite)
}

fn has_suite(target: &Target, suite: &str) -> bool {
    let suite = tests_of(suite);
    let module = target.src_path.with_file_name(suite);
    let has_module = module.is_dir() || module.with_extension("rs").is_file();
    let is_folder = target.src_path.ends_with("main.rs");
    target.kind == ["test"] && (target.name.starts_with(suite) || is_folder && has_module)
}

/// The stages run one after another, and the lanes of a stage side by side.
///
/// Kubernetes misses its deadlines on a busy machine, so it has only Slurm beside it, whose tests
/// mostly wait. It ends first, and the flagship takes the idle cores. Python's tests take longest,
/// and the other suites fill the gaps that they leave.
fn stages(suites: &[String]) -> [[Vec<&str>; 2]; 3] {
    let mut stages: [[Vec<&str>; 2]; 3] = Default::default();
    for suite in suites {
        let (stage, lane) = match tests_of(suite) {
            "kubernetes" | "flagship" => (0, 0),
            "slurm" => (0, 1),
            // It builds the Python package in the same folder as the flagship.
            "python" => (1, 0),
            // It shares its servers with three other suites.
            "clusters" => (2, 0),
            _ => (1, 1),
        };
        stages[stage][lane].push(suite);
    }
    stages[0][0].sort_by_key(|suite| *suite == "flagship");
    stages
}

struct Runner<'a> {
    servers: &'a Servers,
    programs: &'a [Program],
    target: &'a Path,
    is_alone: bool,
    /// Held by the suites that start and stop the same cluster.
    slurm: Mutex<()>,
}

impl Runner<'_> {
    /// Returns the failures.
    fn side_by_side(&self, lanes: &[Vec<&str>]) -> Vec<Error> {
        let in_turn = |lane: &[&str]| -> Vec<Error> {
            let run = |name: &&str| {
                let _turn = matches!(*name, "slurm" | "flagship").then(|| self.slurm.lock());
                let what = format!("suite {name}");
                timed(&what, || self.suite(name)).context(what).err()
            };
            lane.iter().filter_map(run).collect()
        };
        thread::scope(|scope| {
            let threads = lanes.iter().map(|lane| scope.spawn(|| in_turn(lane)));
            Vec::from_iter(threads)
                .into_iter()
                .flat_map(|lane| {
                    lane.join()
                        .unwrap_or_else(|_| vec![anyhow!("a lane panicked")])
                })
                .collect()
        })
    }

    /// Among several suites, each one's output is held back and then shown whole.
    fn suite(&self, name: &str) -> Result<()> {
        if self.is_alone {
            return self.tests(name, None).and(self.servers.down(name));
        }
        let path = self.target.join(format!("suite-{name}.log"));
        eprintln!("suite {name} has begun, and writes to {}", path.display());
        let outcome = self.tests(name, Some(&File::create(&path)?));
        let outcome = outcome.and(self.servers.down(name));
        let log = String::from_utf8_lossy(&fs::read(&path)?).into_owned();
        eprintln!("\n==== suite {name} ====\n{log}");
        outcome
    }

    fn tests(&self, name: &str, log: Option<&File>) -> Result<()> {
        let (mut count, mut failed) = (0, Vec::new());
        for program in self.programs {
            let mut tests = program.list(&["--ignored"])?;
            if !program.target.name.starts_with(tests_of(name)) {
                tests.retain(|test| test.split("::").next() == Some(tests_of(name)));
            }
            if tests.is_empty() {
                continue;
            }
            count += tests.len();
            let mut command = self.servers.up(name)?;
            program
                .as_cargo_would(&mut command)
                .arg(&program.path)
                .args(["--ignored", "--exact"])
                .args(tests)
                .env("TEST_TRAIN", self.target.join("debug/examples/train"))
                // These tests mostly wait for their server, so more run at once than there may be cores.
                .env("RUST_TEST_THREADS", "4");
            if let Some(log) = log {
                command.stdout(log.try_clone()?).stderr(log.try_clone()?);
            }
            if !command.status().context("cannot start bash")?.success() {
                failed.push(program.target.src_path.display().to_string());
            }
        }
        ensure!(count > 0, "it has no tests");
        ensure!(failed.is_empty(), "{} failed", failed.join(" and "));
        Ok(())
    }
}
