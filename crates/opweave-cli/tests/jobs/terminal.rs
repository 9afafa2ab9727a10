//! What reaches a terminal, which `script` supplies.

#![allow(clippy::unwrap_used, reason = "a test's helpers")]

use std::process::{Command, Stdio};

use crate::shell::{Shell, finish};

const ERASE_LINE: &str = "\x1b[2K";

/// All that `opweave WORDS` writes to a terminal.
fn on_terminal(shell: &Shell, words: &str) -> String {
    let model = shell.command("", None);
    let mut script = Command::new("script");
    let line = format!("stty cols 120 rows 24; \"$OPWEAVE\" {words}");
    script.args(["--quiet", "--command", &line, "/dev/null"]);
    let variables = model.get_envs().map(|(name, value)| (name, value.unwrap()));
    script.env_clear().envs(variables).env("TERM", "xterm");
    finish(
        script
            .current_dir(shell.path("project"))
            .stdin(Stdio::null()),
    )
    .stdout
}

#[test]
fn the_reason_to_wait_is_redrawn_in_place_and_then_wiped() {
    let shell = Shell::new();
    let holder = shell.detach("--gpus 4", "sleep 600");
    let seen = on_terminal(&shell, "run --gpus 1 --pending-timeout 2s -- true");
    shell.opweave(&format!("cancel {holder}"));
    let (drawn, left) = seen.rsplit_once(ERASE_LINE).unwrap();
    let last_row = drawn.rsplit('\n').next().unwrap();
    assert!(
        last_row.matches("queued: waiting for 1").count() > 1,
        "{seen:?}"
    );
    assert!(left.starts_with("error: local://true-"), "{seen:?}");
}

#[test]
fn a_name_gives_the_terminal_no_orders() {
    let shell = Shell::new();
    let program = "./a\x1b[2Jb\nc";
    std::os::unix::fs::symlink("/bin/true", shell.path("project").join(program)).unwrap();
    assert_eq!(shell.opweave(&format!("run -- {program}")).code, 0);
    let id = shell.jobs()[0]["id"].as_str().unwrap().to_owned();
    for words in ["list".to_owned(), format!("status {id}")] {
        let shown = shell.opweave(&words).stdout;
        assert!(
            shown.contains("ab c") && !shown.contains('\x1b'),
            "{shown:?}"
        );
    }
}
