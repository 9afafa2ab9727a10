//! The word that was probably meant.

/// Longer words are not typing slips, and comparing them takes quadratic time.
const MAX_WORD: usize = 256;

/// The candidate that `word` is most likely a misspelling of, if any is near. Case and the
/// difference between `-` and `_` do not count, and the first of equals wins.
pub fn closest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    if word.len() > MAX_WORD {
        return None;
    }
    let fold = |text: &str| text.trim().to_lowercase().replace('-', "_");
    let word = fold(word);
    let near = (word.chars().count() / 3).max(1);
    candidates
        .into_iter()
        .filter(|candidate| candidate.len() <= MAX_WORD)
        .map(|candidate| (strsim::osa_distance(&word, &fold(candidate)), candidate))
        .filter(|&(distance, _)| distance <= near)
        .min_by_key(|&(distance, _)| distance)
        .map(|(_, candidate)| candidate)
}

/// Restates serde's complaint in a file's terms, with a hint where it lists what it expected.
pub(crate) fn reword(message: &str) -> (String, Option<String>) {
    for (theirs, ours) in [("unknown field `", "key"), ("unknown variant `", "value")] {
        let Some((word, expected)) = message
            .strip_prefix(theirs)
            .and_then(|rest| rest.rsplit_once("`, expected "))
        else {
            continue;
        };
        let hint = match closest(word, expected.split('`').skip(1).step_by(2)) {
            Some(meant) => format!("did you mean `{meant}`?"),
            None => format!("expected {expected}"),
        };
        return (format!("unknown {ours} `{word}`"), Some(hint));
    }
    for kind in ["missing", "duplicate"] {
        if let Some(key) = message.strip_prefix(&format!("{kind} field ")) {
            return (format!("{kind} key {key}"), None);
        }
    }
    // YAML's parser names only the type that it wanted.
    if let Some(rust) = message.strip_prefix("invalid ")
        && plain_type(rust) != rust
    {
        return (format!("expected {}", plain_type(rust)), None);
    }
    let message = match message.rsplit_once(", expected ") {
        Some((found, expected)) => format!("{found}, expected {}", plain_type(expected)),
        None => message.to_owned(),
    };
    (message, None)
}

fn plain_type(rust: &str) -> &str {
    match rust {
        "u8" | "u16" | "u32" | "u64" | "usize" => "a whole number, 0 or more",
        "i8" | "i16" | "i32" | "i64" | "isize" => "a whole number",
        "f32" | "f64" => "a number",
        "a sequence" => "a list",
        _ if rust.starts_with("struct ") => "a table of keys and values",
        _ => rust,
    }
}
