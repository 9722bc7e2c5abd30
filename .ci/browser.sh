#!/bin/sh
# What tests/server needs from Debian: a browser for the page, and `ip` to give Ray a network of its own.
set -eu
if command -v chromium >/dev/null && command -v chromedriver >/dev/null && command -v ip >/dev/null; then
    exit 0
fi
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    chromium chromium-driver fonts-dejavu-core iproute2
