//! The three notations: telling them apart, and parsing each.

use std::path::Path;

use serde::Deserialize;
use serde_saphyr::{MessageFormatter, UserMessageFormatter};

use crate::MAX_BYTES;
use crate::decode::last_line;

/// The notation of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// JSON.
    Json,
    /// TOML.
    Toml,
    /// YAML 1.2.
    Yaml,
}

/// A parser's complaint, and its line and column.
pub(crate) type Complaint = (String, Option<(usize, usize)>);

impl Format {
    /// By the name's ending, in any case; failing that, by the first line that says anything.
    pub(crate) fn of(name: &str, text: &str) -> Self {
        let ending = Path::new(name).extension().unwrap_or_default();
        match ending.to_ascii_lowercase().to_str() {
            Some("json") => Self::Json,
            Some("toml") => Self::Toml,
            Some("yaml" | "yml") => Self::Yaml,
            _ => Self::sniff(text),
        }
    }

    fn sniff(text: &str) -> Self {
        let mut rest = text.trim_start();
        while rest.starts_with('#') {
            rest = rest
                .split_once('\n')
                .map_or("", |(_, rest)| rest)
                .trim_start();
        }
        if rest.starts_with('{') {
            return Self::Json;
        }
        if let Some(inside) = rest.strip_prefix('[') {
            let is_list = inside.trim_start().starts_with(['{', ']']);
            return if is_list { Self::Json } else { Self::Toml };
        }
        match rest.chars().find(|c| matches!(c, '=' | ':' | '\n')) {
            Some('=') => Self::Toml,
            _ => Self::Yaml,
        }
    }

    pub(crate) fn parse<'a, T: Deserialize<'a>>(self, text: &'a str) -> Result<T, Complaint> {
        match self {
            Self::Json => serde_json::from_str(text).map_err(|error| {
                let (line, column) = (error.line(), error.column());
                let place = format!(" at line {line} column {column}");
                let message = error.to_string().trim_end_matches(&place).to_owned();
                (message, (line > 0).then_some((line, column.max(1))))
            }),
            Self::Toml => toml::from_str(text).map_err(|error| {
                let before = error.span().and_then(|span| text.get(..span.start));
                (error.message().trim().to_owned(), before.map(end_of))
            }),
            Self::Yaml => {
                serde_saphyr::from_str_with_options(text, yaml_options()).map_err(|error| {
                    let message = UserMessageFormatter.format_message(error.original_error());
                    let place = error.location();
                    let place = place.map(|at| (at.line() as usize, at.column() as usize));
                    (message.into_owned(), place)
                })
            }
        }
    }
}

/// The line and column just after `text`.
fn end_of(text: &str) -> (usize, usize) {
    let last = text.rsplit('\n').next().unwrap_or_default();
    (last_line(text.as_bytes()), last.chars().count() + 1)
}

fn yaml_options() -> serde_saphyr::Options {
    serde_saphyr::options! {
        with_snippet: false,
        // `on` is a key of the job file, and `no` may be a name.
        strict_booleans: true,
        // The defaults suit settings, not large graphs. Nesting and aliases stay limited.
        budget: serde_saphyr::budget! {
            max_events: MAX_BYTES,
            max_nodes: MAX_BYTES,
            max_total_scalar_bytes: MAX_BYTES,
            enforce_alias_anchor_ratio: false,
        },
    }
}
