#!/usr/bin/env bash
# docker-down.sh STATE_DIR: removes the test image, and whatever failed tests made from it.
set -euo pipefail
. "$(dirname "$(realpath "$0")")/lib.sh"
if [ -n "${DOCKER_LOCK_HELD:-}" ]; then S=$DOCKER_LOCK_HELD; else use_state "${1:-}" docker; fi
if [ -s "$S/image" ] && docker image inspect "$(<"$S/image")" >/dev/null 2>&1; then
  image=$(<"$S/image")
  attempts=$(docker ps --all --filter "ancestor=$image" --format '{{.Label "opweave.attempt"}}' | sort -u)
  docker ps --all --quiet --filter "ancestor=$image" | xargs -r docker rm --force --volumes >/dev/null
  for attempt in $attempts; do
    docker network ls --quiet --filter "label=opweave.attempt=$attempt" | xargs -r docker network rm >/dev/null
  done
  docker image rm "$image" >/dev/null
fi
rm -rf --one-file-system "$S/root" "$S/image"
