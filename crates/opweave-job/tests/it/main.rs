//! Job files, settings files, ids and units.

mod config;
mod file;
mod values;

use opweave_text::Source;

fn source(name: &str, text: &str) -> Source {
    Source::from_bytes(name, text).expect("the text is UTF-8")
}
