//! TOML.

use serde::de::DeserializeSeed;
use toml_parser::lexer::TokenKind;

use super::{Complaint, check_size, position, typography};
use crate::{MAX_DEPTH, too_deep};

/// The parser holds all tokens and the whole tree at once.
const MAX_MIB: usize = 16;

pub(super) fn parse<'a, S: DeserializeSeed<'a>>(
    text: &'a str,
    seed: S,
) -> Result<S::Value, Complaint> {
    check_size("TOML", text, MAX_MIB)?;
    check_depth(text)?;
    let complaint = |error: toml::de::Error, is_syntax: bool| {
        let offset = error.span().map(|span| span.start);
        let mut message = error.message().trim().to_owned();
        if is_syntax {
            let rest = offset.and_then(|offset| text.get(offset..));
            let escape = r"write a backslash as \\, or put the text in single quotes";
            let escape = message.contains("escape").then_some(escape);
            if let Some(hint) = rest.and_then(typography).or(escape) {
                message = format!("{message}\nhint: {hint}");
            }
        }
        let at = offset.map(|offset| position(text, offset));
        Complaint { message, at }
    };
    let parser = toml::Deserializer::parse(text).map_err(|error| complaint(error, true))?;
    seed.deserialize(parser)
        .map_err(|error| complaint(error, false))
}

/// The parser limits brackets and dotted keys apart, and only after it has stored every token.
fn check_depth(text: &str) -> Result<(), Complaint> {
    // The depth just inside each open bracket.
    let mut open = Vec::new();
    let mut depth = 0;
    for token in toml_parser::Source::new(text).lex() {
        match token.kind() {
            TokenKind::Dot => depth += 1,
            TokenKind::LeftSquareBracket | TokenKind::LeftCurlyBracket => {
                depth += 1;
                open.push(depth);
            }
            TokenKind::RightSquareBracket | TokenKind::RightCurlyBracket => drop(open.pop()),
            TokenKind::Comma | TokenKind::Newline => depth = open.last().copied().unwrap_or(0),
            _ => {}
        }
        if depth > MAX_DEPTH {
            let (message, at) = (too_deep(), Some(position(text, token.span().start())));
            return Err(Complaint { message, at });
        }
    }
    Ok(())
}
