use opweave_text::Source;
use serde_json::Value;

use crate::parse;

#[test]
fn nesting_is_limited_alike_in_every_notation() {
    let lists = |depth: usize| "[".repeat(depth - 1) + &"]".repeat(depth - 1);
    let files = |depth: usize| {
        [
            ("a.json", format!("{{\"a\": {}}}", lists(depth))),
            ("a.toml", format!("a = {}", lists(depth))),
            ("a.toml", format!("{}a = 1", "a.".repeat(depth - 1))),
            ("a.yaml", format!("a: {}", lists(depth))),
            ("a.yaml", format!("{}a", "- ".repeat(depth))),
        ]
    };
    for (name, text) in files(64) {
        assert_eq!(parse::<Value>(name, text).err(), None);
    }
    let both = "a = ".to_owned() + &format!("{{{}a = ", "a.".repeat(60)).repeat(60);
    let deep = files(65).into_iter().chain(files(100_000));
    for (name, text) in deep.chain([("a.toml", both)]) {
        let said = parse::<Value>(name, text).unwrap_err();
        assert!(said.ends_with("nest deeper than the limit of 64"), "{said}");
    }
}

#[test]
fn aliases_may_repeat_much_but_not_without_end() {
    let merged = format!("- &a {{cost: 2}}\n{}", "- {<<: *a}\n".repeat(11_000));
    assert_eq!(parse::<Value>("a.yaml", merged).unwrap()[11_000]["cost"], 2);

    let long = format!("- &a {}\n{}", "x".repeat(1 << 16), "- *a\n".repeat(300));
    let said = parse::<Value>("a.yaml", long).unwrap_err();
    assert!(
        said.ends_with("the limit of 1000000 values or 16 MiB"),
        "{said}"
    );
}

#[test]
fn the_costlier_notations_have_lower_limits() {
    for (name, mib, notation) in [("a.toml", 16, "TOML"), ("a.yaml", 64, "YAML")] {
        let said = parse::<Value>(name, "#".repeat((mib << 20) + 1)).unwrap_err();
        let limit = format!("larger than the limit of {mib} MiB for {notation}");
        assert!(said.contains(&limit), "{said}");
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
