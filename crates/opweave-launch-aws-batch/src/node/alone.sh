# shellcheck shell=sh disable=SC2006,SC2154 # it shares variables with the start-up program
# The only node of a job. It draws the token itself, so that the job's description holds none.
OPWEAVE_JOB_TOKEN=`tr -d - </proc/sys/kernel/random/uuid` || exit
export OPWEAVE_JOB_TOKEN
ow_after "$ow_run_timeout" kill -s PROF $$
ow_contain
[ -z "$ow_cause" ] || exit "$ow_cause"
# Workers that saved and left have not finished, and Batch must not take that for success.
[ "$ow_kind$ow_exit" != term0 ] || exit 143
[ "$ow_exit" = 0 ] || [ -z "$ow_tries" ] || ow_fail
exit "$ow_exit"
