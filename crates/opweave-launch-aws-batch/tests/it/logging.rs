//! A program with a `log` logger, to which `tracing` hands the SDK's events.

use std::env;
use std::process::Command;

use log::LevelFilter;
use opweave_testing::Logger;

use crate::world::{World, assert_has, job, output};

#[tokio::test]
async fn a_log_logger_is_never_told_what_is_sent() {
    const TEST: &str = "logging::a_log_logger_is_never_told_what_is_sent";
    const ALONE: &str = "in-a-process-of-its-own";
    // Another test's subscriber would end the handing on for the whole process.
    if env::args().all(|word| word != ALONE) {
        let mut copy = Command::new(env::current_exe().unwrap());
        let ran = copy.args([TEST, ALONE]).output().unwrap();
        return assert_has(&String::from_utf8_lossy(&ran.stdout), "ok. 1 passed");
    }
    let logger = Logger::install();
    for level in [LevelFilter::Debug, LevelFilter::Trace] {
        log::set_max_level(level);
        let world = World::new();
        let handle = world.launch(job(2, "echo $OPWEAVE_JOB_TOKEN")).await;
        let token = output(&handle).await.remove(&0).unwrap();
        assert_eq!(token.trim().len(), 32);

        let log = logger.take();
        assert!(!log.contains(token.trim()) && !log.contains("Signature="));
        if level == LevelFilter::Debug {
            assert_has(&log, "AWS: batch:SubmitJob");
        }
    }
}
