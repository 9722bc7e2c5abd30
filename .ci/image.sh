#!/bin/sh
# What tests/shipping/test_image.py needs: a builder with no daemon, and a base image from no registry.
# The base is Debian with its own Python, in place of python:3.12-slim. Run this as root, in the repository's root.
set -eu
if ! dpkg --status buildah mmdebstrap >/dev/null 2>&1; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends buildah mmdebstrap
fi
if [ ! -s .venv-image/base.tar ]; then
    mkdir -p .venv-image
    mmdebstrap --quiet --variant=apt --include=ca-certificates,python-is-python3,python3-venv \
        --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
        --dpkgopt='path-exclude=/usr/share/man/*' bookworm .venv-image/base.tar
fi
