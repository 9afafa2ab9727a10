# shellcheck shell=sh disable=SC2006,SC2154,SC2046 # a backend's script sets some of the variables
# The start-up program of one replica: it starts the workers, passes signals on, stops the rest when
# one fails, and learns which that was. It needs a POSIX shell, grep and a few of the core utilities.
#
# A backend's script sets:
#   PET_NODE_RANK   to the replica's index, and the variables that `shell::role_vars` gives
#   ow_tmp          to a new folder from `mktemp -d`, which it deletes at the end
#   ow_kill_after   to the seconds from SIGTERM to SIGKILL, if nothing else sends that
#   ow_on_winch     to a function that SIGWINCH is to call too, if it has one
# and defines:
#   ow_start ARG...   to run `ow_mind ARG...` beside the script, with the output where it belongs
#   ow_worker ARG...  to exec the command
#   ow_failed         for what it does as soon as a worker has failed, with the variables below set
# It then calls `ow_run ARG...`, after which nothing of the workers is left, and:
#   ow_kind         is `exit` if they ended by themselves, `term` after SIGTERM, `stop` after SIGURG
#   ow_rank         is the first worker that failed, or empty if none did
#   ow_status, ow_code, ow_time   are its exit status, the code that counts, and when it ended
#
# Some services signal all of a replica's processes, and others only this shell. So a backend that
# must reach each worker exactly once asks with SIGURG, which does nothing to a worker.

# ow_wait PID: sets ow_waited to that child's exit status.
ow_wait() {
  ow_waited=127
  # A signal cuts `wait` short.
  while kill -0 "$1"; do
    wait "$1"
    ow_waited=$?
  done
  # This gives 127 in a shell that tells a status only once.
  wait "$1"
  set -- $?
  # shellcheck disable=SC2034 # for the backend's script
  [ "$1" = 127 ] || ow_waited=$1
} 2>/dev/null

ow_pids() { cat "$ow_tmp"/pid*; }

# Runs one worker, and notes its end. A shell cannot wait for whichever child ends first.
ow_mind() {
  trap : HUP INT QUIT TERM USR1 USR2
  exec 8>&2 2>/dev/null
  (
    read -r ow_pid _ </proc/self/stat
    echo "$ow_pid" >"$ow_tmp/pid$RANK"
    [ ! -e "$ow_tmp/stop" ] || exit 143
    exec 2>&8 8>&- 9>&-
    export "${ow_mark?}"
    ow_worker "$@"
  )
  ow_status=$? ow_code=$?
  : >"$ow_tmp/pid$RANK"
  ow_time=`date +%s.%N`
  # busybox gives only whole seconds.
  case $ow_time in *[N.])
    read -r ow_time _ </proc/uptime
    ow_time=$((`grep btime /proc/stat | tr -dc 0-9` + ${ow_time%.*})).${ow_time#*.}
    ;;
  esac
  set -f
  [ ! -f "$OPWEAVE_RESULT_FILE" ] || for ow_word in `tr -d '\r\357\273\277' <"$OPWEAVE_RESULT_FILE"`; do
    [ "$ow_word" -eq 0 ]
    case $? in 0) ow_code=0 ;; 1) ow_code=$ow_word ;; esac
    break
  done
  echo "$RANK $ow_status $ow_code $ow_time" >>"$ow_tmp/ends"
  kill -s WINCH $$
}

# Reads the workers' ends, and stops the rest after the first failure.
ow_look() {
  ow_ended=0
  while [ -z "$ow_rank" ] && read -r ow_who ow_status ow_code ow_time; do
    case $ow_code in
      '') ;;
      0) ow_ended=$((ow_ended + 1)) ;;
      *)
        ow_rank=$ow_who
        ow_stop exit "$ow_grace"
        ow_failed
        ;;
    esac
  done <"$ow_tmp/ends"
}

# A backend's script may define this anew, for what it does as soon as the workers are to stop.
ow_stopping() { :; }

# ow_stop KIND [SECONDS]
ow_stop() {
  [ -z "$ow_ender" ] || return 0
  ow_kind=$1
  : >"$ow_tmp/stop"
  ow_end "$2" 9>&- &
  ow_ender=$!
  ow_stopping
}

# ow_place LOCAL_RANK
ow_place() {
  ROLE_RANK=$(((PET_NODE_RANK - ow_first_replica) * ow_workers + $1))
  export LOCAL_RANK="$1" ROLE_RANK RANK=$((ow_first_rank + ROLE_RANK))
  for ow_name in $ow_index_vars; do export "$ow_name=$PET_NODE_RANK"; done
  [ -z "$ow_threads" ] || export OMP_NUM_THREADS="${OMP_NUM_THREADS:-$ow_threads}"
}

ow_run() {
  ow_kind=exit ow_ender='' ow_rank='' ow_mark=OPWEAVE_REPLICA=${ow_tmp##*[!0-9A-Za-z]}
  # With a line in it, the file has room on a disk that the workers go on to fill.
  echo >"$ow_tmp/ends" && mkfifo "$ow_tmp/minders" || exit
  trap 'ow_stop stop "$ow_kill_after"' URG
  trap 'ow_stop term "$ow_kill_after"' TERM
  trap 'ow_look; $ow_on_winch' WINCH
  for ow_signal in HUP INT QUIT USR1 USR2; do
    # shellcheck disable=SC2064 # each trap has its own signal
    trap "{ kill -s $ow_signal \`ow_pids\`; } 2>/dev/null" "$ow_signal"
  done

  # The pipe closes when the last minder has gone.
  # shellcheck disable=SC2094 # opening it for both keeps the other two from waiting
  exec 7<>"$ow_tmp/minders" 9>"$ow_tmp/minders" 6<"$ow_tmp/minders" 7>&-
  (trap '' HUP TERM USR1 USR2 && exec cat) <&6 9>&- &
  ow_minders=$! ow_next=0
  exec 6<&-
  while [ $ow_next != "$ow_workers" ]; do
    ow_place $ow_next
    ow_start "$@"
    ow_next=$((ow_next + 1))
  done
  exec 9>&-
  ow_wait $ow_minders
  trap '' WINCH
  ow_look
  # A minder was killed. Its worker still has its id on file.
  if [ -z "$ow_rank" ] && [ $ow_ended != "$ow_workers" ]; then
    ow_rank=$RANK ow_status=137 ow_code=137 ow_time=''
    for ow_file in "$ow_tmp"/pid*; do [ ! -s "$ow_file" ] || ow_rank=${ow_file##*pid}; done
    ow_failed
  fi
  ow_stop "$ow_kind" "$ow_grace"
  ow_wait "$ow_ender"
}
