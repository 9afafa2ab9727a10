# shellcheck shell=sh disable=SC2006,SC2154,SC2034,SC2317 # it shares names with the start-up program
# One node of a multi-node job. The lines before it set ow_perl and ow_python to the link's two
# programs, and the ow_*_timeout variables to seconds.
#
# Batch starts the main node first, stops all nodes when that one exits, and does nothing when another
# one dies. So each other node keeps a connection to the main one, the link. Workers start once all
# are linked, and stop when a link breaks. The main node stays until the others have succeeded.
#
# Services are the nodes from ow_gang on. The main node does not stay for them, so Batch stops them.

# ECS gives each node a link-local interface too, which NCCL would pick. Gloo goes by the host's name,
# which does not resolve in every VPC.
case ${NCCL_SOCKET_IFNAME:=^docker,lo} in ^*) export NCCL_SOCKET_IFNAME="$NCCL_SOCKET_IFNAME,ecs-eth0" ;; esac
export GLOO_SOCKET_IFNAME="${GLOO_SOCKET_IFNAME:-eth0}"

# A shell cannot listen on a port. ow_perl is empty where a long command needs the room.
if [ "$ow_perl" ] && PERL_BADLANG=0 perl -MIO::Socket::INET -MIO::Select -e1 2>/dev/null; then
  set -- perl -e "$ow_perl"
elif python3 -Ic 1 2>/dev/null; then
  set -- python3 -Ic "$ow_python"
else
  echo "opweave: this job needs ${ow_perl:+perl or }python3 in the image"
  exit 127
fi
trap 'ow_cause=${ow_cause:-$ow_stopped}; kill $$' ALRM
trap 'ow_is_blamed=1 ow_cause=${ow_cause:-$ow_stopped}; kill $$' XCPU
trap 'ow_cause=${ow_cause:-127}; kill $$' XFSZ
ow_link=`
  exec 2>/dev/null
  trap '' HUP TERM USR1 USR2
  "$@" $$ "${OPWEAVE_NODE_PORT:-29498}" $((AWS_BATCH_JOB_NUM_NODES - 1)) "$ow_start_timeout" "$AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS" "$ow_gang"
`
if [ -z "$ow_link" ]; then
  [ "$PET_NODE_RANK" = 0 ] || exit "$ow_stopped"
  echo 'opweave: not all nodes connected within start_timeout; check the security group'
  exit 1
fi
trap 'exit "${ow_cause:-$ow_stopped}"' TERM
# shellcheck disable=SC2086 # a list of addresses
ow_take_hosts $ow_link # services
export MASTER_ADDR="${ow_link#* }" PET_MASTER_ADDR="${ow_link#* }"
ow_link=${ow_link% *}
unset OPWEAVE_NODE_PORT

# At once, so that the workers of all nodes can save together. The main node is told of a failure.
ow_stopping() {
  case $PET_NODE_RANK$ow_kind$ow_rank:$ow_code in
    *exit:*) ;;
    [!0]*exit*:12[67]) kill -s XFSZ "$ow_link" ;;
    [!0]*exit*) kill -s XCPU "$ow_link" ;;
    *) kill -9 "$ow_link" ;;
  esac 2>/dev/null
}
ow_after "$ow_run_timeout" kill -s PROF $$
ow_contain
[ "$ow_kind" = exit ] || exit "${ow_cause:-$ow_stopped}"
[ "$ow_exit" = 0 ] || ow_fail

if [ "$PET_NODE_RANK" = 0 ]; then
  trap 'exit "${ow_cause:-$ow_stopped}"' TERM
  [ -z "$ow_cause" ] || exit "$ow_cause"
  ow_after "$ow_straggler_timeout" kill -9 "$ow_link"
else
  trap 'exit 0' TERM
  kill -s ALRM "$ow_link"
fi 2>/dev/null
while ow_stat "$ow_link" 2>/dev/null; do sleep 0.2; done
exit 0
