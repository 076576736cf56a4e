#!/bin/sh
# Has programs for Windows, under Wine, work with those for Linux on loopback.
#
#   sh .ci/windows.sh build build/windows
. .ci/pair.sh
[ $# -eq 2 ] || fail "give it the folders of the two kinds of program"
linux=$1
windows=$2
export HIVE_SECRET="for this check, $$"

same_bits "$linux/check/bits" "wine $windows/bits.exe"

# train NAME SHARD FLAG...: the peer runs on the system that starts its name.
train() {
    name=$1
    shift
    case $name in
    windows*) set -- wine "$windows/train.exe" --shard "$@" ;;
    *) set -- "$linux/train" --shard "$@" ;;
    esac
    launch=start
    [ -n "${HIVE_PEERS:-}" ] || launch=start_first
    "$launch" "$name" "$@" --group-size 3 --min-peers 2 --hidden 16
}

train linux0 0 --steps 600
train windows1 1 --steps 600
train windows2 2 --steps 600
await_line windows2 '^step  *[1-9]'
crash windows2
train windows2 2 --steps 600
await linux0 windows1 windows2
check_equal_models linux0 windows1 windows2
check_learning windows1
unset HIVE_PEERS

# Wine makes a Ctrl-C of SIGINT, which a shell has its jobs ignore.
saved=$work/größe-权重
start_first stopped env --default-signal=INT wine "$windows/train.exe" --group-size 1 \
    --steps 100000000 --save-every 0.01 --checkpoint "$saved"
await_file "$saved" stopped
kill -s INT "$(cat "$work/stopped.pid")"
reap stopped
[ "$status" -eq 130 ] || fail "Ctrl-C gave the status $status"
"$linux/hive" average "$saved" -o "$work/plain" --group-size 1 >/dev/null
unset HIVE_PEERS
echo "Ctrl-C stops a peer cleanly, whose file has a name in UTF-8"

wine "$windows/hive.exe" keygen "$work/key.pem" >"$work/id" 2>/dev/null
# Wine gives the file's group whatever its list of access gives the user.
[ "$(stat -c %a "$work/key.pem" | cut -c 3)" = 0 ] || fail "others can read the identity file"
"$linux/hive" keygen --show "$work/key.pem" | cmp - "$work/id" || fail "the ids differ"

# With no secret, one user's programs admit each other.
unset HIVE_SECRET
start_first first wine "$windows/average.exe" 1
wine "$windows/average.exe" 3 "$(echo "$HIVE_PEERS" | tr -d '\r')" | grep -q '^2 4 6' ||
    fail "two programs with no secret did not average"
await first
echo "the identity file is private, and a user's programs meet with no secret"
