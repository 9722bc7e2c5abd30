"""python -m tools.wheels [PLATFORM ...] [-o FOLDER]"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from .building import ROOT, ReleaseError, build_sdist, build_wheel, unpack

try:
    from .checks import check_metadata, check_wheel
    from .platforms import PLATFORMS
except ModuleNotFoundError as error:
    sys.exit(
        f"{error}. Install this command's tools with `pip install --group release`, in pip 25.1 or later."
    )


def checked_files(tags: Sequence[str], scratch: Path) -> Iterator[Path]:
    print("Building the sdist", file=sys.stderr)
    sdist = build_sdist(scratch / "sdist")
    check_metadata(sdist)
    yield sdist
    source = unpack(sdist, scratch / "source")
    for tag in tags:
        print(f"Building the wheel for {tag}", file=sys.stderr)
        wheel = build_wheel(source, tag, scratch / tag)
        check_wheel(wheel, tag)
        yield wheel


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.wheels",
        description="Build and check the sdist and the wheels. Nothing is written unless all of them pass. "
        "Each build for a Windows platform takes minutes, while Zig compiles its C runtime.",
    )
    known = ", ".join(PLATFORMS)
    parser.add_argument("platforms", nargs="*", metavar="PLATFORM", help=f"of {known}. Default: all")
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "dist", help="a folder. Default: dist")
    arguments = parser.parse_args()
    tags = list(dict.fromkeys(arguments.platforms or PLATFORMS))
    for tag in tags:
        if tag not in PLATFORMS:
            parser.error(f"there is no platform {tag!r}. Choose among {known}")

    try:
        arguments.output.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            files = list(checked_files(tags, Path(scratch)))
            for path in files:
                print(shutil.copy(path, arguments.output))
    except (ReleaseError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
