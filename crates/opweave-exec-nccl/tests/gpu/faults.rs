//! The cases that only the stand-in can stage: more GPUs, and things that are missing or break.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use opweave_nccl_stand_in::BROKEN;

use crate::cases::kill_the_stuck_rank;
use crate::ranks::{Machine, RUN_AHEAD, Ranks};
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
    a_cache_holds_all_free_memory,
    a_faulty_kernel_is_not_blamed_on_nccl,
    the_toolkits_stub_is_not_taken_for_the_driver,
    two_ranks_on_one_gpu,
    different_releases_of_nccl,
    a_tensor_on_the_wrong_gpu,
    what_is_missing_is_named_on_every_rank,
    the_wheel_is_found_among_python_packages,
];

/// For an actor that runs ahead.
pub(crate) const AHEAD: &[Case] = named![
    the_host_queues_its_next_task_before_the_transfer_has_finished,
    no_wait_can_be_left_out,
    the_watchdog_frees_a_task_whose_peer_is_lost,
    the_watchdog_frees_a_task_after_the_timeout,
    an_error_in_nccl_aborts_every_rank,
    an_abort_that_never_returns,
    a_cache_holds_all_free_memory,
    a_faulty_kernel_is_not_blamed_on_nccl,
    a_gpu_without_memory_pools,
    a_forked_child_leaves_the_communicators_alone,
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
    // Each of the others sees only its own GPU.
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

fn a_cache_holds_all_free_memory(machine: &Machine) {
    let start = |own_pool: bool| {
        machine.start_with("full_memory", 2, |_, command, _| {
            command.env("STAND_IN_MEMORY", (32 << 20).to_string());
            command.envs(own_pool.then_some(("OWN_POOL", "1")));
        })
    };
    start(false).succeed();
    let words = [
        "rank 1",
        "cannot take 4194304 bytes of GPU 0",
        "out of memory",
    ];
    start(true).fails(1, &words);
}

fn a_faulty_kernel_is_not_blamed_on_nccl(machine: &Machine) {
    let words = [
        "a kernel failed in or before task `a` of actor `A` (rank 0)",
        "CUDA_ERROR_ILLEGAL_ADDRESS",
        "CUDA_LAUNCH_BLOCKING",
    ];
    with_fault(machine, "faulty_kernel", "BadKernel", &[0]).fails(0, &words);
}

fn the_toolkits_stub_is_not_taken_for_the_driver(machine: &Machine) {
    let ranks = machine.start_with("alone", 1, |_, _, libraries| {
        // As a copy it is another library, whose contexts mean nothing to NCCL.
        let stub = libraries.join("libcuda.so");
        fs::remove_file(&stub).unwrap();
        fs::copy(libraries.join(NCCL), stub).unwrap();
    });
    ranks.succeed();
}

fn the_host_queues_its_next_task_before_the_transfer_has_finished(machine: &Machine) {
    let outputs = |variables: &[(&str, &str)]| {
        let ranks = machine.start_with("slow_stages", 2, |_, command, _| {
            command.env("STAND_IN_KERNEL_MILLISECONDS", "20");
            command.envs(variables.iter().copied());
        });
        let ranks = ranks.succeed();
        [0, 1].map(|rank| ranks.output(rank))
    };
    let (ahead, blocking) = (outputs(&[("GATED", "1")]), outputs(&[(RUN_AHEAD, "0")]));
    assert!(ahead[0].contains("before the transfer had finished"));
    let results = |output: String| {
        let line = output.lines().find(|line| line.starts_with("results: 16 "));
        line.unwrap().to_owned()
    };
    assert_eq!(ahead.map(results), blocking.map(results));
}

/// The stand-in skips each wait in turn. The sender's is for the producer. The receiver's are for
/// its allocator (twice, with the warm-up), for the transfer, for the reader before the memory is
/// freed, and for the contents before they go to the host.
fn no_wait_can_be_left_out(machine: &Machine) {
    let skipping = |which: [usize; 2]| {
        machine.start_with("every_wait", 2, |rank, command, _| {
            command.env("STAND_IN_SKIP_WAIT", which[rank].to_string());
        })
    };
    skipping([1, 0]).ends_with(0, BROKEN);
    (1..=5).for_each(|nth| skipping([0, nth]).ends_with(1, BROKEN));
    let ranks = skipping([2, 6]).succeed();
    assert!((0..2).all(|rank| !ranks.output(rank).contains("skipping")));
}

fn the_watchdog_frees_a_task_whose_peer_is_lost(machine: &Machine) {
    let mut ranks = with_fault(machine, "stuck_in_transfer", "Silence", &[1]);
    ranks.wait_for_word(1, "reading");
    kill_the_stuck_rank(machine, ranks);
}

fn the_watchdog_frees_a_task_after_the_timeout(machine: &Machine) {
    let mut ranks = machine.start("stuck_for_too_long", 2);
    ranks.fails(1, &["NCCL failed on rank 1", "300ms"]);
}

fn two_ranks_on_one_gpu(machine: &Machine) {
    for release in ["", "OtherNccl"] {
        let ranks = machine.start_with("pipeline", 2, |_, command, _| {
            command
                .env_remove("NCCL_HOSTID")
                .env("STAND_IN_FAULT", release);
        });
        both_fail(ranks, &["hint: NCCL needs a GPU for each rank"]);
    }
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
    let lacks: [(Variables, &[&str]); 9] = [
        (
            &[(RUN_AHEAD, "-1")],
            &["RUN_AHEAD is \"-1\", but must be a number"],
        ),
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
            &["it is NCCL 2.26.5, but 2.27.0 or later", "pip install"],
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
