#!/usr/bin/env bash
# python-up.sh STATE_DIR: a Python with maturin, pytest and transformers, which borrows the
# packages of the torch suite so that PyTorch is installed only once. And one with the oldest PyTorch
# that the package supports.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
. "$here/lib.sh"
use_state "${1:-}" python
torch=$(bash "$here/torch-up.sh" "$1" 9>&-)
eval "$torch"

packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
new_venv "$S/venv"
packages "$TEST_PYTHON" >"$(packages "$S/venv/bin/python")/torch.pth"
echo torch >"$S/borrowed"
venv_need "$S/venv" --excludes "$S/borrowed" 'maturin>=1.9,<2' pytest pytest-timeout 'transformers==5.27.*' 'peft==0.22.*'
venv_need "$S/oldest" 'torch==2.11.*' numpy pytest pytest-timeout
echo "export TEST_OLDEST_PYTHON=$S/oldest/bin/python"
echo "export TEST_PYTEST_PYTHON=$S/venv/bin/python"
