#!/bin/sh
# Compiles the implementation at -O2, whole and with parts left out. Prints the size of its text, as
# `size` counts that, and the seconds that it took.
#
#   sh examples/bench/sizes.sh COMPILER...
set -eu

object=build/bench/sizes.o
whole=
mkdir -p build/bench

# Each line has a target in percent of the whole, and the parts that are left out.
printf '%-28s %8s %8s %8s  %s\n' 'Left out' kB Percent Seconds Target
while read -r target parts; do
    flags=
    for part in $parts; do
        flags="$flags -DHIVE_NO_$part"
    done
    began=$(date +%s.%N)
    # shellcheck disable=SC2086 # one word for each flag
    "$@" -O2 -c -x c -DHIVE_IMPLEMENTATION $flags hive.h -o $object
    ended=$(date +%s.%N)
    text=$(size $object | awk 'NR == 2 { print $1 }')
    whole=${whole:-$text}
    echo "$text $whole $began $ended $target" | awk -v parts="${parts:-nothing}" '{
        percent = 100 * $1 / $2
        printf "%-28s %8.0f %8.1f %8.1f", parts, $1 / 1000, percent, $4 - $3
        print $5 == 100 ? "" : "  " $5 "%, " (percent <= $5 ? "met" : "MISSED")
    }'
done <<END
100
100 EXPERTS
100 FEDERATED
100 TRAINING
100 AVERAGING
80 TRAINING FEDERATED EXPERTS
70 AVERAGING FEDERATED EXPERTS
25 NODE
END
