//! The manual's commands, files and links.
//!
//! Its Rust runs as the facade's doctests, its Python in the Python suite, and its Kubernetes
//! roles in the Kubernetes suite. `cargo xtask install` tries its ways to install.

mod pages;
mod reader;

use std::fs;

use serde_json::Value;

use self::pages::{Page, pages, root};
use self::reader::Reader;

const CLUSTERS: [&str; 4] = ["docker", "kubernetes", "aws-batch", "slurm"];

fn needs_a_server(line: &str) -> bool {
    let names = |backend| line.contains(&format!("--on {backend}"));
    line.contains("--image ") || CLUSTERS.into_iter().any(names)
}

#[test]
fn commands_run() {
    let mut seen = 0;
    for page in pages() {
        let reader = Reader::new();
        let text = page.blocks_in("sh").collect::<String>().replace("\\\n", "");
        for line in text.lines() {
            if !line.starts_with("opweave ") && !line.starts_with("mkdir -p ~/") {
                continue;
            }
            if needs_a_server(line) {
                reader.is_understood(line);
            } else {
                reader.succeeds(line);
            }
            seen += 1;
        }
    }
    assert!(seen > 0);
}

#[test]
fn commands_print_what_is_shown() {
    let mut seen = 0;
    for page in pages() {
        let text = format!("\n{}", page.blocks_in("console").collect::<String>());
        let reader = Reader::new();
        reader.write("nan", "");
        let model = fs::read_to_string(root().join("docs/examples/model.json")).unwrap();
        reader.write("model.json", &model);
        for exchange in text.split("\n$ ").skip(1) {
            let (line, shown) = exchange.split_once('\n').unwrap_or((exchange, ""));
            if needs_a_server(line) {
                reader.is_understood(line);
                continue;
            }
            let (_, printed) = reader.types(line);
            let (mut printed, mut shown) = (lines(&printed), lines(shown));
            // Replicas write when they like.
            if line.starts_with("opweave run ") {
                printed.sort();
                shown.sort();
            }
            assert_eq!(printed, shown, "{}: {line}", page.name());
            seen += 1;
        }
    }
    assert!(seen > 0);
}

/// The lines of `text`, without the random ends of job ids.
fn lines(text: &str) -> Vec<String> {
    let word = |word: &str| match word.rsplit_once('-') {
        Some((id, _)) if id.contains("://") => id.to_owned(),
        _ => word.to_owned(),
    };
    let line = |line: &str| Vec::from_iter(line.trim_end().split(' ').map(word)).join(" ");
    text.trim_end().lines().map(line).collect()
}

#[test]
fn commands_in_the_text_have_their_flags() {
    let reader = Reader::new();
    let mut seen = 0;
    for page in pages() {
        for span in &page.spans {
            let Some(rest) = span.strip_prefix("opweave ") else {
                continue;
            };
            let mut words = rest.split([' ', '[', ']']);
            let help = reader.succeeds(&format!("opweave {} --help", words.next().unwrap()));
            let own = words.take_while(|word| !["--", "|"].contains(word));
            for flag in own.filter(|word| word.starts_with('-') && *word != "-") {
                let mut known = help.split([' ', ',', '\n']);
                assert!(known.any(|one| one == flag), "{}: {span}", page.name());
                seen += 1;
            }
        }
    }
    assert!(seen > 0);
}

#[test]
fn job_files_and_settings_are_accepted() {
    let mut seen = 0;
    for page in pages() {
        let reader = Reader::new();
        let has_table = |text: &str, backend: &str| text.contains(&format!("[{backend}"));
        for text in page.blocks_in("toml") {
            if text.contains("[[role]]") {
                reader.write("job.toml", text);
                reader.is_understood("opweave run job.toml");
            } else if let Some(on) = CLUSTERS.into_iter().find(|one| has_table(text, one)) {
                let text = text.replace("/etc/clusters/east.yaml", "kubeconfig");
                reader.write("opweave.toml", &text);
                let flags = match on {
                    "aws-batch" => "--image trainer --queue gpu",
                    "slurm" => "",
                    _ => "--image trainer",
                };
                reader.is_understood(&format!("opweave run --on {on} {flags} -- python"));
            } else if text.contains("[profile.") {
                reader.write("opweave.toml", text);
                reader.succeeds("opweave run --profile debug -- python");
            } else {
                assert!(text.starts_with("[dependencies]"), "untested:\n{text}");
            }
            seen += 1;
        }
    }
    assert!(seen > 0);
}

#[test]
fn json_is_what_the_commands_read_and_write() {
    let reader = Reader::new();
    let run = |line: &str, file: &Value| {
        reader.write("file.json", &file.to_string());
        serde_json::from_str::<Value>(&reader.succeeds(line)).unwrap()
    };
    let mut graph = Value::Null;
    for text in pages().iter().flat_map(|page| page.blocks_in("json")) {
        let shown: Value = serde_json::from_str(text).unwrap();
        if shown.is_array() {
            let kept = run("opweave queues --from file.json --json", &shown);
            assert_eq!(kept[0]["name"], shown[0]["name"]);
        } else if shown.get("tasks").is_some() {
            run("opweave plan file.json --json", &shown);
            graph = shown;
        } else if shown.get("schedule").is_some() {
            graph["schedule"] = shown["schedule"].clone();
            let verdict = run("opweave check file.json --json", &graph);
            assert_eq!(verdict["makespan"].as_f64(), shown["makespan"].as_f64());
        } else if shown.get("state").is_some() {
            reader.types("opweave run -n 3 --name train -- sh -c '[ $RANK != 2 ] || exit 3'");
            let mut status = run("opweave status train --json", &shown);
            for key in ["id", "command", "submitted", "started", "ended"] {
                assert!(!status[key].is_null(), "{key}");
                status[key] = shown[key].clone();
            }
            assert_eq!(status, shown);
        } else {
            assert!(shown.get("Statement").is_some(), "untested:\n{text}");
        }
    }
    assert!(graph.get("schedule").is_some());
}

#[test]
fn every_page_with_rust_is_a_doctest() {
    let facade = fs::read_to_string(root().join("crates/opweave/src/lib.rs")).unwrap();
    for page in pages() {
        let has_rust = page.blocks_in("rust").next().is_some();
        let is_included = facade.contains(&format!("/{}\")]", page.name()));
        assert_eq!(has_rust, is_included, "{}", page.name());
    }
}

#[test]
fn links_lead_somewhere() {
    for page in pages() {
        for link in page.links.iter().filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let path = match file {
                "" => page.path.clone(),
                _ => page.path.with_file_name(file),
            };
            let is_there = path.exists()
                && (anchor.is_empty() || Page::read(path).anchors.iter().any(|one| one == anchor));
            assert!(is_there, "{}: {link}", page.name());
        }
    }
}

#[test]
fn the_readme_lists_every_page() {
    let readme = Page::read(root().join("README.md"));
    for page in pages().iter().filter(|page| page.path != readme.path) {
        let link = format!("docs/{}", page.name());
        assert!(readme.links.contains(&link), "{link}");
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let reader = Reader::new();
    let complete = |words: &str| {
        reader.succeeds(&format!(
            r#"eval "$(opweave completions bash)"
            COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _opweave opweave "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"
            echo "${{COMPREPLY[*]}}""#
        ))
    };
    assert_eq!(complete("opweave qu"), "queues\n");
    assert_eq!(complete("opweave run --pend"), "--pending-timeout\n");
    assert_eq!(complete("opweave pipeline dual"), "dualpipe-v\n");
    assert_eq!(complete("opweave kee"), "\n");
}
