# shellcheck shell=sh disable=SC2006,SC2046,SC2086,SC2013,SC2015,SC2154 # lists of ids are split, and a script sets ow_mark
# Stops workers and all that they have started, in stages, so that a save is not broken.
#
# Each process gets one SIGTERM, once its parent has gone. A shell cannot pass a signal on to the
# command that it waits for, so that command gets its own together with the shell.
#
# The script that uses this defines `ow_pids`, which prints the workers that still run, and sets
# `ow_mark` to a NAME=VALUE that only they and their descendants were started with. Where another job
# may inherit that, as from `sbatch`, `ow_scope` is one more that only this job has.

# ow_stat PID: fails if it has ended. Sets ow_parent, and ow_ignored to the signals that it ignores.
ow_stat() {
  read -r ow_line <"/proc/$1/stat" || return 1
  set -- ${ow_line##*) }
  ow_parent=$2 ow_ignored=${31}
  [ "$1" != Z ]
}

# ow_has LIST PID
ow_has() {
  case " $1 " in *" $2 "*) ;; *) false ;; esac
}

ow_is_shell() {
  case `readlink "/proc/$1/exe"` in */sh | */[akz]sh | */[bd]ash | */busybox) ;; *) false ;; esac
}

# ow_grep PATTERN FILE: prints the processes whose file in /proc matches.
ow_grep() {
  for ow_file in `grep -lsE "$1" /proc/[0-9]*/"$2"`; do
    ow_file=${ow_file%/*}
    printf '%s ' "${ow_file##*/}"
  done
}

# ow_family PID...: prints them and their descendants.
ow_family() {
  while [ $# != 0 ]; do
    printf '%s ' "$@"
    set -- `ow_grep "^PPid:.($(printf '%s|' "$@")x)\\$" status`
  done
}

ow_marked() {
  for ow_pid in `ow_grep "$ow_mark" environ`; do
    ! grep -qsw "${ow_scope:-$ow_mark}" /proc/$ow_pid/environ || printf '%s ' $ow_pid
  done
}

# A shell's background commands ignore SIGINT, and the shell may signal those itself.
ow_is_exposed() {
  ! ow_has "$ow_was" $ow_parent ||
    { [ $((ow_ignored & 2)) = 0 ] && ow_has "$ow_told" $ow_parent && ow_is_shell $ow_parent; }
}

# In `train | tee log`, the trainer needs its reader until it has saved.
ow_is_fed() {
  [ -p /proc/$ow_pid/fd/0 ] && for ow_writer in $ow_was; do
    for ow_fd in 1 2; do
      # shellcheck disable=SC3013 # every shell has it
      [ $ow_writer = $ow_pid ] || [ ! /proc/$ow_writer/fd/$ow_fd -ef /proc/$ow_pid/fd/0 ] || return 0
    done
  done
  false
}

# ow_end [SECONDS]: returns when none is left. With SECONDS, those that are left by then are killed.
ow_end() {
  trap '' HUP INT QUIT TERM USR1 USR2
  ow_timer='' ow_told=''
  [ -z "$1" ] || { sleep "$1" & ow_timer=$!; }
  ow_left=`ow_family $(ow_pids)`
  # Those that had left their parents, or were started since, come last.
  while [ -n "$ow_left" ] || ow_left=`ow_family $(ow_marked)` && [ -n "$ow_left" ]; do
    if [ -n "$ow_timer" ] && ! ow_stat $ow_timer; then
      kill -9 `ow_family $ow_left $(ow_marked)`
      return 0
    fi
    ow_was=$ow_left ow_left=''
    for ow_pid in $ow_was; do
      ow_stat $ow_pid || continue
      ow_left="$ow_left $ow_pid"
      ! ow_has "$ow_told" $ow_pid && ow_is_exposed && ! ow_is_fed || continue
      ow_told="$ow_told $ow_pid"
      kill $ow_pid
      # A stopped process would not see SIGTERM.
      kill -s CONT $ow_pid
    done
    [ -z "$ow_left" ] || sleep 0.1
  done
  kill -9 $ow_timer
} >/dev/null 2>&1
