//! Telling a circle of waits as one sentence.

/// How many links of a long circle are told at its start, and again at its end.
const TOLD: usize = 6;

/// "`subject` `link`, which `link`, which `link`". A long circle loses its middle.
pub(crate) fn tell(subject: &str, links: &[String]) -> String {
    if links.len() <= 2 * TOLD + 1 {
        return format!("{subject} {}", links.join(", which "));
    }
    let (start, end) = (&links[..TOLD], &links[links.len() - TOLD..]);
    format!(
        "{subject} {}, and so on for {} more, the last of which {}",
        start.join(", which "),
        links.len() - 2 * TOLD,
        end.join(", which ")
    )
}
