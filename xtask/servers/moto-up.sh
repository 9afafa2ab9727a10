#!/usr/bin/env bash
# moto-up.sh STATE_DIR: moto's server on loopback, as a stand-in for AWS, with nine example queues
# in each of two regions. No job runs: each has SUCCEEDED as soon as it is submitted.
# A running server is reused as it is.
set -euo pipefail
HERE=$(dirname "$(realpath "$0")")
. "$HERE/lib.sh"
use_state "${1:-}" moto
R=$S/run
api() { curl -fsS --noproxy '*' -m 20 -H 'Content-Type: application/json' "$(cat "$R/url")/moto-api/$1" "${@:2}"; }

command -v curl >/dev/null || apt_need curl
venv_need "$S/venv" 'moto[batch,ec2,iam,logs,s3]==5.2.7' flask flask-cors
installed

if alive moto && api config >/dev/null 2>&1; then cat "$R/env"; exit; fi
stop moto
rm -rf "$R"; mkdir -p "$R" "$S/log"; touch "$R/empty"
trap '[ $? = 0 ] || stop moto' EXIT
echo "http://127.0.0.1:$(free_ports 1)" >"$R/url"
url=$(cat "$R/url")
vars=(AWS_ENDPOINT_URL="$url" AWS_ACCESS_KEY_ID=testing AWS_SECRET_ACCESS_KEY=testing
  AWS_REGION=us-east-1 AWS_DEFAULT_REGION=us-east-1 AWS_EC2_METADATA_DISABLED=true
  AWS_CONFIG_FILE="$R/empty" AWS_SHARED_CREDENTIALS_FILE="$R/empty")
# DOCKER_HOST leads nowhere, so that moto can never ask an engine to pull an image.
spawn moto env -i PATH="$PATH" HOME="$R" TZ=UTC "${vars[@]}" DOCKER_HOST="unix://$R/no-docker.sock" \
  "$S/venv/bin/moto_server" -H 127.0.0.1 -p "${url##*:}"
await 120 moto api config
api config -d '{"batch": {"use_docker": false}}' >/dev/null
env -i "${vars[@]}" "$S/venv/bin/python" "$HERE/moto_seed.py" us-east-1 eu-west-1 9>&-
{ echo "unset AWS_PROFILE AWS_SESSION_TOKEN"; printf 'export %s\n' "${vars[@]}" TEST_MOTO_PYTHON="$S/venv/bin/python"; } | tee "$R/env"
