#!/bin/sh
# What tests/kernel and tests/cuda need from Debian: compilers with sanitisers, and emulators for other instruction sets.
set -eu
packages="gcc g++ gcc-aarch64-linux-gnu libc6-dev-arm64-cross libsimde-dev qemu-user"
# shellcheck disable=SC2086
if ! dpkg --status $packages >/dev/null 2>&1; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $packages
fi
