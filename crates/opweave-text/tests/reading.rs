//! Files as people save them, and what is said about wrong ones.

#![allow(clippy::unwrap_used)]

use opweave_text::{Format, Source, closest};
use serde::Deserialize;

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct Job {
    version: Option<u32>,
    name: String,
    replicas: u32,
}

const SAMPLES: [(&str, Format, &str); 3] = [
    (
        "json",
        Format::Json,
        "{\"name\": \"naïve 🧵\",\n\"replicas\": 2}\n",
    ),
    ("toml", Format::Toml, "name = \"naïve 🧵\"\nreplicas = 2\n"),
    ("yml", Format::Yaml, "name: naïve 🧵\nreplicas: 2\n"),
];

fn complaint(name: &str, text: impl Into<Vec<u8>>) -> String {
    let job = Source::from_bytes(name, text).and_then(|source| source.parse::<Job>());
    job.unwrap_err().to_string()
}

fn encodings(text: &str) -> Vec<Vec<u8>> {
    let texts = [text.to_owned(), format!("\u{feff}{text}")];
    let ends = |text: &String| ["\n", "\r\n", "\r"].map(|end| text.replace('\n', end));
    let encode = |text: String| {
        let little = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        [little, big, text.into_bytes()]
    };
    texts.iter().flat_map(ends).flat_map(encode).collect()
}

#[test]
fn every_encoding_and_name_gives_the_clean_result() {
    for (ending, format, text) in SAMPLES {
        for name in [
            format!("a.{ending}"),
            format!("A.{}", ending.to_uppercase()),
            "stdin".into(),
        ] {
            for bytes in encodings(text) {
                let source = Source::from_bytes(&name, bytes).unwrap();
                assert_eq!((source.text(), source.format()), (text, format));
                let job: Job = source.parse().unwrap();
                assert_eq!((job.name.as_str(), job.replicas), ("naïve 🧵", 2));
            }
        }
    }
}

#[test]
fn content_tells_the_format_without_an_ending() {
    for (text, format) in [
        (" [\n {\"a\": 1}]", Format::Json),
        ("[]", Format::Json),
        ("# a: b\n[[role]]\n", Format::Toml),
        ("url = \"a:b\"", Format::Toml),
        ("# a = b\nenv: A=B", Format::Yaml),
        ("---\na: 1", Format::Yaml),
    ] {
        assert_eq!(
            Source::from_bytes("stdin", text).unwrap().format(),
            format,
            "{text}"
        );
    }
}

#[test]
fn a_misspelt_key_gets_its_line_and_a_hint() {
    for (ending, _, text) in SAMPLES {
        let said = complaint(&format!("a.{ending}"), text.replace("replicas", "replcias"));
        assert!(said.starts_with(&format!("a.{ending}:2:")), "{said}");
        assert!(
            said.ends_with(": unknown key `replcias`\nhint: did you mean `replicas`?"),
            "{said}"
        );
    }
}

#[test]
fn other_faults_are_told_in_the_files_terms() {
    assert_eq!(
        complaint("a.toml", "colour = 1"),
        "a.toml:1:1: unknown key `colour`\nhint: expected one of `version`, `name`, `replicas`"
    );
    assert_eq!(
        complaint("a.json", "{\"name\": \"a\"}"),
        "a.json:1:13: missing key `replicas`"
    );
    assert!(complaint("a.toml", "replicas = -1").ends_with("expected a whole number, 0 or more"));
    assert!(complaint("a.yaml", "replicas: two").ends_with("expected a whole number, 0 or more"));
    assert_eq!(complaint("a.json", " \n"), "a.json: the file is empty");
    assert_eq!(
        complaint("a.toml", b"\nname = \"caf\xe9\""),
        "a.toml:2: this is not UTF-8 or UTF-16 text\nhint: save the file as UTF-8"
    );
}

#[test]
fn a_newer_version_is_named_even_beside_unknown_keys() {
    let source = Source::from_bytes("a.toml", "future = true\nversion = 2").unwrap();
    assert_eq!(source.check_version(2), Ok(()));
    assert_eq!(
        source.check_version(1).unwrap_err().to_string(),
        "a.toml:2: version 2 is newer than this opweave reads (1)\nhint: upgrade opweave"
    );
}

#[test]
fn deep_nesting_is_refused_without_overflowing_the_stack() {
    let deep = "[".repeat(100_000);
    for (name, start) in [
        ("a.json", "{\"a\": "),
        ("a.toml", "a = "),
        ("a.yaml", "a: "),
    ] {
        let source = Source::from_bytes(name, format!("{start}{deep}")).unwrap();
        assert!(source.parse::<serde_json::Value>().is_err());
        assert_eq!(source.check_version(1), Ok(()));
    }
}

#[test]
fn size_is_limited_for_files_and_endless_streams() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "12345").unwrap();
    assert_eq!(Source::read_at_most(&file, 5).unwrap().text(), "12345");
    let error = Source::read_at_most(&file, 4).unwrap_err();
    assert_eq!(
        error.message(),
        "the file is larger than the limit of 4 bytes"
    );
    let error = Source::read_at_most("/dev/zero", 1 << 20).unwrap_err();
    assert_eq!(
        error.message(),
        "the file is larger than the limit of 1 MiB"
    );
}

#[test]
fn later_errors_point_at_the_whole_word() {
    let source = Source::from_bytes("a", "a10\nxa1\n\"a1\"").unwrap();
    assert_eq!(source.error_at("a1", "bad").line(), Some(3));
    assert_eq!(source.error_at("a2", "bad").line(), None);
}

#[test]
fn only_near_words_are_suggested() {
    let keys = ["pending_timeout", "timeout", "cpus"];
    assert_eq!(closest("Pending-Timeout", keys), Some("pending_timeout"));
    assert_eq!(closest("cpu", keys), Some("cpus"));
    assert_eq!(closest("image", keys), None);
}
