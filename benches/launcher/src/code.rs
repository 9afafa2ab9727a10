//! Shipping a large folder, beside tar.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use opweave_bench::{Report, Target, median};
use tempfile::TempDir;

const FILES: u64 = 10_000;
const FILE_BYTES: usize = 10_000;
const RUNS: usize = 5;

pub(crate) fn measure(report: &Report) -> Result<()> {
    let scratch = TempDir::new()?;
    write_files(&scratch.path().join("project"))?;
    let mut peak = 0f64;
    let mut seconds = |script: &str| {
        median(RUNS, || {
            let (seconds, mib) = time(script, scratch.path())?;
            peak = peak.max(mib);
            Ok(seconds)
        })
    };
    let (run, pack) = (
        r#""$0" run --on local --code project"#,
        r#"tar czf "$1/a" -C project ."#,
    );
    for (measure, ours, peer, theirs) in [
        (
            "pack",
            format!("{run} --dry-run -- true"),
            "tar czf",
            pack.to_owned(),
        ),
        (
            "pack, unpack and run",
            format!("{run} -- true"),
            "tar czf and xzf",
            format!(r#"{pack} && tar xzf "$1/a" -C "$1""#),
        ),
    ] {
        let (ours, theirs) = (seconds(&ours)?, seconds(&theirs)?);
        let measure = format!("{measure} 10,000 files of 100 MB");
        report.beside(&measure, "s", ours, (peer, theirs), Target::Within(1.5));
    }
    report.under("memory while shipping them", "MiB", peak, 32.0);
    Ok(())
}

/// The seconds that `script` takes, and the peak MiB of its largest process. `$1` is an empty folder.
fn time(script: &str, scratch: &Path) -> Result<(f64, f64)> {
    const PEAK: &str = "import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)";
    let state = TempDir::new_in(scratch)?;
    let mut command = Command::new(opweave_bench::python()?);
    command.args(["-S", "-c", PEAK, "sh", "-c", script]);
    command.arg(opweave_bench::opweave()?).arg(state.path());
    command.env("OPWEAVE_STATE_DIR", state.path());
    let printed = opweave_bench::stdout_of(command.current_dir(scratch))?;
    let (seconds, mib) = printed.trim().split_once(' ').context("no figures")?;
    Ok((seconds.parse()?, mib.parse()?))
}

fn write_files(root: &Path) -> Result<()> {
    let mut state = 1u64;
    let mut draw = move || {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        state >> 32
    };
    for index in 0..FILES {
        let mut bytes = Vec::new();
        while bytes.len() < FILE_BYTES {
            match index % 2 {
                0 => bytes.extend(&draw().to_le_bytes()[..4]),
                _ => bytes
                    .extend(format!("x{} = layer_{}(x)\n", draw() % 100, draw() % 1000).bytes()),
            }
        }
        let folder = root.join(format!("package{}", index / 100));
        fs::create_dir_all(&folder)?;
        fs::write(folder.join(format!("file{index}")), &bytes[..FILE_BYTES])?;
    }
    Ok(())
}
