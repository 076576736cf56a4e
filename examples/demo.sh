#!/bin/sh
# Trains one model in four processes on loopback. Fails unless they end with the same model, its
# held-out loss fell, and its accuracy is at least MIN_ACCURACY, in whole percent.
#
#   [MIN_ACCURACY=87] sh examples/demo.sh build/train [FLAG]...
# shellcheck source=examples/processes.sh
. "$(dirname "$0")/processes.sh"
[ $# -gt 0 ] || fail "give it the train program, and any flags"

start_first peer0 "$@" --wait 20 --shard 0
echo "peer0 listens on $HIVE_PEERS, and the others know only that"
for shard in 1 2 3; do
    start "peer$shard" "$@" --wait 20 --shard "$shard"
done
await peer0 peer1 peer2 peer3
grep '^step' "$work/peer0"
check_equal_models peer0 peer1 peer2 peer3
check_learning peer0
