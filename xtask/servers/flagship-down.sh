#!/usr/bin/env bash
# flagship-down.sh STATE_DIR: stops what flagship-up.sh started.
exec bash "$(dirname "$(realpath "$0")")/slurm-down.sh" "$@"
