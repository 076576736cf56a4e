#!/bin/sh
# Tests the train example on loopback, in two builds that round differently.
#
#   sh .ci/train_test.sh build/check/train-plain build/check/train-fast
. examples/common/processes.sh
plain=${1:?give it two builds of the train program}
fast=${2:?give it two builds of the train program}
head -c 5000 hive.h >"$work/text"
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
together "$@" --steps 120 --rank 2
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

unset HIVE_PEERS
set -- "$fast" --text "$work/text" --hidden 8 --batch-size 16 --steps 100000000 --reports 1 \
    --group-size 2

# resumes FILE LEAST COMMAND...: alone, from that step or a later one.
resumes() {
    file=$1 least=$2
    shift 2
    unset HIVE_PEERS
    start again "$@" --min-peers 1 --checkpoint "$file"
    await_line again '^step'
    crash again
    check_resumed again "$least"
}

# The only report is that of step 0, so what the files hold was saved for another reason.
start_first alone "$@" --checkpoint "$work/failed" --wait 2 2>"$work/complaints"
start stopped "$@" --shard 1 --checkpoint "$work/interrupted"
await_line stopped '^peers: 0 -> 2'
interrupt INT stopped
reap alone
[ "$status" -eq 1 ] || fail "a peer that was left alone ended with status $status"
grep -q 'too few' "$work/complaints" || fail "$(cat "$work/complaints")"
resumes "$work/failed" 1 "$@"
resumes "$work/interrupted" 1 "$@"

start_first waiting "$@" --checkpoint "$work/unstarted"
interrupt TERM waiting
[ -e "$work/unstarted" ] || fail "a peer that was waiting saved nothing"
unset HIVE_PEERS

start killed "$@" --min-peers 1 --checkpoint "$work/regular" --save-every 0.01
await_line killed '^peers'
rm "$work/regular"
await_file "$work/regular" killed
crash killed
resumes "$work/regular" 1 "$@"
echo "it saves regularly, on an error, and on a signal while it trains or waits"

# Plain weights that are finite, but of up to 10^10. A save would add the run's fields to them.
{
    printf '\110\0\0\0\0\0\0\0%-72s' \
        '{"weights":{"dtype":"F32","shape":[14600],"data_offsets":[0,58400]}}'
    yes PPPPPPP | head -c 58400
} >"$work/huge"
cp "$work/huge" "$work/before"
! "$@" --min-peers 1 --checkpoint "$work/huge" >/dev/null 2>"$work/complaints" ||
    fail "a run with huge weights succeeded"
grep -q 'has diverged' "$work/complaints" || fail "$(cat "$work/complaints")"
cmp -s "$work/huge" "$work/before" || fail "a model that had diverged was saved"
echo "a model that has diverged leaves the checkpoint alone"

# The checkpoint is past this run's end, which the library warns of.
"$@" --min-peers 1 --checkpoint "$work/saved" --steps 1 >/dev/null 2>"$work/complaints"
grep -q '^train: warning: ' "$work/complaints" || fail "no warning: $(cat "$work/complaints")"

# Peers must agree on the aggregator, and either may be the one that leaves.
set -- "$@" --steps 1 --wait 20
start_first median "$@" --aggregator median 2>>"$work/complaints"
start mean "$@" --shard 1 2>>"$work/complaints"
while running median && running mean; do
    sleep 0.02
done
grep -q aggregator "$work/complaints" || fail "a mean met a median: $(cat "$work/complaints")"
echo "it shows the library's warnings, and passes --aggregator on"
