# shellcheck shell=sh disable=SC2006,SC2154,SC2034 # it shares variables with the start-up program
# The start-up program in a container, where the workers share one log and one result file.
# The script that uses this defines `ow_worker` and `ow_failed`, calls `ow_contain ARG...`, and exits
# with `ow_exit`. `watch.sh` may follow this file.

# ow_tag RANK: copies lines as `[RANK] LINE`. A part of a line, which has no line break after it, is
# `[RANK]+PART`. A pipe keeps only a write of up to 4,096 bytes whole.
ow_tag() {
  trap '' HUP TERM USR1 USR2
  # Closed for the call only, dash would keep a copy.
  exec 9>&-
  export LC_ALL=C
  while ow_how=' ' && { IFS= read -r ow_line || { ow_how=+ && [ -n "$ow_line" ]; }; }; do
    if [ ${#ow_line} -gt 4000 ]; then
      printf '%s\n' "$ow_line" | fold -bw 4000 | while IFS= read -r ow_line; do printf %s "[$1]+$ow_line$ow_newline"; done
      ow_line=''
    fi
    printf %s "[$1]$ow_how$ow_line$ow_newline"
  done
}

ow_start() {
  ow_file=$ow_tmp/$RANK
  [ -z "$ow_report" ] || export OPWEAVE_RESULT_FILE="$ow_file.result"
  [ "$ow_workers$ow_copy" != 1 ] || { ow_detach "$@"; return 0; }
  mkfifo "$ow_file.out" "$ow_file.err"
  ${ow_copy:-ow_tag} "$RANK" <"$ow_file.out" &
  ow_taggers="$ow_taggers $!"
  ${ow_copy:-ow_tag} "$RANK" <"$ow_file.err" >&2 &
  ow_taggers="$ow_taggers $!"
  ow_detach "$@"
}

# After `&`, dash and busybox ignore SIGINT for good, and so would the worker. So the minder starts
# in the foreground, and ends the subshell that this script waits for.
ow_detach() {
  (
    (
      exec 2>&8 </dev/null
      [ "$ow_workers$ow_copy" = 1 ] || exec >"$ow_file.out" 2>"$ow_file.err"
      read -r _ _ _ ow_parent _ </proc/self/stat
      kill -9 "$ow_parent"
      ow_mind "$@"
    )
    :
  )
  :
} 8>&2 2>/dev/null

# Writes the report, once. From `ow_failed`, it is there while the other workers are still stopping.
ow_note() {
  [ -z "$ow_noted" ] || return 0
  ow_noted="opweave: rank $ow_rank ended with $ow_status at $ow_time"
  [ -z "$ow_report" ] ||
    printf '%s\n%s' "$ow_noted" "`head -c 3000 "$ow_tmp/$ow_rank.result"`" >"$ow_report"
} 2>/dev/null

ow_contain() {
  ow_report=$OPWEAVE_RESULT_FILE ow_noted='' ow_taggers='' ow_newline='
'
  # With a dot, since scripts clear /dev/shm with a star.
  ow_tmp=`{ command -v mkfifo >&2 && { mktemp -d /dev/shm/.opweave-XXXXXX || mktemp -d; }; } 2>/dev/null` || {
    [ "$ow_workers$ow_copy" != 1 ] || { ow_place 0 && ow_worker "$@"; }
    echo 'opweave: this job needs mktemp and mkfifo in the image, and a /dev/shm to write in' >&2
    exit 127
  }
  # A worker may become another user before it writes its result.
  chmod 1777 "$ow_tmp" 2>/dev/null
  ${ow_copy:+ow_watch}
  ow_run "$@"
  # A process that could not be found may hold a worker's output open for ever.
  if [ -n "$ow_taggers" ]; then
    # shellcheck disable=SC2086 # a list of process ids
    (sleep 5 && kill -9 $ow_taggers) >/dev/null 2>&1 &
    ow_timer=$!
    for ow_pid in $ow_taggers; do ow_wait "$ow_pid"; done
    kill -9 $ow_timer 2>/dev/null
    ow_wait $ow_timer
  fi
  ow_exit=0
  if [ -n "$ow_rank" ]; then
    ow_exit=$((ow_status ? ow_status : 1))
    ow_note
    [ -n "$ow_report" ] || [ "$ow_workers" = 1 ] || echo "$ow_noted"
  else
    # A result of 0 does not beat a kill for memory, which only the backend can tell.
    while read -r ow_rank ow_status _ ow_time; do
      [ "$ow_status" != 137 ] || ow_note
    done <"$ow_tmp/ends"
  fi
  rm -rf "$ow_tmp"
}
