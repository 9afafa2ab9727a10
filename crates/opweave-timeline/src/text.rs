//! The timeline for a terminal.

use opweave_schedule::Span;
use unicode_width::UnicodeWidthStr;

use crate::Timeline;
use crate::figures::{clip, number, without_stage};
use crate::lane::{self, Lane};

const MOST_ROWS: usize = 64;
const NAME_COLUMNS: usize = 20;
/// The bounds on the drawing itself, between the names and the figures.
const DRAWING_COLUMNS: (usize, usize) = (20, 400);
/// A task gets no more room than this for its name, so a small graph stays small.
const LABEL_COLUMNS: usize = 16;
const IDLE: char = '·';
const TRANSFER: char = '~';
const SHADES: [char; 5] = [IDLE, '░', '▒', '▓', '█'];

impl Timeline {
    /// A row for each actor, with its idle share and peak memory, in about `width` columns.
    ///
    /// Tasks show by name where there is room. Where a column holds several, its shade shows how
    /// busy the actor is.
    pub fn to_text(&self, width: usize) -> String {
        let lanes = lane::sample(&self.lanes, MOST_ROWS);
        let names: Vec<_> = lanes
            .iter()
            .map(|lane| clip(self.actor_name(lane), NAME_COLUMNS))
            .collect();
        let peaks: Vec<_> = lanes.iter().map(|lane| number(lane.peak_memory)).collect();
        let widest = |texts: &[String]| texts.iter().map(|text| text.width()).max().unwrap_or(0);
        let (left, right) = (widest(&names), widest(&peaks).max("memory".len()));
        let room = width
            .saturating_sub(left + right + 10)
            .clamp(DRAWING_COLUMNS.0, DRAWING_COLUMNS.1);

        let typical = lane::typical_duration(&lanes).unwrap_or(self.makespan);
        let scale = self.columns_per_unit(&lanes, room, typical);
        let columns = ((self.makespan * scale).round() as usize).clamp(1, room);
        let by_name = typical * scale > 1.0 - 1e-9 || scale == 0.0;

        let row = |name: &str, drawing: &str, idle: &str, peak: &str| {
            format!(
                "{} {} {idle:>6}  {peak:>right$}\n",
                pad(name, left, ' '),
                pad(drawing, columns, ' ')
            )
        };
        let mut text =
            self.headline() + "\n\n" + &row("", &self.axis(columns, scale), "idle", "memory");
        let naming = self.naming(&lanes, scale, typical);
        for ((lane, name), peak) in lanes.iter().zip(&names).zip(&peaks) {
            let drawing = match by_name {
                true => self.tasks(lane, columns, scale, naming),
                false => shades(lane, columns, scale),
            };
            text += &row(name, &drawing, &self.idle(lane.busy), peak);
        }
        let transfers = lanes.iter().flat_map(|lane| &lane.spans).any(|span| {
            !lane::is_compute(span) && (span.end * scale).round() > (span.start * scale).round()
        });
        let legend = match by_name {
            true => transfers.then(|| format!("{IDLE} idle, {TRANSFER} in a transfer")),
            false => Some(format!("{} from idle to busy", String::from_iter(SHADES))),
        };
        let notes: Vec<_> = legend
            .into_iter()
            .chain(self.sampling_note(lanes.len()))
            .collect();
        if !notes.is_empty() {
            text += &format!("\n{}\n", notes.join("\n"));
        }
        text.retain(|c| !turns_text(c));
        text
    }

    /// A typical task gets a whole number of columns, so that equal tasks look equal.
    fn columns_per_unit(&self, lanes: &[&Lane], room: usize, typical: f64) -> f64 {
        let scale = room as f64 / self.makespan;
        if !scale.is_finite() {
            return 0.0;
        }
        let computes = || lanes.iter().flat_map(|lane| lane.computes());
        let label = computes()
            .map(|span| self.task_name(span.op).width() + 1)
            .max()
            .unwrap_or(1);
        let columns = (typical * scale)
            .floor()
            .min(label.clamp(4, LABEL_COLUMNS) as f64);
        if columns < 1.0 {
            scale
        } else {
            columns / typical
        }
    }

    fn axis(&self, columns: usize, scale: f64) -> String {
        let mut axis = String::new();
        let gap = number(self.makespan).len().max(5) + 2;
        for tick in self.ticks(gap as f64 / scale) {
            let (at, label) = ((tick * scale).round() as usize, number(tick));
            if (at > axis.len() || at == 0) && at + label.len() <= columns {
                axis = pad(&axis, at, ' ') + &label;
            }
        }
        axis
    }

    /// One form of name for the whole drawing: mixed, the numbers of neighbours run together.
    fn naming(&self, lanes: &[&Lane], scale: f64, typical: f64) -> fn(&str) -> &str {
        let mut computes = lanes.iter().flat_map(|lane| lane.computes());
        let fits = |span: &Span| {
            let columns = (span.end * scale).round() - (span.start * scale).round();
            columns == 0.0 || columns > self.task_name(span.op).width() as f64
        };
        if computes.all(fits) {
            |name| name
        } else if typical * scale > 1.5 {
            without_stage
        } else {
            initial
        }
    }

    fn tasks(&self, lane: &Lane, columns: usize, scale: f64, naming: fn(&str) -> &str) -> String {
        let column = |time: f64| ((time * scale).round() as usize).min(columns);
        let (mut drawing, mut drawn) = (String::new(), 0);
        for span in &lane.spans {
            let (start, end) = (column(span.start).max(drawn), column(span.end));
            if end <= start {
                continue;
            }
            drawing += &pad("", start - drawn, IDLE);
            drawing += &match lane::is_compute(span) {
                true => label(naming(self.task_name(span.op)), end - start),
                false => pad("", end - start, TRANSFER),
            };
            drawn = end;
        }
        drawing + &pad("", columns - drawn, IDLE)
    }
}

/// Unicode's controls of direction take no room, but one in a name could mirror the rest of its row.
fn turns_text(c: char) -> bool {
    matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Exactly `columns` wide: as much of the name as can be read, then a rule.
fn label(name: &str, columns: usize) -> String {
    let label = if name.width() <= columns || columns >= 4 {
        clip(name, columns)
    } else if initial(name).width() <= columns {
        initial(name).to_owned()
    } else {
        "#".to_owned()
    };
    pad(&label, columns, '─')
}

fn initial(name: &str) -> &str {
    let name = without_stage(name);
    &name[..name.ceil_char_boundary(1)]
}

fn shades(lane: &Lane, columns: usize, scale: f64) -> String {
    let shade = |busy: f64| match busy {
        // The two ends mean what they say, so that a small bubble still shows.
        ..0.001 => SHADES[0],
        0.999.. => SHADES[4],
        _ => SHADES[1 + (busy * 3.0) as usize],
    };
    lane.slices(columns, scale)
        .iter()
        .map(|slice| shade(slice.busy))
        .collect()
}

fn pad(text: &str, columns: usize, with: char) -> String {
    text.chars()
        .chain(std::iter::repeat_n(
            with,
            columns.saturating_sub(text.width()),
        ))
        .collect()
}
