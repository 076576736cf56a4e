#!/bin/sh
# Runs build/average in two processes, and gives build/train bad flags and bad files.
set -eu
unset HIVE_PEERS
work=$(mktemp -d)
trap 'wait; rm -r "$work"' EXIT

# expect TEXT COMMAND...: the command prints the text.
expect() {
    text=$1
    shift
    output=$("$@" 2>&1) || true
    case $output in
    *"$text"*) ;;
    *)
        printf '%s\nlacks "%s" in:\n%s\n' "$*" "$text" "$output" >&2
        exit 1
        ;;
    esac
}

train() {
    build/train --group-size 1 --steps 1 "$@"
}

# idx SPLIT IMAGES LABELS: writes a split's files, given in printf's escapes from the fourth byte.
idx() {
    printf '\0\0\10%b' "$2" >"$work/$1-images-idx3-ubyte"
    printf '\0\0\10%b' "$3" >"$work/$1-labels-idx1-ubyte"
}

expect "--peers" train --help
expect "--step is not a flag" train --step 1
expect "--rate needs a value" train --rate
expect "--hidden takes a whole number" train --hidden=0
expect "below --group-size" train --shard 1
expect "No such file" train --text "$work/absent"
echo short >"$work/text"
expect "too short" train --text "$work/text"
gzip "$work/text"
expect "gunzip" train --text "$work/text.gz"

one='\0\0\0\01'
two='\0\0\0\02'
idx train "\03$two$one${two}abcd" "\01$two\0\01"
idx t10k "\03$one$one${two}ab" "\01$one\01"
expect "sha256" train --idx "$work"
idx t10k "\03$one$one${two}a" "\01$one\01"
expect "shorter than its header says" train --idx "$work"
idx t10k "\03$one" "\01$one\01"
expect "truncated within its header" train --idx "$work"
idx t10k "\03$one$one${two}ab" "\01$two\01\01"
expect "1 images but 2 labels" train --idx "$work"
idx t10k "\03$one$one${one}a" "\01$one\01"
expect "have 2 pixels" train --idx "$work"

mkfifo "$work/first"
build/average 1 >"$work/first" &
exec 3<"$work/first"
read -r _ _ address <&3
expect "2 4 6" build/average 3 "$address"
expect "2 4 6" cat <&3
echo "the examples passed"
