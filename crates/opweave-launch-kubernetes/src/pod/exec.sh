# shellcheck shell=sh disable=SC2006,SC2154,SC2086 # it shares variables with `FAMILY`, and splits lists of ids
# What is run in a worker's container from outside. `ow_pre_stop` follows opweave-backend's `FAMILY`.

# Sets ow_main to the container's own process, which is the oldest in its cgroup.
ow_find_main() {
  ow_main='' ow_cgroup=`cat /proc/$$/cgroup`
  for ow_dir in /proc/[0-9]*; do
    [ "`cat $ow_dir/cgroup`" = "$ow_cgroup" ] || continue
    read -r ow_line <$ow_dir/stat || continue
    set -- ${ow_line##*) }
    [ -z "$ow_main" ] || [ "${20}" -lt "$ow_born" ] || continue
    ow_main=${ow_dir##*/} ow_born=${20} ow_caught=${32}
  done 2>/dev/null
  [ -n "$ow_main" ] && [ $ow_main != $$ ]
}

# The container ends with its own process. So one that would die of SIGTERM is held back until its
# children have had theirs and ended. A shell with a trap is held only for the command that it waits
# for, since it may signal its background commands itself.
ow_pre_stop() {
  ow_find_main || return 0
  ow_traps=$((ow_caught & 16384)) ow_roots=''
  [ $ow_traps = 0 ] || ow_is_shell $ow_main || return 0
  kill -s STOP $ow_main
  for ow_child in `ow_grep "^PPid:.$ow_main\\$" status`; do
    ow_stat $ow_child && [ $((ow_traps && ow_ignored & 2)) = 0 ] && ow_roots="$ow_roots $ow_child"
  done
  ow_end ''
  kill $ow_main
  kill -s CONT $ow_main
  # The kubelet's own SIGTERM, which follows this hook, would be a second one.
  while ow_stat $ow_main; do sleep 1; done
} 2>/dev/null

ow_pids() { echo $ow_roots; }

ow_marked() { :; }
