# shellcheck shell=sh disable=SC2154,SC2317 # it shares variables with the start-up program
# For a job with `requeue`, the main node's exit code tells Batch whether to start the job again: see
# `restarts.rs`. The line before it sets ow_tries to Batch's attempts, and ow_retries and ow_requeue.
ow_again() {
  case $PET_NODE_RANK:$1:$ow_kind$ow_is_blamed in
    [!0]* | 0:0:* | 0:12[67]:*) ;;
    0:"$ow_timed_out":*) [ "$ow_try" -gt "$ow_requeue" ] || exit 221 ;;
    *:term | 0:"$ow_stopped":exit) [ "$ow_try" = "$ow_tries" ] || exit 222 ;;
    *) [ "$ow_try" -gt "$ow_retries" ] || exit 220 ;;
  esac
}
trap 'ow_again $?' EXIT
