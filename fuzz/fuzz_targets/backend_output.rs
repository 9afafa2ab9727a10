//! What backends and workers leave for us: Slurm's listings, a result file, a container's report and
//! marks, and a local job's log.

#![no_main]

use std::time::{Duration, SystemTime};

use futures::StreamExt;
use opweave_backend::shell::Report;
use opweave_backend::{Activity, Exit, Failure, LogQuery, Stream};
use opweave_fuzz::{assert_peak_below, scratch};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    opweave_launch_slurm::fuzz(&String::from_utf8_lossy(bytes));
    result_file(bytes);
    container(bytes);
    // A log has to go by the disk, which is slow. No rank is so high that this byte is set.
    if bytes.get(3) == Some(&0) {
        log(bytes);
    }
    assert_peak_below(16);
});

fn result_file(bytes: &[u8]) {
    let [after_success, after_failure] =
        [0, 3].map(|code| Failure::of_replica(5, Exit::Code(code), bytes));
    // Either the file decides, or the exit status does.
    let by_status =
        after_success.is_none() && after_failure == Failure::of_replica(5, Exit::Code(3), b"");
    assert!(by_status || after_success == after_failure);
    if let Some(failure) = after_success {
        assert!(failure.exit_code.is_some_and(|code| code != 0));
        assert!(failure.message.starts_with("rank 5 ") && failure.message.chars().count() < 1100);
        assert!(!failure.message.contains(char::is_control), "{failure:?}");
    }
}

fn container(bytes: &[u8]) {
    let mut activity = Activity::default();
    for line in String::from_utf8_lossy(bytes).lines() {
        activity.saw_line(SystemTime::UNIX_EPOCH, line);
    }
    let reported = Report::parse(bytes).and_then(|report| report.failure());
    for failure in reported.into_iter().chain([activity.stall(Duration::MAX)]) {
        assert!(!failure.message.contains(char::is_control), "{failure:?}");
    }
}

/// Every byte before the first damage arrives, in order and under its own rank and stream.
fn log(bytes: &[u8]) {
    let (mut rest, mut written) = (bytes, Vec::new());
    while let Some((&[a, b, c, d, e, f, g, h, descriptor @ (1 | 2)], after)) =
        rest.split_first_chunk()
        && let Some((payload, after)) =
            after.split_at_checked(u32::from_le_bytes([e, f, g, h]) as usize)
    {
        let rank = u32::from_le_bytes([a, b, c, d]);
        written.extend(payload.iter().map(|&byte| (rank, descriptor == 2, byte)));
        rest = after;
    }
    for query in [LogQuery::default(), LogQuery::default().rank(1).follow()] {
        let chunks: Vec<_> = scratch(|folder| {
            // A damaged log is read again after a pause.
            let mut runtime = tokio::runtime::Builder::new_current_thread();
            let runtime = runtime.enable_time().start_paused(true).build().unwrap();
            let logs = opweave_launch_process::fuzz(folder, bytes, query).unwrap();
            runtime.block_on(logs.collect())
        });
        let mut read = Vec::new();
        for chunk in chunks.into_iter().map_while(Result::ok) {
            read.extend(
                chunk
                    .bytes
                    .iter()
                    .map(|&byte| (chunk.rank, chunk.stream == Stream::Stderr, byte)),
            );
        }
        assert!(
            read.iter()
                .eq(written.iter().filter(|(rank, ..)| query.wants(*rank)))
        );
    }
}
