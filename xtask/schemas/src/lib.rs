//! Keeps the JSON schemas in `docs/schemas` in step with the types that read the files.
//!
//! Those types derive `JsonSchema` only in their own crate's unit tests, so schemars is no part
//! of opweave's API or of its users' builds. Schemas of different crates refer to each other by
//! file name.

#![allow(clippy::expect_used, reason = "this is test code")]

use std::path::PathBuf;
use std::{env, fs};

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use schemars::transform::{RecursiveTransform, RestrictFormats};
use serde_json::{Value, json};

/// The folder of the published schemas.
pub fn folder() -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../docs/schemas")
}

/// The schema of `T`.
pub fn of<T: JsonSchema>(title: &str) -> Value {
    generate::<T>(settings(), title)
}

/// The schema of a job or settings file, in which text may be an unquoted number or boolean, and
/// each backend that has published a schema may have a table.
pub fn of_file_with_backends<T: JsonSchema>(title: &str) -> Value {
    let mut schema = of_unquoted::<T>(title);
    for entry in fs::read_dir(folder().join("backends")).expect("the folder is committed") {
        let file = entry.expect("the folder can be listed").file_name();
        if let Some(backend) = file.to_str().and_then(|file| file.strip_suffix(".json")) {
            schema["properties"][backend] = json!({ "$ref": format!("backends/{backend}.json") });
        }
    }
    schema["additionalProperties"] = false.into();
    schema
}

/// Checks the published schema of a backend's table, whose keys are `T`'s and `queue`.
#[track_caller]
pub fn assert_backend_published<T: JsonSchema>(backend: &str) {
    let mut schema = of_unquoted::<T>(&format!("opweave's [{backend}] table"));
    schema["description"] = format!("What only the {backend} backend has.").into();
    schema["properties"]["queue"] = json!({
        "description": "The queue's name or pattern on this backend, if the job names none.",
        "type": ["string", "number", "boolean"],
    });
    assert_published(&format!("backends/{backend}.json"), schema);
}

/// Checks that `file` holds `schema`. With `UPDATE_SCHEMAS` set, it writes the file first.
#[track_caller]
pub fn assert_published(file: &str, mut schema: Value) {
    // The order of keys would otherwise depend on serde_json's features in this build.
    schema.sort_all_objects();
    let (path, text) = (folder().join(file), format!("{schema:#}\n"));
    if env::var_os("UPDATE_SCHEMAS").is_some() {
        fs::write(&path, &text).expect("the schema can be written");
    }
    assert!(
        fs::read_to_string(&path).is_ok_and(|published| published == text),
        "docs/schemas/{file} is stale: run `UPDATE_SCHEMAS=1 cargo test --workspace --lib schema`"
    );
}

/// Draft 7 is the newest that editors support in full.
fn settings() -> SchemaSettings {
    SchemaSettings::draft07().with_transform(RestrictFormats::default())
}

fn of_unquoted<T: JsonSchema>(title: &str) -> Value {
    let widen = |schema: &mut schemars::Schema| {
        let is_free = ["enum", "const", "pattern"].map(|key| schema.get(key)) == [None; 3];
        let types = match schema.get("type") {
            Some(one) if one == "string" => json!(["string", "number", "boolean"]),
            Some(two) if *two == json!(["string", "null"]) => {
                json!(["string", "number", "boolean", "null"])
            }
            _ => return,
        };
        if is_free {
            schema.insert("type".to_owned(), types);
        }
    };
    generate::<T>(settings().with_transform(RecursiveTransform(widen)), title)
}

fn generate<T: JsonSchema>(settings: SchemaSettings, title: &str) -> Value {
    let schema = settings.into_generator().into_root_schema_for::<T>();
    let mut schema = schema.to_value();
    schema["title"] = title.into();
    schema
}

/// A list of the queue file's instance types, for `#[schemars(schema_with = "...")]` in a backend's table.
pub fn instance_types(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({
        "type": "array",
        "items": { "$ref": "../queues.json#/definitions/InstanceType" },
    })
}

/// Stands for a size, in `#[schemars(with = "...")]`.
#[derive(Debug, JsonSchema)]
#[schemars(
    description = "A number and a unit, such as `16GiB`. `Gi` and `GiB` are binary, `G` and `GB` decimal."
)]
pub struct Size(
    #[schemars(pattern(r"^\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*([KkMmGgTtPp][Ii]?[Bb]?|[Bb])\s*$"))]
    pub String,
);

/// Stands for a time, in `#[schemars(with = "...")]`.
#[derive(Debug, JsonSchema)]
#[schemars(
    untagged,
    description = "A time such as `90s`, `1h 30m` or `12:00:00`, or a number of seconds."
)]
pub enum Time {
    /// Numbers with units.
    Text(#[schemars(pattern(r"^\s*[0-9][0-9.:\sA-Za-zµ-]*$"))] String),
    /// Seconds.
    Seconds(#[schemars(range(min = 0))] f64),
}

/// Stands for one name or several, in `#[schemars(with = "...")]`.
#[derive(Debug, JsonSchema)]
#[schemars(untagged, description = "A name, or a list of names.")]
pub enum Names {
    /// One.
    One(String),
    /// Several.
    List(Vec<String>),
}
