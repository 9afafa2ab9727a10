//! Keeping text as text, in bash and in `#SBATCH` lines.

use std::fmt::Write;

fn is_plain(text: &str) -> bool {
    !text.is_empty()
        && (text.chars()).all(|c| c.is_ascii_alphanumeric() || "_-+=.,:/@%".contains(c))
}

/// One word of bash, on one line: `sbatch` refuses a script that holds CR LF, and looks for
/// options at the start of lines.
pub(crate) fn word(text: &str) -> String {
    if is_plain(text) {
        return text.to_owned();
    }
    if !text.contains(|c: char| c.is_ascii_control()) {
        return format!("'{}'", text.replace('\'', r"'\''"));
    }
    let mut word = "$'".to_owned();
    for c in text.chars() {
        let _ = match c {
            '\n' => write!(word, r"\n"),
            '\\' | '\'' => write!(word, r"\{c}"),
            _ if c.is_ascii_control() => write!(word, r"\{:03o}", u32::from(c)),
            _ => write!(word, "{c}"),
        };
    }
    word + "'"
}

pub(crate) fn words(texts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let words = texts.into_iter().map(|text| word(text.as_ref()));
    words.collect::<Vec<_>>().join(" ")
}

/// The line for an option that holds no control character.
pub(crate) fn directive(option: &str) -> String {
    match option.split_once('=') {
        Some((name, value)) if !is_plain(value) => {
            let value = value.replace('\\', r"\\").replace('"', "\\\"");
            format!("#SBATCH {name}=\"{value}\"\n")
        }
        _ => format!("#SBATCH {option}\n"),
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn bash_reads_back_every_word(
            texts in prop::collection::vec("[\\x01-\\x7f]{0,12}|['\"$\\\\\r\n\\x01\\x7f é~*0-7]{0,8}|[^\\x00]{0,4}", 1..8)
        ) {
            let line = words(&texts);
            prop_assert!(!line.contains(['\n', '\r']));
            let printed = Command::new("bash").args(["-c", &format!(r"printf '%s\0' {line}")]).output()?;
            prop_assert_eq!(String::from_utf8(printed.stdout)?, texts.join("\0") + "\0");
        }
    }
}
