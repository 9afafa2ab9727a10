# shellcheck shell=bash disable=SC2006,SC2154,SC2034 # it shares variables with the rest of the script
# Whether and where an attempt is followed by another. The rule is that of opweave-backend's `Restarts`,
# and ow_retries and ow_requeue count what is left. Each restart has a folder of its own, $ow_now.

ow_logged() { grep -qsE "$1" "$ow_dir/slurm.log"; }

# Whether Slurm has put the job back in its queue by itself, or at a worker's request.
ow_is_requeued() { ((`ow_time_of Restarts` > ${SLURM_RESTART_COUNT:-0})); }

# Prints why the attempt has ended, if that may lead to a restart.
ow_judge() {
  local kind='' code=''
  read -r kind _ _ code <"$ow_now/cause"
  if [[ -e $ow_dir/cancelled || $kind == stop ]] || ow_logged '\*\*\* JOB .* CANCELLED AT [^ ]* (\*|DUE to SIG)'; then :
  elif grep -qsx yes "$ow_now/preempted" || ow_logged 'DUE TO PREEMPTION'; then echo preempted
  elif ow_logged 'DUE TO NODE FAILURE'; then echo lost
  elif ow_is_requeued || ow_logged 'DUE TO JOB REQUEUE'; then echo requeued
  elif [[ $kind == limit ]] || ow_logged 'DUE TO TIME LIMIT'; then
    # One that has had only the rest of an allocation is owed a whole one.
    [[ $ow_is_later ]] && echo cut || echo limit
  # A job that somebody has cancelled must not come back.
  elif [[ $ow_is_ending || $ow_record =~ JobState=(CANCELLED|COMPLETING) ]]; then :
  elif [[ $kind == timeout || $kind == stall ]]; then echo "$kind"
  elif [[ $kind == exit && $code == 12[67] ]] || [[ $kind == "done" || $kind$ow_status == 0 ]]; then :
  elif ow_logged 'oom[-_]kill|Out Of Memory|memory limit'; then echo memory
  else echo exit
  fi
} 2>/dev/null

# ow_note_reason REASON: sets ow_payer to what a restart would use up, or to nothing if there may be none.
ow_note_reason() {
  ow_reason=$1 ow_payer=''
  [[ $1 ]] && echo "$1" >"$ow_now/reason" || return 1
  case $1 in
    requeued | cut) ow_payer=free ;;
    preempted | lost | timeout | limit) ((ow_requeue > 0)) && ow_payer=requeue ;;&
    timeout | limit) ;;
    *) [[ $ow_payer ]] || ((ow_retries == 0)) || ow_payer=retries ;;
  esac
}

ow_go_on() {
  case $ow_payer in retries) ((ow_retries--)) ;; requeue) ((ow_requeue--)) ;; esac
  ow_now=$ow_dir/restart-$((++ow_attempt - ow_first))
}

ow_book() { echo "$ow_payer" >"$ow_now/restarted"; }

# Finds the attempt that is due. Fails if the last one was the job's last.
ow_resume() {
  while read -r ow_payer <"$ow_now/restarted"; do ow_go_on; done 2>/dev/null
  [[ -e $ow_now/started ]] || return 0
  # Slurm has requeued the job, and the script had no time to note that, or had already ended.
  local reason
  { read -r reason <"$ow_now/reason"; } 2>/dev/null || reason=`ow_status=0 ow_judge`
  case $reason in
    '' | exit | memory | stall | timeout) [[ -e $ow_now/end ]] && reason=requeued || reason=${reason:-lost} ;;
  esac
  ow_note_reason "$reason"
  [[ $ow_payer ]] && ow_book && ow_go_on
}

# Whether the next attempt can have this allocation, and is not better off with a new one.
ow_is_whole() {
  local least=120 name
  [[ $ow_is_ending ]] && return 1
  case $ow_reason in
    timeout) least=${ow_timeout%.*} ;;
    exit | memory | stall) [[ $ow_timeout ]] && ((${ow_timeout%.*} < least)) && least=${ow_timeout%.*} ;;
    *) return 1 ;;
  esac
  ((`ow_time_of EndTime` == 0 || `ow_time_left` > least)) || return 1
  for name in ${!SLURM_JOB_NODELIST*}; do
    [[ `scontrol show node "${!name}"` =~ State=[A-Z_+]*(DOWN|DRAIN|FAIL|NOT_RESPONDING|\*) ]] && return 1
  done
  return 0
}

# Puts the job back in its queue, or takes it out if Slurm has put it there and it has no restart left.
ow_leave() {
  local try
  ow_has_left=1
  if [[ ! $ow_payer ]]; then
    ow_is_requeued && scancel --quiet "$ow_job"
    return 0
  fi
  for try in 1 2 3; do
    if ow_is_requeued || (trap '' TERM USR1 USR2; scontrol requeue "$ow_job"); then
      ow_book
      return 0
    fi
    sleep $try
    ow_ask
  done
}
