//! The timeline as SVG.

use svg::Document;
use svg::node::element::{Group, Line, Rectangle, Text, Title};
use unicode_width::UnicodeWidthStr;

use crate::Timeline;
use crate::figures::{clip, number, without_stage};
use crate::lane::{self, Lane};
use crate::palette::Palette;

const MOST_ROWS: usize = 128;
const NAME_COLUMNS: usize = 32;
/// Past this many operations in a row, it is drawn in slices rather than task by task.
const MOST_BLOCKS: usize = 1000;

// In pixels.
const DRAWING: f64 = 1000.0;
const SLICE: f64 = 2.0;
const MARGIN: f64 = 16.0;
const TOP: f64 = 64.0;
const FIGURES: f64 = 140.0;
/// The width of a character, at the font's size of 12.
const CHARACTER: f64 = 7.3;

const INK: &str = "#1f2933";
const FAINT: &str = "#616e7c";
const IDLE: &str = "#f0f2f5";
const TRANSFER: &str = "#52606d";

impl Timeline {
    /// A picture with a row for each actor. Pointing at a task shows its name and times.
    pub fn to_svg(&self) -> String {
        let lanes = lane::sample(&self.lanes, MOST_ROWS);
        let names: Vec<_> = lanes
            .iter()
            .map(|lane| clip(self.actor_name(lane), NAME_COLUMNS))
            .collect();
        let longest = names.iter().map(|name| name.width()).max().unwrap_or(0);
        let canvas = Canvas {
            timeline: self,
            palette: Palette::new(self.timing.graph()),
            left: (MARGIN + (longest + 1) as f64 * CHARACTER).round(),
            pitch: if lanes.len() <= 16 { 30.0 } else { 15.0 },
            scale: Some(DRAWING / self.makespan)
                .filter(|scale| scale.is_finite())
                .unwrap_or(0.0),
        };
        let bottom = TOP + canvas.pitch * lanes.len() as f64;
        let (width, height) = (canvas.left + DRAWING + FIGURES, bottom + 36.0);

        let mut document = Document::new()
            .set("viewBox", (0, 0, width, height))
            .set("width", width)
            .set("height", height)
            .set(
                "font-family",
                "ui-monospace, Menlo, Consolas, DejaVu Sans Mono, monospace",
            )
            .set("font-size", 12)
            .set("fill", INK)
            .add(block(0.0, 0.0, width, height, "#fff"))
            .add(
                text(MARGIN, 24.0, &self.headline())
                    .set("font-size", 14)
                    .set("font-weight", "bold"),
            )
            .add(canvas.axis());
        for (index, (lane, name)) in lanes.iter().zip(&names).enumerate() {
            let at = format!("translate(0 {})", TOP + canvas.pitch * index as f64);
            document = document.add(canvas.row(lane, name).set("transform", at));
        }
        format!("{}\n", document.add(canvas.legend(&lanes, bottom + 20.0)))
    }
}

struct Canvas<'a> {
    timeline: &'a Timeline,
    palette: Palette<'a>,
    left: f64,
    /// From one row to the next.
    pitch: f64,
    /// Pixels to a unit of time.
    scale: f64,
}

impl Canvas<'_> {
    fn axis(&self) -> Group {
        let mut axis = self
            .figures(TOP - 10.0, "idle", "memory")
            .set("fill", FAINT);
        for tick in self.timeline.ticks(70.0 / self.scale) {
            let x = round(self.left + tick * self.scale);
            let mark = Line::new()
                .set("x1", x)
                .set("x2", x)
                .set("y1", TOP - 6.0)
                .set("y2", TOP);
            let label = text(x, TOP - 10.0, &number(tick)).set("text-anchor", "middle");
            axis = axis.add(mark.set("stroke", FAINT)).add(label);
        }
        axis
    }

    fn figures(&self, y: f64, idle: &str, memory: &str) -> Group {
        let at = |offset: f64, figure| {
            text(self.left + DRAWING + offset, y, figure).set("text-anchor", "end")
        };
        Group::new()
            .add(at(58.0, idle))
            .add(at(FIGURES - MARGIN, memory))
    }

    fn row(&self, lane: &Lane, name: &str) -> Group {
        let (height, baseline) = (self.pitch - 2.0, self.pitch / 2.0 + 3.0);
        let row = self
            .figures(
                baseline,
                &self.timeline.idle(lane.busy),
                &number(lane.peak_memory),
            )
            .add(text(MARGIN, baseline, name))
            .add(block(self.left, 0.0, DRAWING, height, IDLE));
        let lasting = lane.spans.iter().filter(|span| span.end > span.start);
        if lasting.clone().count() > MOST_BLOCKS / (self.timeline.lanes.len() / 16).clamp(1, 4) {
            return self.slices(row, lane, height);
        }
        lasting.fold(row, |row, span| {
            let (x, width) = (
                self.left + span.start * self.scale,
                (span.end - span.start) * self.scale,
            );
            let (start, end, unit) = (number(span.start), number(span.end), self.timeline.unit);
            let tip = format!(
                "{}: {start} to {end}{unit}",
                self.timeline.describe(span.op)
            );
            let tip = Title::new(legal(&tip));
            if !lane::is_compute(span) {
                return row.add(block(x, height * 0.375, width, height / 4.0, TRANSFER).add(tip));
            }
            let colour = self.palette.colour(span.op.task());
            let row =
                row.add(block(x, 0.0, width - (width / 8.0).min(1.0), height, colour).add(tip));
            let name = self.timeline.task_name(span.op);
            let fits = |label: &&str| label.width() as f64 * CHARACTER * 10.0 / 12.0 + 2.0 <= width;
            let Some(label) = [name, without_stage(name)].into_iter().find(fits) else {
                return row;
            };
            let label = text(x + width / 2.0, baseline, label).set("text-anchor", "middle");
            row.add(label.set("font-size", 10).set("pointer-events", "none"))
        })
    }

    /// Each slice has the colour of its main task, and is as tall as it is busy.
    fn slices(&self, mut row: Group, lane: &Lane, height: f64) -> Group {
        let look = |slice: &lane::Slice| {
            slice.main.map(|task| {
                (
                    self.palette.colour(task),
                    (slice.busy.min(1.0) * height).round(),
                )
            })
        };
        let slices = lane.slices((DRAWING / SLICE) as usize, self.scale / SLICE);
        let mut x = self.left;
        for run in slices.chunk_by(|a, b| look(a) == look(b)) {
            let width = run.len() as f64 * SLICE;
            if let Some((colour, tall)) = run.first().and_then(look) {
                row = row.add(block(x, height - tall, width, tall, colour));
            }
            x += width;
        }
        row
    }

    fn legend(&self, lanes: &[&Lane], y: f64) -> Group {
        let mut spans = lanes.iter().flat_map(|lane| &lane.spans);
        let transfers = spans.any(|span| !lane::is_compute(span) && span.end > span.start);
        let entries = self
            .palette
            .legend()
            .chain(transfers.then_some(("transfer", TRANSFER)));
        let (mut legend, mut x) = (Group::new(), self.left);
        for (name, colour) in entries.chain([("idle", IDLE)]) {
            let name = clip(name, 10);
            legend =
                legend
                    .add(block(x, y - 10.0, 12.0, 12.0, colour))
                    .add(text(x + 17.0, y, &name));
            x += 33.0 + name.width() as f64 * CHARACTER;
        }
        match self.timeline.sampling_note(lanes.len()) {
            Some(note) => legend.add(text(x, y, &note).set("fill", FAINT)),
            None => legend,
        }
    }
}

fn block(x: f64, y: f64, width: f64, height: f64, fill: &str) -> Rectangle {
    let placed = Rectangle::new().set("x", round(x)).set("y", round(y));
    placed
        .set("width", round(width))
        .set("height", round(height))
        .set("fill", fill)
}

fn text(x: f64, y: f64, content: &str) -> Text {
    Text::new(legal(content))
        .set("x", round(x))
        .set("y", round(y))
}

/// XML has no way to write these two. Names hold no control characters, and `svg` escapes the rest.
fn legal(text: &str) -> String {
    text.replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}

fn round(pixels: f64) -> f64 {
    (pixels * 100.0).round() / 100.0
}
