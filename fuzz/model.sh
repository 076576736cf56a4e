#!/bin/sh
# Searches round.pml with spin, in build/model/, and prints one line.
#
# usage: model.sh VERDICT SECONDS -DMEMBERS=N [-DNAME...]
#
#   holds   passes if the search is whole within SECONDS, and finds nothing
#   breaks  passes if it finds a violation
#   lasts   passes if it finds nothing, whether or not the search is whole
#
# After a violation that was not expected, it prints the steps that lead there.
set -eu

verdict=$1
seconds=$2
shift 2
root=$(cd "$(dirname "$0")/.." && pwd)
work=$root/build/model/$(echo "$*" | sed 's/-D//g; s/ /-/g; s/=//g')
rm -rf "$work"
mkdir -p "$work"
cd "$work"
cp "$root/fuzz/round.pml" .

# A short search takes less time than the compiler does.
level=$((seconds > 120 ? 2 : 1))
slots=$((seconds > 120 ? 26 : 22))

# Every step touches shared state, so partial order reduction would save nothing. States are stored
# exactly, with no hashing away of differences, so a search that ends is a proof.
spin "$@" -a round.pml
${CC:-cc} -O$level -w -DSAFETY -DNOREDUCE -DNOFAIR -DMEMLIM=6000 pan.c -o pan

# pan reports how far it got only after SIGINT.
timeout --signal=INT "$seconds" ./pan -n -m1000 -w$slots >log 2>&1 || true
states=$(awk '/states, stored/ { print $1 }' log)

if grep -q 'errors: [1-9]' log; then
    echo "$*: breaks, after $states states"
    [ "$verdict" != breaks ] || exit 0
    grep 'violated\|invalid end state (' log
    spin "$@" -t -T round.pml | grep '^member'
    exit 1
elif ! grep -q 'errors: 0' log; then
    cat log
    exit 1
elif grep -qi 'not completed\|too small\|memory bound\|MEMLIM' log; then
    echo "$*: holds in the first $states states; the search is NOT whole"
    [ "$verdict" = lasts ]
else
    echo "$*: holds in all $states states; the search is whole"
    [ "$verdict" != breaks ]
fi
