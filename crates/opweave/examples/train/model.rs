//! The arithmetic: a stack of dense layers that guesses a character from the few before it.

use std::collections::{BTreeMap, VecDeque};
use std::fs;

use ndarray::{Array2, ArrayView1, Axis, Zip, s};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

pub(crate) type Matrix = Array2<f32>;

pub(crate) const LAYERS: usize = 8;
pub(crate) const CONTEXT: usize = 6;
const WIDTH: usize = 128;
const ROWS: usize = 32;
const ALPHABET: usize = 256;
const LEARNING_RATE: f32 = 0.002;

/// A text, as numbers into its alphabet.
pub(crate) struct Text {
    pub(crate) alphabet: Vec<char>,
    pub(crate) codes: Vec<usize>,
}

impl Text {
    /// Keeps the commonest characters, and leaves out the rest.
    pub(crate) fn read(path: &str) -> crate::Result<Self> {
        let bytes = fs::read(path).map_err(|error| format!("cannot read {path}: {error}"))?;
        let text = String::from_utf8_lossy(&bytes);
        if text.is_empty() {
            return Err(format!("{path} is empty").into());
        }
        let mut counts = BTreeMap::<char, usize>::new();
        text.chars()
            .for_each(|c| *counts.entry(c).or_default() += 1);
        let mut alphabet: Vec<char> = counts.keys().copied().collect();
        alphabet.sort_by_key(|c| std::cmp::Reverse(counts[c]));
        alphabet.truncate(ALPHABET);
        let codes = text
            .chars()
            .filter_map(|c| alphabet.iter().position(|&known| known == c))
            .collect();
        Ok(Self { alphabet, codes })
    }

    /// Contexts and the characters that follow them. Every rank draws the same ones from a seed.
    pub(crate) fn microbatch(&self, seed: usize) -> (Matrix, Vec<usize>) {
        let mut random = ChaCha8Rng::seed_from_u64(seed as u64);
        let starts: Vec<_> = (0..ROWS)
            .map(|_| random.random_range(0..self.codes.len()))
            .collect();
        let at = |index: usize| self.codes[index % self.codes.len()];
        let contexts = self.one_hot(ROWS, |row, place| at(starts[row] + place));
        (
            contexts,
            starts.iter().map(|start| at(start + CONTEXT)).collect(),
        )
    }

    pub(crate) fn one_hot(&self, rows: usize, code: impl Fn(usize, usize) -> usize) -> Matrix {
        let size = self.alphabet.len();
        Matrix::from_shape_fn((rows, CONTEXT * size), |(row, i)| {
            f32::from(code(row, i / size) == i % size)
        })
    }
}

/// A dense layer and its Adam state. The last row of the weights is the bias.
pub(crate) struct Layer {
    index: usize,
    weights: Matrix,
    gradient: Matrix,
    moments: (Matrix, Matrix),
    /// The input and the activation of each microbatch that awaits its backward pass.
    saved: VecDeque<(Matrix, Matrix)>,
}

impl Layer {
    /// Seeded by its index, so that the model is the same however it is split.
    pub(crate) fn new(index: usize, text: &Text) -> Self {
        let inputs = if index == 0 {
            CONTEXT * text.alphabet.len()
        } else {
            WIDTH
        };
        let outputs = if index + 1 == LAYERS {
            text.alphabet.len()
        } else {
            WIDTH
        };
        let mut random = ChaCha8Rng::seed_from_u64(index as u64);
        let zeros = Matrix::zeros((inputs + 1, outputs));
        let weights = zeros.map(|_| random.random_range(-0.05..0.05));
        Self {
            index,
            weights,
            gradient: zeros.clone(),
            moments: (zeros.clone(), zeros),
            saved: VecDeque::new(),
        }
    }

    /// The layers between the first and the last add `tanh(xW + b)` to their input.
    fn is_residual(&self) -> bool {
        (1..LAYERS - 1).contains(&self.index)
    }

    pub(crate) fn forward(&mut self, x: Matrix, training: bool) -> Matrix {
        let mut activation =
            x.dot(&self.weights.slice(s![..-1, ..])) + self.weights.slice(s![-1, ..]);
        let y = if self.is_residual() {
            activation.mapv_inplace(f32::tanh);
            &x + &activation
        } else {
            activation.clone()
        };
        self.saved.extend(training.then_some((x, activation)));
        y
    }

    /// For the oldest microbatch that has been through `forward`.
    pub(crate) fn backward(&mut self, dy: Matrix) -> Matrix {
        let (x, activation) = self.saved.pop_front().expect("the plan puts F before B");
        let dz = if self.is_residual() {
            &dy * activation.mapv(|a| 1.0 - a * a)
        } else {
            dy.clone()
        };
        self.gradient
            .slice_mut(s![..-1, ..])
            .scaled_add(1.0, &x.t().dot(&dz));
        self.gradient
            .slice_mut(s![-1, ..])
            .scaled_add(1.0, &dz.sum_axis(Axis(0)));
        let dx = dz.dot(&self.weights.slice(s![..-1, ..]).t());
        if self.is_residual() { dx + dy } else { dx }
    }

    /// One step of Adam, counted from 1.
    pub(crate) fn update(&mut self, step: usize) {
        let unbias = (1.0 - 0.99_f32.powf(step as f32)).sqrt() / (1.0 - 0.9_f32.powf(step as f32));
        let (mean, square) = &mut self.moments;
        Zip::from(&mut self.weights)
            .and(&mut self.gradient)
            .and(mean)
            .and(square)
            .for_each(|w, g, m, v| {
                (*m, *v) = (0.9 * *m + 0.1 * *g, 0.99 * *v + 0.01 * *g * *g);
                *w -= LEARNING_RATE * unbias * *m / (v.sqrt() + 1e-8);
                *g = 0.0;
            });
    }
}

/// The mean cross-entropy, and its gradient.
pub(crate) fn loss(mut logits: Matrix, targets: &[usize]) -> (f32, Matrix) {
    let mut total = 0.0;
    for (mut row, &target) in logits.rows_mut().into_iter().zip(targets) {
        let normaliser = log_sum_exp(row.view());
        total += normaliser - row[target];
        row.mapv_inplace(|logit| (logit - normaliser).exp());
        row[target] -= 1.0;
    }
    (total / ROWS as f32, logits / ROWS as f32)
}

/// Draws a character, leaning to the likelier ones: the largest logit after Gumbel noise.
pub(crate) fn draw(logits: &Matrix, seed: usize) -> usize {
    let mut random = ChaCha8Rng::seed_from_u64(seed as u64);
    let noisy = logits
        .iter()
        .map(|logit| logit - 0.7 * (-random.random::<f32>().ln()).ln());
    noisy
        .enumerate()
        .max_by(|a, b| a.1.total_cmp(&b.1))
        .map_or(0, |(code, _)| code)
}

fn log_sum_exp(row: ArrayView1<f32>) -> f32 {
    let largest = row.fold(f32::MIN, |a, &b| a.max(b));
    largest + row.mapv(|logit| (logit - largest).exp()).sum().ln()
}
