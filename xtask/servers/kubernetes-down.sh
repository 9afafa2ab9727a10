#!/usr/bin/env bash
# kubernetes-down.sh STATE_DIR: stops what kubernetes-up.sh started. Keeps tools and logs.
set -euo pipefail
. "$(dirname "$(realpath "$0")")/lib.sh"
if [ -n "${K8S_LOCK_HELD:-}" ]; then S=$K8S_LOCK_HELD; else use_state "${1:-}" kubernetes; fi
[ -n "${K8S_LOCK_HELD:-}" ] || bash "$(dirname "$0")/moto-down.sh" "$1" 9>&-
stop relay
stop s3-relay
stop init  # process 1 of the cluster's pid namespace: takes the rest with it
stop unshare
if [ -f "$S/run/cgroups" ]; then
  while read -r dir; do
    if [[ ${dir##*/} = k8s-test-* && -d $dir ]]; then find "$dir" -depth -type d -exec rmdir {} +; fi
  done <"$S/run/cgroups"
fi
rm -rf --one-file-system "$S/run"
