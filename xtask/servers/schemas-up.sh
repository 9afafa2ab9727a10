#!/usr/bin/env bash
# schemas-up.sh STATE_DIR: a validator of JSON schemas that shares no code with opweave.
set -euo pipefail
. "$(dirname "$(realpath "$0")")/lib.sh"
use_state "${1:-}" schemas
venv_need "$S/venv" check-jsonschema
echo "export TEST_CHECK_JSONSCHEMA=$S/venv/bin/check-jsonschema"
