#!/bin/sh
# Runs builds of .ci/bits.c for different CPUs as one group, and compares what they end with.
#
#   sh .ci/bits.sh build/check/bits 'qemu-aarch64 build/check/bits-aarch64'
. .ci/pair.sh
same_bits "$@"
