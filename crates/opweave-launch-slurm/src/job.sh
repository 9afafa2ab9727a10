# shellcheck shell=bash disable=SC2006,SC2034,SC2154,SC2317,SC2015 # variables are set above, and traps call functions
# This file is the batch script, each task, and the hooks that Slurm runs for them. They leave notes
# in $ow_dir, which outlast Slurm's own memory of the job.
set +eu
# These are the workers'. A process of ours that does not pass them on ignores them.
trap '' USR1 USR2
# The nodes may have another Slurm's commands in PATH.
[[ $ow_bin && -x $ow_bin/srun ]] && for ow_name in srun scancel scontrol; do
  hash -p "$ow_bin/$ow_name" $ow_name
done

[[ $1 == --task ]] && ow_task
case $SLURM_SCRIPT_CONTEXT in
  prolog_srun) ow_refuse_srun; exit ;;
  epilog_task) ow_clear_up; exit ;;
esac

# With GraceTime, Slurm only signals the tasks, which may then end well. A job that was suspended
# to make room has lost nothing.
ow_note_preemption() {
  ow_ask || return 1
  local at
  at=`ow_time_of PreemptTime`
  ((at > `ow_time_of SuspendTime` && at >= `ow_time_of StartTime`)) && ow_preempted=yes
  echo "$ow_preempted" >"$ow_now/preempted"
}

# ow_stop_tasks [GRACE]
ow_stop_tasks() {
  [[ $ow_stopping || ! $ow_srun ]] && return 0
  ow_stopping=1
  [[ $1 ]] && ow_clock ow_alarm "$1" HUP
  ow_signal_tasks URG
  ow_note_preemption
}
ow_signal_tasks() { (trap '' USR1 USR2; scancel --quiet --signal="$1" "$ow_job"); }

# Without cgroups, Slurm would also signal the workers' children, which would die of it. So the tasks
# get a harmless signal, and read which one is meant. It cannot be SIGCONT: Slurm sends that just
# before SIGTERM, and of two trapped signals that come at once, bash's `wait` loses one.
ow_signal_workers() { echo "$1" >>"$ow_now/signals" && ow_signal_tasks "`kill -l WINCH`" || ow_signal_tasks "$1"; }

# NCCL crashes where Slurm locks a task out of its neighbours' GPUs. So each task gets all that the
# job has on its node, and takes its own. Before 23.11 Slurm may then not name them, and their numbers
# are known only where it does lock tasks out.
ow_unbind() {
  if [[ `srun --version` =~ \ (1[0-9]|2[0-2]|23\.02)\. ]]; then
    local locks='TaskPlugin += [^ ]*cgroup.*ConstrainDevices += yes'
    [[ $CUDA_VISIBLE_DEVICES == 0* && `scontrol show config` =~ $locks ]] || return 1
  fi
  echo --gpu-bind=none
}

# opweave has cancelled the job, and will say when the grace period is over. Or else it has failed.
ow_on_urg() {
  : <"$ow_dir" && : <"$ow_now"
  if [[ -e $ow_dir/cancelled ]] && ow_blame stop; then ow_stop_tasks
  elif [[ -e $ow_now/cause ]]; then ow_stop_tasks "$ow_grace"
  fi
}

# Slurm ends the job, and may kill this script before the workers have saved.
ow_on_term() {
  ow_is_ending=1
  [[ $ow_srun && ! $ow_has_left ]] || return 1
  ow_blame term
  ow_note_preemption
  ow_note_reason "`ow_judge`" && ow_leave
}

ow_try() {
  ow_stopping='' ow_preempted=no ow_status=143 ow_clocks=()
  if [[ $ow_now != "$ow_dir" ]]; then
    mkdir -p "$ow_now"
    [[ $ow_is_ending ]] || { cat "$ow_dir/slurm.log" >>"$ow_dir/earlier.log" && : >"$ow_dir/slurm.log"; }
  fi
  : >"$ow_now/signals" && echo "$ow_job URG" >"$ow_now/started" || kill -9 $$
  [[ -e $ow_dir/cancelled ]] && ow_blame stop
  [[ $ow_is_ending || -e $ow_now/cause ]] || ow_run_tasks
  # If Slurm does not say why it sent SIGTERM, the workers may not have finished.
  ow_note_preemption || ! ow_logged '\*\*\* STEP .* CANCELLED' || ow_blame term
  [[ $ow_has_left ]] || ow_note_reason "`ow_judge`"
  echo "$ow_status" >"$ow_now/end"
}

ow_run_tasks() {
  trap '' USR1 USR2
  ow_clock ow_mind_limit
  [[ $ow_timeout ]] && ow_clock ow_mind_timeout
  [[ $ow_stall ]] && ow_clock ow_mind_stall
  [[ $ow_gang ]] && ow_clock ow_mind_gang
  # In a process group of its own, so that `scancel --full` does not reach the tasks a second time.
  set -m
  ow_tasks /bin/bash "$ow_dir/job.sh" --task &
  set +m
  ow_srun=$!
  trap 'ow_signal_workers USR1' USR1
  trap 'ow_signal_workers USR2' USR2
  [[ -e $ow_now/cause ]] && ow_on_urg
  ow_wait "$ow_srun"
  ow_status=$ow_waited ow_srun=''
  kill "${ow_clocks[@]}" 2>/dev/null
  # A service that had to be killed takes nothing from the gang's success.
  [[ $ow_gang ]] && grep -qsx 'done' "$ow_now/cause" && ow_status=0
}

ow_srun='' ow_record='' ow_is_ending='' ow_is_later='' ow_has_left=''
export ow_job=$SLURM_JOB_ID ow_now=$ow_dir ow_attempt=$ow_first
trap ow_on_urg URG
trap ow_on_term TERM
trap 'ow_blame stop; kill $ow_srun 2>/dev/null' HUP # the grace period is over: srun kills the tasks
# Since 23.02 Slurm makes the folder on a node that lacks it. An exit code would pass for a worker's.
[[ -e $ow_dir/job.sh ]] || kill -9 $$

ow_resume || exit 1
while ow_try; [[ $ow_payer && ! $ow_has_left ]] && ow_is_whole; do
  ow_book
  ow_go_on
  ow_is_later=1
  # Signals that were meant for the last attempt may still be on their way.
  sleep 1
done
[[ $ow_has_left || ! $ow_reason ]] || ow_leave

# What Slurm records is then true too, and it starts no job that comes after this one.
[[ $ow_preempted == yes || $ow_reason == requeued ]] && ow_status=143
read -r ow_kind _ _ ow_code 2>/dev/null <"$ow_now/cause" || exit "$ow_status"
[[ $ow_kind == "done" ]] && exit "$ow_status"
[[ $ow_kind == stop ]] && scancel --quiet "$ow_job"
[[ $ow_kind == timeout || $ow_kind == limit ]] && exit 124
[[ $ow_kind == stall ]] && exit 1
exit $((ow_code > 0 && ow_code < 256 ? ow_code : 1))
