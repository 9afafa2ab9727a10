//! JSON, with a word on each habit from JavaScript and Python that it does not allow.

use serde::de::DeserializeSeed;

use super::{Complaint, position, typography};

pub(super) fn parse<'a, S: DeserializeSeed<'a>>(
    text: &'a str,
    seed: S,
) -> Result<S::Value, Complaint> {
    let mut parser = serde_json::Deserializer::from_str(text);
    let parsed = seed.deserialize(&mut parser);
    let parsed = parsed.and_then(|value| parser.end().map(|()| value));
    parsed.map_err(|error| complaint(text, &error))
}

fn complaint(text: &str, error: &serde_json::Error) -> Complaint {
    let (line, column) = (error.line(), error.column());
    let mut message = error.to_string();
    if line == 0 {
        return Complaint { message, at: None };
    }
    let suffix = format!(" at line {line} column {column}");
    message.truncate(message.trim_end_matches(&suffix).len());
    // The parser's columns count bytes.
    let earlier = text.split_inclusive('\n').take(line - 1);
    let offset = earlier.map(str::len).sum::<usize>() + column.saturating_sub(1);
    let mut offset = text.floor_char_boundary(offset);
    if error.is_eof() {
        message =
            "the file ends too early\nhint: it was cut off, or a bracket or quote is not closed"
                .into();
    } else if message == "trailing comma" {
        offset = text[..offset].rfind(',').unwrap_or(offset);
        message = "JSON allows no comma after the last item\nhint: remove it".into();
    } else if error.is_syntax() {
        message = explain(&message, text.split_at(offset));
    }
    let at = Some(position(text, offset));
    Complaint { message, at }
}

fn explain(message: &str, (before, rest): (&str, &str)) -> String {
    // The parser stops somewhere inside a bare word.
    let start = before.trim_end_matches(char::is_alphabetic).len();
    let end = rest.len() - rest.trim_start_matches(char::is_alphabetic).len();
    let word = [&before[start..], &rest[..end]].concat().to_lowercase();
    let (message, hint) = match (message, word.as_str()) {
        ("invalid escape", _) => (message, r"write a backslash as \\"),
        _ if message.starts_with("control character") => (
            "a line break or a tab stands inside quotes",
            r"close the quotes, or write \n or \t",
        ),
        _ if rest.starts_with(['/', '#']) => (
            "JSON has no comments",
            "remove it, or write the file as TOML or YAML",
        ),
        _ if rest.starts_with('\'') => ("JSON has no single quotes", "use double quotes"),
        _ if let Some(hint) = typography(rest) => (message, hint),
        ("key must be a string", _) => (message, "put it in double quotes"),
        (_, "nan" | "inf" | "infinity") => (
            "JSON has no NaN or Infinity",
            "write a finite number, or leave the key out",
        ),
        (_, "true" | "false" | "none" | "null") => (message, "write true, false or null"),
        ("trailing characters", _) => (message, "a file holds one table or one list"),
        _ if message.starts_with("expected `,`") => (message, "is a comma missing before this?"),
        ("expected value" | "expected ident", word) if !word.is_empty() => {
            ("expected a value", "put text in double quotes")
        }
        _ => return message.to_owned(),
    };
    format!("{message}\nhint: {hint}")
}
