# shellcheck shell=sh disable=SC2154,SC2034 # it shares variables with the start-up program
# Runs on every node, after the start-up program and before alone.sh or gang.sh. The line before it
# sets ow_stopped and ow_timed_out to exit codes, and ow_run_timeout to seconds, or to nothing.
ow_try=${AWS_BATCH_JOB_ATTEMPT:-1} ow_command=$OPWEAVE_COMMAND ow_kill_after=$ow_grace ow_cause=''
export PET_NODE_RANK="${AWS_BATCH_JOB_NODE_INDEX:-0}" OPWEAVE_ATTEMPT=$((OPWEAVE_ATTEMPT + ow_try - 1))
[ "$ow_try" = 1 ] || export TORCHELASTIC_RESTART_COUNT=$((OPWEAVE_ATTEMPT - 1))
unset OPWEAVE_COMMAND OPWEAVE_RESULT_FILE
ow_worker() { eval "$ow_command"; }
ow_failed() { :; }

# ow_after SECONDS COMMAND...: runs it that much later, on the main node.
ow_after() {
  [ "$PET_NODE_RANK" != 0 ] || [ -z "$1" ] || { { sleep "$1" && shift && "$@"; } >/dev/null 2>&1 & }
}
trap 'ow_cause=${ow_cause:-$ow_timed_out}; kill $$' PROF

# Where some exit codes are the script's own, the log says how the worker ended.
ow_fail() {
  # The start-up program reports only on several workers. The time tells a cause from its fallout.
  [ "$ow_workers" != 1 ] || printf '\n%s\n' "$ow_noted"
  case $ow_exit in 21[34] | 22*) exit 1 ;; *) exit "$ow_exit" ;; esac
}
