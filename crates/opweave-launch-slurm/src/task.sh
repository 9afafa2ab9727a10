# shellcheck shell=bash disable=SC2006,SC2154,SC2034 # it shares variables with the rest of the script
# What runs in each task, which is one replica. It leaves notes in $ow_now, as the batch script does.

# Only the first cause is kept: what follows is its fallout.
ow_blame() { (set -C; echo "$*" >"$ow_now/cause") 2>/dev/null; }

# The batch script gives the others their grace period. If it cannot be told, srun kills them.
ow_failed() {
  ow_is_service && ow_gang_is_done && return 0
  if ow_blame "$ow_kind $ow_rank $ow_status $ow_code"; then
    (trap '' TERM USR1 USR2; scancel --batch --signal=URG "$ow_job") || ow_exit=1
  elif [[ ! -s $ow_now/cause ]]; then
    ow_exit=1
  fi
}

ow_host() {
  [[ `scontrol show node "$SLURMD_NODENAME"` =~ NodeAddr=([^ ]+) ]] && echo "${BASH_REMATCH[1]}" || echo "$HOSTNAME"
}

# ow_await NOTE: sets ow_line to what another task writes there.
ow_await() {
  # Opening the folder makes an NFS client forget that a file was not there a moment ago.
  until : <"$ow_dir" && : <"$ow_now" && read -r ow_line <"$ow_now/$1"; do
    [[ -e $ow_now/cause ]] && exit 0
    [[ -d $ow_dir ]] || exit
    sleep 0.1
  done 2>/dev/null
}

# Slurm may put the first task on any of the nodes, beside other jobs. So it says where it is, and
# each job starts from ports of its own.
ow_meet() {
  local try port used host
  if ((SLURM_PROCID == 0)); then
    for ((try = 0; try < 100; try++)); do
      port=$((20000 + (ow_job + ow_attempt - 1 + try * 997) % 6000 * 2))
      used=`printf '%04X|%04X' $port $((port + 1))`
      grep -qsE "^ *[0-9]+: [0-9A-F]+:($used) " /proc/net/tcp /proc/net/tcp6 || break
    done
    echo "`ow_host` $port" >"$ow_now/master" || exit
  fi
  ow_await master
  host=${ow_line% *} port=${ow_line#* }
  export MASTER_ADDR=$host MASTER_PORT=$port OPWEAVE_PORT=$((port + 1))
  export PET_MASTER_ADDR=$host PET_MASTER_PORT=$port
}

# Of the job's GPUs on this node, names only the $ow_gpus that are this task's.
ow_take_gpus() {
  local IFS=, name all
  [[ $CUDA_VISIBLE_DEVICES$SLURM_STEP_GPUS ]] || CUDA_VISIBLE_DEVICES=`seq -s, 0 $((SLURM_GPUS_ON_NODE - 1))`
  for name in CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES GPU_DEVICE_ORDINAL ZE_AFFINITY_MASK; do
    read -ra all <<<"${!name}"
    ((${#all[@]} < (SLURM_LOCALID + 1) * ow_gpus)) ||
      export "$name=${all[*]:SLURM_LOCALID*ow_gpus:ow_gpus}"
  done
}

ow_start() {
  local files=$ow_now/rank-$RANK
  export OPWEAVE_RESULT_FILE=$files.result ow_task_rank=$RANK
  [[ $ow_stall ]] && ! ow_is_service && export OPWEAVE_PROGRESS_FILE=$ow_now/progress
  # The job may have begun to stop before this task could hear of it.
  [[ -e $ow_now/cause ]] && ow_stop stop
  ow_mind >>"$files.out" 2>>"$files.err" &
}

# Sends the workers those of the batch script's signals that they have not had yet.
ow_pass_on() {
  local names name
  mapfile -t -s "$ow_passed" names <"$ow_now/signals"
  ow_passed=$((ow_passed + ${#names[@]}))
  # shellcheck disable=SC2046 # a list of process ids
  for name in "${names[@]}"; do kill -s "$name" `ow_pids`; done
} 2>/dev/null

ow_task() {
  export PET_NODE_RANK=$SLURM_PROCID SLURM_PROLOG=$ow_dir/job.sh ow_task_job=$SLURM_JOB_ID
  ow_role
  ow_meet
  [[ $ow_gang ]] && ow_find_services
  ((ow_gpus == 0)) || ow_take_gpus
  ow_exit=0 ow_scope=SLURM_JOB_ID=$SLURM_JOB_ID
  ow_tmp=`mktemp -d "/dev/shm/$(ow_tmp_name)XXXXXX" 2>/dev/null || mktemp -d "/tmp/$(ow_tmp_name)XXXXXX"` || exit
  ow_passed=0 ow_on_winch=ow_pass_on
  ow_is_service && ow_on_winch=''
  ow_run
  [[ $ow_gang ]] && ow_note_success
  ow_clear_up
  exit $ow_exit
}

ow_tmp_name() { echo ".opweave-$ow_job-$SLURM_PROCID-"; }

# Slurm also runs this after a task that was killed.
ow_clear_up() { rm -rf {/dev/shm,/tmp}/"`ow_tmp_name`"*; }

# A worker's own srun runs this before it starts anything. Each worker would start every task anew,
# and srun would kill those tasks on SIGTERM, with no time to save.
ow_refuse_srun() {
  [[ $SLURM_JOB_ID == "$ow_task_job" ]] || return 0
  grep -qzE '^(--overl|--external-l|SLURM_OVERLAP=)' /proc/$PPID/{cmdline,environ} && return 0
  echo "2 it called \`srun\`, but already runs as a task of the Slurm job: leave \`srun\` out" >"$OPWEAVE_RESULT_FILE"
  ow_kind=exit ow_rank=$ow_task_rank ow_status=2 ow_code=2
  ow_failed
  kill -9 $PPID
}
