//! Starting and stopping 8 local workers, beside TorchX's `local_cwd` scheduler and torchrun.
//!
//! - **start**: the time of the whole command, for 8 copies of `true`. The median of 21 runs, and
//!   of 3 for a peer.
//! - **memory**: the proportional set size of the launcher's own processes together, while 8 workers
//!   sleep. For opweave those are the client, the keeper and the guard.
//! - **stop**: from SIGKILL to one of those workers until the other 7 have ended, seen through
//!   pidfds. The median of 11 runs, and of 3 for torchrun. TorchX does not stop them.
//! - **output**: a worker writes 1 GB to a reader that counts it, as short lines, as random bytes and
//!   as one line. It has a silent sibling, so the output goes through the code that adds `[rank] `.
//!   Memory is measured as above, at its highest of a sample every 16 MiB.
//! - **code**: the whole command for one `true` with `--code`, on 10,000 files of 100 MB in all, beside
//!   `tar czf` of them and `tar xzf` into a new folder, since a local job's copy is unpacked too. Also
//!   packing alone, as a dry run does it, beside `tar czf`. Half of the files are text and half are
//!   random bytes. The median of 5 runs, and the highest peak of resident memory in them.
//! - **sweep**: the whole command for 1,000 jobs of `true`, 8 at a time, divided by 1,000. Beside it
//!   are as many tasks on a HyperQueue worker that is already up, and 48 on submitit's local
//!   executor. The median of 3 runs. The keeper's peak resident memory is from runs of its own.
//!
//! An argument keeps the groups of rows whose names contain it.

mod code;
mod gang;
mod sweep;

use std::io::Read;
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use opweave_bench::{Report, Target, median, stdout_of};
use tempfile::TempDir;

use crate::gang::{Sleepers, Tool, memory_mib};

const WORKERS: usize = 8;
const MAX_MIB: f64 = 20.0;
const OUTPUT_BYTES: u64 = 1_000_000_000;

type Group = fn(&Report) -> Result<()>;

fn main() -> Result<()> {
    let filter = std::env::args().nth(1).unwrap_or_default();
    let report = Report::new("Launching");
    let groups: [(&str, Group); 6] = [
        ("start", start),
        ("memory", memory),
        ("stop", stop),
        ("output", output),
        ("code", code::measure),
        ("sweep", sweep::measure),
    ];
    let mut chosen = groups
        .into_iter()
        .filter(|(name, _)| name.contains(&filter));
    chosen.try_for_each(|(_, measure)| measure(&report))
}

fn start(report: &Report) -> Result<()> {
    let scratch = TempDir::new()?;
    let millis = |tool: Tool, runs| {
        median(runs, || {
            let mut command = tool.command(WORKERS, &["true"], scratch.path())?;
            let began = Instant::now();
            stdout_of(&mut command)?;
            Ok(began.elapsed().as_secs_f64() * 1e3)
        })
    };
    let ours = millis(Tool::Opweave, 21)?;
    for peer in [Tool::TorchX, Tool::Torchrun] {
        report.beside(
            "run 8 workers",
            "ms",
            ours,
            (peer.name(), millis(peer, 3)?),
            Target::TimesFaster(25.0),
        );
    }
    Ok(())
}

fn memory(report: &Report) -> Result<()> {
    const MEASURE: &str = "memory with 8 workers";
    let ours = Sleepers::start(Tool::Opweave, WORKERS)?.memory_mib()?;
    report.under(MEASURE, "MiB", ours, MAX_MIB);
    for peer in [Tool::TorchX, Tool::Torchrun] {
        let theirs = Sleepers::start(peer, WORKERS)?.memory_mib()?;
        report.beside(MEASURE, "MiB", ours, (peer.name(), theirs), Target::None);
    }
    Ok(())
}

fn stop(report: &Report) -> Result<()> {
    const MEASURE: &str = "stop the rest after one dies";
    let millis = |tool, runs| median(runs, || Sleepers::start(tool, WORKERS)?.millis_to_stop());
    let ours = millis(Tool::Opweave, 11)?;
    report.under(MEASURE, "ms", ours, 100.0);
    report.beside(
        MEASURE,
        "ms",
        ours,
        (Tool::Torchrun.name(), millis(Tool::Torchrun, 3)?),
        Target::None,
    );
    Ok(())
}

fn output(report: &Report) -> Result<()> {
    let kinds = [
        (
            "lines",
            "yes 'step 1000 loss 0.123456 and some more words to make a usual line'",
        ),
        ("random bytes", "cat /dev/urandom"),
        ("one line", "cat /dev/zero"),
    ];
    for (kind, source) in kinds {
        let mib = copy_output(source).with_context(|| format!("with {kind}"))?;
        report.under(
            &format!("memory while 1 GB of {kind} passes"),
            "MiB",
            mib,
            MAX_MIB,
        );
    }
    Ok(())
}

/// Fails unless every byte arrives. Returns the most memory that was seen.
fn copy_output(source: &str) -> Result<f64> {
    const PREFIX: u64 = "[0] ".len() as u64;
    let scratch = TempDir::new()?;
    let script =
        format!("[ $RANK = 1 ] || {{ {source} | head -c {OUTPUT_BYTES}; echo; exec sleep 600; }}");
    let mut command = Tool::Opweave.command(2, &["sh", "-c", &script], scratch.path())?;
    let mut client = command
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let mut stdout = client.stdout.take().context("no pipe")?;

    let (mut buffer, mut peak) = (vec![0; 1 << 16], 0f64);
    let (mut bytes, mut lines, mut ends_line) = (0, 0, false);
    while !(ends_line && bytes - lines * PREFIX > OUTPUT_BYTES) {
        let length = stdout.read(&mut buffer)?;
        ensure!(length > 0, "the output ended after {bytes} bytes");
        if (bytes + length as u64) >> 24 != bytes >> 24 {
            peak = peak.max(memory_mib(client.id())?);
        }
        bytes += length as u64;
        lines += buffer[..length]
            .iter()
            .filter(|&&byte| byte == b'\n')
            .count() as u64;
        ends_line = buffer[length - 1] == b'\n';
    }
    gang::interrupt(&client)?;
    bytes += std::io::copy(&mut stdout, &mut std::io::sink())?;
    client.wait()?;
    ensure!(
        bytes - lines * PREFIX == OUTPUT_BYTES + 1,
        "{bytes} bytes in {lines} lines arrived"
    );
    Ok(peak)
}
