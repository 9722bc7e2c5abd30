"""What tools.checks.fuzz feeds with bytes."""

import contextlib
import dataclasses
import json
from collections.abc import Callable

from specdec import bundle, files
from specdec.bundle import outline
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
