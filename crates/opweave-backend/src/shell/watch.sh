# shellcheck shell=sh disable=SC2154,SC2034 # it shares variables with the start-up program
# For a job with a `stall_timeout`: puts marks in a container's log for the progress that a log does
# not show, which is a line that has yet to end, and a step of an opweave worker. See `activity.rs`.
# The line before it sets ow_period to the least seconds between two marks.

ow_copy=ow_hear

ow_hear() {
  trap '' HUP TERM USR1 USR2
  exec 9>&-
  [ "$ow_workers" != 1 ] || exec tee -a "$OPWEAVE_PROGRESS_FILE"
  tee -a "$OPWEAVE_PROGRESS_FILE" | ow_tag "$1"
}

ow_watch() {
  export OPWEAVE_PROGRESS_FILE="$ow_tmp/progress"
  (umask 0 && : >"$OPWEAVE_PROGRESS_FILE")
  (
    trap '' HUP TERM USR1 USR2
    ow_file=$OPWEAVE_PROGRESS_FILE ow_due=0 ow_heard=''
    while sleep 1 >&- && [ -e "$ow_file" ]; do
      [ ! -s "$ow_file" ] || { ow_heard=1 && : >"$ow_file"; }
      if [ $((ow_due -= 1)) -le 0 ] && [ "$ow_heard" ]; then
        printf '\036opweave: progress\n'
        ow_due=$ow_period ow_heard=''
      fi
      ! read -r ow_line <"$ow_file.stall" || printf '\036opweave: stall %s\n' "$ow_line"
      [ ! -e "$ow_file.stall" ] || rm -f "$ow_file.stall"
    done 2>/dev/null
  ) &
}
