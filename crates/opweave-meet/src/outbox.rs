//! Writing frames to a connection without waiting for it.
//!
//! The thread that reads a line also answers questions and passes alarms on. If it waited for room,
//! two ranks that send each other long letters would both stop reading, and so wait for ever.

use std::collections::VecDeque;
use std::io::{ErrorKind, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;

use socket2::SockRef;

use crate::fork::NotInherited;

pub(crate) struct Outbox {
    pub(crate) stream: NotInherited<TcpStream>,
    backlog: Mutex<Backlog>,
    emptied: Condvar,
}

/// What the kernel would not take at once. While there is any, a thread has the connection.
type Backlog = Option<VecDeque<Vec<u8>>>;

impl Outbox {
    pub(crate) fn new(stream: TcpStream) -> Arc<Self> {
        Arc::new(Self {
            stream: NotInherited::new(stream),
            backlog: Mutex::new(None),
            emptied: Condvar::new(),
        })
    }

    /// Sends `frame`, now or later. If that fails, so does reading, and the reader knows best what
    /// it means.
    pub(crate) fn put(self: &Arc<Self>, mut frame: Vec<u8>) {
        let mut backlog = self.hold();
        if let Some(frames) = &mut *backlog {
            return frames.push_back(frame);
        }
        let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
        match SockRef::from(&*self.stream).send_with_flags(&frame, flags) {
            Ok(sent) if sent == frame.len() => return,
            Ok(sent) => drop(frame.drain(..sent)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(_) => return,
        }
        let outbox = Arc::clone(self);
        let thread = thread::Builder::new().name("opweave-meet".into());
        match thread.spawn(move || outbox.work_off()) {
            Ok(_) => *backlog = Some([frame].into()),
            // After half a frame, nothing more can be said.
            Err(_) => drop(self.stream.shutdown(Shutdown::Both)),
        }
    }

    /// How many frames wait for room.
    pub(crate) fn unsent(&self) -> usize {
        self.hold().as_ref().map_or(0, VecDeque::len)
    }

    /// Waits until the kernel has every frame, or has given the connection up.
    pub(crate) fn flush(&self) {
        drop(self.emptied.wait_while(self.hold(), |left| left.is_some()));
    }

    /// Keeps all frames back until the guard is dropped.
    pub(crate) fn hold(&self) -> MutexGuard<'_, Backlog> {
        self.backlog.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work_off(&self) {
        loop {
            let mut backlog = self.hold();
            let Some(frame) = backlog.as_mut().and_then(VecDeque::pop_front) else {
                *backlog = None;
                return self.emptied.notify_all();
            };
            drop(backlog);
            let _ = (&*self.stream).write_all(&frame);
        }
    }
}
