#!/bin/sh
# Runs the small examples in pairs, and gives build/train bad flags and bad files.
. .ci/pair.sh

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
expect "--map-port takes no value" train --map-port=yes
expect "--step is not a flag" train --step 1
expect "--rate needs a value" train --rate
expect "--hidden takes a whole number" train --hidden=0
expect "listening on 127.0.0.9:9" train --announce 127.0.0.9:9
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

for program in average raii libuv; do
    expect "usage" "build/$program" 1x
    expect "has no port" "build/$program" 1 localhost
    average_pair "build/$program" build/average
    average_pair build/average "build/$program"
done
echo "the examples passed"
