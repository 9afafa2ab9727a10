//! A program with a `log` logger, to which `tracing` hands the SDK's events.

use std::process::Command;
use std::sync::Mutex;
use std::{env, mem};

use log::LevelFilter;

use crate::world::{World, assert_has, job, output};

struct Logger(Mutex<String>);

static LOGGER: Logger = Logger(Mutex::new(String::new()));

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        *self.0.lock().unwrap() += &format!("{}: {}\n", record.target(), record.args());
    }

    fn flush(&self) {}
}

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
    log::set_logger(&LOGGER).unwrap();
    for level in [LevelFilter::Debug, LevelFilter::Trace] {
        log::set_max_level(level);
        let world = World::new();
        let handle = world.launch(job(2, "echo $OPWEAVE_JOB_TOKEN")).await;
        let token = output(&handle).await.remove(&0).unwrap();
        assert_eq!(token.trim().len(), 32);

        let log = mem::take(&mut *LOGGER.0.lock().unwrap());
        assert!(!log.contains(token.trim()) && !log.contains("Signature="));
        if level == LevelFilter::Debug {
            assert_has(&log, "AWS: batch:SubmitJob");
        }
    }
}
