//! The backends' own tables, kept untyped until a backend asks for its own.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use opweave_text::{Source, closest};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use serde_path_to_error::Segment;

use crate::Error;

/// One table per backend, such as a job file's `[slurm]`.
///
/// Every table may hold `queue`, the pattern to use on that backend when the job names none. The
/// other keys are the backend's own.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Settings {
    tables: BTreeMap<String, Value>,
    /// The file that each backend's key came from. The table itself has the empty key.
    #[serde(skip)]
    origins: BTreeMap<(String, String), Arc<Source>>,
}

const QUEUE: &str = "queue";

impl Settings {
    /// Parses a backend's table, less `queue`, into that backend's type. A missing table reads as
    /// an empty one.
    ///
    /// Give `T` serde's `default` and `deny_unknown_fields`. An error then names the file, the line
    /// and the key that was probably meant.
    pub fn get<T: DeserializeOwned>(&self, backend: &str) -> Result<T, Error> {
        let mut table = self.table(backend).cloned().unwrap_or_default();
        table.remove(QUEUE);
        serde_path_to_error::deserialize(Value::Object(table)).map_err(|error| {
            let key = match error.path().iter().next() {
                Some(Segment::Map { key }) => key.as_str(),
                _ => "",
            };
            let message = error.inner().to_string();
            match unknown_key(&message) {
                Some(message) => self.error_at(backend, key, message),
                None => self.error_at(backend, key, format_args!("`{}`: {message}", error.path())),
            }
        })
    }

    /// Sets one key of a backend's table.
    pub fn set(&mut self, backend: &str, key: &str, value: impl Serialize) -> Result<(), Error> {
        let value = serde_json::to_value(value)
            .map_err(|error| Error::new(format_args!("[{backend}] `{key}`: {error}")))?;
        self.origins.remove(&(backend.to_owned(), key.to_owned()));
        self.insert(backend, key, value);
        Ok(())
    }

    /// A fault that a backend found in the value of one of its keys, placed in the key's file.
    pub fn error_at(&self, backend: &str, key: &str, message: impl Display) -> Error {
        let message = format!("in [{backend}]: {message}");
        let Some(source) = self.origins.get(&(backend.to_owned(), key.to_owned())) else {
            return Error::new(message);
        };
        crate::file::place(source, backend, key, message)
    }

    /// The pattern in a backend's table, for a job that names no queue.
    pub fn queue(&self, backend: &str) -> Option<&str> {
        self.table(backend)?.get(QUEUE)?.as_str()
    }

    /// Refuses a table that belongs to none of `backends`.
    pub(crate) fn check_backends(&self, backends: &[&str]) -> Result<(), Error> {
        let Some(unknown) = self
            .tables
            .keys()
            .find(|name| !backends.contains(&name.as_str()))
        else {
            return Ok(());
        };
        let candidates = backends.iter().chain(crate::file::KEYS).copied();
        let hint = match closest(unknown, candidates) {
            Some("role") => "a role starts with `[[role]]`".to_owned(),
            Some(meant) => format!("did you mean `{meant}`?"),
            None => misplaced(unknown)
                .unwrap_or_else(|| format!("the backends' tables are {}", backends.join(", "))),
        };
        let message = format!("unknown key `{unknown}`\nhint: {hint}");
        Err(match self.origin_of(unknown) {
            Some(source) => source.error_at(unknown, message).into(),
            None => Error::new(message),
        })
    }

    /// The file that names `backend`, in `on` or as a table.
    pub(crate) fn origin_of(&self, backend: &str) -> Option<&Arc<Source>> {
        self.origins.get(&(backend.to_owned(), String::new()))
    }

    pub(crate) fn note_origin_of(&mut self, backend: &str, source: Arc<Source>) {
        self.origins
            .entry((backend.to_owned(), String::new()))
            .or_insert(source);
    }

    /// Takes each key that this lacks from `lower`.
    pub(crate) fn fill_from(&mut self, lower: &Self) {
        for (backend, table) in &lower.tables {
            let keys = table.as_object().into_iter().flatten();
            // A lower layer's queue is ranked against its top-level one, by `Config::queue`.
            for (key, value) in keys.filter(|(key, _)| *key != QUEUE) {
                if self
                    .table(backend)
                    .is_some_and(|table| table.contains_key(key))
                {
                    continue;
                }
                self.insert(backend, key, value.clone());
                for key in [key.as_str(), ""] {
                    let place = (backend.clone(), key.to_owned());
                    if let Some(source) = lower.origins.get(&place) {
                        self.origins.entry(place).or_insert_with(|| source.clone());
                    }
                }
            }
        }
    }

    /// Notes where the tables came from. Serde leaves every top-level key that it does not know
    /// here, so one that is not a table is a slip for one of `keys`.
    pub(crate) fn read_from(
        &mut self,
        source: &Source,
        on: Option<&str>,
        keys: &[&str],
    ) -> Result<(), Error> {
        let source = Arc::new(source.clone());
        on.inspect(|backend| self.note_origin_of(backend, source.clone()));
        for (name, value) in &mut self.tables {
            let meant = closest(name, keys.iter().copied());
            // YAML reads a table with every line commented out as null.
            if value.is_null() && meant.is_none() {
                *value = Value::Object(Map::new());
            }
            let Some(table) = value.as_object() else {
                let hint = meant.map(|meant| format!("did you mean `{meant}`?"));
                let hint = hint.or_else(|| misplaced(name));
                let hint = hint.unwrap_or_else(|| format!("the keys are {}", keys.join(", ")));
                let error = source.error_at(name, format_args!("unknown key `{name}`"));
                return Err(error.with_hint(hint).into());
            };
            if table.get(QUEUE).is_some_and(|queue| !queue.is_string()) {
                let message = format!("in [{name}]: `queue` must be text");
                return Err(source.error_at(name, message).into());
            }
            for key in table.keys().map(String::as_str).chain([""]) {
                self.origins
                    .insert((name.clone(), key.to_owned()), source.clone());
            }
        }
        Ok(())
    }

    pub(crate) fn insert(&mut self, backend: &str, key: &str, value: Value) {
        let mut table = match self.tables.remove(backend) {
            Some(Value::Object(table)) => table,
            _ => Map::new(),
        };
        table.insert(key.to_owned(), value);
        self.tables.insert(backend.to_owned(), Value::Object(table));
    }

    fn table(&self, backend: &str) -> Option<&Map<String, Value>> {
        self.tables.get(backend)?.as_object()
    }
}

/// Where the tables came from is no part of their meaning.
impl PartialEq for Settings {
    fn eq(&self, other: &Self) -> bool {
        self.tables == other.tables
    }
}

#[cfg(feature = "schema")]
impl schemars::JsonSchema for Settings {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Settings".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({
            "type": "object",
            "additionalProperties": {
                "description": "A backend's own table.",
                "type": "object",
                "properties": { "queue": { "type": "string" } },
            },
        })
    }
}

/// The hint for a role's key that stands at the top level.
fn misplaced(key: &str) -> Option<String> {
    let of_role = [
        "replicas",
        "image",
        "command",
        "workdir",
        "env",
        "secret_env",
        "resources",
        "mounts",
    ];
    of_role
        .contains(&key)
        .then(|| format!("`{key}` belongs in a job file's `[[role]]`"))
}

/// Restates serde's complaint about a key, if that is what `message` is.
fn unknown_key(message: &str) -> Option<String> {
    let (key, expected) = message.strip_prefix("unknown field `")?.split_once("`, ")?;
    let known = expected.split('`').skip(1).step_by(2).chain([QUEUE]);
    let hint = match closest(key, known) {
        Some(meant) => format!("did you mean `{meant}`?"),
        None => expected.replace("fields", "keys"),
    };
    Some(format!("unknown key `{key}`\nhint: {hint}"))
}
