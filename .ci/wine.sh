#!/usr/bin/env bash
# Installs the Windows wheel under Wine, in FOLDER, and writes FOLDER/python, which runs that system's Python.
# Usage: .ci/wine.sh WHEEL FOLDER EXTRAS, with the `dev` extra installed. It needs micromamba, Debian and root.
set -euo pipefail
wheel=$(realpath "$1")
mkdir -p "$2"
home=$(realpath "$2")
prefix="$home/windows"

command -v wine >/dev/null || { apt-get update -qq && apt-get install -y -qq --no-install-recommends wine wine64; }
if [ ! -f "$prefix/python.exe" ]; then
    micromamba create --yes --quiet --platform win-64 --prefix "$prefix" --channel conda-forge python=3.12
fi
rm -rf "${prefix:?}/lib"  # it was laid out for Linux, and Wine would take it for Lib
uv pip install --quiet --target "$prefix/Lib/site-packages" --python-platform windows --python-version 3.12 \
    --only-binary :all: --reinstall-package specdec-onnx "${wheel}[$3]" \
    httpx hypothesis jsonschema openai psutil pyinstaller pytest

# Wine 8 lacks WMI and CopyFile2, which Python does without, and the random bytes that Rust asks for.
rm -f "$prefix/DLLs/_wmi.pyd"
echo 'import _winapi; vars(_winapi).pop("CopyFile2", None)' >"$prefix/Lib/site-packages/wine.pth"
cat >"$home/prng.c" <<'C'
unsigned char SystemFunction036(void *buffer, unsigned long size);
__declspec(dllexport) int ProcessPrng(void *buffer, unsigned long long size) {
    return SystemFunction036(buffer, size);
}
C
python -m ziglang cc -target x86_64-windows-gnu -shared "$home/prng.c" -ladvapi32 -o "$prefix/bcryptprimitives.dll"

# It runs with a clean environment, in a network that has only the loopback. Its output must be a pipe.
# Wine 8 also lacks the call with which PyTorch's OpenMP would pin its threads.
cat >"$home/wine" <<SH
#!/usr/bin/env bash
set -o pipefail
env -i PATH=/usr/sbin:/usr/bin:/bin HOME="$home" LANG=C.UTF-8 WINEPREFIX="$home/wine-prefix" WINEDEBUG=-all \\
    WINEPATH="Z:$prefix;Z:$prefix/Library/bin" SPECDEC_TEST_PORTABLE="\${SPECDEC_TEST_PORTABLE:-}" \\
    KMP_AFFINITY=disabled OMP_NUM_THREADS=1 \\
    WINEDLLOVERRIDES="mscoree,mshtml,winedbg.exe=;ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b" \\
    unshare --net sh -c 'ip link set lo up; wine "\$@"; code=\$?; wineserver -k; exit \$code' sh "\$@" \\
    </dev/null 2>&1 | cat
SH
printf '#!/bin/sh\nexec "%s/wine" "%s/python.exe" "$@"\n' "$home" "$prefix" >"$home/python"
chmod +x "$home/wine" "$home/python"
"$home/wine" winecfg -v win10
# A frozen program takes the system's C runtime, and Wine's lacks a function that NumPy calls.
cp "$prefix/ucrtbase.dll" "$home/wine-prefix/drive_c/windows/system32/"
