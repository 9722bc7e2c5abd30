"""transformers|genai MODEL OUT.npy: the logits of the id lists on stdin. Runs in the peers' environment."""

import json
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np


def from_transformers(folder: str, texts: list[list[int]]) -> Iterator[Any]:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    for ids in texts:
        yield model(torch.tensor([ids])).logits[0].numpy()


def from_genai(folder: str, texts: list[list[int]]) -> Iterator[Any]:
    import onnxruntime_genai as genai

    model = genai.Model(folder)
    for ids in texts:
        params = genai.GeneratorParams(model)
        params.set_search_options(max_length=len(ids) + 1)
        generator = genai.Generator(model, params)
        generator.append_tokens(ids)
        yield np.array(generator.get_output("logits")[0])


if __name__ == "__main__":
    source = {"transformers": from_transformers, "genai": from_genai}[sys.argv[1]]
    with open(sys.argv[3], "wb") as file:
        np.save(
            file, np.concatenate(list(source(sys.argv[2], json.load(sys.stdin))))
        )  # [positions, vocabulary]
