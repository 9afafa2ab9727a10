//! What a program with a `log` logger is told.

use std::mem;
use std::sync::Mutex;

/// Keeps each record as a line, with its target in front.
#[derive(Debug)]
pub struct Logger(Mutex<String>);

impl Logger {
    /// Sets the logger of the whole process, which can be done only once.
    pub fn install() -> &'static Self {
        static LOGGER: Logger = Logger(Mutex::new(String::new()));
        log::set_logger(&LOGGER).unwrap();
        &LOGGER
    }

    /// The lines since the last call.
    pub fn take(&self) -> String {
        mem::take(&mut *self.0.lock().unwrap())
    }
}

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        *self.0.lock().unwrap() += &format!("{}: {}\n", record.target(), record.args());
    }

    fn flush(&self) {}
}
