//! A CSV file's fields, one at a time, so that an endless row takes no memory.

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};

/// Far longer than any action. The rest of a longer field is not looked at.
const MAX_FIELD_BYTES: usize = 1024;

/// A field that is not blank.
pub(super) struct Field {
    pub(super) text: String,
    /// Its record's number, and its own in that record, both counted from 0.
    pub(super) row: usize,
    pub(super) column: usize,
    pub(super) line: usize,
}

pub(super) struct Fields<'a> {
    reader: Reader,
    rest: &'a [u8],
    buffer: [u8; MAX_FIELD_BYTES],
    row: usize,
    column: usize,
    line: usize,
}

impl<'a> Fields<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        Self {
            reader: ReaderBuilder::new().delimiter(delimiter(text)).build(),
            rest: text.as_bytes(),
            buffer: [0; MAX_FIELD_BYTES],
            row: 0,
            column: 0,
            line: 1,
        }
    }

    /// The next field's line and length, and whether it ends its record.
    fn read(&mut self) -> Option<(usize, usize, bool)> {
        let (mut line, mut length) = (None, 0);
        loop {
            let room = &mut self.buffer[length..];
            let (result, read, written) = self.reader.read_field(self.rest, room);
            let (taken, rest) = self.rest.split_at(read);
            // Blank lines before a record are taken along with its first field.
            let blank = taken.iter().take_while(|&&byte| byte == b'\n').count();
            let line = *line.get_or_insert(self.line + blank);
            self.line += taken.iter().filter(|&&byte| byte == b'\n').count();
            (self.rest, length) = (rest, length + written);
            match result {
                ReadFieldResult::InputEmpty => {}
                ReadFieldResult::Field { record_end } => return Some((line, length, record_end)),
                ReadFieldResult::OutputFull => return Some((line, length, false)),
                ReadFieldResult::End => return None,
            }
        }
    }
}

impl Iterator for Fields<'_> {
    type Item = Field;

    fn next(&mut self) -> Option<Field> {
        loop {
            let (row, column) = (self.row, self.column);
            let (line, length, ends_record) = self.read()?;
            (self.row, self.column) = match ends_record {
                true => (row + 1, 0),
                false => (row, column + 1),
            };
            if length == 0 {
                continue;
            }
            let text = String::from_utf8_lossy(&self.buffer[..length]);
            // A field that fills the buffer is kept whole, so that its pieces never pass as cells.
            let text = if length < MAX_FIELD_BYTES {
                text.trim()
            } else {
                &text
            };
            if !text.is_empty() {
                let text = text.to_owned();
                return Some(Field {
                    text,
                    row,
                    column,
                    line,
                });
            }
        }
    }
}

/// The first separator outside an overlapped pair. Spreadsheets also save with `;` or tabs.
fn delimiter(text: &str) -> u8 {
    let mut in_pair = false;
    for byte in text.bytes() {
        match byte {
            b'(' | b')' => in_pair = byte == b'(',
            b',' | b';' | b'\t' if !in_pair => return byte,
            _ => {}
        }
    }
    b','
}
