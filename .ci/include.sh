#!/bin/sh
# Includes hive.h in the ways that programs do: twice, from several files, and with HIVE_STATIC.
#
#   sh .ci/include.sh WARNING_FLAG...
. examples/common/processes.sh
cp hive.h "$work"
cd "$work"

cat >twice.c <<'END'
#include "hive.h"
#define HIVE_IMPLEMENTATION
#include "hive.h"
#include "hive.h"
END
cat >private.c <<'END'
#define HIVE_STATIC
#define HIVE_IMPLEMENTATION
#include "hive.h"
int NAME(void) { return hive_abi_version(); }
END
cat >other.c <<'END'
#include "hive.h"
#include "hive.h"
int first(void);
int second(void);
int other(void) { return first() == second() ? hive_abi_version() : -1; }
END
cat >main.cpp <<'END'
#include "hive.h"
extern "C" int other(void);
int main() { return other() != hive_abi_version(); }
END

gcc "$@" -c twice.c other.c
gcc "$@" -O1 -DNAME=first -c private.c -o first.o
clang "$@" -DNAME=second -c private.c -o second.o
exported=$(nm -gj --defined-only first.o second.o | grep -vxE 'first|second' || true)
[ -z "$exported" ] || fail "HIVE_STATIC exports $exported"
g++ "$@" main.cpp twice.o other.o first.o second.o -pthread
./a.out

for compiler in gcc clang musl-gcc; do
    for standard in -std=c11 -D_POSIX_C_SOURCE=200809L -D_XOPEN_SOURCE=700; do
        "$compiler" "$@" "$standard" -DNAME=first -fsyntax-only private.c
        "$compiler" "$standard" -include stdio.h -fsyntax-only twice.c 2>&1 |
            grep -E '(error|warning):' >errors || true
        [ "$(grep -c . errors) $(grep -c 'POSIX is hidden' errors)" = "1 1" ] ||
            fail "$compiler $standard, after stdio.h, did not give the one error: $(cat errors)"
    done
done
echo "hive.h can be included twice, from several files, and privately"
