#!/bin/sh
# usage: isolate.sh COMMAND...
# Runs a benchmark under Reno, in network and mount namespaces that end with it. On loopback, BBR's
# pacing slows every method by a different amount. Where it can't, it runs the command as it is.
set -eu

if [ "${BENCH_ISOLATED:-}" = yes ]; then
    ip link set lo up
    echo reno >/proc/sys/net/ipv4/tcp_congestion_control
    # Only for counting system calls, which says so itself if this was refused.
    mount -t tracefs tracefs /sys/kernel/tracing 2>/dev/null || true
    exec "$@"
fi

PATH=$PATH:/usr/sbin:/sbin
user=
[ "$(id -u)" -eq 0 ] || user=--map-root-user
if BENCH_ISOLATED=yes unshare $user --net --mount sh "$0" true 2>/dev/null; then
    BENCH_ISOLATED=yes exec unshare $user --net --mount sh "$0" "$@"
fi
echo "No network namespace (that takes unshare, ip and the right to use them), so no choice of Reno."
exec "$@"
