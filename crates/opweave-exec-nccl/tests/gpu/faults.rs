//! The cases that only the stand-in can stage: more GPUs, and things that are missing or break.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::cases::kill_the_stuck_rank;
use crate::ranks::{Machine, Ranks};
use crate::{Case, named};

pub(crate) const ALL: &[Case] = named![
    four_ranks_take_their_own_gpus_and_connect_before_the_first_step,
    collectives_among_some_of_three_ranks,
    a_caller_needs_no_gpu,
    a_forked_child_leaves_the_communicators_alone,
    a_gpu_without_memory_pools,
    a_lost_peer_that_nccl_does_not_notice,
    an_abort_that_never_returns,
    an_error_in_nccl_aborts_every_rank,
    too_little_memory_to_receive,
    two_ranks_on_one_gpu,
    different_releases_of_nccl,
    a_tensor_on_the_wrong_gpu,
    what_is_missing_is_named_on_every_rank,
    the_wheel_is_found_among_python_packages,
];

const NCCL: &str = "libnccl.so.2";

fn with_fault(machine: &Machine, worker: &str, fault: &str, on: &[usize]) -> Ranks {
    machine.start_with(worker, 2, |rank, command, _| {
        command.env(
            "STAND_IN_FAULT",
            if on.contains(&rank) { fault } else { "" },
        );
    })
}

#[track_caller]
fn both_fail(mut ranks: Ranks, words: &[&str]) -> Ranks {
    (0..2).for_each(|rank| ranks.fails(rank, words));
    ranks
}

fn four_ranks_take_their_own_gpus_and_connect_before_the_first_step(machine: &Machine) {
    let on_one_host = |rank: usize, command: &mut Command, _: &Path| {
        command
            .env("STAND_IN_GPUS", "4")
            .env("LOCAL_RANK", rank.to_string())
            .env_remove("NCCL_HOSTID");
    };
    let ranks = machine.start_with("pipeline", 4, on_one_host).succeed();
    for rank in 0..4 {
        let output = ranks.output(rank);
        let (before, after) = output.split_once("started").unwrap();
        assert!(
            before.contains(&format!("member {rank} of 4 on GPU {rank}"))
                && before.contains("connecting"),
            "{output}"
        );
        assert_eq!(after.trim(), "stand-in: destroyed");
    }
}

fn collectives_among_some_of_three_ranks(machine: &Machine) {
    let ranks = machine.start("collectives", 3).succeed();
    assert!(
        !ranks
            .output(2)
            .split_once("started")
            .unwrap()
            .1
            .contains("connecting")
    );
}

fn a_caller_needs_no_gpu(machine: &Machine) {
    // Each of the others sees only its own GPU, as under Slurm.
    let ranks = machine.start_with("served", 3, |rank, command, _| {
        command
            .env("STAND_IN_GPUS", rank.min(1).to_string())
            .env("LOCAL_RANK", rank.to_string());
    });
    ranks.succeed();
}

fn a_forked_child_leaves_the_communicators_alone(machine: &Machine) {
    machine.start("forking", 2).succeed();
}

fn a_gpu_without_memory_pools(machine: &Machine) {
    with_fault(machine, "other_streams", "NoPools", &[0, 1]).succeed();
}

fn a_lost_peer_that_nccl_does_not_notice(machine: &Machine) {
    let ranks = kill_the_stuck_rank(
        machine,
        with_fault(machine, "stuck_in_all_reduce", "Silence", &[1]),
    );
    assert_eq!(ranks.output(1).matches("aborted").count(), 2);
}

fn an_abort_that_never_returns(machine: &Machine) {
    let ranks = machine.start_with("stuck_in_transfer", 2, |_, command, _| {
        command
            .env("STAND_IN_FAULT", "StuckAbort")
            .env("CLOSE_MILLISECONDS", "100");
    });
    assert!(
        !kill_the_stuck_rank(machine, ranks)
            .output(1)
            .contains("aborted")
    );
}

fn an_error_in_nccl_aborts_every_rank(machine: &Machine) {
    let ranks = with_fault(machine, "pipeline", "BadNetwork", &[1]);
    let ranks = both_fail(
        ranks,
        &["NCCL failed on rank 1", "remote error", "a peer has closed"],
    );
    assert!((0..2).all(|rank| ranks.output(rank).contains("aborted")));
}

fn too_little_memory_to_receive(machine: &Machine) {
    let ranks = with_fault(machine, "other_streams", "LittleMemory", &[1]);
    both_fail(
        ranks,
        &[
            "rank 1",
            "cannot take 4194304 bytes of GPU 0",
            "out of memory",
        ],
    );
}

fn two_ranks_on_one_gpu(machine: &Machine) {
    let ranks = machine.start_with("pipeline", 2, |_, command, _| {
        _ = command.env_remove("NCCL_HOSTID")
    });
    both_fail(
        ranks,
        &["Duplicate GPU", "hint: NCCL needs a GPU for each rank"],
    );
}

fn different_releases_of_nccl(machine: &Machine) {
    both_fail(
        with_fault(machine, "pipeline", "OtherNccl", &[1]),
        &["rank 0 has NCCL 2.28.9, but rank 1 has 2.30.7"],
    );
}

fn a_tensor_on_the_wrong_gpu(machine: &Machine) {
    let ranks = machine.start_with("on_another_gpu", 2, |_, command, _| {
        _ = command.env("STAND_IN_GPUS", "2")
    });
    both_fail(ranks, &["rank 0", "is on GPU 1, but is needed on GPU 0"]);
}

fn what_is_missing_is_named_on_every_rank(machine: &Machine) {
    type Variables = &'static [(&'static str, &'static str)];
    let lacks: [(Variables, &[&str]); 8] = [
        (
            &[("STAND_IN_GPUS", "0")],
            &[
                "there is no GPU to use",
                "CUDA_ERROR_NO_DEVICE",
                "OPWEAVE_NCCL=emulate",
            ],
        ),
        (
            &[("STAND_IN_GPUS", "2"), ("LOCAL_RANK", "2")],
            &["there is no GPU 2: this process sees 2"],
        ),
        (
            &[("STAND_IN_GPUS", "2"), ("LOCAL_RANK", "one")],
            &["LOCAL_RANK is \"one\""],
        ),
        (&[("STAND_IN_FAULT", "OldDriver")], &["driver is too old"]),
        // Without the stand-in there is no driver, or else one that is shown no GPU.
        (
            &[("LD_LIBRARY_PATH", ""), ("CUDA_VISIBLE_DEVICES", "")],
            &["there is no GPU to use"],
        ),
        (
            &[("STAND_IN_FAULT", "OldNccl"), ("PATH", "/none")],
            &["it is NCCL 2.21.5, but 2.22.0 or later", "pip install"],
        ),
        (
            &[("OPWEAVE_NCCL_LIBRARY", "/none/nccl.so")],
            &["cannot use /none/nccl.so as NCCL", "No such file"],
        ),
        (
            &[("OPWEAVE_NCCL_LIBRARY", "libc.so.6")],
            &["it lacks ncclGetVersion"],
        ),
    ];
    for (variables, words) in lacks {
        let on_rank_1 = |rank, command: &mut Command, _: &Path| {
            _ = command.envs(variables.iter().copied().filter(|_| rank == 1))
        };
        both_fail(machine.start_with("without_nccl", 2, on_rank_1), words).fails(0, &["rank 1"]);
    }
}

fn the_wheel_is_found_among_python_packages(machine: &Machine) {
    let install = |libraries: &Path| -> PathBuf {
        let packages = libraries.join("site packages");
        fs::create_dir_all(packages.join("nvidia/nccl/lib")).unwrap();
        fs::rename(
            libraries.join(NCCL),
            packages.join("nvidia/nccl/lib").join(NCCL),
        )
        .unwrap();
        packages
    };
    let named = machine.start_with("version", 1, |_, command, libraries| {
        _ = command.env("SEARCH", install(libraries))
    });
    assert_eq!(named.succeed().output(0), "NCCL 2.28.9\n");

    let asked = machine.start_with("version", 1, |_, command, libraries| {
        let python = libraries.join("python3");
        fs::write(&python, "#!/bin/sh\nprintf '\\0/none\\0%s' \"$PACKAGES\"").unwrap();
        fs::set_permissions(&python, fs::Permissions::from_mode(0o755)).unwrap();
        command
            .env("PATH", libraries)
            .env("PACKAGES", install(libraries));
    });
    assert!(asked.succeed().output(0).starts_with("NCCL 2."));
}
