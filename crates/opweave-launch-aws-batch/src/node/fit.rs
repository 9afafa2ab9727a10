//! Fits a script and its variables into what ECS takes.
//!
//! Batch hands a container's command to ECS as an override, even from a definition, and may do the
//! same with its variables. ECS takes 8,192 bytes of overrides, and the script alone is longer.
//!
//! So the script is compressed, and the longest values move into it, where the image's `ENTRYPOINT`
//! does not see them. To read the script, pass the last word of a dry run's `command` through
//! `base64 -d | gzip -d`.

use std::cmp::Reverse;
use std::io::Write;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use flate2::Compression;
use flate2::write::GzEncoder;
use opweave_backend::shell::{compact, compact_python, quote};
use opweave_backend::{Env, Error, Result};
use serde_json::{Value, json};

/// The rest is for the token, and for what Batch adds.
const MAX_BYTES: usize = 8192 - 1024;
/// If this is set, the script is not in the command, but beside the job's code.
pub(super) const FETCH_VAR: &str = "OPWEAVE_FETCH";

/// How the containers of one role start.
pub(crate) struct Start {
    pub(crate) command: Value,
    /// Without the token.
    pub(crate) env: Env,
    pub(crate) script: String,
}

impl Start {
    /// Runs `script` with the variables `fixed` and `movable`. Of those, the longest move into the
    /// script, where they are compressed, until all fits or none is left.
    pub(super) fn new(mut script: String, fixed: &Env, mut movable: Env) -> Result<Self> {
        loop {
            let command = match fixed.contains_key(FETCH_VAR) {
                true => fetching_command(),
                false => command(&script)?,
            };
            let mut env = fixed.clone();
            env.extend(movable.clone());
            let start = Self {
                command,
                env,
                script: script.clone(),
            };
            if start.excess() == 0 || movable.is_empty() {
                return Ok(start);
            }
            let mut names: Vec<_> = movable.keys().cloned().collect();
            names.sort_by_key(|name| Reverse(movable.get(name).map(String::len)));
            let (mut moved, mut left) = (Env::new(), start.excess());
            for name in names {
                let value = movable.remove(&name).unwrap_or_default();
                left = left.saturating_sub(name.len() + value.len());
                moved.insert(name, value);
                if left == 0 {
                    break;
                }
            }
            script.insert_str(0, &exports(&moved)?);
        }
    }

    /// By how many bytes it is too long.
    pub(super) fn excess(&self) -> usize {
        let bytes = self.command.to_string().len() + variables(&self.env).to_string().len();
        bytes.saturating_sub(MAX_BYTES)
    }
}

/// `env` in Batch's notation.
pub(crate) fn variables(env: &Env) -> Value {
    let variable = |(name, value)| json!({ "name": name, "value": value });
    env.iter().map(variable).collect()
}

/// A line of shell for each of `env`.
pub(super) fn exports(env: &Env) -> Result<String> {
    let line = |(name, value): (_, &String)| Ok(format!("export {name}={}\n", quote(value)?));
    env.iter().map(line).collect()
}

/// `script`, which holds none of the user's text, with a number for each name that starts with `ow_`.
pub(super) fn shortened(script: &str) -> String {
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let (mut names, mut short) = (Vec::new(), String::new());
    for piece in script.split_inclusive(|c| !is_word(c)) {
        let word = piece.trim_end_matches(|c| !is_word(c));
        if word.starts_with("ow_") {
            let number = names.iter().position(|name| *name == word);
            let number = number.unwrap_or_else(|| {
                names.push(word);
                names.len() - 1
            });
            short += &piece.replace(word, &format!("ow_{number}"));
        } else {
            short += piece;
        }
    }
    short
}

fn fetching_command() -> Value {
    let (shell, python) = (
        compact(include_str!("fetch.sh")),
        compact_python(include_str!("fetch.py")),
    );
    json!(["/bin/sh", "-c", shell, "opweave", python])
}

fn command(script: &str) -> Result<Value> {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::best());
    let packed = (gzip.write_all(script.as_bytes())).and_then(|()| gzip.finish());
    let packed = packed.map_err(|cause| Error::cannot("compress the job's script", cause))?;
    let unpack = compact(include_str!("unpack.sh"));
    let packed = BASE64_STANDARD.encode(packed);
    Ok(json!(["/bin/sh", "-c", unpack, "opweave", packed]))
}
