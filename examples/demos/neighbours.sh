#!/bin/sh
# Runs federations of peers on loopback, and fails if one falls short.
#
#   sh examples/demos/neighbours.sh RUN build/neighbours [FLAG]...
#
#   demo       Four peers learn on a ring, and then all joined under two stages, with equal models
#   ring       Each of eight peers on a ring reaches MIN_ACCURACY, in whole percent
#   noise      Two of eight peers send noise. The mean fails, and no robust rule loses over 3 points
#   dirichlet  Eight peers with uneven shards learn under the mean and under two stages
#   faults     Peers that are killed, frozen, or have another model don't stop the others
#   resume     Peers that are stopped by a signal save, and go on from their rounds
# shellcheck source=examples/common/processes.sh
. "$(dirname "$0")/../common/processes.sh"
[ $# -gt 1 ] || fail "give it a run, the neighbours program, and any flags"
run=$1
shift

# launch SIZE BAD COMMAND...: the last BAD peers send noise. Sets $peers and $honest to names.
launch() {
    size=$1
    good=$(($1 - $2))
    shift 2
    unset HIVE_PEERS
    start_first peer0 "$@" --group-size "$size"
    peers=peer0
    honest=peer0
    shard=1
    while [ "$shard" -lt "$size" ]; do
        start "peer$shard" "$@" --group-size "$size" --shard "$shard" \
            --noise $((shard < good ? 0 : 10))
        peers="$peers peer$shard"
        [ "$shard" -ge "$good" ] || honest=$peers
        shard=$((shard + 1))
    done
}

# federate SIZE BAD COMMAND...: sets $mean and $least, over the honest peers' last accuracies.
federate() {
    launch "$@"
    for name in $peers; do
        await "$name"
    done
    for name in $honest; do
        figures "$name" accuracy | tail -n 1
    done >"$work/accuracies"
    mean=$(awk '{ sum += $1 } END { printf "%.2f", sum / NR }' "$work/accuracies")
    least=$(sort -n "$work/accuracies" | head -n 1)
}

check_all_learn() {
    for name in $honest; do
        outcome=$(check_learning "$name")
        echo "$name: $outcome"
    done
}

holds() {
    awk "BEGIN { exit !($1) }"
}

run_demo() {
    echo "On a ring, with the mean:"
    federate 4 0 "$@" --topology ring
    check_all_learn
    printf '\nAll joined, with two stages:\n'
    federate 4 0 "$@" --rule two-stage
    sed 1d "$work/peer0"
    check_equal_models peer0 peer1 peer2 peer3
    check_learning peer0
}

run_ring() {
    federate 8 0 "$@" --topology ring
    check_all_learn
}

run_noise() {
    for rule in mean median trimmed-mean krum; do
        federate 8 0 "$@" --rule "$rule" --faulty 2
        check_all_learn >/dev/null
        clean=$mean
        federate 8 2 "$@" --rule "$rule" --faulty 2
        echo "$rule: $clean% clean, and $mean% with noise"
        if [ "$rule" = mean ]; then
            holds "$mean < $clean / 2" || fail "the noise is too weak to break the mean"
        else
            holds "$clean - $least <= 3" || fail "$rule lost more than 3 points"
        fi
    done
}

run_dirichlet() {
    for topology in full ring; do
        for rule in mean two-stage; do
            federate 8 0 "$@" --dirichlet --topology "$topology" --rule "$rule"
            check_all_learn >/dev/null
            echo "$topology, $rule: $mean% on average, and at least $least%"
        done
    done
}

# With such a batch, the third peer's first round is far from over when the signal comes.
run_faults() {
    set -- "$@" --group-size 3 --rounds 3 --deadline-ms 5000
    for fault in KILL STOP shape; do
        unset HIVE_PEERS
        start_first peer0 "$@" --list ' 1, 2'
        if [ "$fault" = shape ]; then
            # Only peer0 is sure to hear from peer2. It must outwait peer1's wait for that one.
            start peer1 "$@" --shard 1 --list 0,2 --deadline-ms 2500
            start peer2 "$@" --shard 2 --list 0,1 --hidden 32 2>"$work/complaint"
        else
            start peer1 "$@" --shard 1 --list 0,2
            start peer2 "$@" --shard 2 --list 0,1 --batch-size 1000000
            await_line peer2 '^sha256'
            kill -"$fault" "$(cat "$work/peer2.pid")"
        fi
        await peer0 peer1
        kill -KILL "$(cat "$work/peer2.pid")" 2>/dev/null || true
        reap peer2
        [ "$(grep -c '^went on without 1 ' "$work/peer0")" -eq 3 ] || fail "$(cat "$work/peer0")"
        check_equal_models peer0 peer1 >/dev/null
        check_learning peer0 >/dev/null
    done
    grep -q '("hidden.weight") should be' "$work/complaint" || fail "$(cat "$work/complaint")"
    echo "the others go on without a peer that is killed, is frozen, or has another model"
}

start_saving_pair() {
    unset HIVE_PEERS
    start_first peer0 "$@" --checkpoint "$work/saved0"
    start peer1 "$@" --checkpoint "$work/saved1" --shard 1
}

run_resume() {
    set -- "$@" --group-size 2 --aggregator median --report-every 1
    start_saving_pair "$@" --rounds 1000000
    await_line peer0 '^round  *3 '
    kill -STOP "$(cat "$work/peer1.pid")"
    interrupt INT peer0
    kill -CONT "$(cat "$work/peer1.pid")"
    interrupt TERM peer1
    last=$( (reached peer0 && reached peer1) | sort -n | tail -n 1)
    start_saving_pair "$@" --rounds $((last + 2))
    await peer0 peer1
    check_resumed peer0 3
    check_resumed peer1 2
    echo "peers save on a signal, and go on from their rounds"
}

case $run in
demo | ring | noise | dirichlet | faults | resume) "run_$run" "$@" ;;
*) fail "the run is demo, ring, noise, dirichlet, faults or resume" ;;
esac
