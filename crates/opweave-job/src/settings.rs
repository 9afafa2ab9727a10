//! The backends' own tables, kept untyped until a backend asks for its own.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

use opweave_text::{Fault, Source, closest, from_table, quoted};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::origin::Origin;
use crate::{Error, file};

/// One table per backend, such as a job file's `[slurm]`.
///
/// Every table may hold `queue`, the pattern to use on that backend when the job names none. The
/// other keys are the backend's own.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Settings {
    pub(crate) tables: BTreeMap<String, Value>,
    /// Where each backend's key came from. The table itself has the empty key.
    #[serde(skip)]
    origins: BTreeMap<(String, String), Origin>,
    /// The `on` that a file gave, and where. Kept here, where it takes no part in equality.
    #[serde(skip)]
    pub(crate) on: Option<(String, Origin)>,
}

const QUEUE: &str = "queue";

impl Settings {
    /// Parses a backend's table, less `queue`, into that backend's type. A missing table reads as
    /// an empty one, and an unquoted whole number or boolean may stand for its text.
    ///
    /// Give `T` serde's `default` and `deny_unknown_fields`. An error then names the file, the line
    /// and the key that was probably meant.
    pub fn get<T: DeserializeOwned>(&self, backend: &str) -> Result<T, Error> {
        let mut table = self.table(backend).cloned().unwrap_or_default();
        table.remove(QUEUE);
        from_table(table, &[QUEUE]).map_err(|fault| self.error(backend, fault))
    }

    /// Sets one key of a backend's table.
    pub fn set(&mut self, backend: &str, key: &str, value: impl Serialize) -> Result<(), Error> {
        let value = serde_json::to_value(value)
            .map_err(|error| Error::new(format_args!("[{backend}] `{key}`: {error}")))?;
        self.insert(backend, key, value, None);
        Ok(())
    }

    /// Takes `BACKEND.KEY=VALUE`, in which `KEY` may have dots of its own. The value is text, unless
    /// it is a whole number, a boolean, or a list, a table or a string as TOML writes them.
    pub fn assign(&mut self, setting: &str) -> Result<(), Error> {
        let parts = setting.split_once('=');
        let parts = parts.and_then(|(path, text)| Some((path.split_once('.')?, text)));
        let Some(((backend, keys), text)) = parts else {
            let error = Error::new(format_args!("{} is not BACKEND.KEY=VALUE", quoted(setting)));
            return Err(error.with_hint("for example, slurm.account=lab"));
        };
        let (key, inner) = keys.split_once('.').unwrap_or((keys, ""));
        let mut value = match serde_json::from_str::<Value>(text) {
            _ if text.starts_with(['[', '{', '"']) => {
                let name = format!("{backend}.{keys}").escape_debug().to_string();
                let source = Source::from_bytes(name, format!("value = {text}"))?;
                source
                    .parse::<Map<String, Value>>()?
                    .remove("value")
                    .unwrap_or_default()
            }
            Ok(plain) if key != QUEUE && (plain.is_boolean() || plain.is_i64()) => plain,
            _ => text.into(),
        };
        if !inner.is_empty() {
            let table = self.value(backend, key).and_then(Value::as_object);
            let mut table = table.cloned().unwrap_or_default();
            table.insert(inner.to_owned(), value);
            value = table.into();
        }
        self.insert(backend, key, value, None);
        Ok(())
    }

    /// A fault that a backend found in the value of one of its keys, placed in the key's file.
    pub fn error_at(&self, backend: &str, key: &str, message: impl Display) -> Error {
        self.error(backend, Fault::new(message).under(key))
    }

    /// The pattern in a backend's table, for a job that names no queue.
    pub fn queue(&self, backend: &str) -> Option<&str> {
        self.value(backend, QUEUE)?.as_str()
    }

    /// Refuses a table that belongs to none of `backends`.
    pub(crate) fn check_backends(&self, backends: &[&str]) -> Result<(), Error> {
        let mut names = self.tables.keys();
        let Some(unknown) = names.find(|name| !backends.contains(&name.as_str())) else {
            return Ok(());
        };
        let known = [backends, file::KEYS].concat();
        let tables = format!("the backends' tables are {}", backends.join(", "));
        let mut fault = file::unknown_key(unknown, &known, tables);
        if closest(unknown, known) == Some("role") {
            fault = fault.with_hint("a role starts with `[[role]]`");
        } else if file::KEYS.contains(&unknown.as_str()) {
            fault = fault.with_hint(format_args!("`{unknown}` is the job's key, and no backend"));
        }
        Err(Origin::error(self.origin(unknown, ""), fault))
    }

    /// Takes each key that this lacks from `lower`.
    pub(crate) fn fill_from(&mut self, lower: &Self) {
        for (backend, table) in &lower.tables {
            let keys = table.as_object().into_iter().flatten();
            // A lower layer's queue is ranked against its top-level one, by `Config::queue`.
            for (key, value) in keys.filter(|(key, _)| *key != QUEUE) {
                if !(self.table(backend)).is_some_and(|table| table.contains_key(key)) {
                    let origin = lower.origin(backend, key).cloned();
                    self.insert(backend, key, value.clone(), origin);
                }
            }
        }
    }

    /// Notes where the tables came from. Serde leaves every top-level key that it does not know
    /// here, so one that is not a table is a slip for one of `keys`.
    pub(crate) fn read_from(
        &mut self,
        origin: &Origin,
        on: Option<&str>,
        keys: &[&str],
    ) -> Result<(), Error> {
        let error = |fault| Origin::error(Some(origin), fault);
        self.on = on.map(|backend| (backend.to_owned(), origin.clone()));
        for (name, value) in &mut self.tables {
            // YAML reads a table with every line commented out as null.
            if value.is_null() && closest(name, keys.iter().copied()).is_none() {
                *value = Value::Object(Map::new());
            }
            let Some(table) = value.as_object_mut() else {
                let listed = format!("the keys are {}", keys.join(", "));
                return Err(error(file::unknown_key(name, keys, listed)));
            };
            if let Some(queue) = table.remove_entry(QUEUE) {
                let text: BTreeMap<String, Option<String>> =
                    from_table(Map::from_iter([queue]), &[])
                        .map_err(|fault| error(fault.under(name)))?;
                table.extend(text.into_iter().map(|(key, text)| (key, text.into())));
            }
            for key in table.keys().map(String::as_str).chain([""]) {
                let setting = (name.clone(), key.to_owned());
                self.origins.insert(setting, origin.clone());
            }
        }
        Ok(())
    }

    /// Makes a relative path in a backend's table start from `folder`.
    pub(crate) fn anchor(&mut self, backend: &str, key: &str, folder: &Path) {
        let value = self
            .tables
            .get_mut(backend)
            .and_then(|table| table.get_mut(key));
        if let Some(Value::String(path)) = value
            && !Path::new(path).starts_with("~")
        {
            *path = folder.join(&path).to_string_lossy().into_owned();
        }
    }

    pub(crate) fn insert(&mut self, backend: &str, key: &str, value: Value, from: Option<Origin>) {
        let table = self.tables.entry(backend.to_owned()).or_default();
        if !table.is_object() {
            *table = Value::Object(Map::new());
        }
        table[key] = value;
        let setting = |key: &str| (backend.to_owned(), key.to_owned());
        match from {
            Some(origin) => {
                self.origins.insert(setting(key), origin.clone());
                self.origins.entry(setting("")).or_insert(origin);
            }
            None => drop(self.origins.remove(&setting(key))),
        }
    }

    /// The fault's place is within the backend's table.
    fn error(&self, backend: &str, fault: Fault) -> Error {
        let origin = self.origin(backend, fault.place.first_key().unwrap_or_default());
        let fault = fault.after(format_args!("in [{backend}]: "));
        Origin::error(origin, fault.under(backend))
    }

    pub(crate) fn value(&self, backend: &str, key: &str) -> Option<&Value> {
        self.table(backend)?.get(key)
    }

    pub(crate) fn origin(&self, backend: &str, key: &str) -> Option<&Origin> {
        self.origins.get(&(backend.to_owned(), key.to_owned()))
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
