"""Every variant of the kernel against the reference, to the bit, under the sanitisers. See compare.c."""

import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from specdec.backend.kernels import Kernel, library_path, variants
from specdec.errors import ProviderError

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="its toolchains are those of x86 Linux"
)

HERE = Path(__file__).parent
KERNELS = HERE.parents[1] / "kernels" / "cpu"
X86 = ["avx512_vnni", "amx", "avx512", "avx_vnni", "avx2"]
FLAGS = [
    "-std=gnu11",
    "-Og",  # under the sanitisers it compiles sooner than -O1, and runs as fast
    "-fPIC",
    "-ffp-contract=off",
    "-Wall",
    "-Wextra",
    "-Wno-unused-parameter",
    "-Werror",
]
SANITISERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
# Most of a matrix variant is the code of another, which gets every check. Fewer checks compile much sooner.
ADDRESSES_ONLY = [
    "-fsanitize=address",
    "-fno-sanitize-address-use-after-scope",
    "--param=asan-instrumentation-with-call-threshold=0",
]
ARM_LIBRARIES = "/usr/aarch64-linux-gnu"
QEMU_ARM = ["qemu-aarch64", "-L", ARM_LIBRARIES]
ARM_WITH_I8MM = "max,sve=off,pauth=off"  # QEMU is slow at these two, which the kernel does not use
NO_LEAK_CHECK = {"ASAN_OPTIONS": "detect_leaks=0"}


def need(*things):
    """Skips where a program or file is missing, unless CI has promised them all."""
    if missing := [thing for thing in things if not (shutil.which(thing) or Path(thing).exists())]:
        assert not os.environ.get("SPECDEC_TEST_KERNEL_TOOLS"), missing
        pytest.skip(f"needs {missing[0]}: see .ci/kernel.sh")


def run(*command, **environment):
    done = subprocess.run(
        list(map(str, command)), env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def digests(*command, **environment):
    return dict(line.split() for line in run(*command, **environment).splitlines())


def sanitisers(name):
    return ADDRESSES_ONLY if name in ("amx", "i8mm") else SANITISERS


def sources(*names):
    return [KERNELS / "dispatch.c", *(KERNELS / "arch" / f"{name}.c" for name in ("reference", *names))]


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    """The dispatcher, the reference and the x86 variants. Those that this processor can run are sanitised."""
    need("gcc")
    folder = tmp_path_factory.mktemp("objects")

    def compile_(source):
        is_idle = source.stem in X86 and source.stem.replace("_", "-") not in variants(library_path())
        checks = [] if is_idle else sanitisers(source.stem)
        run("gcc", *FLAGS, *checks, "-c", source, "-o", folder / f"{source.stem}.o")
        return source.stem, folder / f"{source.stem}.o"

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(pool.map(compile_, sources(*X86)))


@pytest.fixture(scope="module")
def native(objects, tmp_path_factory):
    program = tmp_path_factory.mktemp("native") / "compare"
    run("gcc", *FLAGS, *SANITISERS, HERE / "compare.c", *objects.values(), "-lm", "-o", program)
    return digests(program)


def test_this_processors_variants(native):
    assert list(native) == variants(library_path())
    flags = Path("/proc/cpuinfo").read_text().split()
    needs = {
        "avx512-vnni": "avx512_vnni",
        "amx": "amx_int8",
        "avx512": "avx512bw",
        "avx-vnni": "avx_vnni",
        "avx2": "avx2",
    }
    assert list(native) == [name for name, flag in needs.items() if flag in flags] + ["reference"]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "avx512_vnni" else pytest.mark.long) for name in X86[:-1]]
)
def test_newer_x86_variants_under_simde(name, native, objects, tmp_path):
    if name.replace("_", "-") in native and not os.environ.get("SPECDEC_TEST_EMULATE_ALL"):
        pytest.skip("this processor runs it")
    need("/usr/include/simde")
    emulation = ["-mavx2", "-mfma", "-mf16c", "-Wno-psabi", "-include", HERE / "emulate.h"]
    if name == "amx":
        emulation += ["-include", HERE / "emulate_amx.h"]
    run(
        "gcc",
        *FLAGS,
        *sanitisers(name),
        *emulation,
        "-c",
        KERNELS / "arch" / f"{name}.c",
        "-o",
        tmp_path / "variant.o",
    )
    parts = [HERE / "compare.c", objects["reference"], tmp_path / "variant.o"]
    run("gcc", *FLAGS, *SANITISERS, f"-DEMULATED={name}_variant", *parts, "-lm", "-o", tmp_path / "compare")
    assert digests(tmp_path / "compare") == {"emulated": native["reference"]}


@pytest.mark.parametrize(
    ("answer", "expected"), [("grants", "amx asks"), ("refuses", "amx asks refused"), ("old", "")]
)
def test_amx_is_no_default_and_only_choosing_it_asks_linux(answer, expected, tmp_path):
    need("gcc")
    run("gcc", *FLAGS, HERE / "permission.c", "-o", tmp_path / "permission")
    others = ["avx512", "avx-vnni", "avx2", "reference"]
    assert run(tmp_path / "permission", answer).split() == ["avx512-vnni", *expected.split(), *others]


def test_a_variant_that_the_library_cannot_give_is_an_error():
    with pytest.raises(ProviderError, match="does not let this process use 'i8mm'"):
        Kernel(library_path(), "i8mm").register(session_options=None)


@pytest.mark.parametrize(("processor", "expected"), [("Haswell", "avx2 reference"), ("Nehalem", "reference")])
def test_the_installed_library_offers_an_older_processor_only_what_it_runs(processor, expected):
    need("qemu-x86_64")
    program = (
        "import ctypes, sys; name = ctypes.CDLL(sys.argv[1]).specdec_variant_name;"
        "name.restype = ctypes.c_char_p; print(*(name(i).decode() for i in range(9) if name(i)))"
    )
    command = ["qemu-x86_64", "-cpu", processor, sys.executable, "-S", "-c", program, library_path()]
    assert run(*command).strip() == expected


def test_arm_gives_the_same_bits_as_x86_when_built_as_it_ships(native, tmp_path):
    need("qemu-aarch64", ARM_LIBRARIES)
    zig = [sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-linux-gnu.2.28", "-mcpu=baseline"]
    run(*zig, *FLAGS, "-O3", HERE / "compare.c", *sources("dotprod", "i8mm"), "-o", tmp_path / "compare")
    expected = dict.fromkeys(["dotprod", "reference"], native["reference"])
    assert digests(*QEMU_ARM, "-cpu", "neoverse-n1", tmp_path / "compare") == expected
    assert list(digests(*QEMU_ARM, "-cpu", "cortex-a72", tmp_path / "compare")) == ["reference"]
    i8mm = digests(*QEMU_ARM, "-cpu", ARM_WITH_I8MM, tmp_path / "compare", "i8mm")
    assert i8mm == {"i8mm": native["reference"]}


@pytest.mark.long
def test_arm_under_the_sanitisers(native, tmp_path):
    need("qemu-aarch64", "aarch64-linux-gnu-gcc")
    i8mm = tmp_path / "i8mm.o"
    run("aarch64-linux-gnu-gcc", *FLAGS, *sanitisers("i8mm"), "-c", KERNELS / "arch" / "i8mm.c", "-o", i8mm)
    parts = [HERE / "compare.c", *sources("dotprod"), i8mm]
    run("aarch64-linux-gnu-gcc", *FLAGS, *SANITISERS, *parts, "-lm", "-o", tmp_path / "compare")
    qemu = [*QEMU_ARM, "-cpu", ARM_WITH_I8MM]
    expected = dict.fromkeys(["i8mm", "dotprod"], native["reference"])
    assert digests(*qemu, tmp_path / "compare", *expected, **NO_LEAK_CHECK) == expected


@pytest.mark.parametrize(
    "names",
    [["operators"], pytest.param(["latent_nodes", "recurrent_nodes"], marks=pytest.mark.long)],
    ids="+".join,
)
def test_the_operators_under_the_sanitisers(names, objects, tmp_path):
    library, operators = tmp_path / "kernel.so", (KERNELS / "operators").glob("*.c")
    run("gcc", *FLAGS, *SANITISERS, "-shared", *operators, *objects.values(), "-lm", "-o", library)
    # The C++ library too, or the sanitiser cannot follow ONNX Runtime's exceptions.
    preload = " ".join(
        run("gcc", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so.6")
    )
    files = (HERE / f"test_{name}.py" for name in names)
    command = [sys.executable, "-m", "pytest", "-qs", "-p", "no:cacheprovider", *files]
    assert " passed" in run(*command, LD_PRELOAD=preload, SPECDEC_TEST_KERNEL=str(library), **NO_LEAK_CHECK)
