"""What the Dockerfiles promise, read from their text."""

import json
import re
import tomllib
from pathlib import Path

import pytest

from specdec.backend.providers.nvidia import MINIMUM_DRIVER
from specdec.cli.serve import serve

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("provider", "extra"), [("cpu", "cpu"), ("cuda", "gpu"), ("tensorrt", "tensorrt")])
def test_an_image_serves_on_its_provider_without_root_or_torch(provider, extra):
    text = (ROOT / "docker" / f"{provider}.Dockerfile").read_text()
    extras = re.search(r'"\.\[(.*)\]"', text)[1].split(",")
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras[0] == extra
    assert not [
        need for name in extras for need in declared[name] if re.match("torch|optimum|transformers", need)
    ]
    assert re.findall(r"^USER (.*)", text, re.M) == ["10001"]
    assert "/bundle:ro" in text
    assert "HF_HOME=/cache/" in text  # the user has no home folder
    assert (f"driver {MINIMUM_DRIVER}" in text) == (provider != "cpu")

    command, *arguments = json.loads(re.search(r"^CMD (.*)", text, re.M)[1])
    assert serve.make_context(command, arguments).params["provider"] == provider
    copied = [name for line in re.findall(r"^COPY ([^-].*) \S+$", text, re.M) for name in line.split()]
    assert {f"!{name}" for name in copied} <= set((ROOT / ".dockerignore").read_text().split())
    assert all((ROOT / name).exists() for name in copied)
