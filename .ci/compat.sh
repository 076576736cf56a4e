#!/bin/sh
# Checks that the working tree breaks nothing of an earlier commit: its examples build with today's
# header, its peers work in one swarm with today's, and today's code opens its files.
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

cp -R "$old/examples" hive.h "$work/mixed"
for source in "$work"/mixed/examples/*.c "$work"/mixed/examples/*.cpp; do
    [ ! -e "$source" ] || build "$source" build/hive.o
done
echo "its examples build with today's header"

cp .ci/bits.c .ci/checkpoint.c "$old/.ci"
cc -DHIVE_IMPLEMENTATION -c -x c "$old/hive.h" -o "$old/hive.o"
for source in examples/hive.c examples/average.c .ci/bits.c; do
    build "$old/$source" "$old/hive.o"
done
average_pair "$old/examples/average" build/average
average_pair "$work/mixed/examples/average" "$old/examples/average"
same_bits "$old/.ci/bits" build/check/bits

# share_record WRITER READER
share_record() {
    "$1" put "$1" "from $1" >/dev/null
    [ "$("$2" get "$1")" = "\"from $1\"" ] || fail "$2 can't read what $1 put"
}

old_id=$("$old/examples/hive" keygen "$work/identity.pem")
[ "$(build/hive keygen --show "$work/identity.pem")" = "$old_id" ] || fail "its identity changed"
echo "its identity file opens"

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

if grep -q hive_checkpoint_save "$old/hive.h"; then
    build "$old/.ci/checkpoint.c" "$old/hive.o"
    "$old/.ci/checkpoint" save "$work/model.safetensors"
    build/check/checkpoint check "$work/model.safetensors"
    echo "its checkpoint opens"
else
    echo "it has no checkpoints"
fi
