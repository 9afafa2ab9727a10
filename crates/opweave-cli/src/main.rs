//! The `opweave` binary.

use std::process::ExitCode;

fn main() -> ExitCode {
    ExitCode::from(opweave_cli::main(std::env::args_os()))
}
