#!/bin/sh
# usage: isolate.sh sh links.sh ALLREDUCE MBPS,MBPS,... [OPTION]...
# Runs ALLREDUCE on shaped links: each member gets a network namespace, joined to a bridge by a link
# with that rate each way. All of it is inside the namespaces of isolate.sh, and ends with them.
set -eu

if [ "${BENCH_ISOLATED:-}" != yes ]; then
    echo "links.sh: run it under isolate.sh, with iproute2 and the right to make namespaces" >&2
    exit 1
fi
program=$1
rates=$2
shift 2

mount -t tmpfs tmpfs /run
ip link add name switch up type bridge

number=0
for rate in $(echo "$rates" | tr , ' '); do
    number=$((number + 1))
    host=hive-bench-$number
    ip netns add "$host"
    ip link add "port$number" type veth peer name wire netns "$host"
    ip link set "port$number" master switch up
    ip -n "$host" address add "10.77.0.$number/24" dev wire
    ip -n "$host" link set wire up
    ip -n "$host" link set lo up
    ip netns exec "$host" sh -c 'echo reno >/proc/sys/net/ipv4/tcp_congestion_control'
    tc -n "$host" qdisc add dev wire root tbf rate "${rate}mbit" burst 128kb latency 20ms
    tc qdisc add dev "port$number" root tbf rate "${rate}mbit" burst 128kb latency 20ms
done

exec "$program" --links "$rates" "$@"
