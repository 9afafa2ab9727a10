//! Somebody who types what the manual says, on a machine that can reach no server.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::{Command, Stdio};

use tempfile::TempDir;

/// Stands in for the reader's `python train.py`. It fails as the manual shows, if a file `nan` exists.
const PYTHON: &str = r#"#!/bin/sh
if [ "$RANK" = 0 ]; then echo "step 1 loss 4.61"; : >stepped; fi
if [ "$RANK" = 2 ] && [ -e nan ]; then
  until [ -e stepped ]; do sleep 0.01; done
  echo "RuntimeError: the loss is NaN" >&2
  exit 1
fi
"#;

/// Dummy keys, and addresses where nothing listens.
const NO_SERVERS: [(&str, &str); 7] = [
    ("AWS_ACCESS_KEY_ID", "test"),
    ("AWS_SECRET_ACCESS_KEY", "test"),
    ("AWS_REGION", "us-east-1"),
    ("AWS_ENDPOINT_URL", "http://127.0.0.1:1"),
    ("AWS_EC2_METADATA_DISABLED", "true"),
    ("DOCKER_HOST", "tcp://127.0.0.1:1"),
    ("KUBECONFIG", "kubeconfig"),
];

const KUBECONFIG: &str = "
current-context: east
contexts: [{name: east, context: {cluster: none}}]
clusters: [{name: none, cluster: {server: 'http://127.0.0.1:1'}}]
";

pub(crate) struct Reader(TempDir);

impl Reader {
    pub(crate) fn new() -> Self {
        let reader = Self(TempDir::new().unwrap());
        let bin = reader.0.path().join("bin");
        fs::create_dir(&bin).unwrap();
        symlink(env!("CARGO_BIN_EXE_opweave"), bin.join("opweave")).unwrap();
        // Only these are on the path, so a Slurm that is installed here is not found.
        for tool in ["sh", "sleep", "mkdir"] {
            symlink(format!("/bin/{tool}"), bin.join(tool)).unwrap();
        }
        reader.write("kubeconfig", KUBECONFIG);
        reader.write("bin/python", PYTHON);
        fs::set_permissions(bin.join("python"), fs::Permissions::from_mode(0o755)).unwrap();
        reader
    }

    pub(crate) fn write(&self, name: &str, text: &str) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    /// The exit code of a line of bash, and both of its streams as one.
    pub(crate) fn types(&self, line: &str) -> (i32, String) {
        let home = self.0.path();
        let output = Command::new("/bin/bash")
            .args([
                "--norc",
                "-o",
                "pipefail",
                "-c",
                &format!("exec 2>&1\n{line}"),
            ])
            .env_clear()
            .envs(NO_SERVERS)
            .envs([("HOME", home), ("PATH", &home.join("bin"))])
            .envs([("USER", "reader"), ("HF_TOKEN", "dummy")])
            .env("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7")
            .current_dir(home)
            .stdin(Stdio::null())
            .output()
            .unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        (output.status.code().unwrap(), text)
    }

    #[track_caller]
    pub(crate) fn succeeds(&self, line: &str) -> String {
        let (code, text) = self.types(line);
        assert_eq!(code, 0, "{line}\n{text}");
        text
    }

    /// For a command that needs a server: all but reaching the server goes well.
    #[track_caller]
    pub(crate) fn is_understood(&self, line: &str) {
        let line = line.replacen("opweave run ", "opweave run --dry-run ", 1);
        let (code, text) = self.types(&line);
        assert!(code <= 1, "{line}\n{text}");
    }
}
