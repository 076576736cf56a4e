#!/bin/sh
# Peers meet through NATs on the real kernel. The scenes run side by side, each in namespaces of its
# own, from which no packet reaches a real network. It needs root or sudo.
#
#   sh .ci/networks.sh [SCENE]...    # after `make check-networks` has built the programs
set -eu
PATH=$PATH:/usr/sbin:/sbin

SCENES='homes renumbered random-ports cloud pcp nat-pmp ddp'
SCENE_SECONDS=80
PYTHON=${PYTHON:-python3}
PUBLIC=203.0.113
LIFETIME_SECONDS=8
meanwhile=

# start_public OPTION...
start_public() {
    start_on public public.log build/hive node --listen 0.0.0.0:4000 "$@"
    await_line public.log '^listening on'
}

# -- Two homes --

# train_homes [MASQUERADE_FLAG]: runs $meanwhile, and sets $permille, the part of their bytes that
# the public host got. Some steps may go through it, so slow uplinks keep a run from being brief.
train_homes() {
    add_home home0 192.0.2 "$@"
    add_home home1 198.51.100 "$@"
    start_public --assist train
    for shard in 0 1; do
        limit_upload "home$shard" 100mbit
        start_on "home$shard" "home$shard.log" build/train --group-size 2 --shard "$shard" \
            --peers "$PUBLIC.2:4000" --steps 500 --batch-size 8 --rate 0.01 --reports 2 --wait 30
    done
    $meanwhile
    await home0.log home1.log
    check_equal_models home0.log home1.log >"$work/hashes.log" || fail "the models differ"
    sent=$(($(traffic home0 tx) + $(traffic home1 tx)))
    permille=$((1000 * $(traffic public rx) / sent))
    echo "the models are equal, and $((permille / 10)).$((permille % 10))% of the homes'" \
        "$((sent / 1000000)) MB went to the public host"
}

train_directly() {
    train_homes
    [ "$permille" -lt 50 ] || fail "that is not under 5%"
}

has_sent_a_tenth() {
    [ "$(traffic home0 tx)" -gt 20000000 ]
}

renumber_router() {
    within 30 has_sent_a_tenth || fail "the homes don't train"
    ip -netns home0-router -batch - <<END
address del 192.0.2.2/24 dev uplink
address add 192.0.2.3/24 dev uplink
route add default via 192.0.2.1
END
}

train_directly_again() {
    meanwhile=renumber_router
    train_homes
    [ "$permille" -lt 300 ] || fail "the homes stayed on the relay"
}

train_through_relay() {
    train_homes random
    [ "$permille" -gt 500 ] || fail "most should have: these NATs are meant to defeat punching"
}

# $PYTHON has torch.
train_ranks() {
    add_home home0 192.0.2
    add_home home1 198.51.100
    start_public --assist ddp
    for rank in 0 1; do
        start_on "home$rank" "home$rank.log" env PYTHONPATH=build/python/site \
            HIVE_PEERS="$PUBLIC.2:4000" "$PYTHON" -B examples/python/ddp.py "$rank" 2 --steps 150
    done
    await home0.log home1.log
    [ "$(grep -h '^sha256' "$work"/home?.log | uniq -c | awk '{ print $1 }')" = 2 ] ||
        fail "the models differ"
    awk '/^step/ { first = last; last = $4 } END { exit !(last < first / 4) }' "$work/home0.log" ||
        fail "the loss did not fall"
    sent=$(($(traffic home0 tx) + $(traffic home1 tx)))
    echo "the models are equal, and $((100 * $(traffic public rx) / sent))% of the homes'" \
        "$((sent / 1000000)) MB went to the public host"
}

# -- Port mapping --

# start_mapped NAME OPTION...: a node at home, whose port $port the router must map for TCP and UDP.
start_mapped() {
    name=$1
    shift
    start_on home "$name" build/hive node --map-port "$@"
    await_line "$name" '^listening on'
    port=$(sed -n 's/^listening on .*://p' "$work/$name")
    within 15 has_mappings home "$port" 2 || fail "$name: port $port is not mapped for TCP and UDP"
}

# check_usable ADDRESS WHEN: each command has a new port, which only a mapping lets in.
check_usable() {
    on public build/hive put key text --peers "$1" >"$work/put.log" 2>&1 ||
        fail "hive put can't use $1 $2"
    on public build/hive doctor --peers "$1" >"$work/doctor.log" 2>&1 ||
        fail "hive doctor finds fault with $1 $2"
}

has_expired() {
    grep -q "mapping $1 .*expired" "$work/router.log"
}

# map_port pcp|nat-pmp
map_port() {
    # miniupnpd maps nothing from an address that is private, or reserved for examples.
    outside=11.0.0
    add_home home "$outside"
    start_miniupnpd home "$1" "$LIFETIME_SECONDS"
    start_public

    start_mapped control.log --listen 0.0.0.0:5000
    crash control.log
    start_mapped home.log --peers "$PUBLIC.2:4000"
    mapped_ms=$waited_ms
    outside_port=$(mappings home "$port" | head -n 1)
    check_usable "$outside.2:$outside_port" "at first"

    sleep $((2 * LIFETIME_SECONDS + 1))
    has_mappings home 5000 0 || fail "a killed node's mappings did not expire"
    has_expired 5000 || fail "the router did not log that a killed node's mappings expired"
    check_usable "$outside.2:$outside_port" "after two lifetimes"

    kill -TERM "$(cat "$work/home.log.pid")"
    await home.log
    within 1 has_mappings home "$port" 0 || fail "the mappings outlive the node"
    ! has_expired "$outside_port" || fail "a mapping was not renewed, or not removed, in time"
    echo "mapped in $mapped_ms ms, usable after two lifetimes of $LIFETIME_SECONDS s," \
        "and gone $waited_ms ms after the node"
}

# -- Running the scenes --

play() {
    . .ci/namespaces.sh
    HIVE_SECRET=$(build/hive secret)
    export HIVE_SECRET
    case $1 in
    cloud) add_cloud_vm public "$PUBLIC" ;;
    *) add_host public "$PUBLIC" ;;
    esac
    case $1 in
    homes | cloud) train_directly ;;
    renumbered) train_directly_again ;;
    random-ports) train_through_relay ;;
    pcp | nat-pmp) map_port "$1" ;;
    ddp) train_ranks ;;
    esac
}

play_side_by_side() {
    . examples/common/processes.sh
    for scene in "$@"; do
        echo "$SCENES" | tr ' ' '\n' | grep -qxF -- "$scene" ||
            fail "$scene is not one of these scenes: $SCENES"
    done
    for scene in "$@"; do
        unshare --net --mount --pid --mount-proc --kill-child \
            timeout --kill-after 3 "$SCENE_SECONDS" sh "$0" --inside "$scene" >"$work/$scene" 2>&1 &
        keep "$scene"
    done
    failed=
    for scene in "$@"; do
        reap "$scene"
        sed "s/^/$scene: /" "$work/$scene"
        [ "$status" -eq 0 ] || failed="$failed $scene"
    done
    [ -z "$failed" ] || fail "these scenes failed:$failed"
}

if [ "${1:-}" = --inside ] && [ "$PPID" -eq 1 ] && [ -z "$(ip route show table all)" ]; then
    play "$2"
elif [ "$(id -u)" -ne 0 ]; then
    exec sudo PYTHON="$PYTHON" sh "$0" "$@"
else
    # shellcheck disable=SC2086 # a list of words
    [ $# -gt 0 ] || set -- $SCENES
    play_side_by_side "$@"
fi
