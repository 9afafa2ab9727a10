//! Colours for tasks. Tasks whose names differ only in their numbers share a hue.

use std::collections::HashMap;

use opweave_graph::{Graph, TaskId};

use crate::figures::without_stage;

/// A light and a dark shade of each hue, all readable behind dark text.
const HUES: [[&str; 2]; 8] = [
    ["#a9ccf0", "#6aa5e0"],
    ["#fbc894", "#f29e4c"],
    ["#b5e0a8", "#7bc267"],
    ["#dcc3ee", "#b98edb"],
    ["#f7b6bb", "#ec858d"],
    ["#a5e3df", "#5cc6be"],
    ["#f3e49a", "#e0c947"],
    ["#d5d9de", "#aab2bc"],
];

pub(crate) struct Palette<'g> {
    /// The first families, in the order of [`HUES`].
    families: Vec<&'g str>,
    colours: Vec<&'static str>,
}

impl<'g> Palette<'g> {
    pub(crate) fn new(graph: &'g Graph) -> Self {
        let (mut families, mut hues) = (Vec::new(), HashMap::new());
        // An actor's stages take the two shades in turn.
        let (mut stages, mut shades) = (vec![0; graph.actor_count()], HashMap::new());
        let colours = graph.tasks().map(|task| {
            let (name, actor) = (task.name(), task.actor().index());
            let rest = without_stage(name);
            let family = rest.trim_end_matches(|c: char| c.is_ascii_digit() || "_-.".contains(c));
            let hue = *hues.entry(family).or_insert_with(|| {
                families.push(family);
                families.len() - 1
            });
            let shade = *shades
                .entry((actor, &name[..name.len() - rest.len()]))
                .or_insert_with(|| {
                    stages[actor] += 1;
                    (stages[actor] - 1) % 2
                });
            HUES[hue % HUES.len()][shade]
        });
        let colours = colours.collect();
        Self { families, colours }
    }

    pub(crate) fn colour(&self, task: TaskId) -> &'static str {
        self.colours[task.index()]
    }

    /// Each family and its colour, unless there are so many that hues repeat.
    pub(crate) fn legend(&self) -> impl Iterator<Item = (&'g str, &'static str)> {
        let distinct = self.families.len() <= HUES.len();
        let named = self
            .families
            .iter()
            .zip(HUES)
            .filter(move |(family, _)| distinct && !family.is_empty());
        named.map(|(&family, [light, _])| (family, light))
    }
}
