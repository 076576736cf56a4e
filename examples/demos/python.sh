#!/bin/sh
# Trains a convolutional network on Fashion-MNIST from Python in three ways: with a server, among
# peers, and split. Each role is killed once in mid-run, and starts again. A way fails unless it
# reaches MIN_ACCURACY, in whole percent.
#
#   [MIN_ACCURACY=87] sh examples/demos/python.sh build/hive python3 [FLAG]...
# shellcheck source=examples/common/processes.sh
. "$(dirname "$0")/../common/processes.sh"
[ $# -ge 2 ] || fail "give it the hive command, a Python with the package, and any flags"
start_first seed "$1" node 2>/dev/null
python=$2
shift 2

# play NAME SCRIPT ROLE FLAG...: a peer of the run $way, whose progress bar is in its output.
play() {
    name=$1
    script=$(dirname "$0")/../python/$2
    shift 2
    start "$name" sh -c 'exec "$@" 2>&1' sh "$python" -B "$script" "$@" --name "$way" \
        --rounds 6 --checkpoint "$work/$way-$name.safetensors"
}

# revive ROUND NAME SCRIPT ROLE FLAG...: kills it once it has reached that round, and starts it again.
revive() {
    await_line "$2" "round [$1-9] of"
    crash "$2"
    echo "killed $2"
    shift
    play "$@"
}

# conclude NAME...: the first is the one that was killed last.
conclude() {
    await "$@"
    cat "$work/$1"
    ! grep -q "round 1 of" "$work/$1" || fail "$1 began again from the first round"
    accuracy=$(sed -n 's/^accuracy \([0-9]*\).*/\1/p' "$work/$1")
    [ "$accuracy" -ge "${MIN_ACCURACY:-0}" ] || fail "the accuracy is below ${MIN_ACCURACY:-0}%"
}

echo "With a server:"
way=server
play server federated.py server "$@"
play worker0 federated.py worker "$@"
play worker1 federated.py worker --shard 1 "$@"
revive 1 worker1 federated.py worker --shard 1 "$@"
revive 3 server federated.py server "$@"
conclude server worker0 worker1
check_equal_models server worker0 worker1

printf '\nAmong peers:\n'
way=peers
play peer0 federated.py peer "$@"
play peer1 federated.py peer --shard 1 "$@"
revive 2 peer0 federated.py peer "$@"
conclude peer0 peer1

printf '\nSplit:\n'
way="split"
play server split.py server "$@"
play client0 split.py client "$@"
play client1 split.py client --shard 1 "$@"
revive 1 client1 split.py client --shard 1 "$@"
revive 3 server split.py server "$@"
conclude server client0 client1
