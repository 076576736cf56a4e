#!/bin/sh
# Trains one model in four processes on loopback. Fails unless they end with the same model, its
# held-out loss fell, and its accuracy is at least MIN_ACCURACY, in whole percent.
#
#   [MIN_ACCURACY=87] sh examples/demo.sh build/train [FLAG]...
set -eu

[ $# -gt 0 ] || {
    echo "usage: $0 TRAIN_PROGRAM [FLAG]..." >&2
    exit 2
}
program=$1
shift
unset HIVE_PEERS
work=$(mktemp -d)
running= # the children that have not been waited for, each followed by a space

finish() {
    for child in $running; do
        kill "$child" 2>/dev/null || true
    done
    wait
    rm -r "$work"
}
trap finish EXIT
trap 'exit 130' HUP INT TERM PIPE

fail() {
    echo "demo: $1" >&2
    exit 1
}

# start SHARD [FLAG]...
start() {
    "$program" --group-size 4 --wait 20 --shard "$@" >"$work/$1" &
    running="$running$! "
}

mkfifo "$work/0"
start 0 "$@"
exec 3<"$work/0"
read -r _ _ address <&3 || fail "the first peer did not start"
echo "peer 0 listens on $address, and peers 1 to 3 know only that"
for shard in 1 2 3; do
    start "$shard" --peers "$address" "$@"
done

while IFS= read -r line <&3; do
    echo "$line" >>"$work/first"
    case $line in sha256*) ;; *) echo "$line" ;; esac
done
for child in $running; do
    status=0
    wait "$child" || status=$?
    running=${running#"$child "}
    [ "$status" -eq 0 ] || fail "a peer ended with status $status"
done
mv "$work/first" "$work/0"

first_loss=
first_hash=
for shard in 0 1 2 3; do
    hash=
    while read -r kind word _ _ _ _ line_loss _ line_accuracy; do
        case $kind in
        step) loss=$line_loss accuracy=$line_accuracy first_loss=${first_loss:-$line_loss} ;;
        sha256) hash=$word ;;
        esac
    done <"$work/$shard"
    echo "peer $shard: sha256 ${hash:?peer $shard printed no hash}"
    first_hash=${first_hash:-$hash}
    [ "$hash" = "$first_hash" ] || fail "the models differ"
done

# Losses have four decimals, so without the point they compare as integers.
[ "${loss%.*}${loss#*.}" -lt "${first_loss%.*}${first_loss#*.}" ] ||
    fail "the held-out loss went from $first_loss to $loss"
[ "${accuracy%.*}" -ge "${MIN_ACCURACY:-0}" ] ||
    fail "the accuracy is $accuracy, below ${MIN_ACCURACY:-0}%"
echo "the four models are equal, the held-out loss fell from $first_loss to $loss," \
    "and the accuracy is $accuracy"
