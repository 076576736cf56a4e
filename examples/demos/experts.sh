#!/bin/sh
# Runs a trainer and three hosts of experts on loopback. One host is killed in mid-run, and starts
# again from its checkpoints. It fails unless the held-out loss falls, the accuracy is at least
# MIN_ACCURACY, in whole percent, and the host serves again.
#
#   [MIN_ACCURACY=85] sh examples/demos/experts.sh build/hive 'HOST COMMAND' 'TRAINER COMMAND'
# shellcheck source=examples/common/processes.sh
. "$(dirname "$0")/../common/processes.sh"
[ $# -eq 3 ] || fail "give it the hive command, the command of a host, and that of the trainer"
hive=$1

# start_host SHARD COMMAND
start_host() {
    # shellcheck disable=SC2086
    start "host$1" $2 --name demo --shard "$1" --checkpoint "$work/saved$1"
}

# await_hosts COUNT: until so many serve four experts each, and answer.
await_hosts() {
    tries=0
    until [ "$("$hive" experts demo 2>/dev/null | tee "$work/grid" | grep -c ' ms$')" -eq $((4 * $1)) ]; do
        [ $((tries += 1)) -lt 200 ] || fail "$1 hosts don't serve: $(cat "$work/grid")"
        sleep 0.3
    done
}

# await_reports COUNT
await_reports() {
    until [ "$(grep -c 'held-out loss' "$work/trainer")" -ge "$1" ]; do
        running trainer || fail "the trainer has ended: $(cat "$work/trainer")"
        sleep 0.02
    done
}

start_first seed "$hive" node 2>/dev/null
for shard in 0 1 2; do
    start_host "$shard" "$2"
done
await_hosts 3
# shellcheck disable=SC2086
start trainer $3 --name demo
await_reports 3
crash host1
echo "host 1 was killed"
await_reports 4
start_host 1 "$2"
await trainer
grep 'held-out loss' "$work/trainer"
check_learning trainer
await_hosts 3
cat "$work/grid"
