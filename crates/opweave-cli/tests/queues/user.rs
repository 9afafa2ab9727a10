//! Runs `opweave` as a user with an empty home folder would.

use std::process::Command;

use tempfile::TempDir;

pub(crate) struct User(TempDir);

pub(crate) struct Ran {
    pub(crate) code: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl User {
    pub(crate) fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub(crate) fn write(&self, name: &str, text: impl AsRef<[u8]>) -> &Self {
        std::fs::write(self.0.path().join(name), text).unwrap();
        self
    }

    /// Runs a shell script with no variables but `env`. AWS's metadata service is always off.
    pub(crate) fn run(&self, env: &[(&str, &str)], script: &str) -> Ran {
        let output = Command::new("/bin/sh")
            .args(["-c", &format!("opweave() {{ \"$0\" \"$@\"; }}; {script}")])
            .arg(env!("CARGO_BIN_EXE_opweave"))
            .current_dir(&self.0)
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .env("HOME", self.0.path())
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .env("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
            .envs(env.iter().copied())
            .output()
            .unwrap();
        Ran {
            code: output.status.code().unwrap(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

impl Ran {
    #[track_caller]
    pub(crate) fn json(&self) -> serde_json::Value {
        assert_eq!(self.code, 0, "{}", self.stderr);
        serde_json::from_str(&self.stdout).unwrap()
    }

    /// The names in the output of `queues --json`.
    #[track_caller]
    pub(crate) fn names(&self) -> Vec<String> {
        let name = |queue: &serde_json::Value| queue["name"].as_str().unwrap().to_owned();
        self.json().as_array().unwrap().iter().map(name).collect()
    }

    #[track_caller]
    pub(crate) fn fails(&self, code: i32, message: &str) {
        assert!(
            self.code == code && self.stderr.contains(message),
            "{}: {}",
            self.code,
            self.stderr
        );
    }
}
