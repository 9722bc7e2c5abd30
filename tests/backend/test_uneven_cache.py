"""Caches whose layers differ in shape, or share their buffers."""

import dataclasses
import json

import pytest

from specdec.backend.devices.host import HostMemory
from specdec.backend.layouts.slots import AddressedSlots
from specdec.bundle import (
    CacheLayer,
    CacheShape,
    Check,
    Manifest,
    ModelEntry,
    SamplingDefaults,
    Variant,
    parse_manifest,
    write_manifest,
)
from specdec.errors import BundleError

LAYERS = (CacheLayer(2, 16), CacheLayer(1, 64), CacheLayer(2, 16, shares=0))


class Binding(dict):
    def bind_input(self, name, device, index, dtype, shape, address):
        self[name] = shape, address

    bind_output = bind_input


def test_a_sharing_layer_is_bound_to_the_earlier_layers_buffers():
    shape, bound = CacheShape(3, 2, 16, "float32", LAYERS), Binding()
    AddressedSlots(HostMemory(), shape, count=2, capacity=32, num_sides=1).bind(bound, range(1, 2), 0)
    assert bound["past_key_values.1.key"][0] == (1, 1, 32, 64)
    for part in ("key", "value"):
        assert bound[f"past_key_values.2.{part}"] == bound[f"present.2.{part}"] == bound[f"present.0.{part}"]
    assert len({address for _, address in bound.values()}) == 4
    assert shape.bytes_per_token == 2 * 4 * (32 + 64)


def sealed(folder, layers):
    for name in ("model.onnx", "t/tokenizer.json"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    cache = CacheShape(3, 2, 16, "float32", layers)
    variant = Variant("cpu", "fp32", "fused", "model.onnx", cache, Check("not run"))
    entry = ModelEntry("a/b", None, "llama", 8, 8, "t", (variant,))
    manifest = write_manifest(folder, Manifest(entry, None, (), SamplingDefaults()))
    return parse_manifest(json.dumps(dataclasses.asdict(manifest)).encode())


def test_only_an_uneven_cache_needs_format_2(tmp_path):
    assert [sealed(tmp_path, layers).format for layers in ((), LAYERS)] == [1, 2]


@pytest.mark.parametrize(
    "last", [(), *([CacheLayer(2, 16, shares)] for shares in (-1, 1, 2)), [LAYERS[2], LAYERS[2]]]
)
def test_layers_that_do_not_fit_are_refused(tmp_path, last):
    with pytest.raises(BundleError, match=r"damaged.*layer"):
        sealed(tmp_path, (*LAYERS[:2], *last))
