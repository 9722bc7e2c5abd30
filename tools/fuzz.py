"""Coverage-guided fuzzing of what specdec parses itself. Needs `pip install atheris`.

    python tools/fuzz.py manifest -max_total_time=60

The first argument names a target below; the rest go to libFuzzer. A target may refuse its input with the
error that it documents. Any other exception, a hang or a gigabyte of memory is a finding.
"""

import contextlib
import dataclasses
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["specdec", "jinja2"]):
    from specdec import bundle, files
    from specdec.bundle import outline
    from specdec.chat import sandbox
    from specdec.chat.parsers.stops import StopFilter
    from specdec.chat.templates import ChatTemplates
    from specdec.errors import SpecdecError


def manifest(data: bytes) -> None:
    with contextlib.suppress(SpecdecError):
        bundle.parse_manifest(data)


def graph(data: bytes) -> None:
    with contextlib.suppress(ValueError):
        outline.parse_outline(data)


def text_file(data: bytes) -> None:
    with contextlib.suppress(SpecdecError):
        text = files.decode_text(data, "input")
        assert "\r" not in text and not text.startswith("\ufeff")


def template(data: bytes) -> None:
    templates = ChatTemplates({"default": data.decode(errors="replace")}, {"bos_token": "<s>"})
    assert templates.takes_tools in (True, False)
    with contextlib.suppress(SpecdecError):
        templates.render([{"role": "user", "content": "Hello"}], [{"name": "search"}], None)


def stop(data: bytes) -> None:
    """The first line holds stop strings, the others are pieces of text."""
    first, *pieces = data.decode(errors="replace").split("\n")
    piecewise, whole = StopFilter(first.split()), StopFilter(first.split())
    shown = "".join(map(piecewise.push, pieces)) + piecewise.flush()
    assert shown == whole.push("".join(pieces)) + whole.flush()
    assert not any(text in shown for text in first.split())


def _sample_manifest() -> bytes:
    cache, check = bundle.CacheShape(1, 1, 16, "float32"), bundle.Check("passed", 0.1)
    entry = bundle.ModelEntry(
        "m", None, "llama", 9, 9, "t", (bundle.Variant("cpu", "fp32", "fused", "g", cache, check),)
    )
    listed = dict.fromkeys(("g", "t/tokenizer.json"), bundle.File(1, "00"))
    sample = bundle.Manifest(entry, None, (2,), bundle.SamplingDefaults(), listed)
    return json.dumps(dataclasses.asdict(sample)).encode()


def _sample_graph() -> bytes:
    from onnx import TensorProto, helper

    weight = TensorProto(name="w", data_location=TensorProto.EXTERNAL)
    for key, value in (("location", "data"), ("offset", "8")):
        weight.external_data.add(key=key, value=value)
    port = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 2])
    branch = helper.make_graph([helper.make_node("MatMulNBits", ["x"], ["y"], bits=4)], "b", [], [], [weight])
    node = helper.make_node("GroupQueryAttention", ["x"] * 5, ["y"] * 3, body=branch)
    return bytes(
        helper.make_model(helper.make_graph([node], "g", [port], [port], [weight])).SerializeToString()
    )


TARGETS: dict[str, tuple[Callable[[bytes], None], Callable[[], bytes]]] = {
    "manifest": (manifest, _sample_manifest),
    "graph": (graph, _sample_graph),
    "text": (text_file, lambda: '{"prompt": "é"}\r\n\r\n[1]'.encode("utf-16")),
    "template": (
        template,
        lambda: (
            b"{% for m in messages[0:] %}{% generation %}{{ '%9s' % m.role * 9 ~ [9 ** 9] | tojson }}"
            b"{% endgeneration %}{% set a, b = '{:9}'.format(tools).ljust(99), 2 %}{% endfor %}"
        ),
    ),
    "stop": (stop, lambda: b"END aab\naE\nNaa\nb"),
}
"""Each with a maker of one sound input, from which the fuzzer starts."""


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"usage: fuzz.py {'|'.join(TARGETS)} [libFuzzer options]")
    target, sample = TARGETS[sys.argv[1]]
    sandbox.SECONDS = 0.2
    with tempfile.TemporaryDirectory() as corpus:
        Path(corpus, "sample").write_bytes(sample())
        atheris.Setup([sys.argv[0], corpus, "-timeout=10", "-rss_limit_mb=1024", *sys.argv[2:]], target)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
