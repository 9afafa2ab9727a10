#!/usr/bin/env bash
# rootfs.sh ROOT [BINARY...]: makes the new folder ROOT the root file system of a test image.
# It holds busybox and each BINARY in /bin, and the libraries that those need.
set -euo pipefail
. "$(dirname "$(realpath "$0")")/lib.sh"
[ $# -gt 0 ] || die "usage: ${0##*/} ROOT [BINARY...]"
root=$1; shift
mkdir -p "$(dirname "$root")"; mkdir -m 755 "$root"
S=$(dirname "$root") apt_need busybox-static

add() {
  local library
  [ -x "$1" ] || die "$1 is not a program"
  install -D -m 755 --no-target-directory "$1" "$root/bin/${1##*/}"
  # ldd fails on a static binary, which needs nothing.
  for library in $({ ldd "$1" 2>/dev/null || true; } | grep -o '/[^ ]*'); do
    install -D -m 755 "$library" "$root$library"
  done
}

for binary in /bin/busybox "$@"; do add "$binary"; done
for applet in $(/bin/busybox --list); do
  [ -e "$root/bin/$applet" ] || ln -s busybox "$root/bin/$applet"
done
mkdir -m 755 "$root/etc"; mkdir -m 1777 "$root/tmp"
printf '%s\n' root:x:0:0:root:/:/bin/sh nobody:x:65534:65534:nobody:/:/bin/false >"$root/etc/passwd"
echo 'hosts: files dns' >"$root/etc/nsswitch.conf"
