#!/usr/bin/env bash
# nccl-up.sh STATE_DIR: NVIDIA's NCCL wheel in three releases: the oldest that opweave accepts,
# the one that its bindings are for, and PyTorch's. None needs a GPU.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
. "$here/lib.sh"
torch=$(bash "$here/torch-up.sh" "${1:-}")
eval "$torch"
use_state "$1" nccl
venv_need "$S/oldest" 'nvidia-nccl-cu12==2.27.3'
venv_need "$S/bound" 'nvidia-nccl-cu13==2.28.9'
folders=()
for python in "$S/oldest/bin/python" "$S/bound/bin/python" "$TEST_PYTHON"; do
  folders+=("$("$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')")
done
printf 'export TEST_NCCL_WHEELS=%q\n' "$(IFS=:; echo "${folders[*]}")"
echo "export NCCL_SOCKET_IFNAME=lo"
