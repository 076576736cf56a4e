#!/bin/sh
# Tests the train example on loopback, in two builds that round differently.
#
#   sh examples/train_test.sh build/check/train-plain build/check/train-fast
# shellcheck source=examples/processes.sh
. "$(dirname "$0")/processes.sh"
plain=${1:?give it two builds of the train program}
fast=${2:?give it two builds of the train program}
head -c 5000 "$(dirname "$0")/../hive.h" >"$work/text"
set -- --text "$work/text" --hidden 8 --batch-size 16 --wait 60

# The test below means something only if the builds differ.
start plain "$plain" "$@" --group-size 1 --steps 40
start fast "$fast" "$@" --group-size 1 --steps 40
await plain fast
[ "$(grep sha256 "$work/plain")" != "$(grep sha256 "$work/fast")" ] ||
    fail "the two builds compute the same bits"

# A peer may load the other's first weights, and none after that.
together() {
    unset HIVE_PEERS
    start_first plain "$plain" "$@" --group-size 2
    start fast "$fast" "$@" --group-size 2 --shard 1
    await plain fast
    ! grep '^loaded step [1-9]' "$work/plain" "$work/fast" || fail "a peer reloaded"
    check_equal_models plain fast >/dev/null
    check_learning fast >/dev/null
}

together "$@" --steps 120
together "$@" --steps 40 --overlap --momentum 0.5 --codec 8bit --error-feedback
together "$@" --steps 10 --mode local
together "$@" --steps 10 --mode " DiLoCo" --overlap
echo "the two builds train together in every mode, with no reload"

unset HIVE_PEERS
set -- "$@" --checkpoint "$work/saved" --csv "$work/csv" --svg "$work/svg" --reports 4
start first "$fast" "$@" --group-size 1 --steps 20
await first
[ "$(cut -d , -f 1 "$work/csv" | xargs)" = "step 0 5 10 15 20" ] || fail "wrong steps in the CSV"
[ "$(sed 1d "$work/csv" | cut -d , -f 2)" = "$(figures first loss)" ] || fail "wrong losses in the CSV"
grep -Eq "points='64.0,[0-9.]+ 199.0,[0-9.]+ 334.0,[0-9.]+ 469.0,[0-9.]+ 604.0," "$work/svg" ||
    fail "wrong points in the SVG"

start_first resumed "$fast" "$@" --group-size 2 --steps 40
start empty "$plain" "$@" --group-size 2 --steps 40 --shard 1 --seed 7 --checkpoint "$work/absent" \
    --csv /dev/null --svg /dev/null
await resumed empty
for peer in resumed empty; do
    [ "$(figures "$peer" loss | head -n 1)" = "$(figures first loss | tail -n 1)" ] ||
        fail "$peer did not start from the checkpoint: $(cat "$work/$peer")"
done
check_equal_models resumed empty >/dev/null
echo "it writes its curve, and an empty peer adopts another's checkpoint"
