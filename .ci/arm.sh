#!/usr/bin/env bash
# Installs the Arm Linux wheel in FOLDER, and writes FOLDER/python, which runs an Arm Python under QEMU.
# Usage: .ci/arm.sh WHEEL FOLDER, with the `dev` extra installed, after .ci/kernel.sh. It needs micromamba.
set -euo pipefail
wheel=$(realpath "$1")
mkdir -p "$2"
home=$(realpath "$2")
prefix="$home/arm"

if [ ! -f "$prefix/bin/python3.12" ]; then
    micromamba create --yes --quiet --platform linux-aarch64 --prefix "$prefix" --channel conda-forge \
        python=3.12 libstdcxx
fi
uv pip install --quiet --target "$prefix/lib/python3.12/site-packages" --python-version 3.12 \
    --python-platform aarch64-manylinux_2_36 --only-binary :all: --reinstall-package specdec-onnx \
    "${wheel}[cpu,serve,json,images]" httpx hypothesis jsonschema openai psutil pytest

# QEMU looks here first for each file. ONNX Runtime crashes on the host's description of its processors.
mkdir -p "$home/root/proc"
ln -sfn /usr/aarch64-linux-gnu/lib "$home/root/lib"
for number in $(seq 0 $(($(nproc --all) - 1))); do
    printf 'processor\t: %s\nFeatures\t: fp asimd atomics fphp asimdhp asimdrdm asimddp\n' "$number"
    printf 'CPU %s\n' 'implementer : 0x41' 'architecture: 8' 'variant : 0x3' 'part : 0xd0c' 'revision : 1'
    echo
done >"$home/root/proc/cpuinfo"

# Python takes this script for sys.executable, so its child processes are emulated too.
# With its default allocator, QEMU can hang in the child of a fork.
cat >"$prefix/bin/emulated" <<SH
#!/bin/sh
G_SLICE=always-malloc exec qemu-aarch64 -cpu neoverse-n1 -L "$home/root" -E LD_LIBRARY_PATH="$prefix/lib" \\
    -0 "$prefix/bin/emulated" "$prefix/bin/python3.12" "\$@"
SH
chmod +x "$prefix/bin/emulated"
ln -sf "$prefix/bin/emulated" "$home/python"
