//! Reading the job file.

use std::fmt;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use opweave_text::{Fault, Source, quoted};
use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

use crate::origin::Origin;
use crate::{Error, JobSpec, Role, defaults, validate};

/// The newest format of job and settings files.
pub(crate) const VERSION: u32 = 1;

/// The size of the largest job or settings file. Dense TOML takes up to 900 times as much memory.
pub(crate) const MAX_FILE_BYTES: usize = 512 << 10;

/// The top-level keys, apart from the backends' tables.
pub(crate) const KEYS: &[&str] = &[
    "version",
    "name",
    "on",
    "queue",
    "order_by",
    "keep_waiting",
    "after",
    "max_running",
    "sweep",
    "code",
    "retries",
    "requeue",
    "timeout",
    "pending_timeout",
    "stall_timeout",
    "grace",
    "role",
];

impl JobSpec {
    /// Reads a job file in TOML, JSON or YAML. `-` is standard input.
    ///
    /// The file may leave out its command, for the caller to fill in; [`JobSpec::validate`] asks
    /// for one.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let mut job = Self::from_source(&Source::read_at_most(path, MAX_FILE_BYTES)?)?;
        job.code = job.code.map(|code| beside(path, code));
        Ok(job)
    }

    /// As [`JobSpec::read`], for a file that is already in memory.
    pub fn from_source(source: &Source) -> Result<Self, Error> {
        source.check_version(VERSION)?;
        let mut job: Self = source.parse_unquoted()?;
        (job.version, job.schema) = (None, None);
        job.settings
            .read_from(&Origin::of(source), job.on.as_deref(), KEYS)?;
        validate::check_values(&job).map_err(|fault| source.error(fault))?;
        defaults::note_gpus(source, &mut job);
        Ok(job)
    }
}

/// Where `path` leads from the folder of `file`.
pub(crate) fn beside(file: &Path, path: PathBuf) -> PathBuf {
    if path.starts_with("~") {
        return path;
    }
    let joined = file.with_file_name(path);
    std::path::absolute(&joined).unwrap_or(joined)
}

/// A top-level key that is none of `known`. `otherwise` is the hint if there is no better one.
pub(crate) fn unknown_key(key: &str, known: &[&str], otherwise: String) -> Fault {
    let hint = match key {
        "replicas" | "workers" | "service" | "image" | "command" | "workdir" | "env"
        | "secret_env" | "resources" | "mounts" => {
            format!("`{key}` belongs in a job file's `[[role]]`")
        }
        "cpus" | "memory" | "gpus" | "instance_type" | "devices" => {
            format!("`{key}` belongs in a role's `resources`")
        }
        _ => otherwise,
    };
    let fault = Fault::new(format_args!("unknown key {}", quoted(key))).under(key);
    fault.with_hint(hint).suggest(key, known.iter().copied())
}

pub(crate) fn roles<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Role>, D::Error> {
    input.deserialize_any(List(
        "`role` is a list of roles: write `[[role]]` in TOML, and `- ` before each in YAML",
        PhantomData,
    ))
}

pub(crate) fn command<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    input.deserialize_any(List(
        "`command` is a list such as [\"python\", \"train.py\"], since there is no shell to split it",
        PhantomData,
    ))
}

/// One name, or a list of them.
pub(crate) fn names<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    input.deserialize_any(Names)
}

pub(crate) fn backends<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    let names = names(input)?;
    Ok((!names.is_empty()).then(|| names.join(",")))
}

struct Names;

impl<'de> Visitor<'de> for Names {
    type Value = Vec<String>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text or a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(items))
    }

    fn visit_str<E: de::Error>(self, name: &str) -> Result<Self::Value, E> {
        Ok(vec![name.to_owned()])
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Self::Value, E> {
        Ok(vec![number.to_string()])
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Self::Value, E> {
        Ok(vec![number.to_string()])
    }

    fn visit_unit<E: de::Error>(self) -> Result<Self::Value, E> {
        Ok(Vec::new())
    }
}

/// Reads a list, with a plain word for the common slip of giving text or a table in its place.
struct List<T>(&'static str, PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for List<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Vec<T>, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(items))
    }

    fn visit_str<E: de::Error>(self, _: &str) -> Result<Vec<T>, E> {
        Err(E::custom(self.0))
    }

    fn visit_map<A: MapAccess<'de>>(self, _: A) -> Result<Vec<T>, A::Error> {
        Err(de::Error::custom(self.0))
    }
}

#[test]
fn the_published_schema_is_current() {
    let schema = opweave_schemas::of_file_with_backends::<JobSpec>("opweave job");
    opweave_schemas::assert_published("job.json", schema);
}
