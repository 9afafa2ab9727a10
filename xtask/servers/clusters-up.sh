#!/usr/bin/env bash
# clusters-up.sh STATE_DIR: Slurm, Kubernetes and moto at once, for jobs that may go to any of them.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
bash "$here/slurm-up.sh" "$1"
bash "$here/kubernetes-up.sh" "$1"
