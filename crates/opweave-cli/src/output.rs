//! The two output streams. Unlike `println!`, these do not panic when the reader has gone.

use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, Write};

use crate::failure::{Failure, Result};

/// Writes one line of data to stdout.
pub(crate) fn line(text: impl Display) -> Result {
    data(|out| writeln!(out, "{text}"))
}

/// Lends `write` a buffered stdout.
pub(crate) fn data(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result {
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Ok(()) => Ok(()),
        // A reader such as `head` has seen enough.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        Err(error) => Err(Failure::no(format_args!("cannot write to stdout: {error}"))),
    }
}

/// Writes one message to stderr.
pub(crate) fn note(text: impl Display) {
    // With stderr closed there is nobody left to tell.
    let _ = writeln!(io::stderr().lock(), "{text}");
}
