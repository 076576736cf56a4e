# shellcheck shell=sh
# For scripts that run peers on loopback to source. Each peer has a name, and its output goes to
# the file $work/NAME. Those still running when the script ends are stopped.
set -eu
unset HIVE_PEERS
work=$(mktemp -d)

finish() {
    for file in "$work"/*.pid; do
        [ ! -e "$file" ] || kill -KILL "$(cat "$file")" 2>/dev/null || true
    done
    wait
    rm -r "$work"
}
trap finish EXIT
trap 'exit 130' HUP INT TERM PIPE

fail() {
    echo "${0##*/}: $1" >&2
    exit 1
}

# keep NAME: gives that name to the process that was last started in the background.
keep() {
    echo $! >"$work/$1.pid"
}

# start NAME COMMAND...
start() {
    peer=$1
    shift
    : >"$work/$peer"
    "$@" >"$work/$peer" &
    keep "$peer"
}

running() {
    kill -0 "$(cat "$work/$1.pid")" 2>/dev/null
}

# await_line NAME PATTERN: waits until the peer has printed a line that matches.
await_line() {
    until grep -q "$2" "$work/$1"; do
        running "$1" || grep -q "$2" "$work/$1" || fail "$1 ended before it printed \"$2\""
        sleep 0.02
    done
}

# start_first NAME COMMAND...: also has the peers that start later join through it.
start_first() {
    start "$@"
    await_line "$1" '^listening on .*:[0-9]'
    HIVE_PEERS=$(sed -n 's/^listening on //p' "$work/$1")
    export HIVE_PEERS
}

# reap NAME: waits for it to end, and sets $status.
reap() {
    status=0
    wait "$(cat "$work/$1.pid")" 2>/dev/null || status=$?
    rm "$work/$1.pid"
}

# await NAME...: each must succeed.
await() {
    for peer in "$@"; do
        reap "$peer"
        [ "$status" -eq 0 ] || fail "$peer ended with status $status"
    done
}

crash() {
    kill -KILL "$(cat "$work/$1.pid")"
    reap "$1"
}

# interrupt SIGNAL NAME: it must end within 5 s, with the status that stands for that signal.
interrupt() {
    kill -s "$1" "$(cat "$work/$2.pid")"
    began=$(date +%s)
    reap "$2"
    [ $(($(date +%s) - began)) -le 5 ] || fail "$2 took over 5 s to end after SIG$1"
    if [ "$status" -le 128 ] || [ "$(kill -l "$status")" != "$1" ]; then
        fail "$2 ended with status $status after SIG$1"
    fi
}

# reached NAME: the step or the round in each line that starts with that word.
reached() {
    sed -nE 's/^(step|round) +([0-9]+).*/\2/p' "$work/$1"
}

# check_resumed NAME LEAST: the first step or round that it printed is at least that.
check_resumed() {
    first_reached=$(reached "$1" | head -n 1)
    [ "${first_reached:--1}" -ge "$2" ] || fail "$1 did not resume at $2: $(head "$work/$1")"
}

# await_file PATH NAME: waits until the peer has written it.
await_file() {
    until [ -e "$1" ]; do
        running "$2" || fail "$2 ended before it wrote $1"
        sleep 0.02
    done
}

# figures NAME WORD: the number after that word, in each of its reports.
figures() {
    sed -n "/held-out loss/s/.* $2  *\([0-9.]*\).*/\1/p" "$work/$1"
}

# check_learning NAME: its held-out loss fell, and it reached MIN_ACCURACY, in whole percent.
check_learning() {
    first_loss=$(figures "$1" loss | head -n 1)
    loss=$(figures "$1" loss | tail -n 1)
    accuracy=$(figures "$1" accuracy | tail -n 1)
    [ -n "$loss" ] || fail "$1 reported no loss"
    # Losses have four decimals, so without the point they compare as integers.
    [ "${loss%.*}${loss#*.}" -lt "${first_loss%.*}${first_loss#*.}" ] ||
        fail "the held-out loss went from $first_loss to $loss"
    [ "${accuracy%.*}" -ge "${MIN_ACCURACY:-0}" ] ||
        fail "the accuracy is $accuracy%, below ${MIN_ACCURACY:-0}%"
    echo "the held-out loss fell from $first_loss to $loss, and the accuracy is $accuracy%"
}

# check_equal_models NAME...: the last hashes that they printed are equal.
check_equal_models() {
    first_hash=
    for peer in "$@"; do
        hash=$(sed -n 's/^sha256 //p' "$work/$peer" | tail -n 1)
        echo "$peer: sha256 ${hash:?$peer printed no hash}"
        first_hash=${first_hash:-$hash}
        [ "$hash" = "$first_hash" ] || fail "the models differ"
    done
    echo "the $# models are equal"
}
