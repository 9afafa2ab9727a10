//! Text that people write without quotes, such as `EPOCHS: 10` or `DEBUG = true`.
//!
//! Such a value must reach the worker as it was written. YAML hands over the very characters. JSON
//! and TOML hand over a number, so a fraction, whose `1.10` would come back as `1.1`, is refused.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;

use opweave_text::{Format, Source};
use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

thread_local! {
    /// Serde does not tell a type which notation it is read from, and only YAML may be asked for a
    /// number's characters.
    static READING_YAML: Cell<bool> = const { Cell::new(false) };
}

/// Parses a file whose types use this module.
pub(crate) fn parse<'a, T: Deserialize<'a>>(source: &'a Source) -> Result<T, opweave_text::Error> {
    READING_YAML.set(source.format() == Format::Yaml);
    let parsed = source.parse();
    READING_YAML.set(false);
    parsed
}

pub(crate) fn one<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    if READING_YAML.get() {
        input.deserialize_string(TextVisitor)
    } else {
        input.deserialize_any(TextVisitor)
    }
}

pub(crate) fn optional<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    Ok(Option::<Text>::deserialize(input)?.map(|text| text.0))
}

pub(crate) fn list<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    input.deserialize_any(ListVisitor)
}

pub(crate) fn map<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<BTreeMap<String, String>, D::Error> {
    input.deserialize_map(MapVisitor)
}

/// Text, or a number or boolean that stands for its own text.
#[cfg(feature = "schema")]
#[derive(schemars::JsonSchema)]
#[schemars(untagged, inline)]
#[expect(dead_code, reason = "only describes the file")]
pub(crate) enum Schema {
    Text(String),
    Number(f64),
    Boolean(bool),
}

struct Text(String);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        one(input).map(Self)
    }
}

struct TextVisitor;

impl Visitor<'_> for TextVisitor {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text")
    }

    fn visit_str<E>(self, text: &str) -> Result<String, E> {
        Ok(text.to_owned())
    }

    fn visit_bool<E>(self, value: bool) -> Result<String, E> {
        Ok(value.to_string())
    }

    fn visit_i64<E>(self, value: i64) -> Result<String, E> {
        Ok(value.to_string())
    }

    fn visit_u64<E>(self, value: u64) -> Result<String, E> {
        Ok(value.to_string())
    }

    fn visit_f64<E: de::Error>(self, _: f64) -> Result<String, E> {
        Err(E::custom(
            "put this number in quotes, so that the worker gets its digits as written",
        ))
    }
}

struct ListVisitor;

impl<'de> Visitor<'de> for ListVisitor {
    type Value = Vec<String>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("`command` to be a list of a program and its arguments")
    }

    fn visit_str<E: de::Error>(self, _: &str) -> Result<Self::Value, E> {
        Err(E::custom(
            "`command` is a list such as [\"python\", \"train.py\"], since there is no shell to split it",
        ))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let mut list = Vec::new();
        while let Some(Text(item)) = items.next_element()? {
            list.push(item);
        }
        Ok(list)
    }
}

struct MapVisitor;

impl<'de> Visitor<'de> for MapVisitor {
    type Value = BTreeMap<String, String>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("`env` to be a table of names and values")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
        let mut map = BTreeMap::new();
        while let Some((name, Text(value))) = entries.next_entry::<String, _>()? {
            if map.contains_key(&name) {
                return Err(de::Error::custom(format_args!("`{name}` is set twice")));
            }
            map.insert(name, value);
        }
        Ok(map)
    }
}
