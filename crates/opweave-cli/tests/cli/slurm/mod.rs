//! The command line on real Slurm clusters: one with accounting, and one without.

mod faults;
mod jobs;
mod launching;
mod partitions;
mod resources;
mod restarts;
mod signals;
mod sweeps;

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use opweave_testing::{User, text, tool, until, variable};

/// The variables that name each cluster's commands.
pub(crate) const MAIN: &str = "TEST_SLURM_MAIN";
const PLAIN: &str = "TEST_SLURM_PLAIN";

/// Somebody who has `cluster`'s commands in `PATH`, after those in their own `bin`.
pub(crate) fn user(cluster: &str) -> User {
    crate::user()
        .with_tools(&variable(cluster))
        .env("SLURM_CONF", variable("SLURM_CONF"))
        .flags("--on slurm")
}

fn slurm(cluster: &str, command: &str, args: &[&str]) -> String {
    tool(&format!("{}/{command}", variable(cluster)), args)
}

/// Writes the user's `[slurm]` table.
fn settings(user: &User, keys: &str) {
    user.write("opweave.toml", format!("[slurm]\n{keys}"));
}

/// Puts a script in the place of one of Slurm's commands. In `body`, `real` is the command.
fn wrap(user: &User, command: &str, body: &str) {
    let found = user.shell(&format!("PATH=${{PATH#*:}}; command -v {command}"));
    let (home, real) = (user.path(""), found.success().trim());
    let start = format!("home='{}'; real() {{ {real} \"$@\"; }}", text(&home));
    user.write_script(&format!("bin/{command}"), &format!("{start}\n{body}"));
}

/// Starts a `command` that waits for a job which may be retried, and returns once it has the launch's
/// environment. Its log goes to the file `said`.
fn attached(user: &User, mut command: Command) -> Child {
    let said = user.path("said");
    let command = command.arg("-v").stdout(Stdio::null());
    let child = command.stderr(File::create(&said).unwrap()).spawn();
    until("a look at the job", || {
        fs::read_to_string(&said).unwrap().contains("batch_script")
    });
    child.unwrap()
}

fn slug(id: &str) -> &str {
    id.trim_start_matches("slurm://")
}

/// What the controller says of a job, and nothing once it has forgotten the job.
pub(crate) fn squeue(cluster: &str, id: &str, format: &str) -> String {
    slurm(
        cluster,
        "squeue",
        &["-h", "--states=all", "--name", slug(id), "-o", format],
    )
}

/// Waits until the accounting has the job in `state`. The controller may have forgotten it earlier.
#[track_caller]
fn await_accounted(id: &str, state: &str) {
    let query = format!(
        "--noheader --allocations --format=State --starttime=now-1days --endtime=now --name={}",
        slug(id)
    );
    let args = Vec::from_iter(query.split(' '));
    until("the accounting", || {
        slurm(MAIN, "sacct", &args).contains(state)
    });
}

/// Waits for something that needs the job to be requeued, less the two minutes for which Slurm then
/// holds a job back.
#[track_caller]
pub(crate) fn hurry(cluster: &str, id: &str, what: &str, mut holds: impl FnMut() -> bool) {
    until(what, || {
        if let Some(number) = squeue(cluster, id, "%r %T %A").strip_prefix("BeginTime PENDING ")
            && !has_a_step(number)
        {
            // A launch within a second or two of the last one's end is refused by the nodes.
            std::thread::sleep(std::time::Duration::from_secs(2));
            let mut scontrol = Command::new(format!("{}/scontrol", variable(cluster)));
            let _ = scontrol
                .args(["update", "job", number, "StartTime=now"])
                .output();
        }
        holds()
    });
}

/// Slurm does not wait for the steps on a node that is down. The nodes here live on all the same,
/// and one that is given a job which it still has is drained.
fn has_a_step(job: &str) -> bool {
    let title = format!("slurmstepd: [{job}.");
    let processes = fs::read_dir("/proc").unwrap().flatten();
    let mut titles = processes.flat_map(|it| fs::read(it.path().join("cmdline")));
    titles.any(|it| it.starts_with(title.as_bytes()))
}

/// Keeps the user's jobs in a folder that the test can find.
fn job_folder(user: &User) -> impl Fn(&str) -> PathBuf + use<> {
    let jobs = user.path("100% \"odd\" %j $(x) #'s");
    user.write("opweave.toml", format!("[slurm]\njob_dir = {jobs:?}"));
    move |id| jobs.join(slug(id))
}
