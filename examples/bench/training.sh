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
SEEDS='1 2 3'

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

# note_run NAME...: appends the run's accuracy, examples and bytes to the row's.
note_run() {
    await "$@"
    check_equal_models "$@" >/dev/null
    echo "$(figures peer0 accuracy | tail -n 1) $(total computed "$@") $(total sent "$@")" \
        >>"$work/row"
}

# print_row TITLE MARGIN [LEAST_SAVING]: the means, beside the accuracy of the first row and the
# bytes of the second.
print_row() {
    awk '{ for (i = 1; i <= 3; i++) sums[i] += $i }
        END { printf "%.3f %.0f %.0f\n", sums[1] / NR, sums[2] / NR, sums[3] / NR }' \
        "$work/row" >>"$work/means"
    rm "$work/row"
    awk -v title="$1" -v margin="$2" -v least="${3:-0}" -v totals="${totals:-}" '
        NR == 1 { alone = $1 }
        NR == 2 { whole = $3 }
        END {
            saving = $3 > 0 ? whole / $3 : 0
            sums = totals == "no" ? "" : sprintf("%9.0f %9.1f %6.1f", $2, $3 / 1e6, saving)
            printf "%-38s %7.2f%% %+6.2f %26s   %s\n", title, $1, $1 - alone, sums,
                (alone - $1 <= margin && saving >= least ? "met" : "MISSED")
        }' "$work/means"
}

# row TITLE MARGIN LEAST_SAVING FLAG...
row() {
    title=$1
    margin=$2
    least=$3
    shift 3
    for seed in $SEEDS; do
        start_peers --seed "$seed" "$@"
        note_run peer0 peer1 peer2 peer3
    done
    print_row "$title" "$margin" "$least"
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
    note_run peer0 peer1 peer2 peer3
    print_row "Gradients, $kills kills 5 s apart" 1
}

printf '%-38s %8s %6s %9s %9s %6s\n' "" accuracy points examples "MB sent" fewer
launch=start
for seed in $SEEDS; do
    start_peer 0 --seed "$seed" --group-size 1 --batch-size 256 --steps "$BATCHES"
    note_run peer0
done
print_row "One process" 0
set -- --steps "$BATCHES"
row "Gradients" 1 0 "$@"
row "Gradients, 8-bit, error feedback" 1 0 "$@" --codec 8bit --error-feedback
row "Gradients, overlap" 2 0 "$@" --overlap --momentum 0.5 --rate 0.15
row "PowerSGD, rank 4" 0.7 0 "$@" --rank 4
set -- --mode local --batches 8 --steps $((BATCHES / 8))
row "Local steps, 8 batches" 1 0 "$@"
row "Local steps, 8 batches, overlap" 2 0 "$@" --overlap
set -- --mode diloco --batches 64 --steps $((BATCHES / 64))
row "DiLoCo, 64 batches" 0.5 0 "$@"
row "DiLoCo, 64 batches, 4-bit" 0.5 200 "$@" --codec 4bit
row "DiLoCo, 64 batches, overlap" 0.5 0 "$@" --overlap
row_with_kills
