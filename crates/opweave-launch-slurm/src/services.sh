# shellcheck shell=bash disable=SC2006,SC2154,SC2034 # it shares variables with the rest of the script
# Services are the tasks from ow_gang up to ow_all. Without any, ow_gang is empty. Each leaves its
# address in $ow_now/task-N.host, and each task of the gang leaves task-N.done when it has succeeded.

ow_is_service() { [[ $ow_gang ]] && ((SLURM_PROCID >= ow_gang)); }

# Sets ow_hosts, by task, for ow_export_hosts.
ow_find_services() {
  local task
  ! ow_is_service || ow_host >"$ow_now/task-$SLURM_PROCID.host" || exit
  for ((task = ow_gang; task < ow_all; task++)); do
    ow_await "task-$task.host"
    ow_hosts[task]=$ow_line
  done
  ow_export_hosts
}

# Only one that has ended by itself has succeeded: any other may just have saved.
ow_note_success() {
  [[ $ow_kind$ow_rank != exit ]] || : >"$ow_now/task-$SLURM_PROCID.done" || ow_exit=1
}

ow_done=0
ow_gang_is_done() {
  : <"$ow_now"
  while ((ow_done < ow_gang)) && [[ -e $ow_now/task-$ow_done.done ]]; do ((++ow_done)); done
  ((ow_done == ow_gang))
}

ow_mind_gang() {
  until ow_gang_is_done; do ow_sleep 1 || return 1; done
  ow_give_up 'done'
}
