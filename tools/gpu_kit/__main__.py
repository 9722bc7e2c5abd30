"""python -m tools.gpu_kit -o kit --bundle models/smollm2-135m"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from specdec.errors import SpecdecError

from .items import Machine, gather
from .packages import read_present
from .parts import write_kit
from .unpack import parts_of

_MIB = 1 << 20


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_kit", description="See docs/gpu-check.md.")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a new folder for the parts")
    parser.add_argument("--part-size", type=int, default=56, metavar="MIB")
    parser.add_argument("--bundle", type=Path, help="a real checkpoint's bundle, for the CPU and for CUDA")
    parser.add_argument("--sm", type=int, default=90, help="the card's compute capability: 90 for an H100")
    parser.add_argument("--python", default="3.12", help="the machine's Python version")
    parser.add_argument("--platform", default="x86_64-manylinux_2_35", help="the machine's, as uv names it")
    parser.add_argument(
        "--present", type=Path, metavar="FILE", help="the machine's `pip list --format=freeze`, to carry less"
    )
    parser.add_argument("--no-rtx", action="store_true", help="leave TensorRT-RTX out")
    parser.add_argument("--level", type=int, default=3, choices=range(10), help="of xz's compression")
    arguments = parser.parse_args()
    if arguments.part_size < 1:
        parser.error("--part-size must be 1 or more")
    if arguments.output.exists():
        parser.error(f"{arguments.output} exists. Give a new folder")
    if not shutil.which("zstd"):
        parser.error("the program zstd is needed to read the names of ONNX Runtime's kernels. Install it")

    about = {"python": arguments.python, "architecture": arguments.sm}
    try:
        present = read_present(arguments.present) if arguments.present else {}
        machine = Machine(arguments.sm, arguments.python, arguments.platform, present)
        with tempfile.TemporaryDirectory(prefix="specdec-gpu-kit-") as work:
            items = gather(Path(work), machine, arguments.bundle, rtx=not arguments.no_rtx)
            index = write_kit(items, arguments.output, arguments.part_size * _MIB, arguments.level, about)
    except (OSError, ValueError, SpecdecError, subprocess.CalledProcessError) as error:
        sys.exit(f"The kit was not packed: {error}")
    for item in index["items"]:
        size = (item["end"] - item["start"]) / _MIB
        print(f"{item['name']:14}{size:6.1f} MiB  {', '.join(parts_of(item, index))}")
    print("Send index.json and unpack.py with every part. There, run: python unpack.py ENVIRONMENT")


if __name__ == "__main__":
    main()
