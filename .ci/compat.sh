#!/bin/sh
# Checks that the working tree breaks nothing of an earlier commit: its examples build and run on
# today's header, and today's code opens its files. Its peers work in one swarm with today's if they
# have the same wire version, and otherwise both sides are told of the version at once.
#
#   sh .ci/compat.sh COMMIT [-luring]     after today's programs are built, as `make compat` does
. .ci/pair.sh
[ -n "${1:-}" ] || fail "name a commit: make compat REV=COMMIT"
commit=$(git rev-parse --verify --quiet "$1^{commit}") || fail "$1 is no commit of this repository"
libraries=${2:-}
old=$work/old
mkdir -p "$old/.ci" "$work/mixed"
git archive "$commit" | tar -x -C "$old"
[ -e "$old/examples/hive.c" ] || fail "$1 is older than the hive command"

# build SOURCE OBJECT: as the program beside it, with the implementation in that object.
build() {
    case $1 in
    *.cpp) compiler='c++ -std=c++17' ;;
    *) compiler='cc -Werror=implicit -Werror=incompatible-pointer-types' ;;
    esac
    needed=$libraries
    if grep -q '<uv\.h>' "$1"; then
        needed="$needed -luv"
    fi
    $compiler -fsyntax-only "$1"
    # shellcheck disable=SC2086 # the libraries are several words, or none
    $compiler -DHIVEI_IMPLEMENTED "$1" "$2" -o "${1%.*}" -pthread $needed
}

# -- Its examples, on today's header --

mixed=$work/mixed/examples
cp -R "$old/examples" hive.h "$work/mixed"
for source in "$mixed"/*.c "$mixed"/*.cpp; do
    [ ! -e "$source" ] || build "$source" build/hive.o
done
head -c 5000 hive.h >"$work/text"
small="--text $work/text --hidden 8 --batch-size 8"

# learn_in_pair PROGRAM FLAGS FIRST_FLAGS SECOND_FLAGS: nothing, if the commit lacks the program.
# shellcheck disable=SC2086 # flags are several words
learn_in_pair() {
    [ -e "$mixed/$1" ] || return 0
    start_first first "$mixed/$1" $small $2 $3
    start second "$mixed/$1" $small $2 $4
    await first second
    unset HIVE_PEERS
    check_equal_models first second >/dev/null
}

average_pair "$mixed/average" build/average
learn_in_pair train '--group-size 2 --steps 5' '' '--shard 1'
learn_in_pair server '--group-size 1 --rounds 2 --epochs 0.02' '' --worker
learn_in_pair neighbours '--group-size 2 --rounds 2 --epochs 0.02' '' '--shard 1'
learn_in_pair split '--group-size 2 --rounds 2 --batches 2' --server '--shard 1'
echo "its examples build and run on today's header"

# -- Its files --

cp .ci/bits.c .ci/checkpoint.c "$old/.ci"
cc -DHIVE_IMPLEMENTATION -c -x c "$old/hive.h" -o "$old/hive.o"
for source in examples/hive.c examples/average.c .ci/bits.c; do
    build "$old/$source" "$old/hive.o"
done

old_id=$("$old/examples/hive" keygen "$work/identity.pem")
[ "$(build/hive keygen --show "$work/identity.pem")" = "$old_id" ] || fail "its identity changed"
echo "its identity file opens"

if grep -q hive_checkpoint_save "$old/hive.h"; then
    build "$old/.ci/checkpoint.c" "$old/hive.o"
    "$old/.ci/checkpoint" save "$work/model.safetensors"
    build/check/checkpoint check "$work/model.safetensors"
    echo "its checkpoint opens"
fi

# The same program on today's header must begin with the step and the loss at which the old ended.
# shellcheck disable=SC2086 # likewise
resume_training() {
    set -- $small --group-size 1 --mode "$1" --checkpoint "$work/$1.safetensors" --reports 1
    "$old/examples/train" "$@" --steps 5 >"$work/before"
    "$mixed/train" "$@" --steps 8 >"$work/after"
    ended=$(sed -n 's/^step  *5 of 5//p' "$work/before")
    began=$(grep -m 1 '^step' "$work/after" | sed 's/^step  *5 of 8//')
    [ "$began" = "$ended" ] || fail "a run did not go on from its checkpoint: $(cat "$work/after")"
}

if grep -qrs --include=train.c --include='*.h' -e '"--checkpoint"' "$old/examples"; then
    build "$old/examples/train.c" "$old/hive.o"
    for mode in gradients local diloco; do
        resume_training "$mode"
    done
    echo "its trainer's checkpoints resume, in every mode"
fi

# -- Its peers --

wire_version() {
    sed -n 's/.*HIVEI_WIRE_VERSION = \([0-9][0-9]*\).*/\1/p' "$1" | grep . ||
        fail "$1 has no HIVEI_WIRE_VERSION"
}

# share_record WRITER READER
share_record() {
    "$1" put "$1" "from $1" >/dev/null
    [ "$("$2" get "$1")" = "\"from $1\"" ] || fail "$2 can't read what $1 put"
}

work_together() {
    average_pair "$old/examples/average" build/average
    average_pair "$mixed/average" "$old/examples/average"
    same_bits "$old/.ci/bits" build/check/bits
    HIVE_SECRET=$("$old/examples/hive" secret)
    export HIVE_SECRET
    start_first old_node "$old/examples/hive" node
    start_first new_node build/hive node --identity "$work/identity.pem"
    share_record "$old/examples/hive" build/hive
    share_record build/hive "$old/examples/hive"
    for program in "$old/examples/hive" build/hive; do
        [ "$("$program" peers | grep -c '127\.0\.0\.1')" -eq 2 ] || fail "$program misses a node"
    done
    echo "its nodes and today's form one swarm, and read each other's records"
}

# is_told_of_version SEED NEWCOMER: well before the 10 s after which a join gives up.
is_told_of_version() {
    start_first seed "$1" node
    timeout 3 "$2" node >"$work/told" 2>&1 || true
    grep -q 'another version' "$work/told" ||
        fail "$2 was not told of the version in 3 s: $(cat "$work/told")"
    crash seed
    unset HIVE_PEERS
}

old_version=$(wire_version "$old/hive.h")
new_version=$(wire_version hive.h)
if [ "$old_version" -eq "$new_version" ]; then
    work_together
else
    is_told_of_version build/hive "$old/examples/hive"
    is_told_of_version "$old/examples/hive" build/hive
    echo "it has wire version $old_version and today's peers $new_version, and both are told at once"
fi
