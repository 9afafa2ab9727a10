# shellcheck shell=sh disable=SC2154,SC2317 # it shares variables and functions with the start-up program
# Runs the workers of a pod that the cluster does not replace.
# ow_linger is how long it stays after a worker's failure, if at all.

ow_failed() {
  [ -n "$ow_linger" ] || return 0
  sleep "$ow_linger" 9>&- &
  ow_lingerer=$!
}

ow_contain "$@"
# A Job would count a deleted pod that exits with 0 as a success, and let the others run on.
if [ "$ow_kind" != exit ]; then
  printf 'opweave: stopped' >"$ow_report"
  exit $((ow_exit ? ow_exit : 143))
fi
[ -z "$ow_lingerer" ] || wait "$ow_lingerer"
exit "$ow_exit"
