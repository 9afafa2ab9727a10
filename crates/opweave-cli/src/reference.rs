//! Writes the manual's tables of flags and keys, from the help texts and the published schemas.
//!
//! A page has `<!-- generated: SOURCE -->` before each table and `<!-- end -->` after it. The
//! source is `commands`, or a file of `docs/schemas` with an optional `#` and JSON pointer.

use std::path::{Path, PathBuf};
use std::{env, fs};

use clap::{Arg, Command, CommandFactory};
use serde_json::Value;

const START: &str = "<!-- generated: ";
const END: &str = "<!-- end -->";

#[test]
fn the_manuals_tables_are_up_to_date() {
    let mut cli = crate::Cli::command().disable_help_subcommand(true);
    cli.build();
    let mut tables = 0;
    for entry in fs::read_dir(docs()).unwrap() {
        let path = entry.unwrap().path();
        let page = fs::read_to_string(&path).unwrap_or_default();
        let mut parts = page.split(START);
        let mut fresh = parts.next().unwrap().to_owned();
        for part in parts {
            let (source, _) = part.split_once(" -->").unwrap();
            let (_, rest) = part.split_once(END).unwrap();
            let text = match source {
                "commands" => commands(&cli),
                _ => keys(source, &cli),
            };
            fresh += &format!("{START}{source} -->\n{text}{END}{rest}");
            tables += 1;
        }
        if fresh != page {
            assert!(
                env::var_os("UPDATE_DOCS").is_some(),
                "{} is stale: run `UPDATE_DOCS=1 cargo test --workspace --lib reference`",
                path.display()
            );
            fs::write(&path, fresh).unwrap();
        }
    }
    assert!(tables > 0);
}

fn docs() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs")
}

fn schema(source: &str) -> Value {
    let (file, pointer) = source.split_once('#').unwrap_or((source, ""));
    let text = fs::read_to_string(docs().join("schemas").join(file)).unwrap();
    let whole: Value = serde_json::from_str(&text).unwrap();
    whole.pointer(pointer).unwrap().clone()
}

/// The flag that sets `key` of a job file. `run` names its arguments after the keys.
fn flag_of<'a>(source: &str, key: &str, cli: &'a Command) -> Option<&'a Arg> {
    let is_roles_name = source.ends_with("/Role") && key == "name";
    let mut flags = cli.find_subcommand("run").unwrap().get_arguments();
    flags.find(|arg| arg.get_id() == key && !is_roles_name)
}

fn keys(source: &str, cli: &Command) -> String {
    let is_job = source.starts_with("job.json");
    let mut rows = Vec::new();
    let mut schema = schema(source);
    schema.sort_all_objects();
    for (key, about) in schema["properties"].as_object().unwrap() {
        // A backend's table has a page of its own. Its `queue` and `$schema` are explained once.
        if about.get("$ref").is_some() || key == "$schema" || key == "queue" && !is_job {
            continue;
        }
        let mut meaning = about["description"].as_str().unwrap().replace('\n', " ");
        match &about["default"] {
            Value::String(text) => meaning += &format!(" By default, `{text}`."),
            on @ (Value::Number(_) | Value::Bool(true)) if *on != 0 => {
                meaning += &format!(" By default, {on}.");
            }
            _ => {}
        }
        let flag = is_job.then(|| flag_of(source, key, cli).map(usage).unwrap_or_default());
        let cells = [Some(format!("`{key}`")), flag, Some(meaning)];
        rows.push(cells.into_iter().flatten().collect());
    }
    match is_job {
        true => table(&["Key", "Flag", "Meaning"], &rows),
        false => table(&["Key", "Meaning"], &rows),
    }
}

/// Each flag is explained once: beside its key of the job file, or else with its first command.
fn commands(cli: &Command) -> String {
    let parts = ["", "#/definitions/Role", "#/definitions/Resources"];
    let job = parts.map(|part| schema(&format!("job.json{part}")));
    let is_key = |arg: &&Arg| {
        let id = arg.get_id().as_str();
        let has_key = job.iter().any(|part| part["properties"].get(id).is_some());
        has_key && flag_of("", id, cli).is_some_and(|flag| row(flag) == row(arg))
    };
    let mut explained: Vec<Vec<String>> = Vec::new();
    let mut text = String::new();
    for command in cli.get_subcommands().filter(|it| !it.is_hide_set()) {
        let args = (command.get_arguments()).filter(|it| !it.is_global_set());
        let (keys, args): (Vec<_>, Vec<_>) =
            args.filter(|it| it.get_id() != "help").partition(is_key);
        let (old, new): (Vec<_>, Vec<_>) =
            (args.iter().copied().map(row)).partition(|row| explained.contains(row));
        let (name, about) = (command.get_name(), command.get_about().unwrap());
        text += &format!("\n## {name}\n\n{about}.\n");
        if !keys.is_empty() {
            text += "It takes [the job's flags](job-file.md#the-job).\n";
        }
        if !old.is_empty() {
            let names = Vec::from_iter(old.iter().map(|row| row[0].as_str()));
            text += &format!("As above: {}.\n", names.join(", "));
        }
        // A heading of `--help` may say what its flags' values mean.
        for group in args.chunk_by(|a, b| a.get_help_heading() == b.get_help_heading()) {
            if let (Some(heading), [first, .., last]) = (group[0].get_help_heading(), group) {
                let (first, last) = (usage(first), usage(last));
                text += &format!("{heading}: from {first} to {last}.\n");
            }
        }
        if !new.is_empty() {
            text += &format!("\n{}", table(&["Argument", "Meaning"], &new));
        }
        explained.extend(new);
    }
    text
}

fn row(arg: &Arg) -> Vec<String> {
    let mut help = arg.get_help().unwrap().to_string();
    let values = arg.get_possible_values();
    if !values.is_empty() {
        let names = Vec::from_iter(values.iter().map(|it| format!("`{}`", it.get_name())));
        help += &format!(": {}", names.join(", "));
    }
    if let ([value], true) = (arg.get_default_values(), arg.get_action().takes_values()) {
        help += &format!(" [default: {}]", value.display());
    }
    vec![usage(arg), help]
}

/// Such as `` `--grace TIME` ``.
fn usage(arg: &Arg) -> String {
    let words = arg.to_string().replace(['<', '>'], "");
    match arg.get_short() {
        Some(short) => format!("`-{short}`, `{words}`"),
        None if arg.is_last_set() => format!("`-- {words}`"),
        None => format!("`{words}`"),
    }
}

fn table(header: &[&str], rows: &[Vec<String>]) -> String {
    let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
    let escape = |row: &Vec<String>| row.iter().map(|it| it.replace('|', "\\|")).collect();
    let rule = " --- |".repeat(header.len());
    let body: String = rows.iter().map(escape).map(line).collect();
    format!("| {} |\n|{rule}\n{body}", header.join(" | "))
}
