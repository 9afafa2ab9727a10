//! The limits on a graph's lists, applied while a file is read so that an excess takes no memory.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{self, Deserialize, Deserializer, SeqAccess, Visitor};

use crate::{Collective, MAX_TASKS, Name, Task};

/// The most `inputs` and `after` entries that a graph may hold, over all its tasks.
const MAX_EDGES: usize = 8_000_000;

/// A running count of something that is limited.
pub(crate) struct Count {
    what: &'static str,
    limit: usize,
    so_far: usize,
}

impl Count {
    pub(crate) const TASKS: Self = Self::new("tasks", MAX_TASKS);
    pub(crate) const EDGES: Self = Self::new("`inputs` and `after` entries", MAX_EDGES);

    const fn new(what: &'static str, limit: usize) -> Self {
        Self {
            what,
            limit,
            so_far: 0,
        }
    }

    pub(crate) fn add(&mut self, more: usize) -> Result<(), String> {
        self.so_far += more;
        if self.so_far > self.limit {
            return Err(format!(
                "the graph has more {} than the limit of {}",
                self.what, self.limit
            ));
        }
        Ok(())
    }
}

pub(crate) fn tasks<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Task>, D::Error> {
    let (mut tasks, mut edges) = (Count::TASKS, Count::EDGES);
    read(deserializer, "a list of tasks", |task: &Task| {
        tasks.add(1).and(edges.add(task.edge_count()))
    })
}

pub(crate) fn collectives<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<Collective>, D::Error> {
    let mut members = Count::new("members of collectives", MAX_TASKS);
    read(
        deserializer,
        "a list of collectives",
        |collective: &Collective| members.add(collective.tasks.len().max(1)),
    )
}

pub(crate) fn names<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Name>, D::Error> {
    let mut names = Count::new("names in one list", MAX_TASKS);
    read(deserializer, "a list of names", |_| names.add(1))
}

fn read<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
    expected: &'static str,
    admit: impl FnMut(&T) -> Result<(), String>,
) -> Result<Vec<T>, D::Error> {
    deserializer.deserialize_seq(List {
        expected,
        admit,
        items: PhantomData,
    })
}

struct List<T, F> {
    expected: &'static str,
    admit: F,
    items: PhantomData<T>,
}

impl<'de, T: Deserialize<'de>, F: FnMut(&T) -> Result<(), String>> Visitor<'de> for List<T, F> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.expected)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Vec<T>, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = list.next_element()? {
            (self.admit)(&item).map_err(de::Error::custom)?;
            if items.is_empty() {
                // Most tasks have one or two inputs, and a `Vec` would start with room for four.
                items.reserve_exact(2);
            }
            items.push(item);
        }
        Ok(items)
    }
}
