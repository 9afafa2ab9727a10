#!/usr/bin/env bash
# flagship-up.sh STATE_DIR: Slurm, and a Python with transformers and the package as it is now.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
. "$here/lib.sh"
bash "$here/python-up.sh" "$1"
bash "$here/slurm-up.sh" "$1"
installed

use_state "$1" flagship
cd "$here/../.."
# In the folder where the python suite builds its wheel, so that little is built twice.
CARGO_TARGET_DIR=target/tmp/wheel cargo build --quiet --locked --package opweave-python \
  --no-default-features --features extension,nccl >&2 9>&-
rm -rf "$S/site"
cp -r crates/opweave-python/python "$S/site"
cp target/tmp/wheel/debug/libopweave_python.so "$S/site/opweave/_native.abi3.so"
echo "export TEST_SITE=$S/site"
