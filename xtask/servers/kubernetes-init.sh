#!/usr/bin/env bash
# Process 1 of the cluster's namespaces; started by kubernetes-up.sh. When it ends, the
# kernel ends every daemon and pod and drops their mounts and network devices.
set -euo pipefail
[ $$ = 1 ] || { echo "run kubernetes-up.sh instead" >&2; exit 1; }
. "$(dirname "$0")/lib.sh"
R=$S/run P=$S/run/pki
trap 'exit 0' TERM
start() { local name=$1; shift; "$@" >"$S/log/$name.log" 2>&1 & }

hostname node1
# containerd, the kubelet and CNI have some fixed paths: give them private ones.
mount -t tmpfs tmpfs /run
mkdir -p "$R"/var/{lib,log}
mount --bind "$R/var/lib" /var/lib
mount --bind "$R/var/log" /var/log
printf '127.0.0.1 localhost\n%s node1\n' "$NODE_IP" >"$R/hosts"
echo 'nameserver 127.0.0.1' >"$R/resolv.conf"  # closed: no outside name resolves
mount --bind "$R/hosts" /etc/hosts
mount --bind "$R/resolv.conf" /etc/resolv.conf

# The kubelet would set these for the whole machine. Give it private copies.
for kv in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  echo "${kv#*=}" >"/run/sysctl-${kv//[\/=]/-}"
  mount --bind "/run/sysctl-${kv//[\/=]/-}" "/proc/sys/${kv%=*}"
done

# Mounted afresh, each hierarchy is rooted at the caller's cgroup, so that pods
# count against the caller's limits.
[ "$(stat -fc %T /sys/fs/cgroup)" = tmpfs ] || die "only cgroup v1 (or hybrid) hosts are supported"
umount -R /sys/fs/cgroup
mount -t sysfs sysfs /sys
mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
while IFS=: read -r _ controller _; do
  [ -n "$controller" ] || continue
  dir=/sys/fs/cgroup/${controller#name=}
  mkdir "$dir"
  if [[ $controller = name=* ]]; then controller=none,$controller; fi
  mount -t cgroup -o "$controller" cgroup "$dir"
  mkdir -p "$dir/$CGROUP"
  if [ "$controller" = cpuset ]; then
    for f in cpuset.cpus cpuset.mems; do cat "$dir/$f" >"$dir/$CGROUP/$f"; done
  fi
done </proc/self/cgroup
mount --make-rshared /  # shared only within this namespace: unshare made it private first

ip link set lo up
ip link add cni0 address 02:00:0a:f4:00:01 type bridge
ip addr add "$NODE_IP/24" dev cni0
ip link set cni0 up
ip route add 10.96.0.0/24 dev cni0  # services; there is no default route

start etcd etcd --data-dir /run/etcd --logger zap \
  --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 \
  --listen-peer-urls http://127.0.0.1:2380
start containerd containerd --config "$R/containerd.toml"
# Admission policies stand in for Kueue's webhooks.
start apiserver kube-apiserver --etcd-servers http://127.0.0.1:2379 \
  --advertise-address "$NODE_IP" --secure-port 6443 --service-cluster-ip-range 10.96.0.0/24 \
  --tls-cert-file "$P/server.crt" --tls-private-key-file "$P/server.key" --client-ca-file "$P/ca.crt" \
  --authorization-mode RBAC --allow-privileged --service-account-issuer https://kubernetes.default.svc \
  --service-account-key-file "$P/sa.key" --service-account-signing-key-file "$P/sa.key" \
  --feature-gates MutatingAdmissionPolicy=true --runtime-config admissionregistration.k8s.io/v1beta1=true \
  --audit-policy-file "$R/audit.yaml" --audit-log-path "$S/log/audit.log" \
  --kubelet-client-certificate "$P/admin.crt" --kubelet-client-key "$P/admin.key" \
  --kubelet-certificate-authority "$P/ca.crt" --kubelet-preferred-address-types InternalIP
start relay-inner env -C "$R" socat UNIX-LISTEN:api.sock,fork,backlog=128 TCP:127.0.0.1:6443,nodelay
start s3-relay-inner env -C "$R" socat "TCP-LISTEN:$S3_PORT,bind=127.0.0.1,fork" UNIX-CONNECT:s3.sock

await 30 containerd test -S /run/containerd/k8s.sock
for archive in "$R"/images/*.tar; do ctr -a /run/containerd/k8s.sock -n k8s.io images import "$archive"; done
K=$R/kubeconfig.inner
await 90 "the API server" kubectl --kubeconfig "$K" get --raw /readyz

start controller-manager kube-controller-manager --kubeconfig "$K" --leader-elect=false --secure-port 0 \
  --kube-api-qps 200 --kube-api-burst 200 \
  --service-account-private-key-file "$P/sa.key" --root-ca-file "$P/ca.crt" --flex-volume-plugin-dir "$R/volume-plugins"
start scheduler kube-scheduler --kubeconfig "$K" --leader-elect=false --secure-port 0
start kubelet kubelet --kubeconfig "$K" --config "$R/kubelet.yaml" --node-ip "$NODE_IP"
start coredns coredns -conf "$R/Corefile"
start kube-proxy kube-proxy --kubeconfig "$K" --proxy-mode iptables --cluster-cidr 10.244.0.0/24 \
  --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0 \
  --oom-score-adj "$(cat /proc/self/oom_score_adj)"
touch "$R/started"
wait
