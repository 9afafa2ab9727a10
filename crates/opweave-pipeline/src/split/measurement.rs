//! What was measured of a model, and the file that keeps it.

use std::collections::HashMap;

use opweave_text::{Fault, Source, quoted};
use serde::{Deserialize, Serialize};

use crate::Error;

/// The newest `version` of the file.
const VERSION: u32 = 1;

const MAX_BLOCKS: usize = 1024;
const MAX_FILE_BYTES: usize = 4 << 20;

/// Low enough that the sum over all blocks is within a graph's limit.
const MAX_NUMBER: f64 = 1e14;
const MAX_STATES: f64 = 8.0;

/// A model's blocks, measured on one microbatch. Times are in seconds, and amounts in bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Measurement {
    /// The version of the format.
    #[serde(default = "first_version")]
    #[cfg_attr(test, schemars(range(min = 1, max = VERSION)))]
    version: u32,
    /// Where an editor finds this file's schema.
    #[serde(rename = "$schema", skip_serializing_if = "Option::is_none")]
    schema: Option<String>,
    /// How long a transfer takes, whatever its size.
    #[serde(default)]
    #[cfg_attr(test, schemars(range(min = 0)))]
    pub latency: f64,
    /// The bytes that cross in a second; by default any amount.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, schemars(range(min = 1)))]
    pub bandwidth: Option<f64>,
    /// What every rank holds for each microbatch of the batch, the other copies' too.
    #[serde(default)]
    #[cfg_attr(test, schemars(range(min = 0)))]
    pub batch_memory: f64,
    /// How many tensors the optimizer keeps for each gradient, beyond `fixed_memory`: 2 for Adam.
    /// Copies of the pipeline share them.
    #[serde(default)]
    #[cfg_attr(test, schemars(range(min = 0)))]
    pub optimizer_states: f64,
    /// How many more it needs while it updates the weights.
    #[serde(default)]
    #[cfg_attr(test, schemars(range(min = 0)))]
    pub optimizer_working: f64,
    /// How many microbatches now and then run as one, outside a step, which must fit as well.
    #[serde(default)]
    pub joined: u8,
    /// The blocks, in the order of the forward pass. A cut may come between any two.
    #[cfg_attr(test, schemars(length(min = 1, max = MAX_BLOCKS)))]
    pub blocks: Vec<Block>,
    /// Weights that several blocks share.
    #[serde(default)]
    pub tied: Vec<Tie>,
}

/// A part of a model that stays on one rank.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Block {
    /// Unique in the model.
    pub name: String,
    /// How long its forward pass takes.
    pub forward: f64,
    /// How long its whole backward pass takes.
    pub backward: f64,
    /// How long the weights' gradient takes alone; by default half of `backward`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight_backward: Option<f64>,
    /// How long the input's gradient takes alone; by default the rest of `backward`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input_backward: Option<f64>,
    /// What each microbatch holds from the forward pass until the backward pass, with its input.
    #[serde(default)]
    pub memory: f64,
    /// What it holds besides, from the input's gradient until the weights'.
    #[serde(default)]
    pub weight_memory: f64,
    /// What it holds in place of `memory` if it is recomputed; by default its input.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recomputed_memory: Option<f64>,
    /// What is always held, such as weights and gradients, less those that are tied.
    #[serde(default)]
    pub fixed_memory: f64,
    /// The size of its weights' gradients, less those that are tied.
    #[serde(default)]
    pub gradient_size: f64,
    /// What a pass needs besides, only while it runs.
    #[serde(default)]
    pub working_memory: f64,
    /// What crosses a cut after it, and so the size of the gradient that comes back.
    #[serde(default)]
    pub output_size: f64,
    /// What each forward pass of a stage takes besides, if the stage begins with this block.
    #[serde(default)]
    pub start_time: f64,
    /// What each microbatch of such a stage holds besides.
    #[serde(default)]
    pub start_memory: f64,
    /// Whether its forward pass may run again in the backward pass, to save memory.
    #[serde(default = "yes")]
    pub recomputable: bool,
}

/// Weights that several blocks share. Each rank that has one of those blocks holds one copy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Tie {
    /// The names of the blocks.
    pub blocks: Vec<String>,
    /// What a copy always holds, such as weights and gradients.
    pub fixed_memory: f64,
    /// The size of the gradient, which the copies exchange after each step.
    #[serde(default)]
    pub gradient_size: f64,
}

fn first_version() -> u32 {
    1
}

fn yes() -> bool {
    true
}

impl Block {
    /// A block that holds no memory, and whose output has no size.
    pub fn new(name: impl Into<String>, forward: f64, backward: f64) -> Self {
        Self {
            name: name.into(),
            forward,
            backward,
            weight_backward: None,
            input_backward: None,
            memory: 0.0,
            weight_memory: 0.0,
            recomputed_memory: None,
            gradient_size: 0.0,
            start_time: 0.0,
            start_memory: 0.0,
            fixed_memory: 0.0,
            working_memory: 0.0,
            output_size: 0.0,
            recomputable: true,
        }
    }

    fn check(&self) -> Result<(), Fault> {
        if self.name.is_empty() || self.name.contains(char::is_control) {
            let message = "its name is empty or holds a control character";
            return Err(Fault::new(message).under("name"));
        }
        let weight_backward = self.weight_backward.unwrap_or(0.0);
        for (key, value) in [
            ("forward", self.forward),
            ("backward", self.backward),
            ("weight_backward", weight_backward),
            ("input_backward", self.input_backward.unwrap_or(0.0)),
            ("memory", self.memory),
            ("weight_memory", self.weight_memory),
            ("recomputed_memory", self.recomputed_memory.unwrap_or(0.0)),
            ("gradient_size", self.gradient_size),
            ("start_time", self.start_time),
            ("start_memory", self.start_memory),
            ("fixed_memory", self.fixed_memory),
            ("working_memory", self.working_memory),
            ("output_size", self.output_size),
        ] {
            check_amount(key, value, 0.0)?;
        }
        if weight_backward > self.backward && self.input_backward.is_none() {
            let fault = Fault::new("`weight_backward` is more than `backward`, which includes it");
            return Err(fault.under("weight_backward"));
        }
        Ok(())
    }
}

impl Tie {
    /// Weights that these blocks share, and that take no time to keep alike.
    pub fn new(blocks: impl IntoIterator<Item = impl Into<String>>, fixed_memory: f64) -> Self {
        Self {
            blocks: blocks.into_iter().map(Into::into).collect(),
            fixed_memory,
            gradient_size: 0.0,
        }
    }
}

impl Measurement {
    /// A model with no tied weights, whose transfers take no time.
    pub fn new(blocks: impl IntoIterator<Item = Block>) -> Self {
        Self {
            version: VERSION,
            schema: None,
            latency: 0.0,
            bandwidth: None,
            batch_memory: 0.0,
            optimizer_states: 0.0,
            optimizer_working: 0.0,
            joined: 0,
            blocks: blocks.into_iter().collect(),
            tied: Vec::new(),
        }
    }

    /// Reads a measurement file: JSON, TOML or YAML.
    ///
    /// # Errors
    ///
    /// Names the file, the line and the first thing that is wrong.
    pub fn read(source: &Source) -> Result<Self, Error> {
        let read = || {
            if source.text().len() > MAX_FILE_BYTES {
                let limit = MAX_FILE_BYTES >> 20;
                let message = format!("the file is larger than the limit of {limit} MiB");
                return Err(source.error(Fault::new(message)));
            }
            source.check_version(VERSION)?;
            let model: Self = source.parse_unquoted()?;
            source.refuse_blank(&[
                "bandwidth",
                "weight_backward",
                "input_backward",
                "recomputed_memory",
            ])?;
            model.check().map_err(|fault| source.error(fault))?;
            Ok(model)
        };
        read().map_err(|error: opweave_text::Error| Error(error.into()))
    }

    /// The measurement file, as JSON that ends with a newline.
    pub fn to_json(&self) -> String {
        format!("{:#}\n", serde_json::json!(self))
    }

    /// How long a transfer of `size` bytes takes.
    pub(super) fn crossing(&self, size: f64) -> f64 {
        self.latency + self.bandwidth.map_or(0.0, |bandwidth| size / bandwidth)
    }

    /// One copy's share of the optimizer's state for so many bytes of gradients.
    pub(super) fn state(&self, gradient_size: f64, copies: usize) -> f64 {
        (gradient_size * self.optimizer_states / copies as f64).ceil()
    }

    /// Returns the numbers of each tie's blocks.
    pub(super) fn check(&self) -> Result<Vec<Vec<usize>>, Fault> {
        let count = self.blocks.len();
        if !(1..=MAX_BLOCKS).contains(&count) {
            let message =
                format!("there are {count} blocks, but there must be from 1 to {MAX_BLOCKS}");
            return Err(Fault::new(message).under("blocks"));
        }
        if self.tied.len() > MAX_BLOCKS {
            let message = format!("there are more ties than the limit of {MAX_BLOCKS}");
            return Err(Fault::new(message).under("tied"));
        }
        check_amount("latency", self.latency, 0.0)?;
        check_amount("batch_memory", self.batch_memory, 0.0)?;
        for (key, count) in [
            ("optimizer_states", self.optimizer_states),
            ("optimizer_working", self.optimizer_working),
        ] {
            if !(0.0..=MAX_STATES).contains(&count) {
                let message =
                    format!("`{key}` is {count:?}, but it must be from 0 to {MAX_STATES}");
                return Err(Fault::new(message).under(key));
            }
        }
        check_amount("bandwidth", self.bandwidth.unwrap_or(1.0), 1.0)?;
        let mut numbers = HashMap::new();
        for (number, block) in self.blocks.iter().enumerate() {
            let name = quoted(&block.name);
            let checked = match numbers.insert(block.name.as_str(), number) {
                Some(_) => Err(Fault::new(format!("two blocks are named {name}")).under("name")),
                None => block
                    .check()
                    .map_err(|fault| fault.after(format_args!("block {name}: "))),
            };
            checked.map_err(|fault| fault.in_item("blocks", number))?;
        }
        let members = |tie: &Tie| {
            check_amount("fixed_memory", tie.fixed_memory, 0.0)?;
            check_amount("gradient_size", tie.gradient_size, 0.0)?;
            let find = |name: &String| {
                numbers.get(name.as_str()).copied().ok_or_else(|| {
                    let message =
                        format!("`tied` names {}, but no block has that name", quoted(name));
                    let known = self.blocks.iter().map(|block| block.name.as_str());
                    Fault::new(message).suggest(name, known).under("blocks")
                })
            };
            if tie.blocks.is_empty() {
                return Err(Fault::new("a tie has no blocks").under("blocks"));
            }
            tie.blocks.iter().map(find).collect()
        };
        (self.tied.iter().enumerate())
            .map(|(number, tie)| members(tie).map_err(|fault: Fault| fault.in_item("tied", number)))
            .collect()
    }
}

fn check_amount(key: &str, value: f64, least: f64) -> Result<(), Fault> {
    if (least..=MAX_NUMBER).contains(&value) {
        return Ok(());
    }
    let message = format!("`{key}` is {value:?}, but it must be from {least} to {MAX_NUMBER:e}");
    Err(Fault::new(message).under(key))
}

#[test]
fn the_published_schema_is_current() {
    let schema = opweave_schemas::of::<Measurement>("opweave measurement");
    opweave_schemas::assert_published("measurement.json", schema);
}
