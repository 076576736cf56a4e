# shellcheck shell=sh
# For checks to source, from the repository's root, in place of examples/common/processes.sh.
. examples/common/processes.sh

# average_pair FIRST SECOND: two programs that act as examples/average.c does average together.
average_pair() {
    start_first first "$1" 1
    start second "$2" 3 "$HIVE_PEERS"
    await first second
    unset HIVE_PEERS
    for peer in first second; do
        grep -qx '2 4 6' "$work/$peer" || fail "$1 and $2 did not both print 2 4 6"
    done
}

# same_bits COMMAND...: each is a build of .ci/bits.c, behind an emulator if it needs one.
same_bits() {
    index=0
    for command in "$@"; do
        launch=start
        [ "$index" -gt 0 ] || launch=start_first
        # shellcheck disable=SC2086 # an emulator and its program are two words
        "$launch" "bits$index" $command "$index" $#
        index=$((index + 1))
    done
    while [ $((index -= 1)) -ge 0 ]; do
        await "bits$index"
        grep '^dtype' "$work/bits$index" | tr -d '\r' >"$work/hashes$index"
        diff "$work/hashes$index" "$work/hashes$(($# - 1))" || fail "the members' bits differ"
    done
    unset HIVE_PEERS
    echo "$# members hold the same bits in all $(wc -l <"$work/hashes0") rounds"
}
