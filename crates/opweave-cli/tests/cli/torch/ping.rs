//! Ranks that torchrun has started.

use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;

use opweave_testing::{Process, variable};

use crate::OPWEAVE;
use crate::ranks::Pinged;

fn torchrun(args: &str) -> Process {
    let python = PathBuf::from(variable("TEST_PYTHON"));
    let mut command = Command::new(python.with_file_name("torchrun"));
    command
        .args(args.split(' '))
        .args(["--local-addr", "127.0.0.1", "--no-python", OPWEAVE]);
    Process::start(command.args(["ping", "--json", "--rounds", "100"]))
}

#[test]
#[ignore = "needs PyTorch"]
fn two_jobs_run_side_by_side_under_torchrun() {
    let mut jobs = [2, 3].map(|ranks| torchrun(&format!("--standalone --nproc-per-node {ranks}")));
    assert_eq!(jobs[0].end().transports(), ["shm"]);
    assert_eq!(jobs[1].end().transports(), ["shm", "shm"]);
}

#[test]
#[ignore = "needs PyTorch"]
fn ranks_of_two_torchruns_meet_beside_the_port_that_pytorch_holds() {
    let port = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port();
    let node = |node| {
        torchrun(&format!(
            "--nnodes 2 --node-rank {node} --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
        ))
    };
    let [second, first] = [1, 0].map(node).map(|mut node| node.end());
    assert_eq!(first.transports(), ["shm"; 3]);
    assert!(second.transports().is_empty());
}

#[test]
#[ignore = "needs PyTorch"]
fn under_torchrun_a_rank_without_the_agreed_token_is_turned_away() {
    let user = crate::user().env("OPWEAVE_JOIN_TIMEOUT", "2m");
    // Rank 0 listens for as long as rank 1 takes to get its answer.
    user.write_script(
        "rank",
        r#"if [ $RANK = 0 ]; then
            opweave ping &
            until [ -e answered ]; do sleep 0.2; done
            kill $!; wait
        else
            unset TORCHELASTIC_USE_AGENT_STORE; opweave ping; touch answered
        fi"#,
    );
    let python = variable("TEST_PYTHON");
    let ran = user.shell(&format!(
        "{python} -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \
         --no-python ./rank"
    ));
    assert!(
        ran.stdout.is_empty() && ran.stderr.contains("does not hold this job's token"),
        "{ran:?}"
    );
}
