//! Where a value stands in a file, by the keys and positions that lead to it.
//!
//! Parsed values carry no line numbers, which keeps reading quick. When one proves wrong, the file
//! is walked again as far as that value, and the parser is made to fail there and name the line.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_path_to_error::{Segment, Track};

use crate::notation::{Notation, Unquoted};
use crate::quoted;

/// The way to a value from the top of a file, which is the default.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Place(Vec<Step>);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Step {
    Key(String),
    Item(usize),
}

impl Place {
    /// A key at the top.
    pub fn of(key: &str) -> Self {
        Self::default().key(key)
    }

    /// A key of the table that is here.
    #[must_use]
    pub fn key(mut self, key: &str) -> Self {
        self.0.push(Step::Key(key.to_owned()));
        self
    }

    /// An item, counted from 0, of the list that is here.
    #[must_use]
    pub fn item(mut self, index: usize) -> Self {
        self.0.push(Step::Item(index));
        self
    }

    /// The place that `inner` leads to from here.
    #[must_use]
    pub fn join(mut self, inner: Self) -> Self {
        self.0.extend(inner.0);
        self
    }

    /// The key at the top that this is under.
    pub fn first_key(&self) -> Option<&str> {
        match self.0.first()? {
            Step::Key(key) => Some(key),
            Step::Item(_) => None,
        }
    }

    pub(crate) fn from_track(track: Track) -> Self {
        let step = |segment: &Segment| match segment {
            Segment::Map { key } => Some(Step::Key(key.clone())),
            Segment::Seq { index } => Some(Step::Item(*index)),
            _ => None,
        };
        Self(track.path().iter().map_while(step).collect())
    }

    /// What a sentence calls the value.
    pub(crate) fn subject(&self) -> String {
        match self.0.as_slice() {
            [] => "the file".to_owned(),
            [.., Step::Key(key)] => quoted(key),
            [.., Step::Key(key), Step::Item(_)] => format!("each item of {}", quoted(key)),
            _ => "each item".to_owned(),
        }
    }

    /// The line of the value or, if the file leaves it out, of the nearest one around it.
    pub(crate) fn line(&self, notation: Notation, text: &str) -> Option<usize> {
        (1..=self.0.len()).rev().find_map(|length| {
            let walked = notation.parse(text, Unquoted::IsRefused, Seek(&self.0[..length]));
            Some(walked.err()?.at?.0)
        })
    }
}

/// A seed that notes where its error arises.
pub(crate) struct Tracked<'t, S>(pub(crate) S, pub(crate) &'t mut Track);

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Tracked<'_, S> {
    type Value = S::Value;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<S::Value, D::Error> {
        let Self(seed, track) = self;
        seed.deserialize(serde_path_to_error::Deserializer::new(input, track))
    }
}

/// Follows the steps, and fails where they end. Like any visitor, it also fails on a scalar.
struct Seek<'a>(&'a [Step]);

impl<'de> DeserializeSeed<'de> for Seek<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        input.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Seek<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table or a list")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut table: A) -> Result<(), A::Error> {
        let [Step::Key(key), rest @ ..] = self.0 else {
            return Err(here());
        };
        let is_last = rest.is_empty();
        while let Some(is_match) = table.next_key_seed(SeekKey { key, is_last })? {
            if is_match {
                table.next_value_seed(Seek(rest))?;
            } else {
                table.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let [Step::Item(index), rest @ ..] = self.0 else {
            return Err(here());
        };
        for _ in 0..*index {
            list.next_element::<IgnoredAny>()?;
        }
        list.next_element_seed(Seek(rest))?;
        while list.next_element::<IgnoredAny>()?.is_some() {}
        Ok(())
    }
}

/// Tells whether a key is `key`, and fails on it if it is the last step.
struct SeekKey<'a> {
    key: &'a str,
    is_last: bool,
}

impl<'de> DeserializeSeed<'de> for SeekKey<'_> {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<bool, D::Error> {
        input.deserialize_string(self)
    }
}

impl Visitor<'_> for SeekKey<'_> {
    type Value = bool;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_str<E: de::Error>(self, key: &str) -> Result<bool, E> {
        match key == self.key {
            true if self.is_last => Err(here()),
            is_match => Ok(is_match),
        }
    }
}

fn here<E: de::Error>() -> E {
    E::custom("here")
}
