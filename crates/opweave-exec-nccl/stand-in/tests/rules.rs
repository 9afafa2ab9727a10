//! The stand-in catches each mistake that it is there to catch.

#![allow(clippy::unwrap_used)]

use std::process::Command;
use std::{env, thread};

use opweave_nccl_stand_in::cuda::*;
use opweave_nccl_stand_in::nccl::*;
use opweave_nccl_stand_in::{BROKEN, reduce};

const IN_PROGRESS: u32 = 7;
const BYTE: u32 = 1;

/// Part of each rule, and a way to break it.
const MISTAKES: &[(&str, fn())] = &[
    ("needs a current context", || {
        thread::spawn(stream).join().unwrap();
    }),
    ("written before it is read", || {
        cuMemcpyDtoDAsync_v2(memory(), memory(), 8, stream());
    }),
    ("only allocated memory", || {
        cuMemsetD8Async(memory(), 0, 9, stream());
    }),
    ("ordered after its last write", || {
        cuMemcpyDtoDAsync_v2(memory(), filled(stream()), 8, stream());
    }),
    ("freed only after all its uses", || {
        let (comm, stream) = (ready(comm()), stream());
        let sent = filled(stream);
        swap(comm, stream, sent, 8);
        ready(comm);
        cuMemFree_v2(sent);
    }),
    ("not used while a call is in progress", || {
        ncclRecv(memory(), 8, BYTE, 0, comm(), stream());
    }),
    ("stream is left alone", || {
        let stream = stream();
        swap(ready(comm()), stream, filled(stream), 8);
        cuStreamQuery(stream);
    }),
    ("never synchronized", || {
        let (comm, stream) = (ready(comm()), stream());
        swap(comm, stream, filled(stream), 8);
        ready(comm);
        cuStreamSynchronize(stream);
    }),
    ("calls match in order", || {
        let (comm, stream) = (ready(comm()), stream());
        swap(comm, stream, filled(stream), 4);
        ready(comm);
        while cuStreamQuery(stream) != 0 {}
    }),
    ("its receive in the same group", || {
        ncclSend(memory(), 8, BYTE, 0, ready(comm()), stream());
    }),
    ("not used after it is destroyed or aborted", || {
        let comm = comm();
        ncclCommAbort(comm);
        ready(comm);
    }),
    ("finalized before it is destroyed", || {
        ncclCommDestroy(ready(comm()));
    }),
    ("destroyed or aborted before exit", || {
        comm();
    }),
    ("freed before exit", || {
        memory();
    }),
];

#[test]
fn each_mistake_ends_the_process_and_names_its_rule() {
    if let Ok(wanted) = env::var("MISTAKE") {
        let mut context = 0;
        cuInit(0);
        cuDevicePrimaryCtxRetain(&mut context, 0);
        cuCtxSetCurrent(context);
        return MISTAKES.iter().find(|(rule, _)| *rule == wanted).unwrap().1();
    }
    for (rule, _) in MISTAKES {
        let mut child = Command::new(env::current_exe().unwrap());
        let output = child
            .arg("--nocapture")
            .env("MISTAKE", rule)
            .output()
            .unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(BROKEN) && stderr.contains(rule),
            "{rule}: {stderr}"
        );
    }
}

#[test]
fn reductions_have_the_arithmetic_of_nccl() {
    let (sum, max, avg) = (0, 2, 4);
    assert_eq!(reduce(BYTE, avg, &[vec![200], vec![200]]), [72]);
    let floats = [f32::NAN, 1.0].map(|float| float.to_le_bytes().to_vec());
    assert_eq!(reduce(7, max, &floats), 1f32.to_le_bytes());
    let halves = [2048.0, 1.0, 1.0].map(|it| half::f16::from_f32(it).to_le_bytes().to_vec());
    assert_eq!(reduce(6, sum, &halves), halves[0]);
}

fn stream() -> usize {
    let mut stream = 0;
    cuStreamCreate(&mut stream, 1);
    stream
}

fn memory() -> u64 {
    let mut address = 0;
    cuMemAlloc_v2(&mut address, 8);
    address
}

fn filled(stream: usize) -> u64 {
    let address = memory();
    cuMemsetD8Async(address, 1, 8, stream);
    address
}

fn comm() -> usize {
    let (mut id, mut comm) = (UniqueId([0; _]), 0);
    ncclGetUniqueId(&mut id);
    let config = Config {
        size: size_of::<Config>(),
        magic: 0xcafe_beef,
        version: 22_809,
        blocking: 0,
    };
    ncclCommInitRankConfig(&mut comm, 1, id, 0, &config);
    comm
}

fn ready(comm: usize) -> usize {
    let mut state = IN_PROGRESS;
    while state == IN_PROGRESS {
        ncclCommGetAsyncError(comm, &mut state);
    }
    comm
}

/// Sends 8 bytes to this rank itself.
fn swap(comm: usize, stream: usize, from: u64, expected: usize) {
    ncclGroupStart();
    ncclSend(from, 8, BYTE, 0, comm, stream);
    ncclRecv(memory(), expected, BYTE, 0, comm, stream);
    ncclGroupEnd();
}
