#!/usr/bin/env bash
# Runs the exporter's tests under Wine. Beside them, pip builds the sdist under QEMU, with no compiler on the path.
# Wine cannot do that too, since it lacks the file locks of Zig's cache.
# Run this from the repository's root, after .ci/systems.sh, whose wheels, bundles and Arm system it uses.
set -euo pipefail
home="$PWD/.venv-systems"

# A build starts Arm programs, so QEMU is registered for them, in a namespace of this command's own.
with_arm_programs() {
    local qemu elf mask
    qemu=$(command -v qemu-aarch64)
    elf='\x7fELF\x02\x01\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x02\x00\xb7\x00'
    mask='\xff\xff\xff\xff\xff\xff\xff\x00\xff\xff\xff\xff\xff\xff\xff\xff\xfe\xff\xff\xff'
    mkdir -p "$home/arm/path"
    ln -sf "$qemu" "$(command -v uname)" "$home/arm/path"
    # shellcheck disable=SC2016
    unshare --map-root-user --mount sh -c '
        mount -t binfmt_misc none /proc/sys/fs/binfmt_misc &&
        printf %s "$0" >/proc/sys/fs/binfmt_misc/register &&
        exec "$@"' ":arm:M::$elf:$mask:$qemu:" \
        env G_SLICE=always-malloc QEMU_CPU=neoverse-n1 QEMU_LD_PREFIX="$home/arm/root" PATH="$home/arm/path" "$@"
}

build_on_arm() {
    uv pip install --quiet --target "$home/arm/arm/lib/python3.12/site-packages" pip
    with_arm_programs SPECDEC_REQUIRE_KERNEL=1 "$home/arm/python" -m pip install --quiet --force-reinstall \
        --no-deps --no-cache-dir "$home"/dist/*.tar.gz
    SPECDEC_TEST_PORTABLE="$home/bundles" "$home/arm/python" -m pytest -p no:cacheprovider \
        tests/portable/test_library.py
}

build_on_arm &
arm=$!
failed=0
bash .ci/wine.sh "$home"/dist/*-win_amd64.whl "$home/windows-export" cpu,export &&
    "$home/windows-export/python" -m pytest -p no:cacheprovider -m 'not long and not hub' \
        tests/export/test_command.py tests/export/checkpoint/test_checkpoints.py tests/export/train || failed=1
wait "$arm" || failed=1
exit "$failed"
