#!/usr/bin/env bash
# kubernetes-up.sh STATE_DIR: a one-node Kubernetes cluster with a real kubelet.
#
# The whole cluster lives in its own network, mount, pid, uts, ipc and cgroup
# namespaces (kubernetes-init.sh). It has no link to the host's network: a relay carries
# 127.0.0.1:PORT to the API server through a Unix socket, and another carries the node's loopback
# to moto, for a bucket. A running cluster is reused;
# otherwise an empty one starts. Downloads stay in STATE_DIR/kubernetes/tools.
set -euo pipefail
HERE=$(dirname "$(realpath "$0")")
. "$HERE/lib.sh"
need_root
use_state "${1:-}" kubernetes
case $S in /run/* | /var/lib/* | /var/log/*) die "the cluster hides /run, /var/lib and /var/log: put the state elsewhere" ;; esac
T=$S/tools R=$S/run
PAUSE_IMAGE=localhost/pause:test TEST_IMAGE=localhost/busybox:test
kc() { "$T/conda/bin/kubectl" --kubeconfig "$R/kubeconfig" --cache-dir "$R/cache" --request-timeout 5s "$@"; }

apt_need iproute2 iptables socat openssl libseccomp2 busybox-static
if [ ! -e "$T/done" ]; then
  command -v micromamba >/dev/null || die "needs micromamba, to install Kubernetes from conda-forge"
  say "installing into $T"
  rm -rf "$T"; mkdir -p "$T/debs"
  # Unpacked, not installed: a Docker engine's containerd and runc stay as they are.
  ( micromamba create -y -p "$T/conda" --override-channels -c conda-forge \
      kubernetes-{server,node,client}=1.34.3 etcd coredns &&
    cd "$T/debs" && apt-get update &&
    apt-get download containerd runc containernetworking-plugins catatonit
  ) >"$S/install.log" 2>&1 || die "install failed: see $S/install.log"
  for deb in "$T"/debs/*.deb; do dpkg -x "$deb" "$T/deb"; done
  rm -r "$T/debs"; touch "$T/done"
fi
moto=$(bash "$HERE/moto-up.sh" "$1" 9>&-)
installed

echo "$moto"
s3_port=$(sed -n 's/^export AWS_ENDPOINT_URL=.*://p' <<<"$moto")

# The test image holds the training example, so a cluster from before its last build is of no use.
programs=(); [ ! -x "${TEST_TRAIN:-}" ] || programs=("$TEST_TRAIN")
built=$(cat /dev/null "${programs[@]}" | cksum)$s3_port
if alive init && alive relay && [ "$(cat "$R/built")" = "$built" ] &&
  kc get --raw /readyz >/dev/null 2>&1; then cat "$R/env"; exit; fi
down() { K8S_LOCK_HELD=$S "$HERE/kubernetes-down.sh" "$1"; }
down "$1"

rm -rf "$R" "$S/log"; mkdir -p "$S/log"; mkdir -m 700 "$R"; mkdir "$R"/{pki,cni,images}
trap '[ $? = 0 ] || down "$1"' EXIT

# image NAME REFERENCE CONFIG_JSON: packs $R/images/NAME/root as a `docker save` archive.
image() {
  local d=$R/images/$1
  tar -C "$d/root" -cf "$d/layer.tar" .
  printf '{"architecture":"%s","os":"linux","config":%s,"rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' \
    "$(dpkg --print-architecture)" "$3" "$(sha256sum <"$d/layer.tar" | cut -d' ' -f1)" >"$d/config.json"
  printf '[{"Config":"config.json","RepoTags":["%s"],"Layers":["layer.tar"]}]' "$2" >"$d/manifest.json"
  tar -C "$d" -cf "$d.tar" manifest.json config.json layer.tar
  rm -r "$d"
}
root=$R/images/pause/root
install -D "$T/deb/usr/bin/catatonit" "$root/pause"
image pause $PAUSE_IMAGE '{"Entrypoint":["/pause","-P"]}'
"$HERE/rootfs.sh" "$R/images/busybox/root" "${programs[@]}"
echo "$built" >"$R/built"
image busybox $TEST_IMAGE '{"Env":["PATH=/bin"],"Cmd":["sh"]}'

# These addresses exist only inside the cluster's network namespace.
NODE_IP=10.244.0.1
newkey=(-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30)
cert() {
  openssl req -x509 "${newkey[@]}" -CA "$R/pki/ca.crt" -CAkey "$R/pki/ca.key" -subj "$2" \
    -keyout "$R/pki/$1.key" -out "$R/pki/$1.crt" -addext basicConstraints=CA:FALSE "${@:3}"
}
{
  openssl req -x509 "${newkey[@]}" -subj /CN=test-ca -keyout "$R/pki/ca.key" -out "$R/pki/ca.crt"
  cert server /CN=server -addext extendedKeyUsage=serverAuth \
    -addext "subjectAltName=IP:127.0.0.1,IP:$NODE_IP,IP:10.96.0.1,DNS:localhost,DNS:kubernetes.default.svc"
  cert admin /O=system:masters/CN=admin -addext extendedKeyUsage=clientAuth
  openssl ecparam -name prime256v1 -genkey -noout -out "$R/pki/sa.key"
} 2>"$S/log/openssl.log"
kubeconfig() {
  cat <<END
apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test, user: admin, namespace: default}}]
clusters: [{name: test, cluster: {server: "https://127.0.0.1:$1", certificate-authority-data: $(base64 -w0 "$R/pki/ca.crt")}}]
users: [{name: admin, user: {client-certificate-data: $(base64 -w0 "$R/pki/admin.crt"), client-key-data: $(base64 -w0 "$R/pki/admin.key")}}]
END
}
port=$(free_ports 1)
kubeconfig "$port" >"$R/kubeconfig"
kubeconfig 6443 >"$R/kubeconfig.inner"

CGROUP=k8s-test-$(printf %s "$S" | sha256sum | cut -c1-8)
# Recorded for kubernetes-down.sh: the pods' cgroups are children of this process's own.
while IFS=: read -r _ controller path; do
  controller=${controller#name=}
  echo "/sys/fs/cgroup/${controller:-unified}${path%/}/$CGROUP"
done </proc/self/cgroup >"$R/cgroups"

cat >"$R/containerd.toml" <<END
version = 2
root = "$R/containerd"
state = "/run/containerd"  # a private tmpfs
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs", "io.containerd.snapshotter.v1.btrfs", "io.containerd.snapshotter.v1.devmapper", "io.containerd.snapshotter.v1.zfs"]
[grpc]
address = "/run/containerd/k8s.sock"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$PAUSE_IMAGE"
restrict_oom_score_adj = true  # lowering the score needs CAP_SYS_RESOURCE
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "$T/deb/usr/lib/cni"
conf_dir = "$R/cni"
END
cat >"$R/cni/10-bridge.conflist" <<END
{"cniVersion": "1.0.0", "name": "test", "plugins": [{"type": "bridge", "bridge": "cni0", "isGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "dataDir": "/run/ipam", "ranges": [[{"subnet": "10.244.0.0/24", "gateway": "$NODE_IP"}]],
           "routes": [{"dst": "10.96.0.0/24"}]}}]}
END
cat >"$R/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/k8s.sock
authentication: {x509: {clientCAFile: $R/pki/ca.crt}}
tlsCertFile: $R/pki/server.crt
tlsPrivateKeyFile: $R/pki/server.key
cgroupDriver: cgroupfs
cgroupRoot: /$CGROUP
failCgroupV1: false
failSwapOn: false
oomScoreAdj: $(cat /proc/self/oom_score_adj)
maxOpenFiles: $(ulimit -Hn)
clusterDNS: [$NODE_IP]
clusterDomain: cluster.local
resolvConf: ""
volumePluginDir: $R/volume-plugins
containerLogMonitorInterval: 3s  # the least; a test waits for a log to be rotated
# Imported images cannot be pulled again, and the disk may be shared.
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi, nodefs.available: "0%", imagefs.available: "0%"}
END
# The tests act as service accounts, and count their calls in the API server's own log.
cat >"$R/audit.yaml" <<END
apiVersion: audit.k8s.io/v1
kind: Policy
rules: [{level: Metadata, userGroups: ["system:serviceaccounts"], omitStages: [ResponseStarted, ResponseComplete]}]
END
cat >"$R/Corefile" <<END
cluster.local:53 {
  bind $NODE_IP
  errors
  kubernetes cluster.local {
    kubeconfig $R/kubeconfig.inner test
    ttl 1
  }
}
END

say "starting"
# A clean environment keeps the caller's proxy settings out of the cluster.
spawn unshare env -i S="$S" S3_PORT="$s3_port" NODE_IP=$NODE_IP CGROUP="$CGROUP" HOME="$R" \
  PATH="$T/conda/bin:$T/deb/usr/bin:$T/deb/usr/sbin:/usr/sbin:/usr/bin:/sbin:/bin" \
  unshare --net --mount --pid --uts --ipc --cgroup --fork --kill-child --mount-proc bash "$HERE/kubernetes-init.sh"
await 10 "the namespaces" pgrep -P "$(pid_of unshare)"
record init "$(pgrep -P "$(pid_of unshare)")"
# The relative socket path keeps clear of the 108-byte limit.
spawn relay env -C "$R" socat "TCP-LISTEN:$port,bind=127.0.0.1,reuseaddr,fork,backlog=128,nodelay" UNIX-CONNECT:api.sock
spawn s3-relay env -C "$R" socat UNIX-LISTEN:s3.sock,fork "TCP:127.0.0.1:$s3_port"

settled() { [ -e "$R/started" ] || ! alive init; }
await 120 "the control plane" settled
alive init || die "start failed: $(tail -n 3 "$S/log/unshare.log")"
node_ready() {
  [ "$(kc get node node1 -o 'jsonpath={.status.conditions[?(@.type=="Ready")].status}{.spec.taints}')" = True ]
}
await 90 "the node" node_ready
await 60 "the default service account" kc get serviceaccount default
await 60 "the root CA config map" kc get configmap kube-root-ca.crt

# The tests mostly wait, so more of them run at once than there are cores.
cat >"$R/env" <<END
export KUBECONFIG=$R/kubeconfig
export TEST_KUBECTL=$T/conda/bin/kubectl
export TEST_K8S_IMAGE=$TEST_IMAGE
export TEST_K8S_BARE_IMAGE=$PAUSE_IMAGE
export TEST_K8S_UNPULLABLE_IMAGE=127.0.0.1:1/none
export TEST_K8S_PORT=$port
export TEST_K8S_AUDIT_LOG=$S/log/audit.log
export RUST_TEST_THREADS=8
END
cat "$R/env"
