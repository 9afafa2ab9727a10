//! A job as a pattern for many: one for each combination of some values.

use std::fmt;

use opweave_text::{Fault, quoted};
use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::weight::MAX_MIB;
use crate::{Error, JobSpec, Role};

/// The most jobs that one sweep may have.
const MAX_MEMBERS: usize = 10_000;

/// Keys in order, and the values that each takes. From one member to the next, the last key changes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sweep(Vec<(String, Values)>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
struct Values(Vec<String>);

/// One job of a sweep.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Member {
    /// The job, with the values filled in.
    pub job: JobSpec,
    /// Each key, and its value in this job.
    pub values: Vec<(String, String)>,
}

impl Sweep {
    /// Whether it has no keys, as for a job that is no sweep.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Gives `key` these values, in place of any that it had.
    pub fn set(&mut self, key: &str, values: impl IntoIterator<Item = impl ToString>) {
        let values = Values(values.into_iter().map(|it| it.to_string()).collect());
        match self.0.iter_mut().find(|(old, _)| old == key) {
            Some((_, old)) => *old = values,
            None => self.0.push((key.to_owned(), values)),
        }
    }

    /// The values in `A,B` or `1..5`. A range includes both ends, and `01..10` keeps its width.
    pub fn parse_values(text: &str) -> Result<Vec<String>, Error> {
        let bad = |why: &str| Error::new(format_args!("{} {why}", quoted(text)));
        let mut values = Vec::new();
        for item in text.split(',').map(str::trim) {
            let ends = item.split_once("..");
            match ends.map(|(first, last)| (first, first.parse::<i64>(), last.parse::<i64>())) {
                _ if item.is_empty() => return Err(Error::new("a value of the sweep is empty")),
                Some((written, Ok(first), Ok(last))) if first <= last => {
                    let width = if written.starts_with('0') {
                        written.len()
                    } else {
                        0
                    };
                    let all = (first..=last).map(|number| format!("{number:0width$}"));
                    values.extend(all.take(MAX_MEMBERS + 1));
                }
                Some(_) if item.split("..").all(is_number) => {
                    return Err(bad(
                        "has a range that does not go up from one whole number to another",
                    ));
                }
                _ => values.push(item.to_owned()),
            }
            if values.len() > MAX_MEMBERS {
                return Err(bad(&format!(
                    "has more values than the limit of {MAX_MEMBERS}"
                )));
            }
        }
        Ok(values)
    }

    fn count(&self) -> usize {
        (self.0.iter()).fold(1, |count, (_, values)| count.saturating_mul(values.0.len()))
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(key, _)| key.as_str())
    }

    pub(crate) fn check(&self, roles: &[Role]) -> Result<(), Fault> {
        for (key, Values(values)) in &self.0 {
            let is_name = key.starts_with(|c: char| !c.is_ascii_digit())
                && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            let why = match values.as_slice() {
                _ if !is_name => "is a variable's name, so it has only letters, digits and `_`",
                [] => "has no values",
                all if all.iter().any(|it| it.contains('\0')) => "has a value that holds a NUL",
                _ => continue,
            };
            return Err(Fault::new(format_args!("{} in `sweep` {why}", quoted(key))).under(key));
        }
        if self.count() > MAX_MEMBERS {
            return Err(Fault::new(too_many()));
        }
        let longest = |(_, values): &(_, Values)| values.0.iter().map(String::len).max();
        let longest = self.0.iter().filter_map(longest).max().unwrap_or(0);
        let texts = roles
            .iter()
            .flat_map(|role| role.command.iter().chain(role.env.values()));
        let places: usize = texts.map(|text| text.matches('{').count()).sum();
        match (places + roles.len() * self.0.len()).saturating_mul(longest + 64) {
            _ if self.is_empty() => Ok(()),
            bytes if bytes <= MAX_MIB << 20 => Ok(()),
            _ => Err(Fault::new(format_args!(
                "the values of the `sweep`, filled in, may be past the limit of {MAX_MIB} MiB"
            ))),
        }
    }
}

fn too_many() -> String {
    format!("the `sweep` has more combinations than the limit of {MAX_MEMBERS}")
}

/// Or such a number with the `=` of Rust's ranges.
fn is_number(text: &str) -> bool {
    text.trim_start_matches('=').parse::<f64>().is_ok()
}

impl JobSpec {
    /// Makes it a sweep, or a larger one: a job for each of `values`, with `{key}` replaced.
    #[must_use]
    pub fn sweep(mut self, key: &str, values: impl IntoIterator<Item = impl ToString>) -> Self {
        self.sweep.set(key, values);
        self
    }

    /// The jobs of its sweep, named `NAME-1` onwards. A job that is no sweep is its own only member.
    pub fn members(&self) -> impl ExactSizeIterator<Item = Member> + '_ {
        let mut plain = self.clone();
        plain.sweep = Sweep::default();
        (0..self.sweep.count()).map(move |index| {
            let (mut job, mut values, mut rest) = (plain.clone(), Vec::new(), index);
            for (key, Values(all)) in self.sweep.0.iter().rev() {
                values.insert(0, (key.clone(), all[rest % all.len()].clone()));
                rest /= all.len();
            }
            if !values.is_empty() {
                job.name = Some(format!("{}-{}", self.name_or_default(), index + 1));
            }
            for role in &mut job.roles {
                for text in role.command.iter_mut().chain(role.env.values_mut()) {
                    *text = filled_in(text, &values);
                }
                role.env.extend(values.clone());
            }
            Member { job, values }
        })
    }
}

/// In one pass, so that a value is never taken for a key.
fn filled_in(text: &str, values: &[(String, String)]) -> String {
    let mut parts = text.split('{');
    let mut filled = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let known = part.split_once('}').and_then(|(name, rest)| {
            let (_, value) = values.iter().find(|(key, _)| key == name)?;
            Some((value.as_str(), rest))
        });
        let (start, rest) = known.unwrap_or(("{", part));
        // `${KEY}` is the shell's, which finds the variable.
        match filled.ends_with('$') {
            true => filled.extend(["{", part]),
            false => filled.extend([start, rest]),
        }
    }
    filled
}

impl Serialize for Sweep {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_map(self.0.iter().map(|(key, values)| (key, values)))
    }
}

impl<'de> Deserialize<'de> for Sweep {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Sweep {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut table: A) -> Result<Self, A::Error> {
        let mut count = 1;
        while let Some((key, Values(values))) = table.next_entry()? {
            // At once, since a few bytes of a file can stand for thousands of values.
            count *= values.len().max(1);
            if count > MAX_MEMBERS {
                return Err(de::Error::custom(too_many()));
            }
            self.0.push((key, Values(values)));
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Values {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Values {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list, or text such as `1..5`")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(items)).map(Self)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self, E> {
        Sweep::parse_values(text).map(Self).map_err(E::custom)
    }
}

#[cfg(test)]
impl schemars::JsonSchema for Sweep {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Sweep".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        let list = serde_json::json!({"type": "array", "minItems": 1, "items": {"type": "string"}});
        schemars::json_schema!({
            "type": "object",
            "additionalProperties": {"anyOf": [list, {"type": "string", "pattern": "."}]},
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_lists_and_ranges() {
        for (text, expected) in [
            ("a, b", "a b"),
            ("-1..2,7", "-1 0 1 2 7"),
            ("08..10", "08 09 10"),
            ("0..1", "0 1"),
            ("../data,a..z", "../data a..z"),
        ] {
            assert_eq!(Sweep::parse_values(text).unwrap().join(" "), expected);
        }
        for text in [
            "",
            "a,,b",
            "5..1",
            "0.1..0.5",
            "1..=5",
            "1..9..2",
            "0..99999999999",
        ] {
            assert!(Sweep::parse_values(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_short_file_cannot_stand_for_a_huge_sweep() {
        let keys = String::from_iter((0..20_000).map(|n| format!("k{n} = '1..9999'\n")));
        let long = format!(
            "k = ['{}']\n[[role]]\ncommand = ['{}']",
            "x".repeat(100_000),
            "{k}".repeat(100_000)
        );
        for table in [keys, long] {
            let source = opweave_text::Source::from_bytes("job.toml", format!("[sweep]\n{table}"));
            let error = JobSpec::from_source(&source.unwrap()).unwrap_err();
            assert!(error.message().contains("the limit of"), "{error}");
        }
    }

    #[test]
    fn only_the_sweeps_keys_are_replaced_and_only_once() {
        let role = Role::new(["train", "{a}{{b}}{c} ${a} {", "{'k': {b}}"]).env("OUT", "runs/{b}");
        let job = JobSpec::new(role.clone())
            .sweep("b", [1, 2])
            .sweep("a", ["{b}", "x"]);
        let members = Vec::from_iter(job.members().map(|it| it.job));
        let third = &members[2].roles[0];
        assert_eq!(
            (members.len(), members[2].name_or_default()),
            (4, "train-3")
        );
        assert_eq!(third.command[1..], ["{b}{2}{c} ${a} {", "{'k': 2}"]);
        assert_eq!(Vec::from_iter(third.env.values()), ["runs/2", "{b}", "2"]);
        let plain = JobSpec::new(role);
        assert_eq!(Vec::from_iter(plain.members().map(|it| it.job)), [plain]);
    }
}
