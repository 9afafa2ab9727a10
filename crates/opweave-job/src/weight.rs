//! How much memory a job takes once a backend has copied its parts. A short file can ask for a lot,
//! by repeating values or by having many replicas.

use serde_json::Value;

use crate::{Error, JobSpec, Role};

pub(crate) const MAX_MIB: usize = 64;
/// About what a value, and a table, take beside their text.
const VALUE_BYTES: usize = 64;
const TABLE_BYTES: usize = 1024;

impl JobSpec {
    /// Refuses a job that would be too large with so many `copies` of each role, each with the table
    /// of `backend`.
    #[doc(hidden)]
    pub fn check_copies(
        &self,
        backend: &str,
        copies: impl Fn(usize, &Role) -> u32,
    ) -> Result<(), Error> {
        let table = self.settings.tables.get(backend).map_or(0, weight);
        let of_role = |(index, role)| {
            let own = serde_json::to_value(role).map_or(0, |role| weight(&role));
            (own + table).saturating_mul(copies(index, role) as usize)
        };
        let roles = self.roles.iter().enumerate().map(of_role);
        let tables = self.settings.tables.values().map(weight);
        if roles.chain(tables).fold(0, usize::saturating_add) <= MAX_MIB << 20 {
            return Ok(());
        }
        let error = Error::new(format_args!(
            "the job's `command`, `env`, `mounts` and `[{backend}]`, copied for each worker or \
             replica, are past the limit of {MAX_MIB} MiB"
        ));
        Err(error.with_hint("put large settings in a file that the workers read"))
    }
}

fn weight(value: &Value) -> usize {
    let entry = |(key, value): (&String, _)| of_text(key) + weight(value);
    match value {
        Value::String(text) => of_text(text),
        Value::Array(items) => VALUE_BYTES + items.iter().map(weight).sum::<usize>(),
        Value::Object(table) => TABLE_BYTES + table.iter().map(entry).sum::<usize>(),
        _ => VALUE_BYTES,
    }
}

/// Control characters and quotes grow when they are written out.
fn of_text(text: &str) -> usize {
    VALUE_BYTES + text.escape_debug().map(char::len_utf8).sum::<usize>()
}
