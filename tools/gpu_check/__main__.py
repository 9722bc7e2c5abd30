"""python -m tools.gpu_check -o report.json"""

import argparse
import fnmatch
import json
import sys
import tempfile
from pathlib import Path

from specdec.backend import PROVIDERS

from . import plan
from .bench import Bench
from .runner import Report, run


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check", description="See docs/gpu-check.md.")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the report, as JSON")
    parser.add_argument("--provider", choices=["cuda", "cpu"], default="cuda", help="cpu implies --small")
    parser.add_argument("--small", action="store_true", help="tiny models in place of the 8B and the 1B")
    parser.add_argument(
        "--only", action="append", metavar="PATTERN", help="checks by name, as in 'logits: *'"
    )
    parser.add_argument("--bundle", type=Path, help="a real checkpoint's bundle, with a graph for CUDA")
    parser.add_argument("--minutes", type=float, default=30, help="checks that do not fit are left out")
    arguments = parser.parse_args()
    if reason := PROVIDERS[arguments.provider].why_unavailable():
        sys.exit(f"No GPU to check: {' '.join(reason.splitlines())}")

    # An environment that tools/gpu_kit/unpack.py has made says what has arrived in it.
    kit_file = Path(sys.prefix, "kit.json")
    kit = json.loads(kit_file.read_bytes()) if kit_file.is_file() else None
    real_bundle, answers = arguments.bundle, None
    if real_bundle is None and kit and "bundle" in kit["unpacked"]:
        real_bundle, answers = Path(sys.prefix, "bundle"), Path(sys.prefix, "answers.json")
    small = arguments.small or arguments.provider == "cpu"

    with tempfile.TemporaryDirectory(prefix="specdec-gpu-check-") as work:
        not_arrived = tuple(kit["missing"]) if kit else ()
        bench = Bench(Path(work).resolve(), arguments.provider, small, real_bundle, answers, not_arrived)
        patterns, checks = arguments.only or ["*"], list(plan.checks(bench))
        for pattern in patterns:
            if not fnmatch.filter([check.name for check in checks], pattern):
                parser.error(f"no check matches {pattern!r}. They are: {'; '.join(c.name for c in checks)}")
        try:
            report = Report(arguments.output, bench, kit)
        except OSError as error:
            parser.error(f"cannot write the report: {error}")
        chosen = [check for check in checks if any(fnmatch.fnmatch(check.name, p) for p in patterns)]
        run(bench, chosen, report, 60 * arguments.minutes)
    sys.exit(any(row["status"] != "ok" for row in report.checks.values()))


if __name__ == "__main__":
    main()
