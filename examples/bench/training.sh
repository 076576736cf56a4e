#!/bin/sh
# usage: training.sh TRAIN FOLDER
# Trains on the IDX files in FOLDER with four peers in every mode, and compares each run with one
# process that computes as many examples.
# shellcheck source=examples/common/processes.sh
. "$(dirname "$0")/../common/processes.sh"
[ $# -eq 2 ] || fail "give it the train program and a folder of IDX files"
program=$1
folder=$2

BATCHES=4096 # of each peer, with 64 examples each

start_peer() {
    shard=$1
    shift
    "$launch" "peer$shard" "$program" --idx "$folder" --batch-size 64 --rate 0.05 --reports 1 \
        --shard "$shard" "$@"
}

start_peers() {
    unset HIVE_PEERS
    launch=start_first
    start_peer 0 "$@"
    launch=start
    for shard in 1 2 3; do
        start_peer "$shard" "$@"
    done
}

# total WORD NAME...: the sum of the numbers that follow the word.
total() {
    word=$1
    shift
    (cd "$work" && sed -n "s/.*$word \([0-9]*\) .*/\1/p" "$@") |
        awk '{ sum += $1 } END { printf "%.0f", sum }'
}

# print_row TITLE MARGIN NAME...
print_row() {
    title=$1
    margin=$2
    shift 2
    await "$@"
    check_equal_models "$@" >/dev/null
    accuracy=$(figures peer0 accuracy | tail -n 1)
    alone=${alone:-$accuracy}
    awk -v title="$title" -v accuracy="$accuracy" -v alone="$alone" -v margin="$margin" \
        -v examples="$(total computed "$@")" -v bytes="$(total sent "$@")" -v totals="${totals:-}" '
        BEGIN {
            sums = totals == "no" ? "" : sprintf("%9.0f %9.1f", examples, bytes / 1e6)
            printf "%-38s %7.2f%% %+6.2f %19s   %s\n", title, accuracy, accuracy - alone, sums,
                (alone - accuracy <= margin ? "met" : "MISSED")
        }'
}

# row TITLE MARGIN FLAG...
row() {
    title=$1
    margin=$2
    shift 2
    start_peers "$@"
    print_row "$title" "$margin" peer0 peer1 peer2 peer3
}

# Kills and restarts the peers other than the first in turn, until nine tenths of the run are done.
# A step without one has fewer examples. Killed peers print no totals, so this row has none.
row_with_kills() {
    set -- --steps "$BATCHES" --min-peers 3 --reports 10
    start_peers "$@"
    kills=0
    while sleep 5 && [ "$(grep -c '^step' "$work/peer0")" -lt 10 ] && running peer0; do
        killed=$((kills % 3 + 1))
        crash "peer$killed"
        start_peer "$killed" "$@"
        kills=$((kills + 1))
    done
    totals=no
    print_row "Gradients, $kills kills 5 s apart" 1 peer0 peer1 peer2 peer3
}

printf '%-38s %8s %6s %9s %9s\n' "" accuracy points examples "MB sent"
launch=start
start_peer 0 --group-size 1 --batch-size 256 --steps "$BATCHES"
print_row "One process" 0 peer0
row "Gradients" 1 --steps "$BATCHES"
row "Gradients, 8-bit, error feedback" 1 --steps "$BATCHES" --codec 8bit --error-feedback
row "Gradients, overlap" 2 --steps "$BATCHES" --overlap --momentum 0.5 --rate 0.15
row "Local steps, 8 batches" 1 --mode local --batches 8 --steps $((BATCHES / 8))
row "Local steps, 8 batches, overlap" 2 --mode local --batches 8 --steps $((BATCHES / 8)) --overlap
row "DiLoCo, 64 batches" 1 --mode diloco --batches 64 --steps $((BATCHES / 64))
row "DiLoCo, 64 batches, overlap" 2 --mode diloco --batches 64 --steps $((BATCHES / 64)) --overlap
row_with_kills
