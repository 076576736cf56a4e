#!/bin/sh
# Installs from the tarball and from a clone, outside the checkout. Each time, a fresh project
# builds with pkg-config and with CMake, and the two programs average.
#
#   sh .ci/package.sh build/hive-VERSION.tar.gz
. .ci/pair.sh
unset MAKEFLAGS MAKELEVEL
version=${1##*/hive-}
version=${version%.tar.gz}

# try SOURCE_FOLDER. Nothing is optimized, which makes the builds quick.
try() {
    prefix=$1-prefix
    make -s -C "$1" install CFLAGS=-O0 PREFIX="$prefix" DESTDIR="$work/the stage"
    [ ! -e "$prefix" ] || fail "make install ignored DESTDIR"
    mv "$work/the stage$prefix" "$prefix"
    "$prefix/bin/hive" secret >/dev/null

    project=$1-project
    mkdir "$project"
    cp "$1/.ci/package/CMakeLists.txt" "$project"
    sed 's|"../hive.h"|<hive.h>|' "$1/examples/average.c" >"$project/main.c"
    export PKG_CONFIG_PATH="$prefix/share/pkgconfig"
    pkg-config --exact-version="$version" hive || fail "pkg-config finds no hive $version"
    # shellcheck disable=SC2046 # the flags are several words
    cc "$project/main.c" -o "$project/app" $(pkg-config --cflags --libs hive)
    cmake -S "$project" -B "$project/build" -DCMAKE_PREFIX_PATH="$prefix" >/dev/null
    cmake --build "$project/build" >/dev/null
    average_pair "$project/app" "$project/build/app"

    make -s -C "$1" uninstall PREFIX="$prefix"
    [ -z "$(find "$prefix" -type f)" ] || fail "make uninstall left files"
    echo "from ${1##*/}: installed, built with pkg-config and CMake, and averaged"
}

tar -xzf "$1" -C "$work"
try "$work/hive-$version"
git -c advice.detachedHead=false clone --quiet "file://$PWD" "$work/clone"
try "$work/clone"
