#!/bin/sh
# Two builds of adam.c that round differently train together, in f32 and in bf16, with no reload.
#
#   sh .ci/adam.sh build/check/adam-plain build/check/adam-fast
. examples/common/processes.sh
[ $# -eq 2 ] || fail "give it two builds of adam.c"

for dtype in f32 bf16; do
    unset HIVE_PEERS
    start_first plain "$1" "$dtype" 1
    start fast "$2" "$dtype" 2
    await plain fast
    [ "$(grep '^all steps' "$work/plain")" != "$(grep '^all steps' "$work/fast")" ] ||
        fail "the builds compute the same bits in $dtype, so this shows nothing"
    last=$(grep '^step 10000 with 2 peers' "$work/plain") || fail "$(cat "$work/plain")"
    grep -qx "$last" "$work/fast" || fail "the models differ in $dtype"
    echo "$dtype: 10,000 Adam steps with no reload"
done
