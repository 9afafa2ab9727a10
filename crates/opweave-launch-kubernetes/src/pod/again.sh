# shellcheck shell=sh disable=SC2005,SC2006,SC2154,SC2317,SC2034,SC2046,SC2086 # it shares names with the start-up program, and splits lists
# Runs the workers of a gang that restarts with no client. A Job replaces single pods, so the pods
# agree among themselves to all start together and all end together. The Job keeps the counts: it
# counts exit code 220 against `retries`, and gives 222 and evictions a count of their own.
#   ow_retries, ow_requeue   are the restarts that the launch may make
#   ow_timeout               is the job's, in seconds, or nothing
#   ow_leader, ow_others     are the hosts of the first replica and of the rest, if there are any
#   ow_python                is peers.py
#
# Each pod shows one line on a port. The leader reads the others' `ID FAILURES INTERRUPTIONS PHASE`,
# and they read its `VERDICT FAILURES INTERRUPTIONS ID...`. A pod that does not answer is no news, so
# an outage of DNS ends nothing. One that is lost shows when a peer fails, or by its replacement's ID.

ow_failures=$((OPWEAVE_FAILURES)) ow_interruptions=$((OPWEAVE_INTERRUPTIONS)) ow_kill_after=$ow_grace
unset OPWEAVE_FAILURES OPWEAVE_INTERRUPTIONS
trap : USR1 USR2
trap 'exit 222' TERM

# A shell cannot listen on a port. With no program that can, the restarts are a client's to make.
if [ -z "$ow_others" ]; then
  ow_ask() { :; }
elif python3 -ISc 'import socket; socket.create_server' 2>/dev/null; then
  ow_serve() { exec python3 -ISc "$ow_python" "$1"; }
  ow_ask() { python3 -ISc "$ow_python" '' "$@"; }
elif busybox --list 2>/dev/null | grep -qx nc; then
  ow_serve() { exec busybox nc -ll -p 29498 -e cat "$1"; }
  ow_ask() { for ow_host; do busybox nc -w 2 "$ow_host" 29498 </dev/null; done; }
else
  ow_ask() { :; }
  ow_others='' ow_retries=0 ow_requeue=0
fi
[ "$PET_NODE_RANK" != 0 ] && [ -n "$ow_others" ] || ow_leader=''

# The rule of opweave-backend's `Restarts`, for counts that include the end at hand.
ow_may_restart() {
  [ $((ow_failures + (ow_interruptions > ow_requeue ? ow_interruptions - ow_requeue : 0))) -le "$ow_retries" ]
}
ow_may_restart || ow_quit 1 interrupted

ow_link=`mktemp -d /dev/shm/.opweave-XXXXXX 2>/dev/null || mktemp -d` || exit
ow_id=`tr -d - </proc/sys/kernel/random/uuid | cut -c -12`
ow_show() { echo "$2" >"$ow_link/$1.new" && mv "$ow_link/$1.new" "$ow_link/$1"; }
ow_say() {
  [ "$ow_phase" = timeout ] || ow_show own "$ow_id $ow_failures $ow_interruptions $1"
  [ "$ow_phase" = timeout ] || ow_phase=$1
}

ow_poll() { ow_lines=`{ cat "$ow_link/own"; ow_ask $ow_others; } | grep -E '^[0-9a-f]+( [0-9]+){2} [a-z]+$'`; }
ow_count() { echo "$ow_lines" | grep -cE "$1"; }
ow_any() { [ "`ow_count "$1"`" != 0 ]; }

ow_lead() {
  set -- x $ow_others
  ow_size=$#
  until ow_poll; [ "`ow_count ' wait$'`" = $ow_size ]; do sleep 1; done
  ow_ids=`echo $(echo "$ow_lines" | cut -d ' ' -f 1)`
  ow_known="^(`echo "$ow_ids" | tr ' ' '|'`) "
  # A pod that was evicted while it waited is ahead of the others.
  ow_counts=`echo "$ow_lines" | while read -r _ ow_a ow_b _; do echo $(((ow_a + ow_b) * 1000000 + ow_b)) "$ow_a $ow_b"; done |
    sort -n | tail -n 1 | cut -d ' ' -f 2-`
  ow_verdict=run ow_doubts=0
  while ow_show verdict "$ow_verdict $ow_counts $ow_ids" && [ $ow_verdict = run ] && sleep 1; do
    ow_poll
    if ow_any ' timeout$'; then ow_verdict=timeout
    elif ow_any ' term$' || [ "`ow_count "$ow_known"`" != "`ow_count .`" ]; then ow_verdict=term
    elif ow_any ' fatal$'; then ow_verdict=fatal
    elif ow_any ' crash$'; then
      # Workers also fail because a peer has gone, which takes a moment to show.
      [ $ow_size != 1 ] && [ $((ow_doubts += 1)) -lt 3 ] && continue
      [ "`ow_count .`" = $ow_size ] && ow_verdict=crash || ow_verdict=term
    elif [ "`ow_count ' done$'`" = $ow_size ]; then ow_verdict='done'
    fi
  done
  # It stays for the others to hear. A success is the one verdict that they cannot do without.
  [ $ow_verdict = 'done' ] && ow_doubts=120 || ow_doubts=4
  while ow_poll; [ "`ow_count "$ow_known"`" -gt 1 ] && [ $((ow_doubts -= 1)) != 0 ]; do sleep 1; done
}

ow_hear_leader() {
  if [ -z "$ow_leader" ]; then cat "$ow_link/verdict"; else ow_ask "$ow_leader"; fi 2>/dev/null |
    grep -E '^[a-z]+( [0-9a-f]+)*$'
}

ow_follow() {
  ow_misses=0 ow_verdict=''
  while [ -z "$ow_verdict" ] && sleep 1; do
    read -r _ _ _ ow_phase <"$ow_link/own"
    ow_line=`ow_hear_leader`
    case $ow_phase:$ow_line in
      run: | done: | *:run*"$ow_id"*) ;;
      timeout:) ow_verdict=timeout ;;
      *:) [ $((ow_misses += 1)) -lt 5 ] || ow_verdict=term ;;
      *"$ow_id"*) ow_verdict=${ow_line%% *} ;;
      *) ow_verdict=term ;;
    esac
  done
  ow_show heard "$ow_verdict"
  while kill -s URG $$; do sleep 1; done
}

ow_failed() {
  [ "$ow_kind" = exit ] || return 0
  case $ow_code in 12[67]) ow_say fatal ;; *) ow_say crash ;; esac
}
ow_stopping() { [ "$ow_kind" != term ] || ow_say term; }

ow_phase='' ow_shown=own ow_waits=0
ow_say wait
if [ -z "$ow_leader" ]; then
  ow_show verdict wait
  ow_lead >/dev/null 2>&1 &
  ow_leading=$! ow_shown=verdict
fi
[ -z "$ow_others" ] || ow_serve "$ow_link/$ow_shown" >/dev/null 2>&1 &
until ow_line=`ow_hear_leader` && ow_has "$ow_line" "$ow_id"; do
  [ $((ow_waits += 1)) != 120 ] || echo 'opweave: still waiting to reach the other replicas on port 29498'
  sleep 0.5
done
read -r ow_verdict ow_failures ow_interruptions _ <<END
$ow_line
END
if [ $((ow_failures + ow_interruptions)) != 0 ]; then
  export OPWEAVE_ATTEMPT=$((OPWEAVE_ATTEMPT + ow_failures + ow_interruptions))
  export TORCHELASTIC_RESTART_COUNT=$((OPWEAVE_ATTEMPT - 1))
fi

ow_say run
ow_follow >/dev/null 2>&1 &
trap 'ow_say timeout; [ -z "$ow_tmp" ] || ow_stop stop "$ow_grace"' PROF
[ -z "$ow_timeout" ] || { sleep "$ow_timeout" && kill -s PROF $$; } >/dev/null 2>&1 &
ow_kind=stop
[ "$ow_verdict" != run ] || ow_contain "$@"
trap 'ow_say term' TERM
trap '' PROF URG
[ "$ow_kind$ow_phase" != exitrun ] || ow_say 'done'
until read -r ow_verdict <"$ow_link/heard"; do sleep 0.2; done 2>/dev/null
[ -z "$ow_leading" ] || ow_wait "$ow_leading"

ow_words=interrupted
case $ow_verdict in
  done) exit 0 ;;
  crash | fatal) ow_again=220 ow_failures=$((ow_failures + 1)) ow_words=followed ;;
  *) ow_again=222 ow_interruptions=$((ow_interruptions + 1)) ;;
esac
[ "$ow_verdict" != timeout ] || ow_words='timed out'
# Only a pod whose own worker is to blame keeps its report.
[ "$ow_words$ow_kind" = followedexit ] && [ "$ow_exit" != 0 ] && ow_words=''
[ -z "$ow_words" ] || printf 'opweave: %s' "$ow_words" >"$ow_report"
case $ow_verdict in
  fatal) ;;
  timeout) [ $ow_interruptions -gt "$ow_requeue" ] || exit $ow_again ;;
  *) ! ow_may_restart || exit $ow_again ;;
esac

# Any other code fails the Job, which deletes the pods that still run, and so their logs.
trap 'exit 1' TERM
if [ "$ow_words" = followed ] || { [ -n "$ow_words" ] && [ -n "$ow_leader" ]; }; then sleep 10 & wait $!; fi
case $ow_words:$ow_exit in :22[02] | ?*:*) exit 1 ;; *) exit "$ow_exit" ;; esac
