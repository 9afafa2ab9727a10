//! The published schemas, judged by check-jsonschema.

#![allow(clippy::unwrap_used)]

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use opweave_schemas::folder;
use serde_json::Value;

/// A file's ending and its text.
type File = (&'static str, String);

fn validator(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Value {
    let program = env::var_os("TEST_CHECK_JSONSCHEMA").unwrap();
    let output = Command::new(program)
        .args(["-o", "json"])
        .args(args)
        .output()
        .unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).expect("a report");
    assert!(
        report["parse_errors"].as_array().is_none_or(Vec::is_empty),
        "{report}"
    );
    report
}

/// The validator's complaint about each file.
fn complaints(schema: &str, files: &[File]) -> Vec<Option<String>> {
    let dir = tempfile::tempdir().unwrap();
    let write = |(index, (ending, text)): (usize, &File)| {
        let path = dir.path().join(format!("{index}.{ending}"));
        fs::write(&path, text).unwrap();
        path
    };
    let paths: Vec<_> = files.iter().enumerate().map(write).collect();
    let schema = ["--schemafile".into(), folder().join(schema)];
    let report = validator(schema.iter().chain(&paths));
    let about = |path: &PathBuf| {
        let mut errors = report["errors"].as_array().unwrap().iter();
        let error = errors.find(|error| error["filename"].as_str() == path.to_str())?;
        Some(error.to_string())
    };
    paths.iter().map(about).collect()
}

fn files_in(dir: &Path, ending: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    paths
        .filter(|path| path.extension().is_some_and(|own| own == ending))
        .collect()
}

/// The manual's examples of files, and the files that are kept for the compatibility tests.
fn examples() -> Vec<File> {
    let stored = folder().join("../../crates/opweave/tests/compat/v0_1/stored/files");
    let mut examples: Vec<File> = Vec::new();
    for ending in ["toml", "json", "yaml"] {
        for page in files_in(&folder().join(".."), "md") {
            let page = fs::read_to_string(page).unwrap();
            for rest in page.split(&format!("```{ending}\n")).skip(1) {
                let mut text = rest.split("```").next().unwrap().to_owned();
                // A plan is shown as the keys that it adds to the graph before it.
                if text.contains("\"schedule\":") && !text.contains("\"tasks\":") {
                    let graph = examples.last().unwrap().1.trim_end();
                    text = format!("{},{}", graph.strip_suffix('}').unwrap(), &text[1..]);
                }
                examples.push((ending, text));
            }
        }
        for file in files_in(&stored, ending) {
            examples.push((ending, fs::read_to_string(file).unwrap()));
        }
    }
    examples
}

fn schema_for((ending, text): &File) -> Option<&'static str> {
    let has = |marks: &[&str]| marks.iter().any(|mark| text.contains(mark));
    match *ending {
        _ if has(&["[[role]]", "role:\n", "\"role\":"]) => Some("job.json"),
        _ if has(&["\"schedule\":"]) => Some("plan.json"),
        _ if has(&["[[tasks]]", "tasks:", "\"tasks\":"]) => Some("graph.json"),
        "toml" if !has(&["[dependencies]"]) => Some("settings.json"),
        "json" if has(&["\"environments\":"]) => Some("queues.json"),
        _ => None,
    }
}

#[test]
#[ignore = "needs check-jsonschema"]
fn the_schemas_are_valid_schemas() {
    let schemas = [folder(), folder().join("backends")].map(|dir| files_in(&dir, "json"));
    let report = validator(
        ["--check-metaschema".into()]
            .into_iter()
            .chain(schemas.concat()),
    );
    assert_eq!(report["status"], "ok", "{report}");
}

#[test]
#[ignore = "needs check-jsonschema"]
fn every_example_is_accepted() {
    let examples = examples();
    let schemas: BTreeSet<_> = examples.iter().filter_map(schema_for).collect();
    assert_eq!(schemas.len(), 5, "only {schemas:?} have examples");
    for schema in schemas {
        let mut files = examples.clone();
        files.retain(|file| schema_for(file) == Some(schema));
        for ((_, text), complaint) in files.iter().zip(complaints(schema, &files)) {
            assert_eq!(complaint, None, "{schema}:\n{text}");
        }
    }
}

#[test]
#[ignore = "needs check-jsonschema"]
fn one_slip_in_a_good_file_is_rejected() {
    let job = "version = 1\ntimeout = '1h'\n[[role]]\ncommand = ['a']\nreplicas = 2\n\
               resources = { memory = '1Gi', cpus = 2 }\n[slurm]\naccount = 5\ncontainer = 'none'\n\
               [aws-batch]\ninstance_types = [{ name = 'a', vcpus = 4 }]";
    let plan = "tasks = [{ name = 'a', actor = 'A', cost = 1, transport = 'nccl' }]\n\
                schedule.A = [{ op = 'compute', task = 'a' }]";
    let queues =
        r#"[{"name": "a", "blocked": null, "environments": [{"name": "b", "max_vcpus": 8}]}]"#;
    #[rustfmt::skip]
    let cases: [(_, _, _, &[(&str, &str)]); _] = [
        ("job.json", "toml", job, &[
            ("version = 1", "version = 2"), ("timeout", "timeuot"), ("'1h'", "'soon'"), ("['a']", "'a'"),
            ("replicas = 2", "replicas = 0"), ("'1Gi'", "512"), ("cpus = 2", "cpus = 0"),
            ("[slurm]", "[slrum]"), ("account", "acount"), ("'none'", "'podman'"), ("vcpus", "cores"),
        ]),
        ("settings.json", "toml", "retries = 1", &[("retries = 1", "name = 'a'"), ("1", "-1")]),
        ("graph.json", "toml", plan, &[(", actor = 'A'", ""), ("1", "-1"), ("nccl", "mpi"), ("cost", "cots")]),
        ("plan.json", "toml", plan, &[("cost", "cots"), ("'compute'", "'write'"), ("schedule.A", "#")]),
        ("queues.json", "json", queues, &[("null", "false"), ("8", "-8"), ("max_vcpus", "vcpus")]),
    ];
    for (schema, ending, good, slips) in cases {
        let mut files = vec![(ending, good.to_owned())];
        files.extend(
            slips
                .iter()
                .map(|(from, to)| (ending, good.replace(from, to))),
        );
        let complaints = complaints(schema, &files);
        assert_eq!(complaints[0], None, "{schema}");
        for (slip, complaint) in slips.iter().zip(&complaints[1..]) {
            assert!(complaint.is_some(), "{schema} accepts {slip:?}");
        }
    }
}
