//! One launcher and one handle for every backend.

pub mod backend;
mod error;
mod logs;
mod notice;

pub use backend::Launcher;
pub use error::{Error, ErrorKind, Result};
pub use logs::{LogChunk, LogQuery, LogStream, Stream};
pub use notice::Notice;
