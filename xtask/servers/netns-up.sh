#!/usr/bin/env bash
# netns-up.sh STATE_DIR: what the tests need to make network namespaces. They remove their own.
set -euo pipefail
. "$(dirname "$(realpath "$0")")/lib.sh"
need_root
use_state "${1:-}" netns
apt_need iproute2 mount util-linux
