#!/bin/sh
# Runs a parameter server and four workers on loopback, first synchronously and then with overlap.
# Each run fails unless all five end with the same model, its held-out loss fell, and its accuracy
# is at least MIN_ACCURACY, in whole percent. Overlap may lose at most MAX_GAP, in points.
#
#   [MIN_ACCURACY=85 MAX_GAP=1.5] sh examples/demos/server.sh build/server [FLAG]...
# shellcheck source=examples/common/processes.sh
. "$(dirname "$0")/../common/processes.sh"
[ $# -gt 0 ] || fail "give it the server program, and any flags"

# federate COMMAND...: sets $accuracy.
federate() {
    unset HIVE_PEERS
    start_first server "$@" --json "$work/rounds"
    for shard in 0 1 2 3; do
        start "worker$shard" "$@" --worker --shard "$shard"
    done
    await server worker0 worker1 worker2 worker3
    cat "$work/rounds"
    check_equal_models server worker0 worker1 worker2 worker3
    check_learning server
}

echo "Synchronous:"
federate "$@"
synchronous=$accuracy
printf '\nWith overlap:\n'
federate "$@" --overlap
printf '\nthe accuracy is %s%% synchronously, and %s%% with overlap\n' "$synchronous" "$accuracy"
awk "BEGIN { exit ($synchronous - $accuracy > ${MAX_GAP:-100}) }" ||
    fail "overlap lost more than $MAX_GAP points"
