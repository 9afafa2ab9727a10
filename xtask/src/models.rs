//! `cargo xtask models`: builds the Python package, and hands it to the driver in `tests/zoo`.

use anyhow::Result;

use crate::python;
use crate::servers::Servers;
use crate::shell::{Run, root};
use crate::workspace::Workspace;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Only these, such as `llama`
    #[arg(value_name = "MODEL_TYPE")]
    types: Vec<String>,
    /// Only models of this kind: causal, seq2seq, masked or image
    #[arg(long)]
    kind: Option<String>,
    /// Try PyTorch's own `pipeline()` tracer on the causal models instead
    #[arg(long, conflicts_with = "kind")]
    peer: bool,
    /// Split by measurement, within the least memory that fits
    #[arg(long, conflicts_with = "peer")]
    measure: bool,
    /// The hash seed of rank 0. Rank 1 has the next
    #[arg(long, default_value_t = 1)]
    seed: u16,
    /// Show the ranks' output, with tracebacks
    #[arg(long)]
    verbose: bool,
    #[command(flatten)]
    servers: Servers,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let package = tempfile::tempdir()?;
    python::unpack_package(&Workspace::load()?, "dev", package.path())?;
    args.servers
        .up("python")?
        .args(["sh", "-c", r#"exec "$TEST_PYTEST_PYTHON" "$0" "$@""#])
        .arg(root().join("crates/opweave-python/tests/zoo/driver.py"))
        .arg(format!("--seed={}", args.seed))
        .args(args.kind.iter().map(|kind| format!("--kind={kind}")))
        .args(args.peer.then_some("--peer"))
        .args(args.measure.then_some("--measure"))
        .args(args.verbose.then_some("--verbose"))
        .args(&args.types)
        .env("PYTHONPATH", package.path())
        .run()
}
