#!/bin/sh
# Tests the server example on loopback: early stop, JSON lines, extra work, and workers that fail.
#
#   sh .ci/server_test.sh build/server
. examples/common/processes.sh
program=${1:?give it the server program}
head -c 20000 hive.h >"$work/text"

# start_server FLAG...: starts a server, which the workers that follow will join.
start_server() {
    unset HIVE_PEERS
    start_first server "$program" --text "$work/text" --json "$work/rounds" "$@"
}

# start_worker SHARD FLAG...
start_worker() {
    start "worker$1" "$program" --text "$work/text" --worker --shard "$@"
}

# expect COUNT FILE PATTERN: that many of the file's lines match.
expect() {
    count=$(grep -c "$3" "$work/$2") || true
    [ "$count" -eq "$1" ] || fail "$2 has $count lines with $3, not $1: $(cat "$work/$2")"
}

# stop_early ACCURACY ROUNDS STOPPED: a run of 8 rounds that is judged after the sixth.
stop_early() {
    start_server --group-size 1 --rounds 8 --epochs 0.1 --overlap \
        --stop-round 6 --stop-accuracy "$1"
    start_worker 0 --group-size 1
    await server worker0
    expect "$2" rounds '^{"round":.*"accuracy_percent":.*"training_ms":.*"communication_ms":.*}$'
    best=$(figures server accuracy | sed 1d | sort -n | tail -n 1)
    expect 1 rounds "^{\"rounds\":$2,\"stopped_early\":$3,\"best_accuracy_percent\":$best,\"total_ms"
    check_equal_models server worker0 >/dev/null
}

stop_early 99 6 true
stop_early 1 8 false
echo "it stops early only below the threshold"

# An update after every example makes a worker many times slower.
start_server --group-size 2 --rounds 2 --epochs 0.1 --extra-work
start_worker 0 --group-size 2
start_worker 1 --group-size 2 --batch-size 1 --rate 0.001
await server worker0 worker1
expect 1 worker0 ': 0.1 epochs$'
expect 2 worker1 ': 0.1 epochs$'
echo "only the faster worker gets extra work"

# With such a batch, the worker's first round is far from over when the signal comes.
for signal in KILL STOP; do
    start_server --group-size 2 --rounds 3 --epochs 0.1 --deadline-ms 2000
    start_worker 0 --group-size 2
    start_worker 1 --group-size 2 --batch-size 1000000
    await_line worker1 '^round 1:'
    kill -"$signal" "$(cat "$work/worker1.pid")"
    await server worker0
    kill -KILL "$(cat "$work/worker1.pid")" 2>/dev/null || true
    reap worker1
    expect 1 rounds '"workers":1,"missing":1,'
    expect 2 rounds '"workers":1,"missing":0,'
    check_equal_models server worker0 >/dev/null
done
echo "a killed or frozen worker is waited for once"

start_server --group-size 2 --rounds 2 --epochs 0.1 2>>"$work/complaints"
start_worker 0 --group-size 2
start_worker 1 --group-size 2 --hidden 32 2>>"$work/complaints"
await server worker0
reap worker1
[ "$status" -eq 1 ] || fail "a worker with another model ended with status $status"
expect 2 complaints '("weights") should be'
echo "a worker with another model is refused, and both ends name the tensor"

# Two of the three change nothing, so neither does their median.
set -- --group-size 3 --rounds 1 --epochs 0.1
start_server "$@" --aggregator median
start_worker 0 "$@"
start_worker 1 "$@" --rate 0
start_worker 2 "$@" --rate 0
await server worker0 worker1 worker2
[ "$(figures server loss | uniq | wc -l)" -eq 1 ] || fail "no median: $(cat "$work/server")"
echo "it takes the median"

# restart FLAG...: a server that was stopped starts again at its address.
restart() {
    start server "$program" --text "$work/text" --listen "$HIVE_PEERS" "$@"
}

set -- --group-size 1 --rounds 1000000 --epochs 0.01
start_server "$@" --checkpoint "$work/served"
start_worker 0 "$@" --checkpoint "$work/worked"
await_line worker0 '^round 3:'
interrupt INT server
round=$(reached server | tail -n 1)
restart "$@" --checkpoint "$work/served"
await_line server "^round  *$((round + 2)) "
check_resumed server "$round"
crash server
interrupt TERM worker0

# Now only the worker's file has the model.
round=$((round + 1))
start_server "$@"
start_worker 0 "$@" --checkpoint "$work/worked"
await_line server '^loaded round'
await_line worker0 '^round'
check_resumed worker0 "$round"
crash worker0
interrupt TERM server
echo "a server and a worker save on a signal, and a server goes on from either's file"
