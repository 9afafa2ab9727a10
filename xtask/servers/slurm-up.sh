#!/usr/bin/env bash
# slurm-up.sh STATE_DIR: Slurm clusters on loopback, with emulated nodes and a private munge.
# `main` has accounting, and limits memory and devices where cgroups allow it; `plain` has neither.
# `origin` and `sibling` are a federation. All but those two forget a job within seconds of its end.
# Running clusters are reused. For another Slurm, SERVER names it and UNPACKED is its root.
set -euo pipefail
HERE=$(dirname "$(realpath "$0")")
. "$HERE/lib.sh"
need_root
use_state "${1:-}" "${SERVER:-slurm}"
R=$S/run
export SLURM_CONF=$R/main/slurm.conf
commands=${UNPACKED:+$UNPACKED/commands:} plugins=${UNPACKED:+PluginDir=$UNPACKED/plugins}
PATH=$commands$PATH

[ ${#R} -le 60 ] || die "the state directory's path is too long for Slurm's Unix sockets"
dir=$S
while [ -n "$dir" ]; do
  (( 8#$(stat -c %a "$dir") & 1 )) || die "munged needs every directory above its socket to be searchable by all, and $dir is not"
  dir=${dir%/*}
done
apt_need munge slurmctld slurmd slurm-client slurmdbd mariadb-server busybox-static
apptainer=$(
  use_state "$1" apptainer
  if [ ! -x "$S/env/bin/apptainer" ]; then
    say "installing Apptainer"
    micromamba create -y -p "$S/env" --override-channels -c conda-forge apptainer \
      >"$S/install.log" 2>&1 9>&- || die "install failed: see $S/install.log"
  fi
  echo "$S/env/bin"
)
torch=$(bash "$HERE/torch-up.sh" "$1" 9>&-)
installed

echo "$torch"
if alive init && scontrol ping >/dev/null 2>&1; then cat "$R/env"; exit; fi
down() { SLURM_LOCK_HELD=$S bash "$HERE/slurm-down.sh"; }
down
rm -rf "$S/log"; mkdir -p "$S/log" "$R/gpu"
trap '[ $? = 0 ] || down' EXIT
(umask 077; head -c 128 /dev/urandom >"$R/munge.key")
bash "$HERE/rootfs.sh" "$R/image"
read -ra ports < <(free_ports 24)
next_port() { port=${ports[0]}; ports=("${ports[@]:1}"); }

# cluster NAME NODE...: writes what all clusters have, and commands in NAME/bin that reach it.
cluster() {
  local name=$1 C=$R/$1 node command address; shift
  mkdir -p "$C"/{ctld,bin}
  for command in sbatch srun squeue scancel sacct sinfo scontrol; do
    # In a job, they reach the cluster that runs it, as a node's own commands would.
    printf '#!/bin/sh\nSLURM_CONF=%s exec %s "$@"\n' "$R/\${SLURM_CLUSTER_NAME:-$name}/slurm.conf" "$(command -v $command)" >"$C/bin/$command"
    chmod +x "$C/bin/$command"
  done
  printf '%s\n' CgroupPlugin=cgroup/v1 Constrain{RAMSpace,SwapSpace,Devices}=yes >"$C/cgroup.conf"
  next_port
  cat <<END
ClusterName=$name
$plugins
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=$port
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=$R/munge.sock
StateSaveLocation=$C/ctld
SlurmdSpoolDir=$C/spool/%n
SlurmctldPidFile=$C/ctld/pid
SlurmdPidFile=$C/spool/%n.pid
SlurmctldLogFile=$S/log/$name.file.log
SlurmdLogFile=$S/log/$name-%n.file.log
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=256
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
MessageTimeout=30
KillWait=2
MinJobAge=2
# Cgroups are named after jobs, and another copy of the cluster may be running.
FirstJobId=$((RANDOM * 1000 + 1))
GresTypes=gpu
NodeName=DEFAULT CPUs=16 RealMemory=8192
END
  for node; do
    mkdir -p "$C/spool/$node"
    next_port
    # Two ways to write one address, so that a test can tell which node's it has been given.
    address=127.0.0.1; [ "$node" != cpu2 ] || address=localhost
    echo "NodeName=$node NodeHostname=localhost NodeAddr=$address Port=$port $([[ $node != gpu* ]] || echo Gres=gpu:2)"
  done
}

untracked=$'ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none'
cluster plain cpu1 cpu2 grace >"$R/plain.conf"
cat "$R/plain.conf" - >"$R/plain/slurm.conf" <<END
$untracked
PartitionName=cpu Nodes=cpu[1-2] Default=YES
PartitionName=by-node Nodes=cpu[1-2] DefMemPerNode=512
PartitionName=grace-low Nodes=grace GraceTime=60
PartitionName=grace-high Nodes=grace PriorityTier=2
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
END

next_port; dbd=$port
next_port; db=$port
accounting="AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePort=$dbd
AccountingStoragePass=$R/munge.sock"

for name in origin sibling; do
  cluster $name ${name}1 >"$R/$name.conf"
  sed '/^MinJobAge\|^FirstJobId/d' "$R/$name.conf" - >"$R/$name/slurm.conf" <<END
$untracked
$accounting
PartitionName=cpu Nodes=${name}1 Default=YES
END
done

cluster main cpu1 cpu2 gpu1 gpu2 lane1 lane2 spare grace whole pair{1..4} >"$R/main.conf"
# Slurm reaches cgroup v2 only through systemd.
cgroups=0 tracking=$untracked
if [ -w /sys/fs/cgroup/freezer ] && [ -w /sys/fs/cgroup/memory ]; then
  cgroups=1 tracking=$'ProctrackType=proctrack/cgroup\nTaskPlugin=task/cgroup'
fi
cat "$R/main.conf" - >"$SLURM_CONF" <<END
$tracking
PartitionName=cpu Nodes=cpu[1-2] Default=YES
PartitionName=capped Nodes=cpu[1-2] MaxMemPerCPU=256
PartitionName=brief Nodes=cpu[1-2] MaxTime=1
PartitionName=whole Nodes=whole OverSubscribe=EXCLUSIVE
PartitionName=gpu-small Nodes=gpu1
PartitionName=gpu-brief Nodes=gpu[1-2] MaxTime=5
PartitionName=gpu-wide Nodes=gpu[1-2] DefCpuPerGPU=4
PartitionName=lane-1 Nodes=lane1
PartitionName=lane-2 Nodes=lane2
PartitionName=spare-low Nodes=spare
PartitionName=spare-high Nodes=spare PriorityTier=2
PartitionName=grace-low Nodes=grace GraceTime=60
PartitionName=grace-high Nodes=grace PriorityTier=2
PartitionName=cancel-low Nodes=pair[1-2] GraceTime=60
PartitionName=cancel-high Nodes=pair[1-2] PriorityTier=2
PartitionName=requeue-low Nodes=pair[3-4] PreemptMode=REQUEUE
PartitionName=requeue-high Nodes=pair[3-4] PriorityTier=2
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
$accounting
AccountingStorageEnforce=limits
AccountingStorageTRES=gres/gpu
END
# Stand-ins for GPUs (Slurm wants character devices): scheduled, but of no use.
ln -s /dev/full "$R/gpu/0"; ln -s /dev/zero "$R/gpu/1"
echo "NodeName=gpu[1-2] Name=gpu File=$R/gpu/[0-1]" >"$R/main/gres.conf"

password=$(head -c 16 /dev/urandom | od -An -tx1 | tr -d ' \n')
( umask 077
  cat >"$R/main/slurmdbd.conf" <<END
AuthType=auth/munge
AuthInfo=socket=$R/munge.sock
CommunicationParameters=NoInAddrAny
DbdHost=localhost
DbdAddr=127.0.0.1
DbdPort=$dbd
$plugins
# Root is exempt.
MaxQueryTimeRange=10-0
SlurmUser=root
PidFile=$R/main/ctld/dbd-pid
LogFile=$S/log/slurmdbd.file.log
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort=$db
StorageUser=slurm
StoragePass=$password
END
  echo "GRANT ALL ON slurm_acct_db.* TO slurm@'127.0.0.1' IDENTIFIED BY '$password';" >"$R/init.sql" )

say "starting"
spawn unshare env -i S="$S" SLURM_CONF="$SLURM_CONF" DB_PORT="$db" PATH="$commands/usr/sbin:/usr/bin:/sbin:/bin" \
  unshare --pid --uts --fork --kill-child --mount-proc bash "$HERE/slurm-init.sh"
await 10 "the namespaces" pgrep -P "$(pid_of unshare)"
record init "$(pgrep -P "$(pid_of unshare)")"
settled() { [ -e "$R/started" ] || ! alive init; }
await 180 "the daemons" settled
alive init || die "start failed: $(tail -n 3 "$S/log/unshare.log")"
idle() { [ "$("$R/$1/bin/sinfo" -h -o %t)" = idle ]; }
for name in main plain origin sibling; do await 60 "idle nodes" idle $name; done
for line in 'account research' 'user root account=research' 'qos minute MaxWall=1' \
  'qos strict MaxWall=1 Flags=DenyOnLimit' 'federation pair clusters=origin,sibling'; do
  # shellcheck disable=SC2086 # a list of words
  sacctmgr -i add $line >>"$S/log/accounts.log" 2>&1 || die "cannot add the $line: see $S/log/accounts.log"
done
sacctmgr -i modify user root set qos+=minute,strict >>"$S/log/accounts.log"
tee "$R/env" <<END
export SLURM_CONF=$SLURM_CONF
export TEST_SLURM_MAIN=$R/main/bin
export TEST_SLURM_PLAIN=$R/plain/bin
export PATH=$commands\$PATH
export TEST_SLURM_ORIGIN=$R/origin/bin
export TEST_SLURM_CGROUPS=$cgroups
export TEST_SLURM_IMAGE=$R/image
export TEST_APPTAINER=$apptainer
END
