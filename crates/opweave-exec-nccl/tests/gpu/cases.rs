//! The cases for a machine with a GPU. They run against the stand-in too.

use std::thread;
use std::time::{Duration, Instant};

use crate::ranks::{Machine, Ranks};
use crate::{Case, named};

pub(crate) const ALL: &[Case] = named![
    one_rank_alone,
    one_forward_one_backward_equals_the_cpu,
    collectives_equal_the_cpu,
    a_peer_is_killed_in_a_transfer,
    a_peer_is_killed_in_an_all_reduce,
    values_of_changing_sizes_cross_each_other,
    a_failed_task_spoils_one_execution,
    memory_and_streams_of_another_library,
    ranks_close_at_different_times,
    three_stages_with_slow_kernels,
    a_driven_run_whose_caller_has_no_part,
    a_recording_has_the_time_of_the_kernels,
];

/// Time for the survivor's kernel to start. If it has not, the case shows less but still holds.
const LAUNCH: Duration = Duration::from_millis(300);

fn one_rank_alone(machine: &Machine) {
    let output = machine.start("alone", 1).succeed().output(0);
    let version = output
        .lines()
        .find(|line| line.starts_with("NCCL 2."))
        .unwrap();
    if machine.is_real() {
        print!("{version}: ");
    }
}

fn one_forward_one_backward_equals_the_cpu(machine: &Machine) {
    machine.start("pipeline", 2).succeed();
}

fn collectives_equal_the_cpu(machine: &Machine) {
    machine.start("collectives", 2).succeed();
}

fn a_peer_is_killed_in_a_transfer(machine: &Machine) {
    kill_the_stuck_rank(machine, machine.start("stuck_in_transfer", 2));
}

fn a_peer_is_killed_in_an_all_reduce(machine: &Machine) {
    kill_the_stuck_rank(machine, machine.start("stuck_in_all_reduce", 2));
}

fn values_of_changing_sizes_cross_each_other(machine: &Machine) {
    machine.start("crossed", 2).succeed();
}

fn a_failed_task_spoils_one_execution(machine: &Machine) {
    machine.start("failing_task", 2).succeed();
}

fn memory_and_streams_of_another_library(machine: &Machine) {
    machine.start("other_streams", 2).succeed();
}

fn ranks_close_at_different_times(machine: &Machine) {
    let output = machine.start("late_to_close", 2).succeed().output(0);
    if !machine.is_real() {
        assert_eq!(
            output.matches("member").count(),
            1,
            "the runs did not share: {output}"
        );
    }
}

fn three_stages_with_slow_kernels(machine: &Machine) {
    machine.start("slow_stages", 3).succeed();
}

fn a_driven_run_whose_caller_has_no_part(machine: &Machine) {
    machine.start("served", 3).succeed();
}

fn a_recording_has_the_time_of_the_kernels(machine: &Machine) {
    machine.start("recorded", 2).succeed();
}

pub(crate) fn kill_the_stuck_rank(machine: &Machine, mut ranks: Ranks) -> Ranks {
    ranks.wait_for_word(0, "stuck");
    thread::sleep(LAUNCH);
    ranks.kill(0);
    let killed = Instant::now();
    ranks.wait_for_word(1, "noticed");
    let noticed = killed.elapsed();
    ranks.fails(1, &["rank 0"]);
    if machine.is_real() {
        print!(
            "failed after {noticed:.2?}, exited after {:.2?}: ",
            killed.elapsed()
        );
    }
    ranks
}
