//! The Python package beside its peers. Arguments choose rows: `echo`, `tokens`, `actors`, `mlp`,
//! `transformer`, `checks`, `copies`, `loading`, `choosing` and `predicting`.
//!
//! The package is built in release without the cluster backends, and run by the peers' interpreter.
//!
//! - `echo`: a caller sends `bytes` to a task in a second Python process, which returns them. The
//!   figure is the median of 3,000 round trips after 300 to warm up, as it is for Ray.
//! - `tokens`: the same round trip with a list of 4,096 ids, beside one in which both ends pickle
//!   the list and send `bytes`. They take turns, 1,000 times.
//! - `actors`: starting a driven run whose actors have 100 tasks each, and closing it.
//! - `mlp` and `transformer`: one 1F1B step with SGD, on 2 stages and 8 microbatches, with one
//!   thread in each process. opweave splits the unchanged model; `torch.distributed.pipelining`
//!   is given hand-made stages, and runs over gloo. The two take turns in the same two processes,
//!   in blocks of steps, and must end with the same weights. The figure is rank 0's median step.
//! - `checks`: the transformer's step beside the same schedule on hand-made stages, which opweave's
//!   executor runs with no replay and no check. They take turns step by step, 100 times, and the
//!   result is the median of the ratios. It bounds what the checks cost after the first steps.
//! - `copies`: a transformer's step with AdamW in two copies, at two widths. On two ranks the peer is
//!   DDP, and on four it is pipelining with DDP around each stage, or DeepSpeed's pipeline. They take
//!   turns as above.
//! - `loading`: four ranks read a Llama of 1.1 GB, and each takes its peak of resident memory.
//! - `choosing`: a step with SGD of a Llama with 12 layers, width 128 and 16,384 symbols, on 8
//!   microbatches of 4 × 64 tokens. opweave measures it and chooses the split. Beside that run the
//!   best of four splits by hand, and PyTorch's 1F1B with six layers on each rank. All take turns step
//!   by step, 30 times, and must end with the same weights.
//! - `predicting`: a Llama, a T5 and a ResNet are each measured and trained with AdamW, five times
//!   over. The time is that of the run with the median error. The real peak of memory is from
//!   torch's profiler, and the row shows the rank and run where the prediction is furthest off.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};
use opweave_bench::{Report, Target, offline_python, opweave, python, stdout_of};

const PEER: &str = "PyTorch pipelining";

fn main() -> Result<()> {
    let rows: Vec<String> = env::args().skip(1).collect();
    let wanted = |row: &str| rows.is_empty() || rows.iter().any(|one| one == row);
    let scratch = tempfile::tempdir()?;
    install(scratch.path())?;

    let report = Report::new("The Python package");
    if wanted("echo") {
        for (bytes, size, target) in [
            (8, "8 B", Target::TimesFaster(10.0)),
            (1 << 20, "1 MiB", Target::None),
        ] {
            let bytes = format!("{bytes}");
            let [ours] = on_two_ranks(scratch.path(), "echo.py", &bytes)?;
            let script = root().join("benches/executor/peers/ray_echo.py");
            let [ray] = figures(&stdout_of(offline_python()?.arg(script).arg(&bytes))?)?;
            let measure = format!("Round trip between two Python processes, {size}");
            report.beside(&measure, "µs", ours, ("Ray Compiled Graph", ray), target);
        }
    }
    if wanted("tokens") {
        let [ours, pickled] = on_two_ranks(scratch.path(), "tokens.py", "")?;
        let measure = "Round trip of a list of 4,096 token ids";
        report.beside(
            measure,
            "µs",
            ours,
            ("pickled", pickled),
            Target::Within(1.0),
        );
    }
    if wanted("actors") {
        let [few, many] = on_two_ranks(scratch.path(), "actors.py", "")?;
        let few = ("a tenth of them", few);
        report.beside(
            "Starting a run of 400 actors",
            "ms",
            many,
            few,
            Target::Within(20.0),
        );
    }
    for (model, what, times) in [
        ("mlp", "tiny MLP", 1.8),
        ("transformer", "small transformer", 1.0),
    ] {
        if wanted(model) {
            let [ours, theirs] = on_two_ranks(scratch.path(), "train.py", model)?;
            let measure = format!("1F1B step on 2 stages, {what}");
            report.beside(
                &measure,
                "ms",
                ours,
                (PEER, theirs),
                Target::TimesFaster(times),
            );
        }
    }
    if wanted("checks") {
        let [ours, bare] = on_two_ranks(scratch.path(), "checks.py", "")?;
        let measure = "1F1B step of the small transformer, with all checks";
        let peer = ("its bare schedule", bare);
        report.beside(measure, "ms", ours, peer, Target::Within(1.03));
    }
    if wanted("copies") {
        copies(&report, scratch.path())?;
    }
    if wanted("loading") {
        let model = scratch.path().join("model").display().to_string();
        let [] = on_ranks(1, scratch.path(), "loading.py", &["write", &model])?;
        let [peak, limit] = on_ranks(4, scratch.path(), "loading.py", &["read", &model])?;
        let limit = ("its share, a quarter and a block", limit);
        let measure = "The worst of 4 ranks' peaks in reading 1.1 GB";
        report.beside(measure, "MiB", peak, limit, Target::Within(1.0));
    }
    if wanted("choosing") {
        choosing(&report, scratch.path())?;
    }
    if wanted("predicting") {
        predicting(&report, scratch.path())?;
    }
    Ok(())
}

fn choosing(report: &Report, folder: &Path) -> Result<()> {
    let [chosen, auto, by_hand, theirs] = on_two_ranks(folder, "choosing.py", "")?;
    let (peer, by_hand) = ((PEER, theirs), ("the best split by hand", by_hand));
    for (what, ours) in [("split", chosen), ("split and order", auto)] {
        let measure = format!("Step of a small Llama, with the {what} chosen");
        report.beside(&measure, "ms", ours, peer, Target::TimesFaster(1.2));
        report.beside(&measure, "ms", ours, by_hand, Target::Within(1.05));
    }
    Ok(())
}

fn predicting(report: &Report, folder: &Path) -> Result<()> {
    for model in ["llama", "t5", "resnet"] {
        let figures: [f64; 4] = on_ranks(2, folder, "predicting.py", &[model, "1f1b"])?;
        let rows = [("step", "ms", 1.15), ("peak memory", "MiB", 1.1)];
        for (pair, (what, unit, bound)) in figures.chunks(2).zip(rows) {
            // The larger comes first, so that the bound holds for an error either way.
            let mut both = [("predicted", pair[0]), ("real", pair[1])];
            both.sort_by(|one, other| other.1.total_cmp(&one.1));
            let measure = format!("The {} {what} of {model}", both[0].0);
            report.beside(&measure, unit, both[0].1, both[1], Target::Within(bound));
        }
    }
    Ok(())
}

fn copies(report: &Report, folder: &Path) -> Result<()> {
    for (ranks, name, peer) in [
        (2, "ddp", "PyTorch DDP"),
        (4, "pipelining", "PyTorch pipelining with DDP"),
        (4, "deepspeed", "DeepSpeed's pipeline"),
    ] {
        for width in ["128", "512"] {
            let [ours, theirs, share] = on_ranks(ranks, folder, "copies.py", &[width, name])?;
            let measure = format!(
                "Step of 2 copies on {ranks} ranks, width {width}, with {share:.2} of the optimizer's state"
            );
            report.beside(
                &measure,
                "ms",
                ours,
                (peer, theirs),
                Target::TimesFaster(1.0),
            );
        }
    }
    Ok(())
}

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// Puts into `folder` what the wheel holds, without touching the peers' environment.
fn install(folder: &Path) -> Result<()> {
    let build = "build --quiet --locked --release --package opweave-python --no-default-features";
    stdout_of(
        Command::new(env!("CARGO"))
            .args(build.split(' '))
            .arg("--features=extension")
            .env("PYO3_PYTHON", python()?)
            .env("PYO3_BUILD_EXTENSION_MODULE", "1")
            .current_dir(root()),
    )?;
    let source = root().join("crates/opweave-python/python/opweave");
    stdout_of(Command::new("cp").arg("-R").arg(source).arg(folder))?;
    let library = opweave()?.with_file_name("libopweave_python.so");
    fs::copy(library, folder.join("opweave/_native.abi3.so"))?;
    Ok(())
}

fn on_two_ranks<const N: usize>(folder: &Path, script: &str, argument: &str) -> Result<[f64; N]> {
    on_ranks(2, folder, script, &[argument])
}

fn on_ranks<const N: usize>(
    ranks: usize,
    folder: &Path,
    script: &str,
    arguments: &[&str],
) -> Result<[f64; N]> {
    let output = stdout_of(
        Command::new(opweave()?)
            .args(["run", "-n", &ranks.to_string()])
            .args(["--on", "local", "--timeout", "10m", "--"])
            .arg(python()?)
            .arg(root().join("benches/python/peers").join(script))
            .args(arguments)
            .env("PYTHONPATH", folder)
            .env("OPWEAVE_STATE_DIR", folder.join("state"))
            .env("GLOO_SOCKET_IFNAME", "lo")
            .env("OMP_NUM_THREADS", "1"),
    )?;
    figures(output.trim_start_matches("[0] "))
}

/// The numbers on the last line of `output`.
fn figures<const N: usize>(output: &str) -> Result<[f64; N]> {
    let line = output.lines().last().unwrap_or_default();
    let numbers: Vec<f64> = line
        .split_whitespace()
        .filter_map(|word| word.parse().ok())
        .collect();
    ensure!(numbers.len() == N, "expected {N} figures in {line:?}");
    Ok(std::array::from_fn(|index| numbers[index]))
}
