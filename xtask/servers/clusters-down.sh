#!/usr/bin/env bash
# clusters-down.sh STATE_DIR: stops what clusters-up.sh started.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
bash "$here/kubernetes-down.sh" "$1"
bash "$here/slurm-down.sh" "$1"
