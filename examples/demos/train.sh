#!/bin/sh
# Trains one model in four processes on loopback, kills one in mid-run, and starts a newcomer.
# Fails unless the four that finish hold the same model, its held-out loss fell, and its accuracy
# is at least MIN_ACCURACY, in whole percent.
#
#   [MIN_ACCURACY=87] sh examples/demos/train.sh build/train [FLAG]...
# shellcheck source=examples/common/processes.sh
. "$(dirname "$0")/../common/processes.sh"
[ $# -gt 0 ] || fail "give it the train program, and any flags"
set -- "$@" --wait 20 --min-peers 3

start_first peer0 "$@" --shard 0
echo "peer0 listens on $HIVE_PEERS, and the others know only that"
for shard in 1 2 3; do
    start "peer$shard" "$@" --shard "$shard"
done

await_line peer0 '^peers: . -> 4'
await_line peer3 '^step  *[1-9]'
crash peer3
echo "killed peer3 in mid-run"
await_line peer0 '^peers: 4 -> 3'

start newcomer "$@" --shard 3 --seed 2
await_line newcomer '^loaded'
echo "started a newcomer with other weights, which $(grep -m 1 '^loaded' "$work/newcomer")"

await peer0 peer1 peer2 newcomer
grep -e '^step' -e '^peers' "$work/peer0"
check_equal_models peer0 peer1 peer2 newcomer
check_learning peer0
