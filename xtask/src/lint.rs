//! `cargo xtask lint`.

use std::fs;

use anyhow::{Result, ensure};

use crate::shell::{Run, cargo, command, root};
use crate::workspace::{Workspace, files};
use crate::{circles, fuzz, layers, python, servers};

pub(crate) fn run() -> Result<()> {
    let workspace = Workspace::load()?;
    layers::check(&workspace)?;
    circles::check(&workspace)?;
    every_ignored_test_is_in_a_suite()?;
    cargo("fmt --all --check").run()?;
    cargo("fmt --manifest-path fuzz/Cargo.toml --check").run()?;
    cargo("clippy --locked --workspace --all-targets --all-features -- -D warnings").run()?;
    fuzz::build(&workspace)?;
    cargo("doc --locked --workspace --lib --examples --all-features --no-deps")
        .env("RUSTDOCFLAGS", "-D warnings")
        .run()?;
    // The scripts that run inside users' jobs.
    let scripts = files(&["crates/*/src/*.sh"])?;
    scripts.iter().try_for_each(|it| is_safe_with_traps(it))?;
    command("shellcheck").args(scripts).run()?;
    lint_python(&workspace)
}

/// The top of opweave-backend's `shell` says why. Inside backquotes, no trap is set.
fn is_safe_with_traps(script: &str) -> Result<()> {
    let text = fs::read_to_string(root().join(script))?;
    let code = text.lines().filter(|it| !it.trim_start().starts_with('#'));
    let code = Vec::from_iter(code).join("\n").replace("$((", "");
    ensure!(
        !code.contains("return\n") && !code.contains("return;"),
        "{script} must give each `return` a status"
    );
    let mut outside = code.split('`').step_by(2);
    ensure!(
        !outside.any(|part| part.contains("$(")),
        "{script} must substitute commands with backquotes"
    );
    Ok(())
}

fn lint_python(workspace: &Workspace) -> Result<()> {
    let python = python::environment(workspace, "lint", &["ruff==0.17.*", "mypy==2.5.*"])?;
    let tool = |words: &str| {
        let mut tool = command(&python);
        tool.arg("-m").args(words.split(' '));
        tool
    };
    tool("ruff check").run()?;
    tool("ruff format --check").run()?;
    tool("mypy")
        .args(files(&["*.py", "*.pyi", ":!*/tests/*"])?)
        .run()
}

/// An ignored test anywhere else would never run.
fn every_ignored_test_is_in_a_suite() -> Result<()> {
    let suites = servers::suites()?;
    for file in files(&["*.rs"])? {
        let text = fs::read_to_string(root().join(&file)).unwrap_or_default();
        let ignores = text
            .lines()
            .any(|line| line.trim_start().starts_with("#[ignore"));
        let (_, in_tests) = file.split_once("/tests/").unwrap_or_default();
        let mut parts = in_tests.trim_end_matches(".rs").split('/');
        let (target, module) = (parts.next().unwrap_or_default(), parts.next());
        let in_suite = suites
            .iter()
            .any(|suite| target.starts_with(suite) || module == Some(suite));
        ensure!(
            !ignores || in_suite,
            "{file} has an ignored test, but belongs to no suite"
        );
    }
    Ok(())
}
