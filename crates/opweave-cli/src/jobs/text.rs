//! Text from a job or a backend, made fit for a terminal.

/// On one line, without colours or other orders to the terminal.
pub(super) fn printable(text: &str) -> String {
    let plain = anstream::adapter::strip_str(text).to_string();
    plain.replace(|c: char| c != '\t' && c.is_control(), " ")
}

/// The same for each of its lines.
pub(super) fn printable_lines(text: &str) -> String {
    text.lines().map(printable).collect::<Vec<_>>().join("\n")
}
