"""Coverage-guided fuzzing of what specdec parses itself. It needs the package atheris.

python -m tools.checks.fuzz manifest -max_total_time=60

TARGET is manifest, graph, text, template or stop. The other arguments go to libFuzzer, which runs until
-max_total_time=SECONDS or -runs=COUNT. A target may refuse its input with the error that it documents.
Any other exception, a hang or a gigabyte of memory is a finding, and the exit status is then not 0.
"""

import gc
import inspect
import sys
import tempfile
from pathlib import Path

import click

from specdec.chat import sandbox
from tools.checks.fuzz_targets import TARGETS

_INSTRUMENTED = ("specdec", "jinja2")


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.argument("name", metavar="TARGET")
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def main(name: str, flags: tuple[str, ...]) -> None:
    try:
        import atheris
    except ImportError as error:
        raise click.ClickException("Fuzzing needs the package atheris. Install it.") from error

    if name not in TARGETS:
        raise click.BadParameter(f"choose one of {', '.join(TARGETS)}.", param_hint="TARGET")
    target, sample = TARGETS[name]
    # Function by function, since atheris's import hook misses the modules of an editable install.
    for function in filter(inspect.isfunction, gc.get_objects()):
        if str(function.__module__).partition(".")[0] in _INSTRUMENTED:
            atheris.instrument_func(function)
    sandbox.SECONDS = 0.2
    with tempfile.TemporaryDirectory() as corpus:
        Path(corpus, "sample").write_bytes(sample())
        atheris.Setup([sys.argv[0], corpus, "-timeout=10", "-rss_limit_mb=1024", *flags], target)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
