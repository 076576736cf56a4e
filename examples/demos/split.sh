#!/bin/sh
# Runs split learning in four processes on loopback, once for each of the trials in TRIALS:
#
#   sequential, parallel, swarm   the peers must end with the same front, its held-out loss must
#                                 fall, and its accuracy must be at least MIN_ACCURACY
#   failover                      the same for three, after the swarm's second server is killed
#   resume                        two that are stopped by a signal must go on from their round
#   battery                       a swarm must last 1.5 times the rounds of a fixed server
#
#   [TRIALS='parallel swarm'] [MIN_ACCURACY=85] sh examples/demos/split.sh build/split [FLAG]...
# shellcheck source=examples/common/processes.sh
. "$(dirname "$0")/../common/processes.sh"
[ $# -gt 0 ] || fail "give it the split program, and any flags"

start_all() {
    unset HIVE_PEERS
    start_first peer0 "$@" --shard 0 --server
    for shard in 1 2 3; do
        start "peer$shard" "$@" --shard "$shard"
    done
}

# check_end NAME...
check_end() {
    await "$@"
    grep -E '^(round|  client)' "$work/$1"
    check_equal_models "$@"
    check_learning "$1"
}

learn() {
    start_all "$@"
    check_end peer0 peer1 peer2 peer3
}

# await_any PATTERN NAME...: sets $found to the first of them that has printed a line that matches.
await_any() {
    pattern=$1
    shift
    while :; do
        alive=false
        for found in "$@"; do
            ! running "$found" || alive=true
            ! grep -q "$pattern" "$work/$found" || return 0
        done
        $alive || fail "no peer printed \"$pattern\""
        sleep 0.02
    done
}

fail_over() {
    start_all "$@" --deadline-ms 5000 --rounds 20 # enough that the kill comes before the end
    await_any '^serving round 2$' peer1 peer2 peer3
    crash "$found"
    echo "$found served round 2, and was killed"
    # shellcheck disable=SC2046
    check_end $(echo peer0 peer1 peer2 peer3 | sed "s/$found//")
}

# Sets $rounds to how many were completed before the first battery was empty.
count_battery_rounds() {
    start_all "$@" --rounds 1000
    await_any 'battery is empty' peer0 peer1 peer2 peer3
    rounds=$(sed -n 's/^the battery is empty after \([0-9]*\) .*/\1/p' "$work"/peer? | sort -n | head -n 1)
    for name in peer0 peer1 peer2 peer3; do
        kill -KILL "$(cat "$work/$name.pid")" 2>/dev/null || true
        reap "$name"
    done
}

compare_batteries() {
    count_battery_rounds "$@"
    fixed=$rounds
    count_battery_rounds "$@" --rotate
    echo "the first battery lasted $fixed rounds with a fixed server, and $rounds with rotation"
    [ "$fixed" -gt 0 ] || fail "the batteries are too small to compare"
    [ $((2 * rounds)) -ge $((3 * fixed)) ] || fail "that is under 1.5 times as many"
}

start_saving_pair() {
    unset HIVE_PEERS
    start_first peer0 "$@" --group-size 2 --checkpoint "$work/saved0" --server
    start peer1 "$@" --group-size 2 --checkpoint "$work/saved1" --shard 1
}

resume() {
    start_saving_pair "$@" --rounds 1000000
    await_line peer1 '^round  *3 '
    interrupt INT peer0
    interrupt TERM peer1
    last=$(reached peer0 | tail -n 1)
    start_saving_pair "$@" --rounds $((last + 3))
    await peer0 peer1
    check_resumed peer0 $((last + 1))
    check_equal_models peer0 peer1
}

for trial in ${TRIALS:-sequential parallel swarm failover}; do
    echo "== $trial"
    case $trial in
    sequential) learn "$@" ;;
    parallel) learn "$@" --parallel ;;
    swarm) learn "$@" --parallel --rotate ;;
    failover) fail_over "$@" --parallel --rotate ;;
    resume) resume "$@" ;;
    battery) compare_batteries "$@" ;;
    *) fail "there is no trial \"$trial\"" ;;
    esac
done
