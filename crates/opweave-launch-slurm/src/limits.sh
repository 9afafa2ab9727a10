# shellcheck shell=bash disable=SC2006,SC2154,SC2034 # it shares variables with the rest of the script
# The batch script's clocks: the job's `timeout`, the allocation's end, and the `stall_timeout`.

# ow_time_of FIELD: prints that time or count of the job's from ow_record, or 0 if it has none.
ow_time_of() {
  [[ $ow_record =~ [[:space:]]$1=([0-9]+) ]] && echo "${BASH_REMATCH[1]}" || echo 0
}
ow_ask() { ow_record=`trap '' TERM USR1 USR2; SLURM_TIME_FORMAT=%s scontrol show job "$ow_job"`; }

# Prints the seconds until the workers must be stopped, if they are to have all of their grace.
ow_time_left() { echo $((`ow_time_of EndTime` - `date +%s` - ${ow_grace%.*})); }

# ow_clock COMMAND...: runs it beside the script, until the attempt has ended.
ow_clock() {
  (trap '' USR1 USR2; trap 'kill $ow_sleeper; exit' TERM; "$@") &>/dev/null &
  ow_clocks+=("$!")
}
ow_sleep() { sleep "$1" & ow_sleeper=$!; wait $!; }

# ow_alarm SECONDS SIGNAL
ow_alarm() { ow_sleep "$1" && kill -s "$2" $$; }

# ow_give_up CAUSE
ow_give_up() { ow_blame "$@"; kill -s URG $$; }

ow_mind_timeout() { ow_sleep "$ow_timeout" && ow_give_up timeout; }

# It asks again at the end, since the limit may have been raised.
ow_mind_limit() {
  local left has_waited=''
  while ow_ask; left=`ow_time_left`; ((left > 0)); do
    ow_sleep "$left" || return 1
    has_waited=1
  done
  [[ $has_waited ]] && ow_give_up limit
}

ow_mind_stall() {
  local before='' sizes since
  while ow_sleep "$ow_period"; do
    # Only opening a file makes an NFS client ask for its size.
    sizes=`cd "$ow_now" && find . -maxdepth 1 \( -name 'rank-*' -o -name progress \) "${ow_unheard[@]}" -exec wc -c {} +`
    [[ $sizes == "$before" && $since ]] || before=$sizes since=$SECONDS
    ((SECONDS - since > ow_stall)) && ow_give_up "stall `head -n 1 "$ow_now/progress.stall"`" && return 0
  done
}
