//! A thread that looks at something now and then.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

pub(crate) struct Watcher(mpsc::Sender<()>, JoinHandle<()>);

impl Watcher {
    /// Calls `look` after each `tick`, until that gives false.
    pub(super) fn start(
        name: &str,
        tick: Duration,
        mut look: impl FnMut() -> bool + Send + 'static,
    ) -> io::Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let watch = move || {
            while stopped.recv_timeout(tick) == Err(RecvTimeoutError::Timeout) && look() {}
        };
        let thread = thread::Builder::new().name(name.to_owned());
        Ok(Self(stop, thread.spawn(watch)?))
    }

    pub(crate) fn stop(self) {
        drop(self.0);
        let _ = self.1.join();
    }
}
