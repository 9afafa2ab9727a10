//! Reading the job file.

use std::fmt;
use std::path::Path;

use opweave_text::Source;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

use crate::{Error, JobSpec, Role, scalar, validate};

/// The newest format of job and settings files.
pub(crate) const VERSION: u32 = 1;

/// The size of the largest job or settings file.
pub(crate) const MAX_FILE_BYTES: usize = 16 << 20;

/// The top-level keys, apart from the backends' tables.
pub(crate) const KEYS: &[&str] = &[
    "version",
    "name",
    "on",
    "queue",
    "retries",
    "timeout",
    "pending_timeout",
    "grace",
    "role",
];

impl JobSpec {
    /// Reads a job file in TOML, JSON or YAML. `-` is standard input.
    ///
    /// The file may leave out its command, for the caller to fill in; [`JobSpec::validate`] asks
    /// for one.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::from_source(&Source::read_at_most(path, MAX_FILE_BYTES)?)
    }

    /// As [`JobSpec::read`], for a file that is already in memory.
    pub fn from_source(source: &Source) -> Result<Self, Error> {
        source.check_version(VERSION)?;
        let mut job: Self = scalar::parse(source)?;
        job.version = None;
        job.settings.read_from(source, job.on.as_deref(), KEYS)?;
        validate::check_values(&job)
            .map_err(|fault| place(source, &fault.within, &fault.word, fault.message))?;
        Ok(job)
    }
}

/// A fault on the first line that holds `word`, from the first that holds `within` on. Other tables
/// may have a key of the same name.
pub(crate) fn place(
    source: &Source,
    within: &str,
    word: &str,
    message: impl fmt::Display,
) -> Error {
    let start = source.error_at(within, "").line();
    let skipped = start.map_or(0, |start| start - 1);
    let rest: String = source.text().split_inclusive('\n').skip(skipped).collect();
    let line_in = |source: &Source| source.error_at(word, "").line();
    let after = Source::from_bytes("", rest).ok().as_ref().and_then(line_in);
    match after
        .map(|line| line + skipped)
        .or_else(|| line_in(source))
        .or(start)
    {
        Some(line) => source.error(message).on_line(line).into(),
        None => source.error(message).into(),
    }
}

/// Reads `role`, with a plain word for the common slip of giving one role without its list.
pub(crate) fn roles<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Role>, D::Error> {
    struct Roles;

    impl<'de> Visitor<'de> for Roles {
        type Value = Vec<Role>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("`role` to be a list of roles")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, roles: A) -> Result<Vec<Role>, A::Error> {
            Vec::deserialize(SeqAccessDeserializer::new(roles))
        }

        fn visit_map<A: MapAccess<'de>>(self, _: A) -> Result<Vec<Role>, A::Error> {
            Err(de::Error::custom(
                "`role` is a list of roles: write `[[role]]` in TOML, and `- ` before each in YAML",
            ))
        }
    }

    input.deserialize_any(Roles)
}
