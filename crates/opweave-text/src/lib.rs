//! Reads JSON, TOML and YAML files as people save them.
//!
//! A [`Source`] is a file's text with its encoding and line ends already dealt with, so every
//! reader in opweave gives the same result for a file saved on Windows as for a clean one. An
//! [`Error`] names the file and line, and the key that was probably meant. It never quotes the
//! line, which may hold a secret.
//!
//! ```
//! #[derive(Debug, serde::Deserialize)]
//! #[serde(deny_unknown_fields)]
//! struct Job {
//!     replicas: u32,
//! }
//!
//! let source = opweave_text::Source::from_bytes("job.toml", "replicsa = 2")?;
//! assert_eq!(
//!     source.parse::<Job>().unwrap_err().to_string(),
//!     "job.toml:1:1: unknown key `replicsa`\nhint: did you mean `replicas`?"
//! );
//! # Ok::<(), opweave_text::Error>(())
//! ```

mod decode;
mod error;
mod format;
mod source;
mod suggest;

pub use error::Error;
pub use format::Format;
pub use source::{MAX_BYTES, Source};
pub use suggest::closest;
