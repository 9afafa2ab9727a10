# shellcheck shell=bash
# Shared by the *-up.sh and *-down.sh scripts. Progress goes to stderr; stdout
# carries only `export` lines, so:  vars=$(./x-up.sh DIR) && eval "$vars"

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }
die() { say "$*"; exit 1; }
need_root() { [ "$(id -u)" = 0 ] || die "must run as root"; }

# use_state DIR NAME: sets S to DIR/NAME and locks it until the script ends.
use_state() {
  [ -n "$1" ] || die "usage: ${0##*/} STATE_DIR"
  S=$(realpath -m -- "$1")/$2
  [[ $S =~ ^[A-Za-z0-9_./-]+$ ]] || die "the state directory may contain only letters, digits and _ . / -"
  mkdir -p "$S"
  exec 9>"$S/lock"
  flock 9
}

# Stands between a script's installing and its starting.
installed() { [ -z "${INSTALL_ONLY:-}" ] || exit 0; }

# Installs only missing packages, so nothing in use is upgraded by name.
apt_need() {
  local p missing=()
  for p; do
    [ "$(dpkg-query -W -f '${db:Status-Status}' "$p" 2>/dev/null)" = installed ] || missing+=("$p")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  say "installing ${missing[*]}"
  { apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "${missing[@]}"; } \
    >"$S/apt.log" 2>&1 9>&- || die "apt-get failed: see $S/apt.log"
}

# Start time of a live process; with the pid, it guards against pid reuse.
born() {
  local stat fields
  { stat=$(<"/proc/$1/stat"); } 2>/dev/null || return 0
  read -ra fields <<<"${stat##*) }"
  [ "${fields[0]}" = Z ] || echo "${fields[19]}"
}
record() { echo "$2 $(born "$2")" >"$S/run/$1.pid"; }
pid_of() { cut -d' ' -f1 "$S/run/$1.pid"; }
alive() {
  local pid start
  [ -f "$S/run/$1.pid" ] && read -r pid start <"$S/run/$1.pid" &&
    [ -n "$start" ] && [ "$(born "$pid")" = "$start" ]
}

# spawn NAME COMMAND...: starts a daemon, logging to $S/log/NAME.log.
spawn() {
  local name=$1; shift
  setsid "$@" </dev/null >"$S/log/$name.log" 2>&1 9>&- &
  record "$name" $!
  disown
}

# stop NAME: TERM, and after 10 s KILL, to the recorded pid only.
stop() {
  local sig
  for sig in TERM KILL; do
    alive "$1" || break
    kill -"$sig" "$(pid_of "$1")" 2>/dev/null || true
    for _ in {1..100}; do alive "$1" || break; sleep 0.1; done
  done
  if alive "$1"; then die "could not stop $1"; fi
  rm -f "$S/run/$1.pid"
}

# await SECONDS WHAT COMMAND...
await() {
  local end=$((SECONDS + $1)) what=$2; shift 2
  until "$@" >/dev/null 2>&1; do
    [ $SECONDS -lt $end ] || die "timed out waiting for $what: see $S/log"
    sleep 0.2
  done
}

# free_ports N: N loopback ports that are free now.
free_ports() {
  python3 -c '
import socket, sys
socks = [socket.create_server(("127.0.0.1", 0)) for _ in range(int(sys.argv[1]))]
print(*(s.getsockname()[1] for s in socks))' "$1"
}

# new_venv DIR. Debian's Python is an optimised build, a fifth faster than one made with the defaults.
new_venv() {
  apt_need python3-venv python3-dev
  [ -x "$1/bin/python" ] || /usr/bin/python3 -m venv "$1"
}

# venv_need DIR PACKAGE...: a Python virtual environment in DIR that holds the packages.
# uv unpacks PyTorch's gigabytes in a fraction of pip's time, and shares files between environments.
venv_need() {
  local dir=$1 uv=${S%/*}/uv; shift
  [ "$(cat "$dir/wanted" 2>/dev/null)" != "$*" ] || return 0
  new_venv "$dir"
  say "installing $* into $dir"
  { { [ -x "$uv/bin/uv" ] || flock "$uv.lock" python3 -m pip install --target "$uv" uv; } &&
    "$uv/bin/uv" pip install --system-certs --cache-dir "$uv/cache" --python "$dir/bin/python" "$@"; } \
    >"$S/pip.log" 2>&1 9>&- || die "installing failed: see $S/pip.log"
  echo "$*" >"$dir/wanted"
}
