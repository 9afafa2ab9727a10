//! Gangs that go on by themselves, once every process of their submitter has gone.

use std::fs;
use std::path::{Path, PathBuf};

use opweave_testing::{Ran, User, until, variable};
use serde_json::Value;

use super::{MAIN, hurry, settings, slurm, squeue, user};
use crate::scenarios;

/// Counts its starts in a checkpoint in its folder, and saves that at SIGTERM.
const TRAINER: &str = r#"step=$(($(cat saved$RANK 2>/dev/null) + 1))
save() { echo $step >saved$RANK; }
trap 'save; exit 0' TERM
echo "attempt $OPWEAVE_ATTEMPT step $step"; touch began$step$RANK
until [ -e began${step}0 ] && [ -e began${step}1 ]; do sleep 0.1; done
eval "$1"
while :; do sleep 1 & wait; done"#;

struct Gang {
    user: User,
    id: String,
    folder: PathBuf,
}

impl Gang {
    /// Two nodes run the trainer, which does `then` once both have begun.
    fn abandoned(options: &str, then: &str) -> Self {
        let user = user(MAIN);
        settings(&user, "sbatch = ['--ntasks-per-node=1']");
        user.write_script("project/train", TRAINER);
        let options = format!("-n 2 --code project {options}");
        let (mut client, _) = user.start(&options, &format!("exec ./train '{then}'"));
        client.kill().unwrap();
        client.wait().unwrap();
        assert_eq!(scenarios::keepers(&user), [0; 0]);
        fs::remove_dir_all(user.path("project")).unwrap();
        let status = user.status("job");
        let text = |key: &str| status[key].as_str().unwrap().to_owned();
        let (id, folder) = (text("id"), text("folder").into());
        Self { user, id, folder }
    }

    fn reaches(&self, step: u32) {
        let began = |rank| self.folder.join(format!("began{step}{rank}")).exists();
        hurry(MAIN, &self.id, "the next attempt", || began(0) && began(1));
    }

    /// Once Slurm has forgotten it: what `wait` exits with in another state folder, and the status.
    fn outcome(&self) -> (i32, Value) {
        hurry(MAIN, &self.id, "the end", || {
            squeue(MAIN, &self.id, "%T").is_empty()
        });
        let code = self.elsewhere(&["wait", &self.id]).code;
        let status = self.elsewhere(&["status", &self.id, "--json"]).json();
        let own = self.user.status(&self.id);
        for key in ["state", "reason", "attempt", "folder"] {
            assert_eq!(own[key], status[key], "{key}");
        }
        (code, status)
    }

    fn succeeds_in(&self, attempt: u32) {
        let (code, status) = self.outcome();
        assert_eq!((code, &status["attempt"]), (0, &attempt.into()), "{status}");
        let lines = String::from_iter((1..=attempt).map(|n| format!("attempt {n} step {n}\n")));
        for rank in ["0", "1"] {
            let logs = self.elsewhere(&["logs", &self.id, "--rank", rank]);
            assert_eq!(logs.success(), lines);
        }
    }

    /// The ends of the earlier attempts, as the submitter's record has them afterwards.
    fn reasons(&self) -> Vec<String> {
        let folder = format!(".local/state/opweave/jobs/{}", self.id.replace("://", "_"));
        let record = fs::read(self.user.path(&folder).join("record.json")).unwrap();
        let record: Value = serde_json::from_slice(&record).unwrap();
        let reason = |it: &Value| it["status"]["reason"].as_str().unwrap().to_owned();
        record["attempts"]
            .as_array()
            .unwrap()
            .iter()
            .map(reason)
            .collect()
    }

    fn elsewhere(&self, words: &[&str]) -> Ran {
        let mut command = self.user.command(words);
        Ran::of(command.env("OPWEAVE_STATE_DIR", self.user.path("elsewhere")))
    }
}

/// `mode` is how the partitions named after it preempt.
fn crashes_and_is_preempted(mode: &str) {
    let options = format!("--queue {mode}-low --cpus 16 --retries 1 --requeue 1");
    let preempt = |gang: &Gang| {
        let urgent = gang
            .user
            .run(&format!("--queue {mode}-high --cpus 16"), "true");
        urgent.success();
    };
    let gang = Gang::abandoned(
        &options,
        "case $step$RANK in 11) save; exit 3 ;; 3?) exit ;; esac",
    );
    gang.reaches(2);
    preempt(&gang);
    gang.succeeds_in(3);
    assert_eq!(gang.reasons(), ["exited", "preempted"]);

    let gang = Gang::abandoned(&format!("--queue {mode}-low --cpus 16"), ":");
    gang.reaches(1);
    preempt(&gang);
    let (code, status) = gang.outcome();
    let found = (code, &status["reason"], &status["attempt"]);
    assert_eq!(found, (1, &"preempted".into(), &1.into()));
}

#[test]
#[ignore = "needs Slurm"]
fn a_gang_goes_on_after_a_crash_and_a_preemption_that_cancels() {
    crashes_and_is_preempted("cancel");
}

#[test]
#[ignore = "needs Slurm"]
fn a_gang_goes_on_after_a_crash_and_a_preemption_that_requeues_and_after_a_nodes_failure() {
    crashes_and_is_preempted("requeue");

    let gang = Gang::abandoned(
        "--queue requeue-low --requeue 1",
        "save; [ $step = 2 ] && exit",
    );
    until("the checkpoints", || {
        ["saved0", "saved1"]
            .iter()
            .all(|it| gang.folder.join(it).exists())
    });
    slurm(
        MAIN,
        "scontrol",
        &["update", "nodename=pair3", "state=down", "reason=test"],
    );
    // The node may have come back by itself.
    gang.user
        .shell("scontrol update nodename=pair3 state=resume");
    gang.succeeds_in(2);
    assert_eq!(gang.reasons(), ["lost"]);
}

#[test]
#[ignore = "needs Slurm"]
fn a_gang_is_carried_over_three_time_limits() {
    // The partition gives a minute, and the grace is kept out of that.
    let gang = Gang::abandoned(
        "--queue brief --grace 48s --requeue 3",
        "[ $step = 4 ] && exit",
    );
    (2..=4).for_each(|step| gang.reaches(step));
    gang.succeeds_in(4);
    assert_eq!(gang.reasons(), ["timed-out"; 3]);
}

#[test]
#[ignore = "needs Slurm"]
fn a_workers_own_requeue_needs_no_budget_and_a_cancel_by_hand_is_final() {
    let then = "save; if [ $step$RANK = 10 ]; then
        until [ -s saved1 ]; do sleep 0.1; done; scontrol requeue $SLURM_JOB_ID; fi";
    let gang = Gang::abandoned("--requeue 0", then);
    gang.reaches(2);
    slurm(MAIN, "scancel", &[&squeue(MAIN, &gang.id, "%A")]);
    let (code, status) = gang.outcome();
    assert_eq!((code, &status["attempt"]), (130, &2.into()), "{status}");

    let gang = Gang::abandoned("--requeue 3 --retries 3", ":");
    gang.reaches(1);
    slurm(MAIN, "scancel", &[&squeue(MAIN, &gang.id, "%A")]);
    let (code, status) = gang.outcome();
    assert_eq!((code, &status["attempt"]), (130, &1.into()), "{status}");

    gang.user.opweave(&["remove", &gang.id]).success();
    assert!(Path::new(&gang.folder).join("saved0").exists());
}

#[test]
#[ignore = "needs Slurm"]
fn a_stopped_rank_is_named_and_the_job_restarts() {
    scenarios::a_stopped_rank_is_named_and_the_job_restarts(&user(MAIN), &variable("TEST_TRAIN"));
}
