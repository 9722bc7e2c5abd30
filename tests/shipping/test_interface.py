"""The public names, arguments and flags, pinned in interface.txt.

Users' code depends on every line of that file. After adding to the interface on purpose, run
`python tests/shipping/test_interface.py` and check that the diff takes nothing away.
"""

import dataclasses
import inspect
from pathlib import Path

import click

import specdec
import specdec_export
from specdec.cli.main import COMMANDS, main
from specdec.options import RequestOptions
from specdec.server.protocols.fields import Body
from specdec.settings import EngineOptions, EngineSettings
from specdec_export.cli import main as export_main
from specdec_export.train.cli import COMMANDS as TRAINING_COMMANDS

PINNED = Path(__file__).with_name("interface.txt")


def signature(name, function):
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    prefix = "async " * inspect.iscoroutinefunction(function)
    return f"{prefix}{name}{inspect.Signature(parameters)}"


def describe(name, value):
    if not inspect.isclass(value):
        yield signature(name, value)
    elif issubclass(value, Exception):
        yield f"{name} < {value.__base__.__name__}"
    elif dataclasses.is_dataclass(value) or issubclass(value, tuple):
        yield from (f"{name}.{field}" for field in value.__annotations__)
    else:
        protocols = {"__enter__", "__iter__", "__aenter__", "__aiter__"}
        for member, item in inspect.getmembers(value):
            if not member.startswith("_") or member in protocols:
                yield signature(f"{name}.{member}", item) if callable(item) else f"{name}.{member}"


def flags(name, command):
    for parameter in command.params:
        words = [name, *parameter.opts, *parameter.secondary_opts]
        if isinstance(parameter.type, click.Choice):
            words.append("|".join(parameter.type.choices))
        if parameter.envvar:
            words.append(f"${parameter.envvar}")
        if parameter.multiple or parameter.nargs == -1:
            words.append("...")
        yield " ".join(words + ["(required)"] * parameter.required)


def interface():
    for package in (specdec, specdec_export):
        for name in package.__all__:
            yield from describe(f"{package.__name__}.{name}", getattr(package, name))
    yield from (f"request option {name}" for name in RequestOptions.__annotations__)
    defaults = EngineSettings()
    yield from (f"load option {name}={getattr(defaults, name)!r}" for name in EngineOptions.__annotations__)
    yield from (f"server field {name}" for name in sorted(Body.model_fields))
    yield from flags("specdec", main)
    for name in COMMANDS:
        yield from flags(f"specdec {name}", main.get_command(click.Context(main), name))
    yield from flags("specdec-export", export_main)
    for name, command in TRAINING_COMMANDS.items():
        yield from flags(f"specdec-export {name}", command)


def test_the_interface_is_the_pinned_one():
    assert list(interface()) == PINNED.read_text(encoding="utf-8").splitlines()


def test_a_loaded_engine_keeps_its_attributes(tiny_bundle):
    with specdec.Engine.load(
        tiny_bundle, provider="cpu", max_context=32, max_sequences=2, max_queue=3
    ) as engine:
        assert (engine.provider, engine.context_length) == ("cpu", 32)
        assert (engine.max_sequences, engine.max_queue, engine.running, engine.waiting) == (2, 3, 0, 0)
        assert isinstance(engine.reproducible, bool)
        assert engine.tokenizer.decode(engine.tokenize("Hello")) == "Hello"
        assert engine.manifest.format == 1


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in interface()), encoding="utf-8")
