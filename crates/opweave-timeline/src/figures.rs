//! The words and numbers that the text and the picture share.

use opweave_schedule::Op;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use crate::Timeline;
use crate::lane::Lane;

impl Timeline {
    /// Such as `makespan 33, 27.3% idle, peak memory 4`.
    pub(crate) fn headline(&self) -> String {
        let mut line = format!("makespan {}{}", number(self.makespan), self.unit);
        match self.lower_bound {
            Some(bound) if bound >= self.makespan * (1.0 - 1e-12) => {
                line += " (the lower bound, so optimal)"
            }
            Some(bound) => {
                let room = 100.0 * (1.0 - bound / self.makespan);
                line += &format!(
                    " (lower bound {}: at most {room:.2}% to gain)",
                    number(bound)
                );
            }
            None => {}
        }
        let busy: f64 = self.lanes.iter().map(|lane| lane.busy).sum();
        line += &format!(
            ", {} idle",
            self.idle(busy / self.lanes.len().max(1) as f64)
        );
        let peak = self
            .lanes
            .iter()
            .map(|lane| lane.peak_memory)
            .fold(0.0, f64::max);
        line += &format!(", peak memory {}", number(peak));
        if let Some(limit) = self.timing.graph().memory_limit() {
            line += &format!(" of {}", number(limit));
        }
        line
    }

    /// The share of the makespan that is left after `busy`.
    pub(crate) fn idle(&self, busy: f64) -> String {
        let share = if self.makespan > 0.0 {
            1.0 - busy / self.makespan
        } else {
            0.0
        };
        format!("{:.1}%", 100.0 * share.max(0.0))
    }

    pub(crate) fn actor_name(&self, lane: &Lane) -> &str {
        self.timing.graph().actor_name(lane.actor)
    }

    pub(crate) fn task_name(&self, op: Op) -> &str {
        self.timing.graph().task(op.task()).name()
    }

    /// Such as `0F2`, or `send 0F2 to rank1`.
    pub(crate) fn describe(&self, op: Op) -> String {
        let (graph, task) = (self.timing.graph(), self.task_name(op));
        match op {
            Op::Write { to, .. } => format!("send {task} to {}", graph.actor_name(to)),
            Op::Read { from, .. } => format!("receive {task} from {}", graph.actor_name(from)),
            _ => task.to_owned(),
        }
    }

    /// Round times from 0 on, at least `gap` apart.
    pub(crate) fn ticks(&self, gap: f64) -> Vec<f64> {
        let power = 10_f64.powf(gap.log10().floor());
        let steps = [1.0, 2.0, 5.0, 10.0].map(|factor| factor * power);
        match steps
            .into_iter()
            .find(|&step| step >= gap && step.is_normal())
        {
            Some(step) => (0..=(self.makespan / step) as usize)
                .map(|i| i as f64 * step)
                .collect(),
            None => vec![0.0],
        }
    }

    /// Says so if only `shown` of the actors are drawn.
    pub(crate) fn sampling_note(&self, shown: usize) -> Option<String> {
        let all = self.lanes.len();
        (shown < all)
            .then(|| format!("{shown} of {all} actors are drawn, evenly spaced; the trace has all"))
    }
}

/// Whole numbers in full, and others to six significant digits.
pub fn number(value: f64) -> String {
    let rounded = format!("{value:.5e}").parse().unwrap_or(value);
    match value.abs() {
        0.0 => "0".into(),
        1e5..1e15 => format!("{value:.0}"),
        1e-6..1e5 => rounded.to_string(),
        _ => format!("{rounded:e}"),
    }
}

/// `text` in at most `columns` columns.
pub(crate) fn clip(text: &str, columns: usize) -> String {
    if text.width() <= columns {
        return text.to_owned();
    }
    let mut used = 0;
    let fits = |c: &char| {
        used += c.width().unwrap_or(0);
        used < columns
    };
    let mut start: String = text.chars().take_while(fits).collect();
    // Some characters are wider together than apart, such as a symbol and its emoji selector.
    while start.width() >= columns && start.pop().is_some() {}
    start + "…"
}

/// A name without its leading number. In a pipeline that is the stage, which the row implies.
pub(crate) fn without_stage(name: &str) -> &str {
    match name.trim_start_matches(|c: char| c.is_ascii_digit()) {
        "" => name,
        rest => rest,
    }
}
